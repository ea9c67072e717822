"""The Grid that an app's ServerApp is given, plain or masked."""

import sys
import threading
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence

from flwr.app import Error, Message, MessageType
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.server import History
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedsim.clients.messages import WEIGHT, Failure
from fedsim.engines.flower_internals import set_message_id
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import InputError
from fedsim.federation.secure_grid import SecureGrid
from fedsim.strategies.mean import senders_of
from fedsim.workflows.flower.callers import Caller, awaited_nodes
from fedsim.workflows.flower.legacy import from_summable
from fedsim.workflows.flower.nodes import FIRST_NODE


class AppGrid(WrappedGrid):
    """Gives replies in the order of their nodes, so that sums repeat, and counts the failures."""

    def __init__(self, engine: Grid) -> None:
        super().__init__(_Relay(engine))
        self.result: Result | History | None = None
        self.failures: Counter[str] = Counter()
        self._answered: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._nodes = frozenset(engine.get_node_ids())
        self._lock = threading.Lock()  # a legacy Server sends from several threads

    def get_node_ids(self) -> Iterable[int]:
        if (awaited := awaited_nodes(sys._getframe())) > len(self._nodes):
            raise InputError(
                f"The app's strategy would wait for ever for {awaited} nodes, since there are "
                f"{len(self._nodes)}. Give it at least {awaited} sites."
            )
        return super().get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        caller = Caller.at(sys._getframe(1))
        batch = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        for message in batch:
            if message.metadata.dst_node_id not in self._nodes:
                raise InputError(
                    f"The ServerApp wrote to node {message.metadata.dst_node_id}, which "
                    "grid.get_node_ids() does not list."
                )
            if not message.metadata.message_id:
                set_message_id(message, uuid.uuid4().hex)
        with self._lock:
            self.result = caller.result or self.result
            replies = self.exchange_for(caller, batch, timeout) if batch else []
            replies.sort(key=lambda reply: reply.metadata.src_node_id)
            for reply in replies:
                self._note(reply)
        return replies

    def exchange_for(
        self, caller: Caller, messages: Sequence[Message], timeout: float | None
    ) -> list[Message]:
        return self.exchange(messages, timeout)

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        return self.forward(messages, timeout)

    def _note(self, reply: Message) -> None:
        kind, site = reply.metadata.message_type, reply.metadata.src_node_id - FIRST_NODE
        if reply.has_error():
            self.failures[kind] += 1
            self._reasons.setdefault(kind, f"At site {site}: {reply.error.reason}")
        else:
            self._answered.add(kind)

    def unanswered(self) -> str:
        """A sentence on a kind of message that only ever failed, which Flower lets pass, or "".

        Evaluation apart, since many apps that work leave it out.
        """
        for kind, reason in self._reasons.items():
            if kind not in self._answered and not (kind == MessageType.EVALUATE and self._answered):
                return f"No {kind!r} message was ever answered. {reason}"
        return ""


class MaskedAppGrid(AppGrid):
    """Gives one reply, the weighted mean, and an error for each site that is not in it."""

    def __init__(self, engine: Grid, *, vouched: bool) -> None:
        super().__init__(engine)
        self._vouched = vouched

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        raise InputError(
            "The ServerApp pushes messages, to pull each site's own reply. Run it unmasked."
        )

    def exchange_for(
        self, caller: Caller, messages: Sequence[Message], timeout: float | None
    ) -> list[Message]:
        caller.check_mean_is_enough(vouched=self._vouched)
        if caller.strategy:
            vars(caller.strategy)["needs_only_mean"] = True  # where `SecureGrid` finds it too
        kind = messages[0].metadata.message_type
        if kind == MessageTypeLegacy.GET_PARAMETERS and caller.strategy:
            return self.forward(messages, timeout)
        if len(messages) < 2:
            raise InputError(
                f"The app sends {kind!r} to one site alone, whose reply no sum can hide. Have its "
                "strategy sample at least two, or run it unmasked."
            )
        weight_key = getattr(caller.strategy, "weighted_by_key", WEIGHT)
        relay = _ErrorKeeper(self.inner)
        outcome = SecureGrid(relay, weight_key=weight_key).exchange(messages, timeout)
        for node, error in sorted(relay.errors.items()):
            if (
                error.code == Failure.DIVERGED
            ):  # leaving it out would give another mean than Flower's
                raise InputError(
                    f"Site {node - FIRST_NODE}'s reply cannot be masked. {error.reason}"
                )
        means = [reply for reply in outcome if not reply.has_error()]
        counted = {node for mean in means for node in senders_of(mean)}
        for mean in means:
            mean.content = from_summable(mean.content)
        why = "It is unlike the others' replies." if means else "No site has any examples."
        rest = next((r.error for r in outcome if r.has_error()), Error(ErrorCode.UNKNOWN, why))
        left_out = [each for each in messages if each.metadata.dst_node_id not in counted]
        return means + [
            Message(relay.errors.get(each.metadata.dst_node_id, rest), reply_to=each)
            for each in left_out
        ]


class _Relay(WrappedGrid):
    """Shows what the sites have printed in other processes."""

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        replies = self.forward(messages, timeout)
        for name, text in self.inner.inspect(None):  # type: ignore[attr-defined]
            getattr(sys, name).write(text)
        return replies


class _ErrorKeeper(WrappedGrid):
    """Notes why each site fell out of a masked sum."""

    def __init__(self, inner: Grid) -> None:
        super().__init__(inner)
        self.errors: dict[int, Error] = {}

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        replies = self.forward(messages, timeout)
        self.errors |= {r.metadata.src_node_id: r.error for r in replies if r.has_error()}
        return replies
