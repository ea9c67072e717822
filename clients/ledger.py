"""A site's memory of what it has released, and of the state that it keeps between rounds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fedsim.dp.events import Event
from fedsim.errors import ProtocolError

# Stands for all sites, in a release that a trusted server makes from a secret sample of them.
EVERY_SITE = -1


class Booking(NamedTuple):
    site: int
    purpose: str  # the message type that it answered
    number: int
    events: tuple[Event, ...]
    # Of a stage's sum: the share of the allowance now used, and seals on its request and value.
    spent: float = 1.0
    receipt: str = ""


class State(NamedTuple):
    """A site's state as round `number` left it. Of its others, only `builds_on` is kept."""

    site: int
    number: int
    data: bytes
    builds_on: int = 0


@dataclass
class Entries:
    """What must be on disk before the replies that it belongs to may leave."""

    releases: list[Booking] = field(default_factory=list)
    states: list[State] = field(default_factory=list)


class Ledger:
    """Refuses a second answer to any request. Starts from a journal's `history`.

    With `replays`, noise follows from the seed, so that a second answer is the first one again.
    """

    def __init__(self, history: Entries, *, replays: bool = False) -> None:
        self._replays = replays
        self._last = {(each.site, each.purpose): each for each in history.releases}
        self._states: dict[int, dict[int, bytes]] = {}
        self._unwritten = Entries()
        for state in history.states:
            self._states.setdefault(state.site, {})[state.number] = state.data

    def last(self, site: int, purpose: str) -> Booking | None:
        return self._last.get((site, purpose))

    def check_new(self, site: int, purpose: str, number: int) -> None:
        last = self.last(site, purpose)
        if not self._replays and last and number <= last.number:
            raise ProtocolError(
                f"The site has answered {purpose} request {number} or a later one already, and "
                "never answers again with fresh noise."
            )

    def book(self, site: int, purpose: str, number: int, events: Iterable[Event]) -> None:
        self.add(Booking(site, purpose, number, tuple(events)))

    def add(self, release: Booking) -> None:
        self.check_new(release.site, release.purpose, release.number)
        self._last[release.site, release.purpose] = release
        self._unwritten.releases.append(release)

    def state(self, site: int, number: int) -> bytes | None:
        return self._states.get(site, {}).get(number)

    def last_state(self, site: int) -> bytes | None:
        known = self._states.get(site)
        return known[max(known)] if known else None

    def keep(self, state: State) -> None:
        known = self._states.get(state.site, {})
        kept = {number: data for number, data in known.items() if number == state.builds_on}
        self._states[state.site] = kept | {state.number: state.data}
        self._unwritten.states.append(state)

    def drain(self) -> Entries:
        entries, self._unwritten = self._unwritten, Entries()
        return entries
