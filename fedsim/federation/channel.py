"""The coordinator's line to the sites: one cohort at a time, masked, and with every message
labelled by its round."""

from collections.abc import Callable, Sequence

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedsim.clients.messages import ENCODER, TRAIN
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import InputError
from fedsim.federation.secure_grid import SecureGrid
from fedsim.federation.summed_grid import SummedGrid
from fedsim.federation.watched_grid import WatchedGrid
from fedsim.plan.aggregation import Aggregation

MakeSecureGrid = Callable[[Grid, Aggregation], SecureGrid]


class Channel(WrappedGrid):
    """The Grid that a strategy sees. It shows only the cohort that `open` was last given.

    With `hosts_may_sum`, nothing below it needs each site's own reply.
    """

    def __init__(
        self,
        inner: Grid,
        aggregation: Aggregation,
        *,
        names: Sequence[str],
        timeout: float | None = None,
        secure: MakeSecureGrid = SecureGrid,
        hosts_may_sum: bool = False,
    ) -> None:
        self.watch = WatchedGrid(inner, names)
        self.masking = secure(self.watch, aggregation) if aggregation.masked else None
        super().__init__(self.masking or self.watch)
        self.aggregation = aggregation
        self.encoder_json: str | None = None  # sent along, so that a restarted site has it too
        self._timeout = timeout
        self._summed = SummedGrid(self.watch) if hosts_may_sum and not aggregation.masked else None
        self.open(0, ())

    def open(self, number: int, cohort: Sequence[int], *, mean_only: bool = False) -> None:
        """With `mean_only`, a round of training may come back as one reply, masked or not."""
        self._number, self._cohort = number, cohort
        self._route = self._summed if self._summed and mean_only else self.inner
        self.watch.reset()

    def get_node_ids(self) -> Sequence[int]:
        return self._cohort

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        asked = {message.metadata.dst_node_id for message in messages}
        if len(asked) < len(messages) or not asked <= set(self._cohort):
            raise InputError("A strategy may send one message to each site of the round's cohort.")
        encoder = ConfigRecord({"json": self.encoder_json or ""})
        for message in messages:
            message.metadata.group_id = str(self._number)
            if self.encoder_json:
                message.content[ENCODER] = encoder
        in_order = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        trains = all(message.metadata.message_type == TRAIN for message in messages)
        route = self._route if trains else self.inner
        replies = route.send_and_receive(in_order, timeout=timeout or self._timeout)
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    def why_empty(self, replies: Sequence[Message]) -> str:
        """Why these replies hold no update."""
        reasons = [str(reply.error.reason) for reply in replies[:1] if reply.has_error()]
        first = [self.watch.first_error] if self.watch.first_error else []
        return " ".join([*reasons, *first] if self.aggregation.masked else first) or (
            "No update arrived."
        )
