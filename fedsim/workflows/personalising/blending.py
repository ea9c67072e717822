"""Weights for a blend of scores, by penalised likelihood (stacking; Wolpert 1992).

Scores are [rows, outputs]: log odds for each class, or one column of values.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.federation.metrics import Array

SHARED = "shared"
# What is expected before any row: the weights, and how far they and the offsets may be from that.
# So a few rows, or rows of one class, move the shared model only a little. The offsets' prior has
# long tails, since some sites' base rates are far from the rest.
_WEIGHTS = {SHARED: 0.6, "boosting": 0.4, "linear": 0.0}
_SPREAD, _SPREAD_OF_SUM, _SPREAD_OF_OFFSET = 0.25, 0.3, 0.2
_IMAGINED_ROWS = 1.5  # of a class that the site lacks, much as in Laplace's rule
_LEAST_GAIN = 1.0  # in log likelihood over all the rows, for one of the site's own models to stay


@dataclass(frozen=True)
class Blend:
    """The blended score is the `offset` plus the weighted scores. `cost` is what was minimised."""

    weights: dict[str, float]
    offset: Floats
    cost: float

    def of(self, scores: Mapping[str, Floats]) -> Floats:
        """The blend of these scores."""
        return self.offset + sum(weight * scores[name] for name, weight in self.weights.items())


def best_blend(
    scores: Mapping[str, Floats], targets: Array, draws: int, *, memorised: bool = False
) -> Blend:
    """Keeps each of the site's own models only where its validated `scores` help.

    The rows count as so many independent `draws`. Where the shared model may have
    `memorised` the rows, they cannot judge it, so it is given no more say than the site's own.
    """
    own = {name: each for name, each in scores.items() if name != SHARED}
    if memorised and own:
        return _at_most_half(scores, best_blend(own, targets, draws), targets, draws)
    most = {SHARED: 1.0} if memorised else {}
    best = _fitted(scores, targets, draws, most=most)
    for name in own:
        rest = {other: scores[other] for other in best.weights if other != name}
        fewer = _fitted(rest, targets, draws, most=most) if rest else best
        if fewer.cost < best.cost + _LEAST_GAIN:
            best = fewer
    return best


def _at_most_half(scores: Mapping[str, Floats], alone: Blend, targets: Array, draws: int) -> Blend:
    def spread(each: Floats) -> float:
        each = each - each.mean(axis=0)
        return float((each - each.mean(axis=1, keepdims=True) * (each.shape[1] > 1)).std())

    most = min(1.0, spread(alone.of(scores)) / (spread(scores[SHARED]) or 1.0)) / 2
    least = {name: weight / 2 for name, weight in alone.weights.items()}
    kept = {name: scores[name] for name in (SHARED, *least)}
    return _fitted(kept, targets, draws, least=least, most={SHARED: most})


def _fitted(
    scores: Mapping[str, Floats],
    targets: Array,
    draws: int,
    *,
    least: Mapping[str, float] = {},
    most: Mapping[str, float] = {},
) -> Blend:
    from scipy.optimize import minimize
    from scipy.special import log_softmax, logsumexp

    names, stacked = list(scores), np.stack(list(scores.values()))
    count, rows, outputs = stacked.shape
    means = stacked.mean(axis=1)
    if outputs > 1:  # so any one model is a blend with no shift, and no weight leaves a base rate
        means[:] = logsumexp(log_softmax(stacked[0], axis=1), axis=0) - np.log(rows)
    stacked -= means[:, None]
    expected = np.array([_WEIGHTS[name] for name in names]) + 1e-9
    expected /= expected.sum()
    level = means[0]
    if outputs == 1 and draws > 2:  # moved towards the rows' mean, as far as the gap is clear
        gap, noise = targets.mean() - level, np.var(targets - stacked[0, :, 0]) / (draws - 2)
        level = level + gap * gap**2 / (gap**2 + 3 * noise + 1e-300)

    def cost(point: Floats) -> tuple[float, Floats]:
        weights, shift = point[:count], point[count:]
        blended = level + shift + np.tensordot(weights, stacked, axes=1)
        if outputs > 1:
            logs = log_softmax(blended, axis=1)
            loss, slope = -draws * logs[np.arange(rows), targets].mean(), np.exp(logs)
            slope[np.arange(rows), targets] -= 1
        else:  # normal errors, of unknown variance
            errors = blended - targets[:, None]
            errors -= errors.mean()
            variance = np.mean(errors**2) + 1 / draws**2  # never zero
            loss, slope = draws / 2 * np.log(variance), errors / variance
        slope *= draws / rows
        gaps, excess = (weights - expected) / _SPREAD, (weights.sum() - 1) / _SPREAD_OF_SUM
        lengths = np.hypot(shift, _SPREAD_OF_OFFSET)
        penalty = (gaps @ gaps + excess**2) / 2 + _IMAGINED_ROWS * lengths.sum()
        gradient = np.concatenate([
            np.tensordot(stacked, slope, axes=2) + gaps / _SPREAD + excess / _SPREAD_OF_SUM,
            slope.sum(axis=0) + _IMAGINED_ROWS * shift / lengths,
        ])  # fmt: skip
        return (loss + penalty) / draws, gradient / draws

    bounds = [(least.get(name, 0.0), most.get(name)) for name in names] + [(None, None)] * outputs
    start = np.concatenate([expected, np.zeros(outputs)])
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-10)
    weights, shift = found.x[:count], found.x[count:]
    offset = level + shift - weights @ means
    return Blend(dict(zip(names, weights.tolist(), strict=True)), offset, found.fun * draws)
