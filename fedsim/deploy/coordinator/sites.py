"""The sites of a federation, as the coordinator speaks to them."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.data.population import Layout
from fedsim.deploy.envelopes import Reply, SiteRequest, plain, sign_request, unpack
from fedsim.deploy.federation import Federation
from fedsim.deploy.proposal import Proposal
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.metadata import PublicMetadata

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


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

    def metadata(self, layout: Layout) -> PublicMetadata:
        replies = self._ask_all(SiteRequest())
        counts = [reply.counts or (0, 0) for reply in replies]
        rows, held_out_rows = zip(*counts, strict=True)
        names = self.federation.names
        found = self.federation.terms.discovered
        return PublicMetadata(
            names=names, rows=rows, held_out_rows=held_out_rows, layout=layout, discovered=found
        )

    def propose(self, proposal: Proposal) -> None:
        """Returns if every site would take part. None has spent anything yet."""
        self._ask_all(SiteRequest(proposal=proposal.text))

    def ask(
        self, requests: Mapping[int, SiteRequest], *, timeout: float, optional: Collection[int] = ()
    ) -> dict[int, Reply]:
        """A site whose reply is malformed counts as silent."""
        envelopes = {
            site: sign_request(request, self._key, federation=self.federation, site=site)
            for site, request in requests.items()
        }
        replies = {}
        for site, data in self._transport.deliver(
            envelopes, timeout=timeout, optional=optional
        ).items():
            try:
                replies[site] = unpack(Reply, data)
            except ProtocolError as error:
                logger.warning("%s: %s", self.federation.names[site], error)
        return replies

    def listing(self, sites: Iterable[int]) -> str:
        return ", ".join(self.federation.names[site] for site in sorted(sites))

    def _ask_all(self, request: SiteRequest) -> list[Reply]:
        everyone, started = range(len(self.federation.sites)), time.monotonic()
        replies: dict[int, Reply] = {}
        announced: set[int] = set()
        while True:
            missing = [site for site in everyone if site not in replies]
            left = self.patience - (time.monotonic() - started)
            replies |= self.ask(dict.fromkeys(missing, request), timeout=max(left, 10.0))
            self._check_consent(replies)
            silent = set(everyone) - replies.keys()
            if not silent:
                return [replies[site] for site in everyone]
            if time.monotonic() - started > self.patience:
                raise InputError(
                    f"No answer from {self.listing(silent)} in {self.patience:g} s. A run starts "
                    "only when each site has `fedsim site serve` and `fedsim site node` running."
                )
            if silent != announced and time.monotonic() - started > 5:
                logger.warning("Waiting for %s.", self.listing(announced := silent))
            time.sleep(RETRY_SECONDS)

    def _check_consent(self, replies: Mapping[int, Reply]) -> None:
        by_reason: dict[str, list[int]] = {}
        for site, reply in replies.items():
            if reply.refusal:
                by_reason.setdefault(plain(reply.refusal), []).append(site)
        if by_reason:
            lines = [f"Refused by {self.listing(sites)}: {why}" for why, sites in by_reason.items()]
            raise ProtocolError("\n".join([*lines, "Nothing was spent."]))
