"""Held-out scores as one sum over rows, so that they can be noised, masked and then read."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.plan.plan import Plan

# A regression's targets and errors are capped at this many of the encoder's deviations.
CAP = 3.0
# A regression's count of rows needs little of each row's length, being far above the other sums.
_COUNT = 0.25
_LENGTH = math.sqrt(3 + _COUNT**2)
_Z = NormalDist().inv_cdf(0.975)

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scorecard:
    """Each row adds a vector of length at most 1.

    With two classes it counts in one of `bins` bins of predicted probability for its class; with
    more, as right or wrong. For regression it adds its squared error, target and squared target,
    and counts itself. Scores are read from the noised sum alone, never from an exact count.
    """

    classes: int
    bins: int

    @classmethod
    def of(cls, plan: Plan) -> "Scorecard":
        sites = [site for site in plan.sites if site.held_out_rows]
        noise = max((site.costs.score.noise_multiplier for site in sites), default=0.0)
        noise *= plan.exposure.sensitivity * plan.aggregation.noise_factor(max(2, len(sites)))
        rows = sum(site.held_out_rows for site in sites)
        # More bins rank better, but each adds noise of its own.
        pairs = math.sqrt(rows / noise) / 2 if noise else math.inf
        return cls(len(plan.census.layout.classes), 2 * int(min(32, max(1, pairs))))

    @property
    def size(self) -> int:
        """The length of the sum."""
        return {0: 4, 2: 2 * self.bins}.get(self.classes, 2)

    @property
    def edges(self) -> Floats:
        """From 0 to 1, through one half, and closer near the ends, where rare outcomes lie."""
        edges: Floats = np.sin(np.linspace(0, np.pi / 2, self.bins + 1)) ** 2
        return edges.round(12)

    def steps(self, predictions: NDArray[Any], targets: NDArray[Any]) -> NDArray[np.int64]:
        """One site's exact sum. A regression's values are in the encoder's deviations."""
        predictions = np.nan_to_num(predictions)
        if not self.classes:
            errors, values = (
                each.clip(-CAP, CAP) / CAP for each in (predictions - targets, targets)
            )
            terms = np.stack([errors**2, values, values**2, np.full(len(values), _COUNT)]) / _LENGTH
            totals: NDArray[np.int64] = (terms * STEPS_PER_UNIT).astype(np.int64).sum(axis=1)
            return totals
        if self.classes > 2:
            cells = predictions.argmax(axis=1) == targets
        else:
            cells = targets * self.bins + np.searchsorted(self.edges[1:-1], predictions[:, 1])
        return np.bincount(cells, minlength=self.size) * STEPS_PER_UNIT

    def metrics(self, total: Floats, *, target_deviation: float) -> dict[str, float]:
        """The scores that this noised sum defines."""
        found = self._unclipped(total, target_deviation)
        limits = {"r2": (-math.inf, 1.0), "rmse": (0.0, math.inf)}
        return {
            name: float(np.clip(score, *limits.get(name, (0.0, 1.0))))
            for name, score in found.items()
        }

    def margins(
        self, total: Floats, *, deviation: float, target_deviation: float
    ) -> dict[str, float]:
        """95% half-widths from the noise alone, by drawing it again around the noised sums."""
        redrawn = total + deviation * np.random.default_rng(0).standard_normal((200, total.size))
        draws = [self._unclipped(each, target_deviation) for each in redrawn]
        names = {name for draw in draws for name in draw}
        return {
            name: _Z * float(np.std([draw[name] for draw in draws if name in draw]))
            for name in sorted(names)
        }

    def _unclipped(self, total: Floats, target_deviation: float) -> dict[str, float]:
        """Clipping a score to its range would hide how far the noise moves it."""
        rows = total.sum() if self.classes else total[-1] / _COUNT
        if rows <= 0:
            return {}
        if not self.classes:
            error, mean, square = total[:-1] / rows
            variance = square - mean**2
            explained = {"r2": 1 - error / variance} if variance > 0 else {}
            root = math.copysign(math.sqrt(abs(error)), error)
            return {"rmse": root * CAP * target_deviation, **explained}
        if self.classes > 2:
            return {"accuracy": total[1] / rows}
        negatives, positives = total.reshape(2, self.bins)
        right = negatives[: self.bins // 2].sum() + positives[self.bins // 2 :].sum()
        scores = {"accuracy": right / rows, "mean_observed": positives.sum() / rows}
        if min(negatives.sum(), positives.sum()) > 0:
            pairs = positives @ (negatives.cumsum() - negatives / 2)
            scores["auc"] = pairs / negatives.sum() / positives.sum()
        return scores
