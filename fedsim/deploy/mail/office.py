"""The link's boxes: one letter and its reply for each site. They are in memory alone.

After a restart the coordinator sends its letters again, and the nodes their replies.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fedsim.deploy.mail.protocol import (
    HOLD_SECONDS,
    LARGEST_PIECE,
    SILENT_SECONDS,
    Collected,
    Handover,
    NodeCall,
    Presence,
    Wanted,
)

COLLECT_SECONDS = 0.5


@dataclass
class Letter:
    """`reply` grows to its `size`. An empty one means that the site gave none."""

    name: bytes
    envelope: bytes
    reply_name: bytes = b""
    reply: bytearray = field(default_factory=bytearray)
    size: int | None = None

    @property
    def is_answered(self) -> bool:
        return len(self.reply) == self.size

    def take(self, call: NodeCall) -> None:
        """A piece that came before, or too soon, changes nothing."""
        if call.letter != self.name or not call.reply or self.is_answered:
            return
        if call.reply != self.reply_name:
            self.reply_name, self.reply, self.size = call.reply, bytearray(), call.size
        if call.offset == len(self.reply):
            self.reply += call.piece[: (self.size or 0) - call.offset]


@dataclass
class _Box:
    letter: Letter | None = None
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    heard: float = -float("inf")  # from its node
    served: float = field(
        default_factory=time.monotonic
    )  # when its site was last known to be there
    serving: bool = False
    stock: bool = False
    clock: float | None = None


class Office:
    """Letters and replies change only in the link's event loop."""

    def __init__(self, sites: int) -> None:
        self._boxes = [_Box() for _ in range(sites)]
        self._answered = asyncio.Event()

    def send(self, site: int, name: bytes, envelope: bytes) -> None:
        box = self._boxes[site]
        if box.letter is None or box.letter.name != name:
            box.letter = Letter(name, envelope)
            box.filled.set()

    async def collect(self, wanted: Wanted) -> Collected:
        """A reply stays until it is no longer wanted, so a lost collection loses nothing."""
        names, letters = dict(wanted.letters), {}
        for site, box in enumerate(self._boxes):
            if box.letter and box.letter.name == names.get(site):
                letters[site] = box.letter
            else:
                box.letter = None
        lacks = tuple(names.keys() - letters.keys())
        if letters and not lacks and not any(each.is_answered for each in letters.values()):
            await _news(self._answered, COLLECT_SECONDS)
        replies, room = [], LARGEST_PIECE
        for site, letter in letters.items():
            if letter.is_answered and room > 0:
                replies.append((site, bytes(letter.reply)))
                room -= len(letter.reply)
        now = time.monotonic()
        waiting = (site for site, letter in letters.items() if not letter.is_answered)
        away = tuple((site, now - self._boxes[site].served) for site in waiting)
        return Collected(replies=tuple(replies), lacks=lacks, away=away)

    async def call(self, site: int, call: NodeCall) -> Handover:
        box = self._boxes[site]
        self.take(site, call)
        if self.open_letter(site) is None:
            await _news(box.filled, HOLD_SECONDS)
        if (letter := self.open_letter(site)) is None:
            return Handover()
        start = call.held if call.letter == letter.name else 0
        return Handover(
            letter=letter.name,
            size=len(letter.envelope),
            piece=letter.envelope[start : start + call.most],
            received=len(letter.reply) if call.reply == letter.reply_name else 0,
        )

    def take(self, site: int, call: NodeCall) -> None:
        if letter := self.open_letter(site):
            letter.take(call)
            if letter.is_answered:
                letter.envelope, self._boxes[site].served = b"", time.monotonic()
                self._answered.set()

    def open_letter(self, site: int) -> Letter | None:
        letter = self._boxes[site].letter
        return None if letter is None or letter.is_answered else letter

    def hear(self, site: int, *, serving: bool, stock: bool = False) -> None:
        box = self._boxes[site]
        box.heard, box.serving, box.stock = time.monotonic(), serving, stock
        box.served = box.heard if serving else box.served

    def note_clock(self, site: int, clock: float) -> None:
        self._boxes[site].clock = clock

    def presence(self, site: int) -> Presence:
        box = self._boxes[site]
        online = time.monotonic() - box.heard < SILENT_SECONDS
        serving = online and box.serving
        return Presence(online=online, serving=serving, stock=box.stock, clock=box.clock)


async def _news(event: asyncio.Event, seconds: float) -> None:
    event.clear()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
