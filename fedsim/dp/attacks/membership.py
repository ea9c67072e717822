"""How well scores tell a training set's members from other rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fedsim.dp.attacks.arguments import checked_confidence, checked_members, checked_scores
from fedsim.dp.events import checked_number
from fedsim.dp.floats import Floats
from fedsim.dp.intervals import Interval as Interval
from fedsim.dp.intervals import lower_limit, share_interval, upper_limit
from fedsim.errors import InputError
from fedsim.reprs import abridged

FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Membership:
    """How well an attack tells members of a training set from other rows.

    A low false-positive rate matters more than the AUC: it shows whether anyone is exposed for
    certain (Carlini et al. 2022).

    Attributes:
        auc: The area under the ROC curve, where 0.5 is guessing.
        true_positive_rates: By false-positive rate, and None where non-members are too few for it.
        members: How many rows were members.
        non_members: How many were not.
        confidence: That of the intervals.
    """

    auc: Interval
    true_positive_rates: Mapping[float, Interval | None]
    members: int
    non_members: int
    confidence: float
    _inside: Floats = field(repr=False)
    _outside: Floats = field(repr=False)

    __repr__ = abridged

    def curve(self, points: int = 60) -> tuple[Floats, Floats]:
        """The ROC curve, evenly spread on a logarithmic axis.

        Args:
            points: The most points to give.

        Returns:
            The false-positive rates, and the true-positive rates at them.
        """
        allowed = np.unique(np.geomspace(1, self.non_members, points).round())
        return allowed / self.non_members, _found(
            self._inside, self._outside, allowed
        ) / self.members

    def __str__(self) -> str:
        rates = [
            f"at {rate:.1%} false positives, "
            + (f"{found}" if found else f"cannot be measured on {self.non_members:,} non-members")
            for rate, found in self.true_positive_rates.items()
        ]
        return "; ".join([f"AUC {self.auc}", *rates])


def evaluate_membership(
    scores: ArrayLike,
    members: ArrayLike,
    *,
    false_positive_rates: Iterable[float] = FALSE_POSITIVE_RATES,
    confidence: float = 0.95,
) -> Membership:
    """Scores an attack. The intervals take the rows to be independent draws.

    Args:
        scores: The attack's score for each row. A higher one says "member".
        members: Whether each row truly is one.
        false_positive_rates: The shares of non-members that the attack may wrongly accuse.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The AUC and the true-positive rates, with intervals.

    Example:
        >>> from fedsim.dp import attacks
        >>> print(attacks.evaluate_membership([0.9, 0.4, 0.6, 0.1], [1, 1, 0, 0]).auc)
        0.750 (0.061 to 1.000)
    """
    ranked, confidence = checked_scores("scores", scores), checked_confidence(confidence)
    flags = checked_members(members, count=len(ranked))
    inside, outside = np.sort(ranked[flags]), np.sort(ranked[~flags])
    if not inside.size or not outside.size:
        raise InputError("An attack is scored on both members and non-members. Give some of each.")
    beaten = outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")
    auc = float(beaten.mean()) / (2 * len(outside))
    # Whatever the scores, an AUC varies no more than the share of heads in this many coins.
    coins = min(len(inside), len(outside))
    limits = share_interval(auc * coins, coins, confidence=confidence)
    rates = [
        checked_number("a false-positive rate", rate, at_most=1, positive=True)
        for rate in false_positive_rates
    ]
    return Membership(
        auc=Interval(auc, limits.lower, limits.upper),
        true_positive_rates={rate: _rate_at(rate, inside, outside, confidence) for rate in rates},
        members=len(inside),
        non_members=len(outside),
        confidence=confidence,
        _inside=inside,
        _outside=outside,
    )


def loss_threshold_attack(
    member_losses: ArrayLike,
    other_losses: ArrayLike,
    *,
    false_positive_rates: Iterable[float] = FALSE_POSITIVE_RATES,
    confidence: float = 0.95,
) -> Membership:
    """Calls a row a member when the model's loss on it is low (Yeom et al. 2018).

    Args:
        member_losses: The model's loss on each row that it was trained on.
        other_losses: Its loss on like rows that it was not.
        false_positive_rates: The shares of non-members that the attack may wrongly accuse.
        confidence: The least probability with which the result's bounds hold.

    Returns:
        The AUC and the true-positive rates, with intervals.

    Example:
        >>> from fedsim.dp import attacks
        >>> print(attacks.loss_threshold_attack([0.1, 0.2, 0.7], [0.5, 0.9, 1.4]).auc)
        0.889 (0.211 to 1.000)
    """
    inside = checked_scores("member_losses", member_losses)
    outside = checked_scores("other_losses", other_losses)
    return evaluate_membership(
        -np.concatenate([inside, outside]),
        np.arange(len(inside) + len(outside)) < len(inside),
        false_positive_rates=false_positive_rates,
        confidence=confidence,
    )


def _found(inside: Floats, outside: Floats, allowed: ArrayLike) -> Floats:
    """How many members score above all but `allowed` of the non-members. Both are sorted."""
    rank = len(outside) - 1 - np.asarray(allowed).astype(int)
    above = len(inside) - inside.searchsorted(outside[rank.clip(0, len(outside) - 1)], "right")
    return np.select([rank < 0, rank >= len(outside)], [len(inside), 0], above).astype(np.float64)


def _rate_at(rate: float, inside: Floats, outside: Floats, confidence: float) -> Interval | None:
    """The interval covers the luck of the threshold as well as that of the members."""
    others, risk = len(outside), (1 - confidence) / 4
    allowed = int(rate * others + 1e-9)
    if not allowed:
        return None
    reach = int(10 * allowed**0.5) + 30
    counts = np.arange(max(0, allowed - reach), min(others, allowed + reach) + 1)
    # The thresholds whose true false-positive rates are surely below, and surely above, `rate`.
    fewest = counts[upper_limit(counts, others, risk=risk) <= rate].max(initial=-1)
    most = counts[lower_limit(counts + (counts < others), others, risk=risk) >= rate]
    low, found, high = _found(inside, outside, [fewest, allowed, most.min(initial=others)])
    return Interval(
        float(found) / len(inside),
        float(lower_limit(low, len(inside), risk=risk)),
        float(upper_limit(high, len(inside), risk=risk)),
    )
