"""Composition and amplification theorems that see each release only as an (epsilon, delta)."""

import math

from fedsim.dp.accounting.analytic_gaussian import gaussian_epsilon
from fedsim.dp.accounting.interface import NO_BOUND, Bound
from fedsim.dp.accounting.plans import Plan, delta_left, doubled
from fedsim.dp.accounting.renyi import zcdp_bound
from fedsim.dp.events import (
    ZCDP,
    ApproximateDP,
    Gaussian,
    Neighbours,
    PureDP,
    checked_number,
)
from fedsim.dp.exact import exact


def amplify(*, epsilon: float, delta: float = 0.0, sampling_rate: float) -> PureDP | ApproximateDP:
    """The cost of one (epsilon, delta) release that is run on a secret Poisson sample.

    Balle, Barthe and Gaboardi 2018, theorem 8. A sample that the adversary knows, such as the
    cohort of a round, amplifies nothing.

    Args:
        epsilon: The release's epsilon, on the sample.
        delta: Its delta.
        sampling_rate: Each unit's chance of being in the sample, independently.

    Returns:
        An event for the whole table.

    Example:
        >>> from fedsim import dp
        >>> round(dp.amplify(epsilon=1, sampling_rate=0.1).epsilon, 3)
        0.159
    """
    release = ApproximateDP(epsilon=epsilon, delta=delta)
    rate = checked_number("sampling_rate", sampling_rate, at_most=1, positive=True)
    amplified = _amplified(release.epsilon, rate)
    if release.delta == 0:
        return PureDP(epsilon=amplified)
    return ApproximateDP(epsilon=amplified, delta=release.delta * rate)


def basic_bound(plan: Plan, delta: float, neighbours: Neighbours) -> Bound:
    """Epsilons add, and so do deltas (Dwork and Roth 2014, theorem 3.16)."""
    plan = doubled(plan, neighbours)
    spare = delta_left(plan, delta)
    if spare < 0:
        return NO_BOUND
    releases = _releases(plan, spare)
    if any(math.isinf(epsilon) for epsilon, _ in releases):
        return NO_BOUND
    return Bound(float(sum(exact(epsilon) * count for epsilon, count in releases)))


def advanced_bound(plan: Plan, delta: float, neighbours: Neighbours) -> Bound:
    """Dwork, Rothblum and Vadhan 2010, theorem 3.3, or the plain sum where that is less."""
    basic = basic_bound(plan, delta, neighbours)
    plan = doubled(plan, neighbours)
    spare = delta_left(plan, delta)
    slack = spare / 2 if any(isinstance(event, Gaussian | ZCDP) for event in plan) else spare
    if slack <= 0:
        return basic
    releases = _releases(plan, spare - slack)
    if max(epsilon for epsilon, _ in releases) > 700:
        return basic
    drift = sum(count * epsilon * math.expm1(epsilon) for epsilon, count in releases)
    spread = math.hypot(*(math.sqrt(count) * epsilon for epsilon, count in releases))
    return Bound(min(basic.epsilon, drift + spread * math.sqrt(-2 * math.log(slack))))


def _releases(plan: Plan, spare: float) -> list[tuple[float, int]]:
    """Each event's (epsilon, count), sharing `spare` evenly among the releases that need delta."""
    share = spare / max(1, sum(each.count for each in plan if isinstance(each, Gaussian | ZCDP)))
    releases = []
    for event in plan:
        match event:
            case Gaussian(sampling_rate=rate):
                shift = 1 / event.noise_multiplier
                epsilon = _amplified(gaussian_epsilon(shift=shift, delta=share / rate), rate)
            case ZCDP():
                epsilon = max(0.0, zcdp_bound((ZCDP(rho=event.rho),), share, "add_remove").epsilon)
            case _:
                epsilon = event.epsilon
        releases.append((epsilon, event.count))
    return releases


def _amplified(epsilon: float, rate: float) -> float:
    if rate == 1:
        return epsilon
    if epsilon > 700:
        return epsilon + math.log(rate + math.exp(-epsilon))
    return math.log1p(rate * math.expm1(epsilon))
