"""A lower bound on any mechanism's epsilon, from its outputs on two neighbouring inputs.

Under (epsilon, delta)-DP, no set of outputs is more than e^epsilon times as likely, plus delta,
on one input as on the other. Half of the trials choose the set, and the other half measure it
(Jagielski, Ullman and Oprea 2020).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.dp.attacks.arguments import Floats, checked_confidence
from fedsim.dp.events import checked_count, checked_delta
from fedsim.dp.intervals import lower_limit, upper_limit
from fedsim.dp.mechanisms.arguments import checked_whole
from fedsim.errors import InputError

Input = TypeVar("Input")
Outputs = Sequence[Any] | NDArray[Any]

MOST_TRIALS = 10**7
_MOST_CATEGORIES = 32  # numbers with no more distinct values are ranked by how telling each is
_THRESHOLDS = 400


@dataclass(frozen=True, kw_only=True)
class MechanismBound:
    """With this confidence, the mechanism is not (epsilon, delta)-DP for any smaller epsilon.

    The chosen set of outputs came up at the two rates, in `trials` runs on each input.
    """

    epsilon_lower_bound: float
    delta: float
    confidence: float
    trials: int
    true_positive_rate: float
    false_positive_rate: float


def epsilon_from_counts(
    *,
    true_positives: int,
    false_positives: int,
    trials: int,
    delta: float = 0.0,
    confidence: float = 0.95,
) -> float:
    """The bound from a test that was fixed before these `trials` runs on each input."""
    trials = checked_whole("trials", trials, at_most=10**12)
    for name, count in (("true_positives", true_positives), ("false_positives", false_positives)):
        if checked_count(name, count) > trials:
            raise InputError(f"{name} is {count:,}, but there are only {trials:,} trials.")
    risk = 1 - checked_confidence(confidence)
    return float(_bounds(true_positives, false_positives, trials, checked_delta(delta), risk))


def audit_mechanism(
    mechanism: Callable[[Input], Any],
    first: Input,
    second: Input,
    *,
    trials: int = 1000,
    delta: float = 0.0,
    confidence: float = 0.95,
) -> MechanismBound:
    """Runs `mechanism` on each input `trials` times to choose a test, and as often to measure it.

    It may return a number, an array, a label or a `Release`. The bound holds if its runs are
    independent.
    """
    trials = checked_whole("trials", trials, at_most=MOST_TRIALS)
    delta, confidence = checked_delta(delta), checked_confidence(confidence)

    def outputs(given: Input) -> list[Any]:
        return [getattr(each := mechanism(given), "value", each) for _ in range(2 * trials)]

    return audit_outputs(outputs(first), outputs(second), delta=delta, confidence=confidence)


def audit_outputs(
    first: Outputs, second: Outputs, *, delta: float = 0.0, confidence: float = 0.95
) -> MechanismBound:
    """As `audit_mechanism`, from equally many outputs on each input, in the order of drawing."""
    delta, risk = checked_delta(delta), 1 - checked_confidence(confidence)
    if len(first) != len(second) or len(first) < 2:
        raise InputError(
            f"Give equally many outputs for each input, and at least two, not {len(first):,} and "
            f"{len(second):,}."
        )
    pilot = len(first) // 2
    scores, trials = _scores(first, second, pilot), len(first) - pilot
    # Either input may be the likelier one, in either tail.
    sides = [sign * pair for pair in (scores, scores[::-1]) for sign in (1, -1)]
    tests = [_best_threshold(side[:, :pilot], delta, risk) for side in sides]
    best = max(range(len(sides)), key=lambda side: tests[side][0])
    hits, false_hits = (sides[best][:, pilot:] >= tests[best][1]).sum(axis=1).tolist()
    return MechanismBound(
        epsilon_lower_bound=float(_bounds(hits, false_hits, trials, delta, risk)),
        delta=delta,
        confidence=confidence,
        trials=trials,
        true_positive_rate=hits / trials,
        false_positive_rate=false_hits / trials,
    )


def _bounds(
    hits: ArrayLike, false_hits: ArrayLike, trials: int, delta: float, risk: float
) -> Floats:
    ratio = (lower_limit(hits, trials, risk=risk / 2) - delta) / upper_limit(
        false_hits, trials, risk=risk / 2
    )
    return np.log(np.maximum(ratio, 1.0))


def _best_threshold(scores: Floats, delta: float, risk: float) -> tuple[float, float]:
    """The bound that the best threshold gives on these trials, and that threshold."""
    ordered, trials = np.sort(scores, axis=1), scores.shape[1]
    thresholds = np.unique(ordered[0, -np.geomspace(1, trials, _THRESHOLDS).round().astype(int)])
    hits, false_hits = (trials - row.searchsorted(thresholds) for row in ordered)
    # A stricter level than the final one, so that a lucky streak in a far tail does not win.
    bounds = _bounds(hits, false_hits, trials, delta, risk / _THRESHOLDS)
    best = np.lexsort((hits - false_hits, bounds))[-1]
    threshold, rivals = thresholds[best], ordered[1, : trials - false_hits[best]]
    if rivals.size and np.isfinite(threshold) and np.isfinite(rivals[-1]):
        threshold = max(threshold / 2 + rivals[-1] / 2, np.nextafter(rivals[-1], np.inf))
    return float(bounds[best]), float(threshold)


def _scores(first: Outputs, second: Outputs, pilot: int) -> Floats:
    """Each output as one number, [2, trials], by a rule learnt from the first `pilot` alone."""
    try:
        values = np.array([first, second])
    except ValueError:  # outputs of unlike shapes
        values = np.array([list(map(repr, first)), list(map(repr, second))])
    values = values.reshape(2, len(first), -1)
    if values.dtype.kind in "biuf":
        # NaN is an output like any other, and may be the telling one.
        numbers = np.nan_to_num(values.astype(np.float64), nan=2e150, posinf=1e150, neginf=-1e150)
        seen = np.unique(numbers[:, : min(pilot, 1000)].reshape(-1, values.shape[2]), axis=0)
        if len(seen) > min(_MOST_CATEGORIES, pilot // 4):
            if values.shape[2] == 1:
                return numbers[:, :, 0]
            direction = numbers[0, :pilot].mean(axis=0) - numbers[1, :pilot].mean(axis=0)
            projected: Floats = numbers @ (direction / (np.abs(direction).max() or 1.0))
            return projected
    labels = [list(map(repr, side.tolist())) for side in values]
    mine, theirs = (Counter(side[:pilot]) for side in labels)
    return np.array([[(mine[each] + 1) / (theirs[each] + 1) for each in side] for side in labels])
