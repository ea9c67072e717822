"""The resident node. It passes each letter to the site's process, and the reply back.

It never fetches a bundle, and keeps nothing: after a restart the site gives it the same reply.
"""

import hashlib
import logging
import threading
import time
from contextlib import suppress
from typing import NoReturn

from fedsim.deploy.keys import load_node_key, public_text
from fedsim.deploy.mail.client import LinkClient, LinkError, back_off, proxy_for
from fedsim.deploy.mail.protocol import (
    BEAT_SECONDS,
    KEY_HEADER,
    LARGEST_PIECE,
    PROOF_HEADER,
    Handover,
    Heartbeat,
    NodeCall,
    proof_by,
)
from fedsim.deploy.packing import pack, unpack
from fedsim.deploy.site.node_folder import NodeFolder
from fedsim.deploy.sockets import ask, is_listening
from fedsim.errors import FedsimError, ProtocolError

logger = logging.getLogger(__name__)

SMALLEST_PIECE, FIRST_PIECE = 1 << 14, 1 << 20
SITE_PAUSE = 0.25
FAILURES_WORTH_TELLING = 3


def client_of(folder: NodeFolder) -> LinkClient:
    address, key = folder.address(), load_node_key(folder.key)
    name = public_text(key)
    return LinkClient(
        address,
        folder.authority_text(),
        headers=lambda: {KEY_HEADER: name, PROOF_HEADER: proof_by(key)},
        proxy=folder.proxy() or proxy_for(address),
    )


class ResidentNode:
    """Pieces halve after a cut and double after a success, so a poor line still gets through."""

    def __init__(self, folder: NodeFolder) -> None:
        self._link, self._pulse, self._socket = client_of(folder), client_of(folder), folder.socket
        self._piece, self._asking = FIRST_PIECE, False
        self._failed_at = 0.0  # when the site's process last failed to reply, until it replies
        self._begin(b"")

    def run(self) -> NoReturn:
        """Reconnects for ever, unless the SuperLink is the wrong one or does not know this node."""
        threading.Thread(target=self._beat, daemon=True).start()
        failures, problem = 0, "starting"
        while True:
            try:
                if problem:  # which, unlike a call, is answered at once
                    self._link.post("beat", self._heartbeat(), timeout=BEAT_SECONDS)
                    logger.info("Connected to the SuperLink at %s.", self._link.way)
                    problem = ""
                self._call()
                failures = 0
            except (LinkError, ProtocolError) as error:
                failures, self._piece = failures + 1, max(SMALLEST_PIECE, self._piece // 2)
                if failures >= FAILURES_WORTH_TELLING and str(error) != problem:
                    logger.warning("%s Trying again.", problem := str(error))
                back_off(failures)

    def _begin(self, letter: bytes) -> None:
        self._letter, self._held, self._envelope = letter, 0, bytearray()
        self._reply, self._reply_name, self._sent = b"", b"", 0

    def _call(self) -> None:
        call = NodeCall(
            letter=self._letter,
            held=self._held,
            most=self._piece,
            reply=self._reply_name,
            size=len(self._reply),
            offset=self._sent,
            piece=self._reply[self._sent : self._sent + self._piece],
        )
        news = unpack(Handover, self._link.post("call", pack(call)))
        if self._piece in (len(call.piece), len(news.piece)):
            self._piece = min(LARGEST_PIECE, 2 * self._piece)
        if not news.letter:
            self._sent = len(self._reply)  # it is kept, in case a restarted link asks for it
            return
        if news.letter != self._letter:
            self._begin(news.letter)
        self._envelope += news.piece
        self._held, self._sent = self._held + len(news.piece), news.received
        if self._held >= news.size and not self._reply:
            self._ask_site()

    def _ask_site(self) -> None:
        self._asking = not self._failed_at
        try:
            self._reply = ask(self._socket, bytes(self._envelope))
        except OSError as error:
            if not self._failed_at:
                logger.warning("The site's process does not answer at %s: %s", self._socket, error)
            self._asking, self._failed_at = False, time.monotonic()
            time.sleep(SITE_PAUSE)
            return
        self._reply_name, self._envelope = hashlib.sha256(self._reply).digest(), bytearray()
        self._asking, self._failed_at = False, 0.0

    def _heartbeat(self) -> bytes:
        is_failing = self._failed_at and time.monotonic() - self._failed_at < BEAT_SECONDS
        serving = self._asking or (not is_failing and is_listening(self._socket))
        return pack(Heartbeat(serving=serving))

    def _beat(self) -> None:
        """On a connection of its own, so that no long upload or dead call holds it up."""
        while True:
            due = time.monotonic() + BEAT_SECONDS
            with suppress(FedsimError):  # the main thread meets these as well
                self._pulse.post("beat", self._heartbeat(), timeout=BEAT_SECONDS)
            time.sleep(max(0, due - time.monotonic()))
