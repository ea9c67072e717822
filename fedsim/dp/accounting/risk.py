"""What a guarantee means for the strongest possible membership attack."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from fedsim.dp.accounting.accountants import epsilon
from fedsim.dp.accounting.search import least
from fedsim.dp.events import Event, Neighbours, checked_number, merge


@dataclass(frozen=True)
class AttackRisk:
    """Upper bounds for an attacker who knows every other unit and sees every release.

    Attributes:
        advantage: The most by which the true-positive rate can exceed the false-positive rate.
        true_positive_rates: The highest true-positive rate at each false-positive rate.
    """

    advantage: float
    true_positive_rates: Mapping[float, float]


def attack_risk(
    events: Event | Iterable[Event],
    *,
    false_positive_rates: Iterable[float] = (0.001, 0.01, 0.1),
    neighbours: Neighbours = "add_remove",
) -> AttackRisk:
    """Bounds every membership attack on the releases.

    Each (epsilon, delta) that holds limits every test (Kairouz, Oh and Viswanath 2015). Taking the
    best of them for each rate is far tighter than reading off a single pair.

    Args:
        events: One event or several.
        false_positive_rates: The shares of non-members that the attack may wrongly accuse.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".

    Returns:
        The bounds.

    Example:
        >>> from fedsim import dp
        >>> risk = dp.attack_risk(dp.Gaussian(noise_multiplier=2), false_positive_rates=[0.01])
        >>> round(risk.advantage, 2), round(risk.true_positive_rates[0.01], 2)
        (0.2, 0.03)
    """
    events = merge(events)
    rates = [checked_number("a false-positive rate", r, at_most=1) for r in false_positive_rates]

    def best(limit: Callable[[float, float], float], *, near: float) -> float:
        def at(log_odds: float) -> float:
            delta = 1 / (1 + math.exp(-log_odds))
            return limit(epsilon(events, delta=delta, neighbours=neighbours), delta)

        start = round(math.log(max(near, 1e-9)))
        return min(1.0, least(at, start=start, low=-25, high=12, within=1 / 8)[1])

    advantage = best(_advantage, near=0.4)
    return AttackRisk(
        advantage=advantage,
        true_positive_rates={
            rate: min(rate + advantage, best(partial(_true_positives, rate), near=advantage / 2))
            for rate in rates
        },
    )


def attack_risk_at(
    *, epsilon: float, delta: float, false_positive_rates: Iterable[float] = (0.001, 0.01, 0.1)
) -> AttackRisk:
    """Bounds every membership attack from one (epsilon, delta) alone.

    Args:
        epsilon: The guarantee's epsilon.
        delta: The guarantee's delta.
        false_positive_rates: The shares of non-members that the attack may wrongly accuse.

    Returns:
        The bounds. Those of `attack_risk` are tighter, if the events are known.

    Example:
        >>> from fedsim.dp import accounting
        >>> round(accounting.attack_risk_at(epsilon=1, delta=0).advantage, 2)
        0.46
    """
    rates = {rate: _true_positives(rate, epsilon, delta) for rate in false_positive_rates}
    return AttackRisk(advantage=_advantage(epsilon, delta), true_positive_rates=rates)


def _advantage(epsilon: float, delta: float) -> float:
    return delta + (1 - delta) * math.tanh(epsilon / 2)


def _true_positives(false_positives: float, epsilon: float, delta: float) -> float:
    if epsilon > 700:
        return 1.0
    return min(
        delta + math.exp(epsilon) * false_positives,
        1 - math.exp(-epsilon) * max(0.0, 1 - delta - false_positives),
    )
