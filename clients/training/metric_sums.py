"""Held-out means as one sum over examples, to be noised, masked and then read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsim.data.encoding import Encoder
from fedsim.data.row_losses import row_losses
from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import STEPS_PER_UNIT, bounded_steps
from fedsim.plan.plan import Plan

METRIC_BOUNDS, LOSS_BOUNDS = (0.0, 1.0), (0.0, 10.0)
MOST_LOSS = 4.0  # that a table's row counts for: in nats, or in squared deviations of the target
_Z95 = 1.96
_LEAST_CLIPPED = 0.01


@dataclass(frozen=True)
class MetricSums:
    """For each of a Dataset's metrics, an example splits one count between the two `bounds`.

    A value beyond them counts in a cell for that side, and one that is not finite nowhere. So the
    sum gives each mean, its own count of examples, and whether the bounds were too narrow.
    """

    bounds: Mapping[str, tuple[float, float]]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """In the order of `Scorer.values`."""
        training = plan.scenario.training
        usual = dict.fromkeys(training.metrics or ["accuracy"], METRIC_BOUNDS)
        return cls(usual | {"loss": LOSS_BOUNDS} | (training.metric_bounds or {}))

    @property
    def size(self) -> int:
        return 4 * len(self.bounds)

    def steps(self, values: Floats) -> NDArray[np.int64]:
        """The exact sum of [examples, metrics]. One example moves it by a length of at most 1."""
        lows, highs = np.array([*self.bounds.values()]).T
        with np.errstate(all="ignore"):  # a warning would tell of a private value
            places = np.where(np.isfinite(values), (values - lows) / (highs - lows), np.nan)
        inside = np.where((places >= 0) & (places <= 1), places, np.nan)
        cells = np.nan_to_num(np.stack([1 - inside, places < 0, inside, places > 1], axis=2))
        vectors = cells.reshape(len(values), self.size) / math.sqrt(len(self.bounds))
        return bounded_steps(vectors, np.ones(len(vectors)), outer=False)

    def read(
        self, total: Floats, *, deviation: float
    ) -> tuple[dict[str, float], dict[str, float], tuple[str, ...]]:
        """The clipped means, their 95% margins from the noise, and the names that were clipped.

        A metric whose count does not stand out of the noise has no mean.
        """
        means, margins, clipped = {}, {}, []
        for (name, (low, high)), cells in zip(
            self.bounds.items(), total.reshape(-1, 4), strict=True
        ):
            if (count := float(cells.sum())) <= 6 * deviation:
                continue
            place = float(np.clip(cells[2:].sum() / count, 0, 1))
            means[name] = low + (high - low) * place
            spread = math.sqrt(2) * math.hypot(place, 1 - place) * deviation / count
            margins[name] = _Z95 * (high - low) * spread
            if cells[1::2].sum() > max(5 * deviation, _LEAST_CLIPPED * count):
                clipped.append(name)
        return means, margins, tuple(clipped)


@dataclass(frozen=True)
class LossSum:
    """A table's row splits its one count between its loss and the rest, which counts the rows."""

    encoder: Encoder

    def steps(self, predictions: NDArray[Any], targets: NDArray[Any]) -> NDArray[np.int64]:
        with np.errstate(all="ignore"):  # a warning would tell of a private value
            places = np.nan_to_num(row_losses(predictions, targets) / self._most, nan=1).clip(0, 1)
        lost = np.rint(places * STEPS_PER_UNIT).astype(np.int64).sum()
        return np.array([lost, len(places) * STEPS_PER_UNIT - lost])

    def read(self, total: Floats, *, deviation: float) -> tuple[float, float]:
        """The mean loss, and its 95% margin from the noise."""
        count = max(float(total.sum()), 1)
        place = float(np.clip(total[0] / count, 0, 1))
        spread = math.hypot(place, 1 - place) * deviation / count
        return self._most * place, _Z95 * self._most * spread

    @property
    def _most(self) -> float:
        return MOST_LOSS * self.encoder.target.deviation**2
