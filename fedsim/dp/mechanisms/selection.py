"""Private choices: the exponential mechanism (McSherry and Talwar 2007) and top-k.

The candidates are public and the scores private. `sensitivity` is the most that one unit moves any
one score. With `monotonic`, the caller also claims that it moves all scores the same way, as adding
a row does to counts, which halves the noise. A score of NaN counts as the lowest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.dp.events import ZCDP, Neighbours, checked_delta
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import (
    Bounds,
    checked_bounds,
    checked_size,
    checked_stream,
    checked_whole,
    faithful_floats,
    numeric_array_of,
)
from fedsim.dp.mechanisms.exponential_sampler import race
from fedsim.dp.mechanisms.release import ROUND_UP, Price, Release, checked_epsilon
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

Scores = ArrayLike | Mapping[Any, float]

WIDEST_SCORE = 1e150
INTERVAL_POINTS = 2**16 + 1
MOST_POINTS = 2**24 + 1


def rate_for(epsilon: float, sensitivity: float, *, monotonic: bool = False) -> float:
    """The rate at which one draw in proportion to exp(rate * score) is epsilon-DP."""
    return epsilon / checked_size("sensitivity", sensitivity) / (1 if monotonic else 2) / ROUND_UP


def shortfall(miss: float, *, rate: float, candidates: int) -> float:
    """How far below the best score a draw falls, but for a chance of `miss`."""
    return max(math.log(max(candidates - 1, miss) / miss), 0) / rate


@dataclass(frozen=True)
class Draws:
    """The cost of k draws without replacement, and the epsilon of each."""

    cost: Price
    k: int
    each: float

    @classmethod
    def plan(
        cls, k: int, *, epsilon: float, delta: float, neighbours: Neighbours, unit: str = "record"
    ) -> "Draws":
        """A draw is (each^2 / 8)-zCDP (Cesar and Rogers 2021). Delta is spent only if it helps."""
        epsilon, delta = checked_epsilon(epsilon), checked_delta(delta)
        if delta:
            from fedsim.dp.accounting import zcdp_for

            rho = zcdp_for(epsilon=epsilon, delta=delta)
            if (each := math.sqrt(8 * rho / k)) > epsilon / k:
                events = (ZCDP(rho=rho),)
                cost = Price(
                    events=events, epsilon=epsilon, delta=delta, neighbours=neighbours, unit=unit
                )
                return cls(cost, k, each)
        return cls(Price.of(epsilon, neighbours=neighbours, unit=unit), k, epsilon / k)

    def release(
        self, scores: Floats, labels: Sequence[Any], *, rate: float, stream: SecretStream
    ) -> Release[list[Any]]:
        chosen = race(stream, scores, rate=rate, winners=self.k).tolist()
        candidates = len(labels)
        return self.cost.release(
            [labels[index] for index in chosen],
            mechanism="top_k",
            bound=lambda miss: shortfall(miss, rate=rate, candidates=candidates),
            error_unit="in score",
        )


def exponential(
    scores: Scores,
    *,
    sensitivity: float,
    epsilon: float,
    candidates: Sequence[object] | None = None,
    monotonic: bool = False,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[object]:
    """Picks one candidate in proportion to exp(epsilon * score / (2 sensitivity)): epsilon-DP.

    Args:
        scores: A private score for each public candidate: a list, a mapping or a Series. Higher is
            better, and NaN is lowest.
        sensitivity: The most that one unit moves any one score.
        epsilon: The privacy loss to spend.
        candidates: What the scores belong to. By default their keys, or else their positions.
        monotonic: Claims that one unit moves all scores the same way, as with counts, which halves
            the noise.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The candidate. The error is how far its score may fall below the best.

    Example:
        >>> from fedsim import dp
        >>> dp.exponential({"flu": 900, "cold": 300}, sensitivity=1, epsilon=1).value
        'flu'
    """
    (array, labels), stream = _scores_and_labels(scores, candidates), checked_stream(stream)
    cost = Price.of(checked_epsilon(epsilon), neighbours=neighbours, unit=unit)
    rate = rate_for(cost.epsilon, sensitivity, monotonic=monotonic)
    cost.charge(budget, "exponential mechanism")
    return _one_of(labels, _finite(array), cost=cost, rate=rate, stream=stream)


def top_k(
    scores: Scores,
    k: int,
    *,
    sensitivity: float,
    epsilon: float,
    delta: float = 0.0,
    candidates: Sequence[object] | None = None,
    monotonic: bool = False,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[list[object]]:
    """Picks k candidates, best first, as k exponential mechanisms would (Durfee and Rogers 2019).

    Args:
        scores: A private score for each public candidate: a list, a mapping or a Series. Higher is
            better, and NaN is lowest.
        k: How many to pick.
        sensitivity: The most that one unit moves any one score.
        epsilon: The privacy loss to spend on all k.
        delta: With one above 0, the noise grows as the root of k, not as k.
        candidates: What the scores belong to. By default their keys, or else their positions.
        monotonic: Claims that one unit moves all scores the same way, as with counts, which halves
            the noise.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The candidates. The error is how far a pick's score may fall below the best of those left.

    Example:
        >>> from fedsim import dp
        >>> dp.top_k({"flu": 900, "cold": 500, "gout": 20}, 2, sensitivity=1, epsilon=1).value
        ['flu', 'cold']
    """
    (array, labels), stream = _scores_and_labels(scores, candidates), checked_stream(stream)
    k = checked_whole("k", k, at_most=len(labels))
    draws = Draws.plan(k, epsilon=epsilon, delta=delta, neighbours=neighbours, unit=unit)
    rate = rate_for(draws.each, sensitivity, monotonic=monotonic)
    draws.cost.charge(budget, f"top {k} of {len(labels)}")
    return draws.release(_finite(array), labels, rate=rate, stream=stream)


def exponential_interval(
    score: Callable[[Floats], ArrayLike],
    *,
    bounds: Bounds,
    sensitivity: float,
    epsilon: float,
    points: int = INTERVAL_POINTS,
    monotonic: bool = False,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float]:
    """Draws from an interval with density proportional to exp(epsilon * score / (2 sensitivity)).

    Args:
        score: Called once, after the charge, with all the points. It returns a score for each.
        bounds: The interval's public ends.
        sensitivity: The most that one unit moves any one score.
        epsilon: The privacy loss to spend.
        points: How many evenly spaced numbers the draw is among.
        monotonic: Claims that one unit moves all scores the same way, as with counts, which halves
            the noise.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The number. The error is how far its score may fall below the best.

    Example:
        >>> from fedsim import dp
        >>> near_3 = lambda points: -1000 * abs(points - 3)
        >>> round(dp.exponential_interval(near_3, bounds=(0, 10), sensitivity=1, epsilon=1).value)
        3
    """
    if not callable(score):
        raise InputError("score must be a function from an array of points to their scores.")
    grid = np.linspace(
        *checked_bounds(bounds), checked_whole("points", points, at_most=MOST_POINTS)
    )
    cost = Price.of(checked_epsilon(epsilon), neighbours=neighbours, unit=unit)
    stream = checked_stream(stream)
    rate = rate_for(cost.epsilon, sensitivity, monotonic=monotonic)
    cost.charge(budget, "exponential mechanism over an interval")
    labels = grid.tolist()
    scores = numeric_array_of("The result of score", score(grid))
    if scores.shape != grid.shape:
        raise InputError(f"score must return one score for each of its {points:,} points.")
    return _one_of(labels, _finite(scores), cost=cost, rate=rate, stream=stream)


def selection_probabilities(
    scores: Scores, *, sensitivity: float, epsilon: float, monotonic: bool = False
) -> Floats:
    """Each candidate's chance under `exponential`. Not private: this gives the scores away.

    Args:
        scores: A private score for each public candidate: a list, a mapping or a Series. Higher is
            better, and NaN is lowest.
        sensitivity: The most that one unit moves any one score.
        epsilon: The one that `exponential` would spend.
        monotonic: Claims that one unit moves all scores the same way, as with counts, which halves
            the noise.

    Returns:
        The chances, in the scores' order.

    Example:
        >>> from fedsim import dp
        >>> dp.selection_probabilities([2, 0], sensitivity=1, epsilon=1).round(2).tolist()
        [0.73, 0.27]
    """
    values = _finite(_scores_and_labels(scores, None)[0])
    rate = rate_for(checked_epsilon(epsilon), sensitivity, monotonic=monotonic)
    weights: Floats = np.exp(rate * (values - values.max()))
    return weights / float(weights.sum())


def _one_of(
    labels: Sequence[Any], scores: Floats, *, cost: Price, rate: float, stream: SecretStream
) -> Release[Any]:
    candidates = len(labels)
    return cost.release(
        labels[int(race(stream, scores, rate=rate)[0])],
        mechanism="exponential",
        bound=lambda miss: shortfall(miss, rate=rate, candidates=candidates),
        error_unit="in score",
    )


def _scores_and_labels(scores: Any, candidates: Any) -> tuple[NDArray[Any], Sequence[Any]]:
    if candidates is None and hasattr(scores, "keys"):
        candidates = scores.keys()
    array = numeric_array_of(
        "scores", list(scores.values()) if isinstance(scores, Mapping) else scores
    )
    if array.ndim != 1:
        raise InputError(f"scores must be one list of numbers, not of shape {array.shape}.")
    labels = range(len(array)) if candidates is None else list(candidates)
    if len(labels) != len(array):
        raise InputError(f"There are {len(array):,} scores for {len(labels):,} candidates.")
    return array, labels


def _finite(scores: NDArray[Any]) -> Floats:
    values = np.nan_to_num(faithful_floats(scores), nan=-WIDEST_SCORE)
    return values.clip(-WIDEST_SCORE, WIDEST_SCORE)
