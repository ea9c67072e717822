"""The weighted mean of replies, whether they come one a site or as one masked sum."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from fedsim.clients.flattening import METRIC, Form, RunningSum, flatten, length_of, mean_reply
from fedsim.clients.messages import SURVIVORS, WEIGHT
from fedsim.errors import InputError, ProtocolError


@dataclass(frozen=True)
class Total:
    """A round's flattened replies, added up."""

    form: Form
    vector: NDArray[np.float64]
    sites: tuple[int, ...]

    @property
    def weight(self) -> float:
        return float(self.vector[0])

    @property
    def values(self) -> NDArray[np.float64]:
        """The weighted sum of every value."""
        return self.vector[1:]

    def metric(self, name: str) -> float:
        """The weighted mean of one number among the replies' metrics."""
        for place, part in enumerate(self.form):
            if (part.key, part.dtype, part.shape) == (name, METRIC, ()):
                return float(self.vector[length_of(self.form[:place])]) / self.weight
        raise ProtocolError(f"The sites' replies lack {name!r}.")

    def mean(self, weight_key: str = WEIGHT) -> RecordDict:
        return mean_reply(self.form, self.vector, weight_key=weight_key)


def total_of(replies: Iterable[Message], *, weight_key: str = WEIGHT) -> Total | None:
    """None if no reply has any weight. A malformed or non-finite reply raises ProtocolError."""
    total = RunningSum()
    for reply in replies:
        if reply.has_error():
            continue
        site = reply.metadata.src_node_id
        try:
            form, vector = flatten(reply.content, weight_key=weight_key)
        except InputError as error:
            raise ProtocolError(f"Site {site}: {error}") from None
        if not np.isfinite(vector.sum()):
            raise ProtocolError(f"Site {site}'s reply holds a value that is not finite.")
        total.add(form, vector, senders_of(reply))
    if total.form is None or not total.vector[0] > 0:
        return None
    return Total(total.form, total.vector, tuple(total.sites))


def senders_of(reply: Message) -> list[int]:
    """The sites whose updates a reply holds: its sender, or all those of a sum."""
    if reply.has_error():
        return []
    if SURVIVORS not in reply.content:
        return [reply.metadata.src_node_id]
    nodes = reply.content[SURVIVORS]["nodes"]
    assert isinstance(nodes, bytes)
    survivors: list[int] = np.frombuffer(nodes, np.uint64).tolist()
    return survivors
