"""The server half of a federated algorithm, as a Flower strategy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients.messages import COUNTED_ROUND, pack, sent_key, unpack
from fedsim.clients.training.algorithm import ClientAlgorithm
from fedsim.errors import InputError, ProtocolError
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.mean import Total

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class ServerRound:
    """One round's replies, as the server's half sees them.

    Args:
        number: The round, from 1.
        weights: The global model that the round started from.
        mean: The weighted mean of the models of the sites that counted.
        sent: The weighted mean of each of the client half's `sends`.
        weight: Those sites' total weight.
        reported: The weighted mean of each of the client half's `reports`.
    """

    number: int
    weights: Vector
    mean: Vector
    sent: Mapping[str, Vector]
    weight: float
    reported: Mapping[str, float] = field(default_factory=dict)


class ServerAlgorithm(FedAvg):
    """The base of server halves. It needs only means, so it runs under masking.

    A subclass names its `client` half, and in `server_state` the attributes that a checkpoint must
    keep. A request holds each of the client's `vectors` as a record, and a reply each of its
    `sends` as NAME/ARRAY beside the model's ARRAY.

    Args:
        client: The client half, in place of the class's own.
        **options: Those of Flower's FedAvg.

    Example:
        >>> from fedsim.strategies import ServerAlgorithm
        >>> class Cautious(ServerAlgorithm):
        ...     def combine(self, replies):
        ...         return (replies.weights + replies.mean) / 2
    """

    client: type[ClientAlgorithm] = ClientAlgorithm
    server_state: ClassVar[tuple[str, ...]] = ("counted",)

    def __init__(self, *, client: type[ClientAlgorithm] | None = None, **options: object) -> None:
        super().__init__(**options)
        if client:
            self.client = client
        self.counted: dict[int, int] = {}  # each site's last round whose update is in the model

    def broadcast(self, number: int) -> Mapping[str, float | Vector]:
        """Called before a round.

        Args:
            number: The round, from 1.

        Returns:
            A value for each of the client's `numbers` and `vectors`. One number fills a vector.
        """
        return {}

    def combine(self, replies: ServerRound) -> Vector:
        """Called after a round in which some site counted.

        Args:
            replies: The means of what the sites sent.

        Returns:
            The next global model. By default, the mean of the sites' models.
        """
        return replies.mean

    @property
    def _client_keeps_state(self) -> bool:
        return bool(self.client.state or self.client.local_layers)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        client, given, self._arrays = self.client, self.broadcast(server_round), arrays
        if {*given} != {*client.numbers, *client.vectors}:
            raise InputError(
                f"{type(self).__name__}.broadcast gives {sorted(given)}, but {client.__name__} "
                f"declares {sorted({*client.numbers, *client.vectors})}."
            )
        config.update({name: float(given[name]) for name in client.numbers})
        records = {name: _shaped(given[name], arrays, "float32") for name in client.vectors}
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message in messages if records or self._client_keeps_state else ():
            own = config
            if self._client_keeps_state:
                counted = self.counted.get(message.metadata.dst_node_id, 0)
                own = ConfigRecord({**config, COUNTED_ROUND: counted})
            message.content = RecordDict(
                {self.arrayrecord_key: arrays, **records, self.configrecord_key: own}
            )
        return messages

    def next_model(self, server_round: int, mean: ArrayRecord, total: Total) -> ArrayRecord:
        model = [name for name in mean if name.partition("/")[0] not in self.client.sends]
        keys = {name: [sent_key(name, each) for each in model] for name in self.client.sends}
        for key in {key for each in keys.values() for key in each} - {*mean}:
            raise ProtocolError(f"The sites' replies lack {key!r}.")
        sent = {name: _flat(mean, each) for name, each in keys.items()}
        if self._client_keeps_state:
            self.counted |= dict.fromkeys(total.sites, server_round)
        start = _flat(self._arrays, self._arrays)
        reported = {name: total.metric(name) for name in self.client.reports}
        weights = self.combine(
            ServerRound(server_round, start, _flat(mean, model), sent, total.weight, reported)
        )
        return _shaped(weights, ArrayRecord({name: mean[name] for name in model}))


def _flat(record: ArrayRecord, names: Iterable[str]) -> Vector:
    return np.concatenate([unpack(record[name]).ravel() for name in names], dtype=np.float64)


def _shaped(vector: float | Vector, like: ArrayRecord, dtype: str | None = None) -> ArrayRecord:
    """One number stands for a vector that is full of it."""
    ends = np.cumsum([np.prod(each.shape, dtype=int) for each in like.values()])
    if np.shape(vector) not in ((), (ends[-1],)):
        raise InputError(f"A server half gave {np.size(vector)} values, for {ends[-1]} weights.")
    parts = np.split(np.broadcast_to(vector, ends[-1]), ends[:-1])
    return pack(
        {
            name: part.reshape(each.shape).astype(dtype or each.dtype)
            for (name, each), part in zip(like.items(), parts, strict=True)
        }
    )
