"""A deployment's masked sums: each is set up during the one before, or else waited for."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.clients.messages import SCORE, number_of
from fedsim.deploy.coordinator.grid import SiteGrid
from fedsim.deploy.coordinator.sites import RETRY_SECONDS
from fedsim.deploy.sums import Contexts, following, form_of, sites_of, sum_name_of
from fedsim.errors import InputError, TrainingError
from fedsim.federation.lookahead import SET_UP, LookaheadGrid
from fedsim.federation.secure_grid import MaskedRound
from fedsim.federation.watched_grid import WatchedGrid
from fedsim.secagg import RoundAborted

logger = logging.getLogger(__name__)


class PipelinedGrid(LookaheadGrid):
    """`inner` must be a WatchedGrid that leads to `grid`.

    Setting a round up costs no privacy. So when too few sites are there it waits for them, rather
    than let the plan's rounds abort one after another.
    """

    def __init__(self, inner: Grid, grid: SiteGrid) -> None:
        assert isinstance(inner, WatchedGrid)
        federation = grid.sites.federation
        contexts = Contexts(federation, grid.proposal)

        def context(message: Message) -> bytes:
            return grid.transcript.context(sum_name_of(message), contexts.new(message))

        super().__init__(inner, grid.plan.aggregation, context=context, roster=federation.roster)
        self._watch, self._grid, self._plan = inner, grid, grid.plan

    def begin(self, messages: Sequence[Message], timeout: float | None) -> MaskedRound:
        masked = self.take_ahead(messages) or self._set_up(messages, timeout)
        masked.expect(form_of(self._plan, messages[0]))
        self._note_dropouts(masked)
        self._look_ahead(messages[0])
        return masked

    def run_stage(
        self, masked: MaskedRound, messages: Sequence[Message], timeout: float | None
    ) -> None:
        server = masked.server
        spare = len(server.requests()) - server.terms.threshold
        self._grid.insist(
            server.terms.threshold, spare=math.inf if server.stage in SET_UP else spare
        )
        super().run_stage(masked, messages, timeout)
        self._note_dropouts(masked)

    def carrying(self, messages: Sequence[Message]) -> AbstractContextManager[list[Message]]:
        return self._grid.carrying(messages)

    def _note_dropouts(self, masked: MaskedRound) -> None:
        """The watch saw neither the carried stages, nor which replies were malformed."""
        if masked.server.stage:
            self._watch.silent |= set(masked.server.terms.cohort) - masked.server.requests().keys()

    def _look_ahead(self, message: Message) -> None:
        upcoming = following(self._plan, message.metadata.message_type, number_of(message))
        if upcoming is None:
            return
        with suppress(InputError):  # too few sites have held-out rows
            self.look_ahead(*upcoming, sites_of(self._plan, *upcoming))

    def _set_up(self, messages: Sequence[Message], timeout: float | None) -> MaskedRound:
        sites, started, announced = self._grid.sites, time.monotonic(), False
        while True:
            self._watch.reset()
            replaying = self._grid.transcript.can_replay(name := sum_name_of(messages[0]))
            if not replaying and self._grid.was_asked(messages[0]):
                raise RoundAborted(
                    "It was under way when the coordinator stopped, and stays charged."
                )
            masked = self.new_round(messages)
            try:
                while masked.server.stage in SET_UP:
                    self.run_stage(masked, messages, timeout)
                return masked
            except RoundAborted as error:
                if self._grid.mishap_in == name:
                    raise
                if replaying:
                    continue
                missing = sites.listing(self._watch.silent)
                problem = f"{error} Missing: {missing}. {self._watch.first_error}".strip()
                if self._grid.everyone_replied or time.monotonic() - started > sites.patience:
                    if messages[0].metadata.message_type == SCORE:
                        raise  # the model is worth having without its score
                    raise TrainingError(
                        f"The run cannot go on. {problem} Once they are back, pass --resume."
                    ) from None
            if not announced:
                logger.warning("%s Waiting for up to %g s.", problem, sites.patience)
                announced = True
            time.sleep(RETRY_SECONDS)
