"""Held-out scores as one sum over rows, so that they can be noised, masked and then read."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.baseline import INTERVALS
from fedsim.data.follow_up import expected_and_seen
from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import in_steps

# A regression's targets and errors are capped at this many of the encoder's deviations, and a
# survival model's follow-up at this cumulative hazard.
CAP = 3.0
# A regression's count of rows needs little of each row's length, being far above the other sums.
_COUNT = 0.25
_LENGTH = math.sqrt(3 + _COUNT**2)
# Of each row's length: what its cells get, and what its prediction less its outcome does.
CELL, _GAP = 0.9, 0.435
_NORMAL = NormalDist()
_LEAST_BINS_FOR_A_SLOPE = 4

Array = NDArray[Any]


@dataclass(frozen=True)
class Scorecard:
    """Each row adds a vector of length at most 1: some cells, and its prediction's signed error.

    Scores are read from the noised sum alone, never from an exact count. `scorecard_for` gives the
    kind that suits a task. With more than two classes, a row counts as wrong or right.
    """

    encoder: Encoder
    bins: int
    threshold: float = 0.5

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the cells."""
        return (2,)

    @property
    def size(self) -> int:
        """The length of the sum."""
        return math.prod(self.shape) + 1

    def steps(self, predictions: Array, targets: Array) -> NDArray[np.int64]:
        """The exact sum of these rows, from `Encoder.predictions` and the rows' own targets."""
        with np.errstate(all="ignore"):  # a warning would tell of a private value
            cells, gaps = self._terms(np.nan_to_num(predictions), targets)
            gaps = np.nan_to_num(gaps).clip(-1, 1) * _GAP
            amounts = np.ones(len(gaps)) if cells.ndim == 1 else cells.T
            steps = in_steps(np.column_stack([amounts * CELL, gaps]))
        if cells.ndim > 1:
            return np.asarray(steps.sum(axis=0))
        sums = np.zeros(self.size, np.int64)
        np.add.at(sums, cells, steps[:, 0])
        sums[-1] += steps[:, 1].sum()
        return sums

    def counts(self, total: Floats) -> Floats:
        """The cells of a noised sum, in rows."""
        return total[:-1].reshape(self.shape) / CELL

    def rows(self, total: Floats) -> float:
        return float(self.counts(total).sum())

    def metrics(self, total: Floats, *, deviation: float = 0.0) -> dict[str, float]:
        """The scores that this sum defines, given the `deviation` of its noise."""
        found = self._unclipped(total, total, deviation)
        return {name: float(np.clip(score, *self._limits(name))) for name, score in found.items()}

    def margins(self, total: Floats, *, deviation: float) -> dict[str, float]:
        """95% half-widths from the noise alone, by drawing it again around the noised sums."""
        redrawn = total + deviation * np.random.default_rng(0).standard_normal((200, total.size))
        draws = [self._unclipped(each, total, deviation) for each in redrawn]
        return {
            name: _NORMAL.inv_cdf(0.975) * float(np.std([d[name] for d in draws if name in d]))
            for name in sorted({name for draw in draws for name in draw})
        }

    def _unclipped(self, total: Floats, first: Floats, deviation: float) -> dict[str, float]:
        """Clipping a score to its range would hide how far the noise moves it."""
        if (rows := self.rows(total)) <= 0:
            return {}
        return self._scores(self.counts(total) / rows, total[-1] / _GAP / rows)

    def _limits(self, name: str) -> tuple[float, float]:
        return (-math.inf, math.inf) if name in ("calibration_slope", "calibration_gap") else (0, 1)

    def _terms(self, predictions: Array, targets: Array) -> tuple[Array, Array]:
        """Each row's cell, or a column of values for it; and its error, from -1 to 1."""
        right = predictions.argmax(axis=1) == targets
        return right.astype(np.int64), predictions.max(axis=1) - right

    def _scores(self, shares: Floats, gap: float) -> dict[str, float]:
        return {"accuracy": shares[1], "calibration_gap": gap}


class BinaryScorecard(Scorecard):
    """A row counts in a bin of predicted probability, for its class."""

    @cached_property
    def edges(self) -> Floats:
        """From 0 to 1, through one half and the threshold, and closer near the ends."""
        edges = np.sin(np.linspace(0, np.pi / 2, self.bins + 1)) ** 2
        return np.union1d(edges.round(12), [self.threshold])

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, len(self.edges) - 1

    def _terms(self, predictions: Array, targets: Array) -> tuple[Array, Array]:
        bins = np.searchsorted(self.edges[1:-1], predictions[:, 1])
        return targets * self.shape[1] + bins, predictions[:, 1] - targets

    def _scores(self, shares: Floats, gap: float) -> dict[str, float]:
        (negatives, positives), lows = shares, self.edges[:-1]
        scores = {
            "accuracy": negatives[lows < 0.5].sum() + positives[lows >= 0.5].sum(),
            **_means(positives.sum(), gap),
        }
        for name, own in (("sensitivity", positives), ("false_positive_rate", negatives)):
            if own.sum() > 0:
                scores[name] = own[lows >= self.threshold].sum() / own.sum()
        if min(negatives.sum(), positives.sum()) > 0:
            pairs = positives @ (negatives.cumsum() - negatives / 2)
            scores["auc"] = pairs / negatives.sum() / positives.sum()
        return scores

    def _unclipped(self, total: Floats, first: Floats, deviation: float) -> dict[str, float]:
        """Adds the logistic slope over the bins that the `first` sum shows to hold rows."""
        scores = super()._unclipped(total, first, deviation)
        held = self.counts(first).sum(axis=0) > 5 * deviation
        if not scores or held.sum() < _LEAST_BINS_FOR_A_SLOPE:
            return scores
        middles, counts = (self.edges[:-1] + self.edges[1:])[held] / 2, self.counts(total)[:, held]
        design = np.stack([np.ones(len(middles)), np.log(middles / (1 - middles))])
        line, rows = np.array([0.0, 1.0]), counts.sum(axis=0).clip(1e-9)
        for _ in range(8):
            fitted = 1 / (1 + np.exp(-(line @ design).clip(-20, 20)))
            hessian = (design * rows * fitted * (1 - fitted)) @ design.T + 1e-6 * np.eye(2)
            step = np.linalg.solve(hessian, design @ (counts[1] - rows * fitted))
            line += step / max(1, np.abs(step).max())
        return scores | {"calibration_slope": line[1]}


