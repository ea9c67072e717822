"""A site's exact answer to a `RowSum`, before its noise."""

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.calibrated.row_sums import RowSum, Seen
from fedsim.clients import messages as wire
from fedsim.clients.examples import Examples
from fedsim.data.encoding import Encoder
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Shard, get_weights, set_weights
from fedsim.errors import ProtocolError
from fedsim.models import outputs_of
from fedsim.plan.learner import module_of
from fedsim.plan.plan import Plan

_VALUES_A_BLOCK = 1 << 20


class RowSums:
    """Raises ProtocolError, before any row is read, if the request does not fit the model."""

    def __init__(self, plan: Plan, encoder: Encoder, examples: Examples, request: Message) -> None:
        self._examples, self._bounded = examples, plan.noised
        self._query: RowSum = wire.row_sum_of(request)
        self._classes, self._module = len(encoder.layout.classes), None
        if wire.ARRAYS in request.content:
            self._module = module_of(plan, encoder)
            size = get_weights(self._module).size
            set_weights(self._module, wire.vector_of(request, wire.ARRAYS, size=size))
        examples.use(request.content.get(wire.BASIS))
        blank = Seen(np.zeros((1, *encoder.input_shape), "f"), *np.zeros((2, 1, encoder.outputs)))
        try:
            fits = self._query.steps(blank, np.ones(1), bounded=True).size == self._query.size
        except (LookupError, ValueError, TypeError):
            fits = False
        if not fits:
            raise ProtocolError("The request's sum does not fit the model.")

    def steps(self, site: int, stream: SecretStream) -> NDArray[np.int64]:
        shard, query = self._examples.shard(site), self._query
        sizes = np.diff(shard.unit_starts)
        shares, rows = np.repeat(1 / sizes, sizes), np.arange(len(shard.features))
        if query.sampling_rate < 1:  # only to save time: the sum is booked as if it had every row
            rows = rows[stream.uniform(len(rows)) < query.sampling_rate]
        total = np.zeros(query.size, np.int64)
        step = _VALUES_A_BLOCK // max(shard.features.shape[1], query.width) + 1
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            part = block if query.sampling_rate == 1 else rows[block]
            total += query.steps(self._seen(shard, part), shares[part], bounded=self._bounded)
        return total

    def _seen(self, shard: Shard, part: slice | NDArray[np.int64]) -> Seen:
        # With few outputs, arithmetic is many times faster when each one's values are adjacent.
        features, labels = shard.features[part], shard.targets[None, part]
        targets = labels == np.arange(self._classes)[:, None] if self._classes else labels
        scores = np.zeros(targets.shape[::-1], "f", order="F")
        if self._module is not None:
            scores = outputs_of(self._module, features, classes=self._classes)
        return Seen(features, targets.T.astype(float), np.asfortranarray(scores, float))
