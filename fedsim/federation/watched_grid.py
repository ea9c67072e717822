"""Watches the wire: how many bytes pass, which sites fall silent, and which report a fault."""

from collections.abc import Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.clients.flattening import bytes_of, read_partial_sum
from fedsim.clients.messages import SUMMED, Failure, payload_bytes
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import TrainingError
from fedsim.strategies.mean import senders_of


class DivergedError(TrainingError):
    """The model stopped being usable numbers."""


class WatchedGrid(WrappedGrid):
    """Raises TrainingError when a site's code fails, since it would fail in every round."""

    def __init__(self, inner: Grid, names: Sequence[str]) -> None:
        super().__init__(inner)
        self._names = names
        self.reset()

    def reset(self) -> None:
        self.bytes = 0
        self.silent: set[int] = set()
        self.first_error = ""

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        sizes = {id(message.content): message.content for message in messages}
        sized = {key: payload_bytes(content) for key, content in sizes.items()}
        self.bytes += sum(sized[id(message.content)] for message in messages)
        replies, is_summed = self.forward(messages, timeout), SUMMED in messages[0].content
        silent = {message.metadata.dst_node_id for message in messages}
        for reply in replies:
            site = reply.metadata.src_node_id
            if not reply.has_error() and is_summed:  # counted as if each had replied
                form, sites = read_partial_sum(reply)[0], senders_of(reply)
                self.bytes += len(sites) * bytes_of(form)
                silent -= {*sites}
            elif not reply.has_error():
                self.bytes += payload_bytes(reply.content)
                silent.discard(site)
            elif reply.error.code == Failure.CRASHED:
                raise TrainingError(f"Site {self._names[site]!r} failed:\n{reply.error.reason}")
            elif reply.error.code == Failure.DIVERGED:
                raise DivergedError(f"site {self._names[site]!r} has no usable update")
            else:
                self.first_error = self.first_error or f"{self._names[site]}: {reply.error.reason}"
        self.silent |= silent
        return replies
