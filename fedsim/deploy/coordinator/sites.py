"""The sites of a federation, as the coordinator speaks to them."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.data.dealing import site_index
from fedsim.data.population import Layout
from fedsim.deploy.envelopes import Reply, SiteRequest, sign_request
from fedsim.deploy.federation import Federation
from fedsim.deploy.packing import plain, unpack
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.plan.metadata import PublicMetadata

logger = logging.getLogger(__name__)

PATIENCE = 600.0
RETRY_SECONDS = 0.5
APPROVAL_SECONDS = 2.0


class MessageTransport(Protocol):
    def deliver(
        self, envelopes: Mapping[int, bytes], *, timeout: float, optional: Collection[int] = ()
    ) -> dict[int, bytes]:
        """The replies that come in time, by site. It waits only briefly for `optional` sites."""


class RemoteSites:
    """`patience` is how many seconds to wait for sites that the run cannot go on without."""

    def __init__(
        self,
        federation: Federation,
        key: Ed25519PrivateKey,
        transport: MessageTransport,
        *,
        patience: float,
    ) -> None:
        self.federation, self.patience = federation, patience
        self._key, self._transport = key, transport

    def greet(self) -> list[Reply]:
        """Each site takes up its table as it is now, and gives any counts."""
        return self._ask_all(SiteRequest())

    def metadata(self, layout: Layout, test_sites: Sequence[str] = ()) -> PublicMetadata:
        names, terms = self.federation.names, self.federation.table_terms
        held_out = {site_index(name, names, key="data.test_sites") for name in test_sites}
        if len(held_out) == len(names):
            raise InputError("No site is left to train on. Name fewer data.test_sites.")
        counts = [reply.counts or (0, 0) for reply in self.greet()]
        for site in held_out:
            counts[site] = 0, terms.units(counts[site])
        rows, held_out_rows = zip(*counts, strict=True)
        return PublicMetadata(
            names=names,
            rows=rows,
            held_out_rows=held_out_rows,
            layout=layout,
            discovered=terms.discovered,
        )

    def propose(self, proposal: str, *, wait: bool = True) -> None:
        """Returns if every site would take part. None has spent anything yet.

        Without `wait`, it only tells which sites' operators have yet to approve.
        """
        started, told = time.monotonic(), ""
        while True:
            replies = self._ask_all(SiteRequest(proposal=proposal))
            names = self.federation.names
            waiting = [f"{names[s]} ({r.waiting})" for s, r in enumerate(replies) if r.waiting]
            if not waiting:
                return
            news = f"The run waits for `fedsim site approve` at {', '.join(waiting)}."
            if wait and time.monotonic() - started > self.patience:
                raise InputError(f"{news} Nothing was spent. Once it has that, run this again.")
            if news != told:
                logger.warning("%s", told := news)
            if not wait:
                return
            time.sleep(APPROVAL_SECONDS)

    def ask(
        self,
        requests: Mapping[int, SiteRequest],
        *,
        timeout: float,
        optional: Collection[int] = (),
        spare: float = math.inf,
    ) -> dict[int, Reply]:
        """A site whose reply is malformed counts as silent.

        While more than `spare` are silent, but for the `optional` ones, they are sent the same
        envelopes again, until patience runs out.
        """
        unanswered = {
            site: sign_request(request, self._key, federation=self.federation, site=site)
            for site, request in requests.items()
        }
        replies, started = {}, None
        while unanswered:
            found = self._transport.deliver(unanswered, timeout=timeout, optional=optional)
            for site, data in found.items():
                try:
                    replies[site] = unpack(Reply, data)
                except ProtocolError as error:
                    logger.warning("%s: %s", self.federation.names[site], error)
            done = {*replies, *optional}
            unanswered = {site: each for site, each in unanswered.items() if site not in done}
            waited = time.monotonic() - started if started else 0
            if len(unanswered) <= spare or waited >= self.patience:
                break
            if started is None:
                started, missing = time.monotonic(), self.listing(unanswered)
                logger.warning("The run needs %s. Waiting for up to %g s.", missing, self.patience)
            time.sleep(RETRY_SECONDS)
        return replies

    def listing(self, sites: Iterable[int]) -> str:
        return ", ".join(self.federation.names[site] for site in sorted(sites))

    def refusals(self, replies: Mapping[int, Reply]) -> list[str]:
        """A line for each reason that any of these give."""
        by_reason: dict[str, list[int]] = {}
        for site, reply in replies.items():
            if reply.refusal:
                by_reason.setdefault(plain(reply.refusal), []).append(site)
        return [f"Refused by {self.listing(sites)}: {why}" for why, sites in by_reason.items()]

    def missing(self, sites: Iterable[int]) -> TrainingError:
        return TrainingError(
            f"The run cannot go on. Missing: {self.listing(sites)}. `fedsim deploy status` tells "
            "why. Once they are back, pass --resume."
        )

    def _ask_all(self, request: SiteRequest) -> list[Reply]:
        everyone, started = range(len(self.federation.sites)), time.monotonic()
        replies: dict[int, Reply] = {}
        while True:
            missing = [site for site in everyone if site not in replies]
            left = self.patience - (time.monotonic() - started)
            replies |= self.ask(dict.fromkeys(missing, request), timeout=max(left, 10.0))
            if refusals := self.refusals(replies):
                raise ProtocolError("\n".join([*refusals, "Nothing was spent."]))
            silent = set(everyone) - replies.keys()
            if not silent:
                return [replies[site] for site in everyone]
            if time.monotonic() - started > self.patience:
                raise InputError(
                    f"No answer from {self.listing(silent)} in {self.patience:g} s. A run starts "
                    "only when each site has `fedsim site serve` and `fedsim site node` running. "
                    "`fedsim deploy status` shows which does not."
                )
            time.sleep(RETRY_SECONDS)
