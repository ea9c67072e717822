"""A whole round in one process: the shortest transport, and the one that tests and timings use."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fedsim.errors import ProtocolError
from fedsim.secagg.client import Client
from fedsim.secagg.keys import PairCache
from fedsim.secagg.masks import Words
from fedsim.secagg.messages import Stage
from fedsim.secagg.server import Server


@dataclass(frozen=True)
class LocalRound:
    """Runs a round whose server and sites are all in this process.

    Args:
        server: The round's server.
        clients: Each site's client, by number.
        words_of: Gives a site's encoded input, which is masked in place.
        pair_cache: Saves time when one process simulates many sites.

    Example:
        >>> import numpy as np
        >>> from fedsim import secagg
        >>> design = secagg.design_graph(cohort_size=3, threshold=2)
        >>> server = secagg.Server(context=b"round 1", cohort=[0, 1, 2], threshold=2, design=design)
        >>> clients = {site: secagg.Client(site=site) for site in range(3)}
        >>> words_of = lambda site: secagg.encode(np.array([site + 0.5]), cohort_size=3)
        >>> total = secagg.LocalRound(server, clients, words_of).finish(dropouts={1: "input"})
        >>> secagg.decode(total).tolist()
        [3.0]
    """

    server: Server
    clients: Mapping[int, Client]
    words_of: Callable[[int], Words]
    pair_cache: PairCache | None = None

    def exchange(self, site: int, request: bytes) -> None:
        """Carries one request to its site, and the reply back.

        Args:
            site: The site's number.
            request: The server's request to this site.
        """
        client = self.clients[site]
        if self.server.stage == "input":
            self.server.receive(site, b"", client.mask(request, self.words_of(site)))
        else:
            self.server.receive(site, client.respond(request, pair_cache=self.pair_cache))

    def step(self, *, silent: Collection[int] = ()) -> None:
        """Runs the rest of this stage.

        Args:
            silent: Sites that do not answer. They drop out, as do those that refuse.
        """
        for site, request in self.server.requests().items():
            if site not in silent:
                with suppress(ProtocolError):
                    self.exchange(site, request)
        self.server.advance()

    def finish(self, *, dropouts: Mapping[int, Stage] | None = None) -> Words:
        """Runs the remaining stages, or raises RoundAborted.

        Args:
            dropouts: By site, the first stage that it leaves unanswered.

        Returns:
            The survivors' sum, for `decode`.
        """
        while stage := self.server.stage:
            self.step(silent={site for site, at in (dropouts or {}).items() if at == stage})
        return self.server.total()
