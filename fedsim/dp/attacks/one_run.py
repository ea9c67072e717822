"""A lower bound on epsilon from one training run (Steinke, Nasr and Jagielski 2023).

Each canary is in the training set or not by its own fair coin. If the run is private, nobody can
guess those coins much more often than randomised response at the same epsilon would allow.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtrc, expit, ndtr

from fedsim.dp.accounting.search import boundary
from fedsim.dp.attacks.arguments import checked_confidence, checked_members, checked_scores
from fedsim.dp.events import checked_count, checked_delta, checked_number
from fedsim.errors import InputError

FALSE_ALARM_ODDS = 1e-9
_MOST_EPSILON = 32.0
# Some sharpness is given up for enough guesses to refute the claim, but not more than this.
_SHARPNESS_KEPT = 0.85


@dataclass(frozen=True, kw_only=True)
class OneRunBound:
    """With this confidence, the run is not (epsilon, delta)-DP for any smaller epsilon.

    Attributes:
        epsilon_lower_bound: That epsilon.
        ceiling: The bound that these guesses would have given had all been right.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.
        canaries: How many canaries there were, kept or not.
        guesses: How many of them were guessed.
        correct: How many guesses were right.
    """

    epsilon_lower_bound: float
    ceiling: float
    delta: float
    confidence: float
    canaries: int
    guesses: int
    correct: int


def audit_one_run(
    scores: ArrayLike, members: ArrayLike, *, guesses: int, delta: float, confidence: float = 0.95
) -> OneRunBound:
    """Guesses the canaries whose scores are furthest from the median: in if above, out if below.

    Args:
        scores: One for each canary. They must have seen `members` only through the run.
        members: Whether each canary was in, by independent fair coins.
        guesses: How many to guess, fixed beforehand. Trying several and keeping the best voids the
            bound.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The lower bound.

    Example:
        >>> import numpy as np
        >>> from fedsim.dp import attacks
        >>> members = np.random.default_rng(0).random(1000) < 0.5
        >>> scores = np.random.default_rng(1).normal(2 * members)
        >>> attacks.audit_one_run(scores, members, guesses=200, delta=1e-5).epsilon_lower_bound > 2
        True
    """
    ranked = checked_scores("scores", scores).clip(-1e300, 1e300)
    inside = checked_members(members, count=len(ranked))
    offsets = ranked - np.median(ranked)
    # Ties fall in a shuffled order, since a caller's own order may follow membership.
    shuffled = np.random.default_rng(0).permutation(len(offsets))
    order = shuffled[np.argsort(-np.abs(offsets[shuffled]), kind="stable")]
    chosen = order[: checked_count("guesses", guesses)]
    correct = int(np.count_nonzero(np.sign(offsets[chosen]) == np.where(inside[chosen], 1, -1)))

    def bound(right: int) -> float:
        return epsilon_from_guesses(
            canaries=len(ranked), guesses=guesses, correct=right, delta=delta, confidence=confidence
        )

    return OneRunBound(
        epsilon_lower_bound=bound(correct),
        ceiling=bound(guesses),
        delta=delta,
        confidence=confidence,
        canaries=len(ranked),
        guesses=guesses,
        correct=correct,
    )


def epsilon_from_guesses(
    *, canaries: int, guesses: int, correct: int, delta: float, confidence: float = 0.95
) -> float:
    """The largest epsilon that so many right guesses rule out (Steinke et al. 2023, corollary 5.4).

    Args:
        canaries: How many canaries there were, kept or not.
        guesses: How many of them were guessed.
        correct: How many guesses were right.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The lower bound.

    Example:
        >>> from fedsim.dp import attacks
        >>> round(attacks.epsilon_from_guesses(canaries=100, guesses=100, correct=75, delta=0), 2)
        0.7
    """
    counts = {"correct": correct, "guesses": guesses, "canaries": canaries}
    ordered = [checked_count(name, count) for name, count in counts.items()]
    if ordered != sorted(ordered):
        raise InputError(f"It must hold that correct <= guesses <= canaries, not {ordered}.")
    slack, risk = 2 * canaries * checked_delta(delta), 1 - checked_confidence(confidence)

    def ruled_out(epsilon: float) -> bool:
        return _p_value(guesses, correct, epsilon, slack) < risk

    if not ruled_out(0.0):
        return 0.0
    return boundary(ruled_out, true_at=0.0, false_at=_MOST_EPSILON)


def choose_guesses(
    *, canaries: int, shift: float, epsilon: float, delta: float, confidence: float = 0.95
) -> int:
    """How many guesses to make in `audit_one_run`, from the claim alone.

    Of the counts at which a run would be wrongly found to exceed `epsilon` with odds below one in a
    billion, it takes the sharpest that could also expose a broken run.

    Args:
        canaries: How many canaries there were, kept or not.
        shift: By how many deviations a canary raises its score, which is taken to be normal.
        epsilon: The epsilon that the run claims.
        delta: The delta of the guarantee that is tested.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The count, which is 0 if the claim is too small to be tested that safely.

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.choose_guesses(canaries=1000, shift=1, epsilon=4.4, delta=1e-5)
        95
    """
    shift, epsilon = checked_number("shift", shift), checked_number("epsilon", epsilon)
    slack = 2 * checked_count("canaries", canaries) * checked_delta(delta)
    risk = 1 - checked_confidence(confidence)
    sharpness, refuting = {}, []
    for count in np.unique(np.geomspace(1, max(canaries, 1), 48).round().astype(int)).tolist():
        if not 10 <= count <= canaries:
            continue
        accuracy = _accuracy(shift, share=count / canaries)
        luckiest = boundary(
            lambda right: bdtrc(int(right), count, accuracy) < FALSE_ALARM_ODDS,  # noqa: B023
            true_at=count,
            false_at=0,
        )
        if _p_value(count, int(luckiest), epsilon, slack) < risk:
            continue
        sharpness[count] = epsilon_from_guesses(
            canaries=canaries,
            guesses=count,
            correct=int(accuracy * count),
            delta=delta,
            confidence=confidence,
        )
        if _p_value(count, count, epsilon + 0.3, slack) < risk:
            refuting.append(count)
    enough = _SHARPNESS_KEPT * max(sharpness.values(), default=0.0)
    able = [count for count in refuting if sharpness[count] >= enough]
    return max(able or sharpness, key=sharpness.__getitem__, default=0)


def _accuracy(shift: float, *, share: float) -> float:
    """Of guessing that share of the canaries, from both tails."""
    cut = boundary(
        lambda at: float(ndtr(-at) + ndtr(shift - at)) >= share,
        true_at=shift / 2,
        false_at=shift + 10,
    )
    return float(ndtr(shift - cut) / (ndtr(-cut) + ndtr(shift - cut)))


def _p_value(guesses: int, correct: int, epsilon: float, slack: float) -> float:
    """The most chance of so many right guesses. `slack` is twice the canaries times delta."""
    if not correct:
        return 1.0
    chance = float(expit(epsilon))
    tail = float(bdtrc(correct - 1, guesses, chance))
    if not slack or tail >= 0.5:
        return tail
    # The mean mass on the `fewer` counts below. It is taken over blocks, at each block's far mass
    # and near length, which can only raise it.
    fewer = np.unique(np.geomspace(1, correct, 40 * math.ceil(math.log(correct + 1))).round())
    lengths = np.append(1, fewer[:-1] + 1)
    masses = bdtrc(correct - fewer - 1, guesses, chance) - tail
    return tail + slack * float((masses / lengths).max())
