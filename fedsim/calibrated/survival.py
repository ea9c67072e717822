"""Noisy sums after a survival model's training, which fit its curves to the rows.

Training sets each row against the hazard of all rows together, and clips its gradients, so its
outputs rank well but are no hazard ratios yet. Two sums find their mean and spread. The rest are
of residuals: events seen less events expected, by interval and along the outputs. A working model,
in which the outputs are normal, says what residuals to expect of any baseline and slope, and so
which of them fit best. It only steers: where the residuals are zero, nothing moves.
"""

import cmath
import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum, Seen
from fedsim.data.encoding.baseline import INTERVALS, Baseline, rounded
from fedsim.dp.floats import Floats
from fedsim.dp.queries.sums import STEPS_PER_UNIT

OUTPUT_SHARES, RESIDUAL_SHARES = (0.01, 0.015), (0.02, 0.025, 0.03)
SHARES = (*OUTPUT_SHARES, *RESIDUAL_SHARES)

LEAST_SPREAD, MOST_SPREAD = 0.01, 4.0  # of the log hazard ratios
# How far off the life table's log hazards may be: all together, in a smooth way, and each alone.
_LEVEL, _SHAPE, _ROUGHNESS = 0.4, 0.4, 0.25
_WORKING_ERROR = 0.2  # of a residual, which the working model may have wrong

_NORMAL = np.array([NormalDist().inv_cdf((step + 0.5) / 48) for step in range(48)])
_NEARNESS = np.exp(-(np.subtract.outer(*[np.arange(INTERVALS)] * 2) ** 2) / 18)
_PRIOR = np.linalg.cholesky(_LEVEL**2 + _SHAPE**2 * _NEARNESS + _ROUGHNESS**2 * np.eye(INTERVALS))
# An event's vector. Nearby intervals share most of theirs, so sums over time get little noise.
_BY_INTERVAL = _PRIOR / np.linalg.norm(_PRIOR, axis=1, keepdims=True)
_ALONG_SHARE = 0.45


@dataclass(frozen=True, eq=False)
class _Curves:
    """Normal log hazard ratios of this `spread`, whose mean curve has these `marginal` hazards."""

    marginal: Floats
    spread: float

    @cached_property
    def hazards(self) -> Floats:
        """The baseline's. The frail go first, so it rises faster than the marginal one."""
        ratios, wanted = np.exp(self.spread * _NORMAL)[:, None], np.cumsum(self.marginal)
        found = wanted / ratios.mean()
        for _ in range(30):  # Newton's method, from below on a concave function
            alive = np.exp(-(ratios - ratios.min()) * found)
            gap = wanted + np.log(alive.mean(axis=0)) - ratios.min() * found
            found = found + gap * alive.sum(axis=0) / (ratios * alive).sum(axis=0)
            if (gap < 1e-11 * wanted).all():
                break
        return np.asarray(np.maximum(np.diff(found, prepend=0), 1e-12))

    @cached_property
    def by_row(self) -> Floats:
        return np.outer(np.exp(self.spread * _NORMAL), self.hazards)

    def events(self, followed: Floats, parts: Floats | float = 1.0) -> Floats:
        """The share of all rows with an event in the first `parts` of each interval, by output."""
        alive = np.exp(self.by_row - self.by_row.cumsum(axis=1))
        shares: Floats = followed * alive * -np.expm1(-self.by_row * parts) / len(_NORMAL)
        return shares


@dataclass(frozen=True, eq=False)
class _Residuals:
    """The sum of these curves' residuals. Follow-up counts until the hazard reaches `cap`."""

    curves: _Curves
    followed: Floats
    cap: float

    @cached_property
    def _parts(self) -> Floats:
        own = self.curves.by_row
        return np.asarray(np.diff(np.minimum(own.cumsum(axis=1), self.cap), prepend=0) / own)

    @cached_property
    def _events(self) -> Floats:
        return self.curves.events(self.followed, self._parts)

    @cached_property
    def _middle(self) -> float:
        """The output of the average event, around which the slope and the level are told apart."""
        return float(np.average(_NORMAL, weights=self._events.sum(axis=1)))

    @cached_property
    def _along(self) -> Floats:
        return np.asarray(np.clip(_NORMAL - self._middle, -1, 1))

    def query(self, first: Baseline, centre: float, deviation: float) -> RowSum:
        public = {
            "trained": np.cumsum(first.hazards),
            "fitted": np.cumsum(self.curves.hazards),
            "matrix": _BY_INTERVAL,
            "outputs": np.array([centre, deviation, self.curves.spread, self._middle, self.cap]),
        }
        blocks = (Block(INTERVALS, self.cap, 1 - _ALONG_SHARE), Block(1, self.cap, _ALONG_SHARE))
        return RowSum("residuals", blocks, public)

    def expected(self, truth: _Curves) -> Floats:
        residuals = truth.events(self.followed, self._parts)
        residuals *= 1 - self.curves.by_row / truth.by_row
        return np.append(residuals.sum(axis=0) @ _BY_INTERVAL, residuals.sum(axis=1) @ self._along)

    def variances(self, rows: float) -> Floats:
        """From the luck of the rows."""
        by_interval, by_output = self._events.sum(axis=0), self._events.sum(axis=1)
        return np.append(by_interval @ _BY_INTERVAL**2 / rows, by_output @ self._along**2 / rows)