class AmountScorecard(Scorecard):
    """A row adds its squared error, target and squared target, and counts itself."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (4,)

    def rows(self, total: Floats) -> float:
        return float(self.counts(total)[-1] * _LENGTH / _COUNT)

    def _limits(self, name: str) -> tuple[float, float]:
        return {"r2": (-math.inf, 1), "rmse": (0, math.inf)}.get(name, (-math.inf, math.inf))

    def _terms(self, predictions: Array, targets: Array) -> tuple[Array, Array]:
        scale, targets = self.encoder.target, self.encoder.targets(targets).astype(np.float64)
        errors = (predictions - scale.centre) / scale.deviation - targets
        errors, values = (np.nan_to_num(each).clip(-CAP, CAP) / CAP for each in (errors, targets))
        terms = np.stack([errors**2, values, values**2, np.full(len(values), _COUNT)])
        return terms / _LENGTH, errors

    def _scores(self, shares: Floats, gap: float) -> dict[str, float]:
        (error, mean, square), scale = shares[:-1] * _LENGTH, self.encoder.target
        variance, unit = square - mean**2, CAP * scale.deviation
        return {
            "rmse": math.copysign(math.sqrt(abs(error)), error) * unit,
            **({"r2": 1 - error / variance} if variance > 0 else {}),
            **_means(scale.centre + mean * unit, gap * unit),
        }


class SurvivalScorecard(Scorecard):
    """A row counts in a band of predicted risk, by the interval in which its follow-up ended.

    The last axis has the events in each interval, those censored in each, and those who outlast the
    horizon. The C-index compares rows in different intervals, and takes a band's risks as tied.
    """

    @cached_property
    def times(self) -> Floats:
        """Where the intervals end."""
        assert self.encoder.baseline is not None
        count = max(each for each in (2, 3, 4, 6, 12) if each <= max(2, self.bins // 5))
        return self.encoder.baseline.knots[INTERVALS // count - 1 :: INTERVALS // count]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.times) + 2, 2 * len(self.times) + 1

    def _limits(self, name: str) -> tuple[float, float]:
        return (0, math.inf) if name == "mean_predicted" else super()._limits(name)

    def _terms(self, predictions: Array, targets: Array) -> tuple[Array, Array]:
        baseline, (bands, ends) = self.encoder.baseline, self.shape
        assert baseline is not None
        cuts = np.array([_NORMAL.inv_cdf(each / bands) for each in range(1, bands)])
        risks = np.log(predictions[:, 1, -1] / sum(baseline.hazards)) / baseline.spread
        expected, seen = expected_and_seen(predictions, targets)
        interval = self.times.searchsorted(np.abs(targets))
        cells = cuts.searchsorted(risks) * ends + interval + len(self.times) * (seen == 0)
        return cells, (np.minimum(expected, CAP) - seen * (expected < CAP)) / CAP

    def _scores(self, shares: Floats, gap: float) -> dict[str, float]:
        events, censored = np.split(shares[:, :-1], 2, axis=1)
        later = shares.sum(axis=1, keepdims=True) - (events + censored).cumsum(axis=1)
        # About half of those censored in an interval outlast one of its events. Two events in one
        # interval are left out, as their order is unknown.
        later += censored / 2
        scores = _means(events.sum(), CAP * gap)
        if (compared := events.sum(axis=0) @ later.sum(axis=0)) > 0:
            scores["c_index"] = (events * (later.cumsum(axis=0) - later / 2)).sum() / compared
        return scores


def scorecard_for(encoder: Encoder, *, bins: int, threshold: float = 0.5) -> Scorecard:
    """The scorecard for the encoder's task. More `bins` rank better, but each adds noise."""
    kinds = {0: SurvivalScorecard if encoder.baseline else AmountScorecard, 2: BinaryScorecard}
    return kinds.get(len(encoder.layout.classes), Scorecard)(encoder, bins, threshold)


def _means(observed: float, gap: float) -> dict[str, float]:
    return {"mean_predicted": observed + gap, "mean_observed": observed, "calibration_gap": gap}
