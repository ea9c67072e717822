"""The privacy loss distribution (PLD) accountant: within about 0.2% of the true epsilon.

This file picks each event's worst pair, `grid` picks the grid, and `composition` has dp-accounting
do the rest. Gaussian noise without sampling has a closed form, which needs neither.
"""

import math

from fedsim.dp.accounting.analytic_gaussian import gaussian_epsilon
from fedsim.dp.accounting.discretization import choose_grid
from fedsim.dp.accounting.dominating_pairs import GaussianPair, Pair, Parts, ResponsePair
from fedsim.dp.accounting.interface import NO_BOUND, Bound
from fedsim.dp.accounting.plans import Plan, coarsened, doubled
from fedsim.dp.events import ZCDP, ApproximateDP, Gaussian, Neighbours

# Past these limits floats overflow or cancel, and Rényi DP answers instead.
LEAST_DELTA = 1e-30
SHIFTS = (1e-9, 18.0)

MOST_KINDS = 160


def pld_bound(plan: Plan, delta: float, neighbours: Neighbours) -> Bound:
    sampled = any(isinstance(step, Gaussian) and step.sampling_rate < 1 for step in plan)
    if not all(isinstance(step, Gaussian) for step in plan):
        return _on_a_grid(plan, delta, neighbours)
    found = _on_a_grid(plan, delta, neighbours) if sampled else NO_BOUND
    if found.tight:
        return found
    # Exact without sampling, and since sampling can only help, a bound with it.
    closed_form = gaussian_epsilon(shift=_shift(doubled(plan, neighbours)), delta=delta)
    return Bound(min(found.epsilon, closed_form), tight=not sampled)


def _on_a_grid(plan: Plan, delta: float, neighbours: Neighbours) -> Bound:
    parts = _parts(plan, neighbours)
    if parts is None or delta < LEAST_DELTA:
        return NO_BOUND
    for pair, _ in parts:
        if isinstance(pair, GaussianPair) and not SHIFTS[0] <= pair.shift <= SHIFTS[1]:
            return NO_BOUND
        if isinstance(pair, ResponsePair) and pair.delta >= delta:
            return NO_BOUND
    choice = choose_grid(parts, delta)
    if choice is None:
        return NO_BOUND
    from fedsim.dp.accounting.composition import composed_epsilon

    try:
        epsilon = composed_epsilon(parts, choice)
    except ValueError:  # the library refuses a dot within rounding of a sampled loss's limit
        return NO_BOUND
    return Bound(epsilon, tight=choice.tight and math.isfinite(epsilon))


def _parts(plan: Plan, neighbours: Neighbours) -> Parts | None:
    """The worst pairs, with all unsampled noise as one. zCDP alone fixes no worst pair."""
    unsampled: Plan = tuple(s for s in plan if isinstance(s, Gaussian) and s.sampling_rate == 1)
    rest = tuple(s for s in plan if not isinstance(s, Gaussian) or s.sampling_rate < 1)
    # A kind takes longer the more it repeats. The last is left as it is, for calibration to vary.
    repeats = max((step.count for step in rest[:-1]), default=1)
    rest = coarsened(rest[:-1], kinds=round(MOST_KINDS / (1 + math.log10(repeats) / 2))) + rest[-1:]
    parts: list[tuple[Pair, int]] = []
    for step, distant in zip(rest, doubled(rest, neighbours), strict=True):
        if isinstance(step, Gaussian) and step.sampling_rate < 1:
            rate = step.sampling_rate
            other = rate if neighbours == "replace" else 0.0
            parts.append((GaussianPair(1 / step.noise_multiplier, rate, other), step.count))
        elif isinstance(distant, Gaussian):  # its rate was rounded up to 1
            unsampled += (step,)
        elif isinstance(distant, ZCDP):
            return None
        else:
            own_delta = distant.delta if isinstance(distant, ApproximateDP) else 0.0
            parts.append((ResponsePair(distant.epsilon, own_delta), step.count))
    if unsampled:
        parts.insert(0, (GaussianPair(_shift(doubled(unsampled, neighbours)), 1.0, 0.0), 1))
    return tuple(parts)


def _shift(plan: Plan) -> float:
    """The shift of the one Gaussian release that costs what the plan's would without sampling."""
    steps = (step for step in plan if isinstance(step, Gaussian))
    return math.hypot(*(math.sqrt(step.count) / step.noise_multiplier for step in steps))
