"""A host's rows as a model sees them: encoded once, then cut into each site's shard."""

from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fedsim.calibrated.basis import Basis
from fedsim.clients.messages import arrays_of
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.sgd import DatasetShard, Shard
from fedsim.plan.plan import Plan

FARTHEST_TARGET = 1000.0  # deviations: calibrated training keeps the long tail, and so the mean


def span_of(rows: Rows, site: int) -> slice:
    start, stop = np.searchsorted(rows.sites, (site, site + 1))
    return slice(start, stop)


class SiteExamples(Protocol):
    """All that training asks of a host's examples, whether arrays or a Dataset."""

    def shard(self, site: int) -> Shard | DatasetShard: ...


class Examples:
    """In the encoder's units, until a request names another basis."""

    _features: NDArray[Any]
    _targets: NDArray[Any]
    _shards: dict[int, Shard]

    def __init__(self, plan: Plan, rows: Rows, encoder: Encoder) -> None:
        self._plan, self._rows, self._encoder = plan, rows, encoder
        self._by_person = plan.scenario.privacy.unit == "person"
        self._named: ArrayRecord | None = None
        self.loss_scale = 1.0
        self._encode()

    def use(self, named: object) -> None:
        """Puts the rows into the basis that a request's record holds, or into none."""
        named = named if isinstance(named, ArrayRecord) else None
        if named is self._named or named == self._named:
            return
        basis = None
        if named is not None:
            basis = Basis.from_arrays(arrays_of(named), features=self._features.shape[1])
        if self._named is not None:
            self._encode()
        self._named, self.loss_scale = named, basis.loss_scale if basis else 1.0
        if basis:
            if not self._encoder.columns:  # an array's features are the caller's own
                self._features, self._shards = self._features.copy(), {}
            # Site by site, so that no rounding depends on who shares the host.
            for site in np.unique(self._rows.sites).tolist():
                span = span_of(self._rows, site)
                basis.apply(self._features[span], self._targets[span])

    def _encode(self) -> None:
        plan, rows, encoder = self._plan, self._rows, self._encoder
        classes = len(encoder.layout.classes)
        self._features = encoder.features(rows.features)
        self._targets = np.array(encoder.targets(rows.targets))
        if plan.method and plan.method.amount:
            self._targets[:] = encoder.target.apply(rows.targets, limit=FARTHEST_TARGET)
        self._shards = {}
        for poison in plan.scenario.faults.poison:
            if poison.flip_labels:
                span = span_of(rows, plan.metadata.names.index(poison.site))
                self._targets[span] = max(classes - 1, 0) - self._targets[span]

    def shard(self, site: int) -> Shard:
        if site not in self._shards:
            span, units = span_of(self._rows, site), None
            if self._by_person and self._rows.persons is not None:
                units = np.cumsum(np.diff(self._rows.persons[span], prepend=-1) != 0) - 1
            self._shards[site] = Shard(self._features[span], self._targets[span], units)
        return self._shards[site]
