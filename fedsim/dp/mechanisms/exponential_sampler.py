"""Exact sampling in proportion to exp(rate * score), by a race between exponential clocks.

Candidate i finishes at E_i / (weight_i * exp(rate * score_i)), so the order of finishing is that
of drawing without replacement. Times are compared as logarithms, so nothing underflows. Floats
decide only when the intervals that must hold the true times are apart; otherwise the contenders
draw more bits and are compared as rationals. No candidate's chance is ever rounded to zero.
"""

import heapq
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.noise import ROUNDING_SLACK, Exponentials, Integers, LazyExponential, log_bounds
from fedsim.dp.randomness import SecretStream


class _Runner:
    """Rational bounds on one candidate's log time, which tighten until a comparison is settled."""

    def __init__(self, index: int, clock: LazyExponential, penalty: Fraction, weight: int) -> None:
        self.index = index
        self._clock = clock
        self._penalty = penalty
        self._weight = weight
        self._narrow()

    def _narrow(self) -> None:
        low, high = self._clock.narrow()
        self.low = log_bounds(low / self._weight, digits=self._clock.digits)[0] + self._penalty
        self.high = log_bounds(high / self._weight, digits=self._clock.digits)[1] + self._penalty

    def __lt__(self, other: "_Runner") -> bool:
        while self.low <= other.high and other.low <= self.high:
            self._narrow()
            other._narrow()
        return self.high < other.low


def race(
    stream: SecretStream,
    scores: Floats,
    *,
    rate: float,
    winners: int = 1,
    weights: Integers | None = None,
) -> NDArray[np.intp]:
    """The first `winners` to finish, in order. Scores must be finite, and weights at least 1."""
    clocks = Exponentials(stream, len(scores))
    penalties = rate * (scores.max() - scores)
    offsets = penalties if weights is None else penalties - np.log(weights)
    slack = ROUNDING_SLACK * (1 + penalties)
    with np.errstate(divide="ignore"):
        low = np.log(np.maximum(clocks.values - clocks.slack, 0)) + offsets - slack
    high = np.log(clocks.values + clocks.slack) + offsets + slack
    latest = np.partition(high, winners - 1)[winners - 1]
    contenders = np.flatnonzero(low <= latest)
    order = contenders[np.argsort(high[contenders])]
    if len(order) == winners and (high[order[:-1]] < low[order[1:]]).all():
        return order
    runners = [
        _Runner(
            index,
            clocks.lazy(index),
            penalty=-Fraction(rate) * Fraction(scores[index]),
            weight=1 if weights is None else int(weights[index]),
        )
        for index in contenders.tolist()
    ]
    return np.array([runner.index for runner in heapq.nsmallest(winners, runners)])
