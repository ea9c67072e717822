"""Rényi DP (Mironov 2017), and zCDP, whose curve is a straight line (Bun and Steinke 2016)."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import lru_cache

from fedsim.dp.accounting.interface import NO_BOUND, Bound, relations
from fedsim.dp.accounting.plans import Plan, coarsened, delta_left, doubled, plan_of
from fedsim.dp.accounting.search import least
from fedsim.dp.events import (
    ZCDP,
    Event,
    Gaussian,
    Neighbours,
    checked_delta,
    checked_number,
    merge,
)
from fedsim.errors import InputError

# Orders are searched as 1 + 2**power. dp-accounting's time for one grows in step with the order.
WIDEST_POWER = 60
HIGHEST_SAMPLED_POWER = 11
MOST_SAMPLED_KINDS = 16
MOST_KINDS = 1024


def converted(cost: float, *, excess: float, delta: float, classic: bool = False) -> float:
    """Epsilon from a Rényi cost at order 1 + `excess`.

    Canonne, Kamath and Steinke 2020, proposition 12; or, if `classic`, Mironov's proposition 3.
    """
    textbook = cost - math.log(delta) / excess
    if classic:
        return textbook
    return textbook - math.log1p(excess) / excess - math.log1p(1 / excess)


def zcdp_cost(events: Event | Iterable[Event], *, neighbours: Neighbours = "add_remove") -> float:
    """The events' total rho. Sampling earns nothing, and events' own deltas come on top.

    Args:
        events: One event or several.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".

    Returns:
        The rho, which is infinite for a release without noise.

    Example:
        >>> from fedsim import dp
        >>> from fedsim.dp import accounting
        >>> round(accounting.zcdp_cost(dp.Gaussian(noise_multiplier=2, count=4)), 3)
        0.5
    """
    events = merge(events)
    plan = plan_of(events)
    return math.inf if plan is None else _rho(doubled(plan, relations(events, neighbours)[0]))


def zcdp_for(*, epsilon: float, delta: float) -> float:
    """The largest rho whose zCDP guarantee implies (epsilon, delta).

    Args:
        epsilon: The target.
        delta: The chance that the bound by epsilon fails, such as 1e-5.

    Returns:
        The rho.

    Example:
        >>> from fedsim import dp
        >>> round(dp.zcdp_for(epsilon=1, delta=1e-5), 4)
        0.0306
    """
    epsilon = checked_number("epsilon", epsilon, positive=True)
    delta = checked_delta(delta, positive=True)

    def negative_rho(power: float) -> float:
        excess = math.exp2(power)
        return (converted(0, excess=excess, delta=delta) - epsilon) / (1 + excess)

    _, best = least(negative_rho, start=0, low=-WIDEST_POWER, high=WIDEST_POWER, within=2**-24)
    if best >= 0:
        raise InputError(f"epsilon {epsilon:g} is too small to reach at delta {delta:g}.")
    return -best * (1 - 1e-10)


def renyi_cost(
    events: Event | Iterable[Event], *, order: float, neighbours: Neighbours = "add_remove"
) -> float:
    """The events' total Rényi divergence at one order. Events' own deltas come on top.

    Args:
        events: One event or several.
        order: The Rényi order, above 1.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".

    Returns:
        The divergence, which is infinite for a release without noise.

    Example:
        >>> from fedsim import dp
        >>> from fedsim.dp import accounting
        >>> round(accounting.renyi_cost(dp.Gaussian(noise_multiplier=2), order=8), 3)
        1.0
    """
    if checked_number("order", order) <= 1:
        raise InputError(f"order must be above 1, not {order!r}.")
    events = merge(events)
    plan = plan_of(events)
    return math.inf if plan is None else _curve(plan, relations(events, neighbours)[0])(order)


def zcdp_bound(plan: Plan, delta: float, neighbours: Neighbours, *, classic: bool = False) -> Bound:
    plan = doubled(plan, neighbours)
    rho = _rho(plan)
    return _best_order(lambda order: rho * order, delta_left(plan, delta), classic=classic)


def rdp_bound(plan: Plan, delta: float, neighbours: Neighbours, *, classic: bool = False) -> Bound:
    spare = delta_left(doubled(plan, neighbours), delta)
    sampled = tuple(step for step in plan if isinstance(step, Gaussian) and step.sampling_rate < 1)
    others = tuple(
        step for step in plan if not isinstance(step, Gaussian) or step.sampling_rate == 1
    )
    plan = coarsened(sampled, kinds=MOST_SAMPLED_KINDS) + coarsened(others, kinds=MOST_KINDS)
    return _best_order(_curve(plan, neighbours), spare, classic=classic, costly=bool(sampled))


def _best_order(
    curve: Callable[[float], float], delta: float, *, classic: bool, costly: bool = False
) -> Bound:
    if delta <= 0:
        return NO_BOUND

    def order_at(power: float) -> float:
        order = 1 + math.exp2(power)
        # Whole orders have a finite sum, where fractional ones have a long series.
        return round(order) if costly and power > 4 else order

    def epsilon_at(power: float) -> float:
        order = order_at(power)
        return converted(curve(order), excess=order - 1, delta=delta, classic=classic)

    power, epsilon = least(
        epsilon_at,
        start=0,
        low=-12 if costly else -40,
        high=WIDEST_POWER,
        within=2**-5 if costly else 2**-24,
    )
    return Bound(epsilon + abs(epsilon) * 1e-13, order=float(order_at(power)))


def _rho(plan: Plan) -> float:
    total = 0.0
    for event in plan:
        if isinstance(event, ZCDP):
            total += event.count * event.rho
        else:
            shift = 1 / event.noise_multiplier if isinstance(event, Gaussian) else event.epsilon
            total += event.count * shift * shift / 2
    return total


def _curve(plan: Plan, neighbours: Neighbours) -> Callable[[float], float]:
    pairs = list(zip(plan, doubled(plan, neighbours), strict=True))

    def cost(order: float) -> float:
        total = 0.0
        for event, distant in pairs:
            bound = _rho((distant,)) * order
            if isinstance(event, Gaussian) and event.sampling_rate < 1:
                bound = min(bound, event.count * _sampled(event, order, neighbours))
            elif not isinstance(distant, Gaussian | ZCDP):
                bound = min(bound, event.count * _randomised_response(distant.epsilon, order))
            total += bound
        return total

    return cost


def _randomised_response(epsilon: float, order: float) -> float:
    """The worst that an epsilon-DP release can cost (Mironov 2017, proposition 5)."""
    relief = math.log1p(math.exp(-epsilon)) - math.log1p(math.exp(-(2 * order - 1) * epsilon))
    return min(epsilon, epsilon - (relief - 1e-15) / (order - 1))


def _sampled(event: Gaussian, order: float, neighbours: Neighbours) -> float:
    def one_step(order: float) -> float:
        return _sampled_step(event.sampling_rate, event.noise_multiplier, order)

    if neighbours != "replace":
        return one_step(order)
    # Through the table without the unit, by the weak triangle inequality (Mironov, corollary 4).
    return (order - 0.5) / (order - 1) * one_step(2 * order) + one_step(2 * order - 1)


@lru_cache(maxsize=4096)
def _sampled_step(rate: float, noise_multiplier: float, order: float) -> float:
    """Mironov, Talwar and Zhang 2019, as dp-accounting computes it."""
    if order > 1 + 2**HIGHEST_SAMPLED_POWER:
        return math.inf
    import dp_accounting  # takes a second, so only this rare path pays for it

    logging.getLogger("absl").addFilter(_unless_series_warning)
    step = dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent(noise_multiplier)
    )
    cost = float(dp_accounting.rdp.RdpAccountant([order]).compose(step).rdp[0])
    # Its logarithm of a sum near 1 has an absolute error, which a count would multiply.
    return math.inf if math.isnan(cost) else max(cost, 0.0) + 2e-15 * order / (order - 1)


def _unless_series_warning(record: logging.LogRecord) -> bool:
    """An order whose series is too long comes back infinite, and the search simply avoids it."""
    return "failed to converge" not in str(record.msg)