def refit_baseline(ask: Ask, first: Baseline, *, units: int, columns: int) -> Baseline:
    """The baseline for the trained model, from the life table's. A sum that is lost is left out.

    `units` is the public count that each mean is over, and `columns` that of the features.
    """
    from scipy.optimize import least_squares  # slow to import

    centre, deviation, filled, noise = _measure_outputs(ask, filled=first.filled)
    followed, marginal = filled * np.array(first.followed), np.array(first.hazards)
    # A short training leaves the outputs too flat, and clipping leaves them too steep.
    usual = min(deviation, 0.5 + deviation / 2, MOST_SPREAD / 2)
    point, seen = np.append(np.zeros(INTERVALS), usual), list[tuple[_Residuals, Floats, Floats]]()

    def curves_at(point: Floats) -> _Curves:
        return _Curves(marginal * np.exp((_PRIOR @ point[:-1]).clip(-8, 8)), point[-1])

    def misfits(point: Floats) -> Floats:
        truth, prior = curves_at(point), np.append(point[:-1], (point[-1] - usual) / 0.5)
        gaps = [(asked.expected(truth) - found) / doubt for asked, found, doubt in seen]
        return np.concatenate([prior, *gaps])

    events = curves_at(point).events(followed).sum()
    cap = float(np.clip(events / (40 * noise + 1e-12), 1, 6))
    for _ in RESIDUAL_SHARES:
        asked = _Residuals(curves_at(point), followed, cap)
        if not (answer := ask(asked.query(first, centre, deviation))):
            continue
        found, noises = _joined(answer)
        # The model was trained on these rows, so it fits them better than it will fit others.
        found[-1] -= 0.25 * min(columns / units, events / 3) / max(point[-1], 0.5)
        error = _WORKING_ERROR * np.linalg.norm(found) / math.sqrt(len(found))
        seen.append((asked, found, np.sqrt(noises**2 + asked.variances(units) / 4 + error**2)))
        limits = [-50.0] * INTERVALS + [LEAST_SPREAD], [50.0] * INTERVALS + [MOST_SPREAD]
        point = least_squares(misfits, point, bounds=limits, ftol=1e-4, max_nfev=20).x
    curves = curves_at(point)
    fitted = rounded(np.array([curves.spread / deviation, curves.spread, *curves.hazards]))
    return first.with_fitted(np.array([round(centre, 3), *fitted]))


def exact_baseline(first: Baseline, outputs: Floats, targets: Floats, *, columns: int) -> Baseline:
    """`refit_baseline` with no noise, for a model's `outputs` on rows that lie in one place."""
    encoded = first.targets(targets).astype(np.float64)[:, None]
    rows = Seen(np.zeros((len(targets), 0), np.float32), encoded, outputs.reshape(-1, 1))

    def ask(query: RowSum) -> list[Mean]:
        total = query.steps(rows, np.ones(len(targets)), bounded=False) / STEPS_PER_UNIT
        return query.means(Mean(total / len(targets), 0.0))

    return refit_baseline(ask, first, units=len(targets), columns=columns)


def _measure_outputs(ask: Ask, *, filled: float) -> tuple[float, float, float, float]:
    """Their mean and deviation, the share of rows that count, and the noise on the first residuals.

    Each row gives a point on the unit circle, at an angle in step with its output. The mean's angle
    and length tell both, with no bound to choose.
    """
    centre, variance, frequency, noise = 0.0, 1.0, 0.5, 0.0
    counts: list[Mean] = []
    for share in OUTPUT_SHARES:
        public = {"outputs": np.array([centre, frequency])}
        if found := ask(RowSum("phases", (Block(2, 1.0, 0.7), Block(1, 1.0, 0.3)), public)):
            counts.append(found[1])
            error = math.hypot(*(each.deviation for each in counts)) / len(counts)
            count = float(np.mean([each.value for each in counts]))
            if abs(count - filled) > 2 * error:  # the life table's share was measured no better
                filled = float(np.clip(count, max(2 * error, 1e-6), max(1, 2 * error)))
            mean, doubt = complex(*found[0].values) / filled, found[0].deviation / filled
            trust, doubt = 1 / (1 + (doubt / 0.3) ** 4), min(doubt, 0.5)
            length = np.clip(abs(mean), 0.05, 1 - doubt / 2)
            centre += trust * cmath.phase(mean) / frequency
            variance += trust * (-2 * math.log(length) / frequency**2 - variance)
            frequency = 1.3 / math.sqrt(variance + (2 * doubt + 0.01) / frequency**2)
            noise = found[0].deviation * math.sqrt(0.7 * share / RESIDUAL_SHARES[0])
    return centre, max(math.sqrt(variance), 2 * LEAST_SPREAD), filled, noise


def _joined(blocks: list[Mean]) -> tuple[Floats, Floats]:
    noises = [np.full(len(each.values), each.deviation) for each in blocks]
    return np.concatenate([each.values for each in blocks]), np.concatenate(noises)
