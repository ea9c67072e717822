"""Secure aggregation in two exchanges a round, where the protocol has four stages.

Keys and shares do not depend on the model, so the next round's ride on this round's input and
unmask messages. Each round still has fresh secrets.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.clients.messages import TRAIN, number_of, payload_bytes
from fedsim.engines.grid import WrappedGrid
from fedsim.federation.secure_grid import MaskedRound, SecureGrid
from fedsim.federation.watched_grid import WatchedGrid
from fedsim.plan.plan import Plan
from fedsim.secagg import RoundAborted

SET_UP = ("keys", "shares")


class LookaheadGrid(SecureGrid):
    """Sets up one sum, if it is told of it, during the one before."""

    _ahead: tuple[MaskedRound, Sequence[Message]] | None = None

    @abstractmethod
    def carrying(self, messages: Sequence[Message]) -> AbstractContextManager[list[Message]]:
        """These ride along with the exchange within, and their replies fill the list."""

    def look_ahead(self, purpose: str, number: int, sites: Sequence[int]) -> None:
        addressed = [Message(RecordDict(), site, purpose, group_id=str(number)) for site in sites]
        self._ahead = self.new_round(addressed), addressed

    def take_ahead(self, messages: Sequence[Message]) -> MaskedRound | None:
        """The round for these messages, if it has been set up. Any other is given up."""
        ahead, self._ahead = self._ahead, None
        is_ready = ahead and ahead[0].server.stage == "input" and _key(ahead[1]) == _key(messages)
        return ahead[0] if ahead and is_ready else None

    def forward(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        if self._ahead is None or self._ahead[0].server.stage not in SET_UP:
            return super().forward(messages, timeout)
        masked, addressed = self._ahead
        with self.carrying(masked.requests(addressed)) as carried:
            replies = super().forward(messages, timeout)
        masked.receive(carried)
        with suppress(RoundAborted):  # it will be set up afresh
            masked.server.advance()
        return replies


def _key(messages: Sequence[Message]) -> list[tuple[str, str, int]]:
    addresses = (message.metadata for message in messages)
    return sorted((each.message_type, each.group_id, each.dst_node_id) for each in addresses)


class CarryingGrid(WrappedGrid):
    """An engine's Grid, whose next exchange also takes any `extra` messages, of another round."""

    def __init__(self, inner: Grid) -> None:
        super().__init__(inner)
        self.extra: Sequence[Message] = ()
        self.extra_replies: list[Message] = []

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        extra, self.extra, own = self.extra, (), messages[0].metadata.group_id
        if not extra:
            return self.forward(messages, timeout)
        replies = self.forward([*messages, *extra], timeout)
        self.extra_replies += [each for each in replies if each.metadata.group_id != own]
        return [each for each in replies if each.metadata.group_id == own]


class OverlappedRounds(LookaheadGrid):
    """For a simulation with no faults. `inner` must be a WatchedGrid that leads to `engine`."""

    def __init__(self, inner: Grid, engine: CarryingGrid, plan: Plan) -> None:
        assert isinstance(inner, WatchedGrid)
        super().__init__(inner, plan.aggregation)
        self._watch, self._engine, self._plan, self._bytes = inner, engine, plan, 0

    def begin(self, messages: Sequence[Message], timeout: float | None) -> MaskedRound:
        masked, plan, number = self.take_ahead(messages), self._plan, number_of(messages[0])
        if masked and len(masked.server.requests()) == len(messages):
            self._watch.bytes += self._bytes
        else:  # a worker that was lost meanwhile is back for this round
            masked = self.new_round(messages)
            while masked.server.stage in SET_UP:
                self.run_stage(masked, messages, timeout)
        self._bytes, trains = 0, messages[0].metadata.message_type == TRAIN
        # A strategy that asks fewer than its cohort cannot be foreseen.
        if trains and number < plan.rounds and len(messages) == len(plan.cohorts.eligible(number)):
            self.look_ahead(TRAIN, number + 1, plan.cohorts.eligible(number + 1))
        return masked

    @contextmanager
    def carrying(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        replies: list[Message] = []
        self._engine.extra, self._engine.extra_replies = messages, replies
        yield replies
        passed = (each for each in (*messages, *replies) if not each.has_error())
        self._bytes += sum(payload_bytes(each.content) for each in passed)
