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

from fedsim.dp.attacks.arguments import checked_confidence
from fedsim.dp.events import checked_count, checked_delta
from fedsim.dp.floats import Floats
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

    Attributes:
        epsilon_lower_bound: That epsilon.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.
        trials: The runs on each input that measured the chosen set of outputs.
        true_positive_rate: How often the set came up on the input that favours it.
        false_positive_rate: How often it came up on the other.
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
    """Bounds epsilon from below by a test that was fixed before the trials.

    Args:
        true_positives: How often the test fired on one input.
        false_positives: How often it fired on the neighbouring one.
        trials: The runs on each input.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The lower bound.

    Example:
        >>> from fedsim.dp import attacks
        >>> counts = {"true_positives": 730, "false_positives": 270, "trials": 1000}
        >>> round(attacks.epsilon_from_counts(**counts), 2)
        0.85
    """
    trials = checked_whole("trials", trials, at_most=10**12)
    for name, count in (("true_positives", true_positives), ("false_positives", false_positives)):
        if checked_count(name, count) > trials:
            raise InputError(f"{name} is {count:,}, but there are only {trials:,} trials.")
    risk = 1 - checked_confidence(confidence)
    return float(_bounds(true_positives, false_positives, trials, checked_delta(delta), risk))


def audit_mechanism(
    mechanism: Callable[[Input], object],
    first: Input,
    second: Input,
    *,
    trials: int = 1000,
    delta: float = 0.0,
    confidence: float = 0.95,
) -> MechanismBound:
    """Bounds any mechanism's epsilon from below, by running it on two neighbouring inputs.

    Args:
        mechanism: A function of one input, whose runs are independent. It may return a number, an
            array, a label or a `Release`.
        first: One input.
        second: Its neighbour.
        trials: The runs on each input to choose a test. As many again measure it.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The lower bound.

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.audit_mechanism(lambda count: count, 10, 11).epsilon_lower_bound > 5
        True
    """
    trials = checked_whole("trials", trials, at_most=MOST_TRIALS)
    delta, confidence = checked_delta(delta), checked_confidence(confidence)

    def outputs(given: Input) -> list[Any]:
        return [getattr(each := mechanism(given), "value", each) for _ in range(2 * trials)]

    return audit_outputs(outputs(first), outputs(second), delta=delta, confidence=confidence)


def audit_outputs(
    first: Outputs, second: Outputs, *, delta: float = 0.0, confidence: float = 0.95
) -> MechanismBound:
    """As `audit_mechanism`, from outputs that were drawn already.

    Args:
        first: Independent outputs on one input, in the order of drawing.
        second: As many on its neighbour.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The lower bound.

    Example:
        >>> import numpy as np
        >>> from fedsim.dp import attacks
        >>> first, second = np.random.default_rng(0).laplace([[0], [1]], 1, size=(2, 20_000))
        >>> 0.8 < attacks.audit_outputs(first, second).epsilon_lower_bound < 1
        True
    """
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
