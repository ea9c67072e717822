"""The coordinator's side of the link."""

import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from fedsim.deploy.mail.client import LinkClient, LinkError, back_off
from fedsim.deploy.mail.protocol import SILENT_SECONDS, Collected, Presence, Presences, Wanted
from fedsim.deploy.packing import MAX_SITES, pack, unpack
from fedsim.errors import InputError, TrainingError

logger = logging.getLogger(__name__)

LINK_WAIT_SECONDS = 30  # at the least, for one that is still starting
AWAY_SECONDS = 60  # for a site whose node or process is gone, and may be on its way back
OPTIONAL_SECONDS = 10  # for sites that an exchange does not need


class LinkTransport:
    """Takes envelopes to the sites of these `names`. It waits `patience` seconds for the link."""

    def __init__(self, client: LinkClient, names: Sequence[str], *, patience: float) -> None:
        self._client, self._names, self._patience = client, names, patience
        self._longest_away = min(AWAY_SECONDS, max(patience, 2 * SILENT_SECONDS))
        self._has_answered = False
        self._missed: set[int] = set()

    def deliver(
        self, envelopes: Mapping[int, bytes], *, timeout: float, optional: Collection[int] = ()
    ) -> dict[int, bytes]:
        started, replies = time.monotonic(), dict[int, bytes]()
        waiting = {site: os.urandom(16) for site in envelopes}
        unsent: Collection[int] = [*waiting]
        while waiting:
            for site in unsent:
                self._post(f"send/{site}/{waiting[site].hex()}", envelopes[site])
            wanted = pack(Wanted(letters=tuple(waiting.items())))
            found = unpack(Collected, self._post("collect", wanted), longest=MAX_SITES)
            replies |= {site: reply for site, reply in found.replies if reply}
            gone = [site for site, seconds in found.away if seconds > self._longest_away]
            for site in (*dict(found.replies), *gone):
                del waiting[site]
            self._missed -= replies.keys()
            self._tell_of({site for site, seconds in found.away if seconds > SILENT_SECONDS})
            unsent = found.lacks
            limit = timeout if waiting.keys() - {*optional} else min(timeout, OPTIONAL_SECONDS)
            if time.monotonic() - started > limit:
                break
        if len(replies) < len(envelopes):
            self.withdraw()
        return replies

    def withdraw(self) -> None:
        """So that no site answers a letter that is no longer wanted."""
        with suppress(LinkError, InputError):
            self._client.post("collect", pack(Wanted(letters=())))

    def presence(self) -> tuple[Presence, ...]:
        """Raises LinkError at once if the link does not answer."""
        return unpack(Presences, self._post_once("look"), longest=MAX_SITES).sites

    def _tell_of(self, away: set[int]) -> None:
        if away - self._missed:
            self._missed |= away
            logger.warning("Waiting for %s.", ", ".join(self._names[site] for site in sorted(away)))

    def _post_once(self, route: str, body: bytes = b"") -> bytes:
        try:
            return self._client.post(route, body)
        except InputError:  # whose remedies are a node's
            raise InputError(
                f"The server at {self._client.address} is another federation's SuperLink or an "
                "older fedsim's, or its certificate has expired. Stop it, and start this one with "
                "`fedsim deploy link`."
            ) from None

    def _post(self, route: str, body: bytes) -> bytes:
        started, failures, told = time.monotonic(), 0, False
        while True:
            try:
                answer = self._post_once(route, body)
            except LinkError:
                failures, waited = failures + 1, time.monotonic() - started
            else:
                self._has_answered = True
                return answer
            if waited > LINK_WAIT_SECONDS and not self._has_answered:
                raise InputError(
                    "This federation's SuperLink does not answer. Start it on this machine with "
                    "`fedsim deploy link`."
                )
            if waited > self._patience and self._has_answered:
                raise TrainingError(
                    "The SuperLink stopped answering. Start it again, and pass --resume."
                )
            if waited > 5 and not told:
                logger.warning("Waiting for the SuperLink.")
                told = True
            back_off(failures)
