"""Events in the form that accountants read, and the rewritings of them that stay valid."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fedsim.dp.events import (
    VAST,
    ZCDP,
    ApproximateDP,
    Event,
    Gaussian,
    Laplace,
    Neighbours,
    PureDP,
    merge,
)

# A plan's steps are merged, each cost something, and each have noise. Laplace is written as PureDP.
Step = Gaussian | PureDP | ApproximateDP | ZCDP
Plan = tuple[Step, ...]


def plan_of(events: Event | Iterable[Event]) -> Plan | None:
    """The events in the form that accountants read, or None if one of them is not private."""
    plan: list[Step] = []
    # The arithmetic is the same for any neighbours, so like steps merge across them.
    for event in merge(replace(each, neighbours="add_remove") for each in merge(events)):
        match event:
            case Gaussian(sampling_rate=0) | PureDP(epsilon=0) | ZCDP(rho=0):
                pass
            case ApproximateDP(epsilon=0, delta=0):
                pass
            case _ if not event.private:
                return None
            case Gaussian() if event.noise_multiplier > VAST:  # whose square would overflow
                plan.append(replace(event, noise_multiplier=VAST))
            case Laplace():
                plan.append(PureDP(epsilon=1 / event.noise_multiplier, count=event.count))
            case _:
                plan.append(event)
    return tuple(plan)


def doubled(plan: Plan, neighbours: Neighbours) -> Plan:
    """Under replacement, the plan for twice the distance: one removal and one addition.

    A sampled Gaussian keeps its rate. That is right for one release's (epsilon, delta) and for
    bounds that ignore sampling, but not for its Rényi curve or its loss distribution.
    """
    if neighbours != "replace":
        return plan
    twice: list[Step] = []
    for event in plan:
        match event:
            case Gaussian():
                twice.append(replace(event, noise_multiplier=event.noise_multiplier / 2))
            case PureDP():
                twice.append(replace(event, epsilon=2 * event.epsilon))
            case ApproximateDP():
                growth = 1 + math.exp(event.epsilon) if event.epsilon < 709 else math.inf
                delta = min(1.0, event.delta * growth) if event.delta else 0.0
                twice.append(replace(event, epsilon=2 * event.epsilon, delta=delta))
            case ZCDP():
                twice.append(replace(event, rho=4 * event.rho))
    return tuple(twice)


def delta_left(plan: Plan, delta: float) -> float:
    """What remains of delta after the events that bring their own; negative if they need more."""
    owed = math.fsum(each.delta * each.count for each in plan if isinstance(each, ApproximateDP))
    # Three deltas of 1e-6 fit in 3e-6, whichever way their product rounds.
    return 0.0 if math.isclose(owed, delta, rel_tol=1e-15) else delta - owed


def coarsened(plan: Plan, *, kinds: int) -> Plan:
    """A plan that costs at least as much, with parameters rounded until few kinds of step remain.

    This bounds the work for a schedule that changes its noise at every step.
    """
    rounded, per_doubling = plan, 1024
    while len(rounded) > kinds and per_doubling:
        counts: Counter[tuple[type[Step], tuple[tuple[str, Any], ...]]] = Counter()
        for step in plan:
            counts[type(step), _worsened(step, per_doubling)] += step.count
        if len(counts) <= kinds or per_doubling == 1:
            rounded = tuple(kind(**dict(values), count=n) for (kind, values), n in counts.items())
        per_doubling //= 2
    return rounded


def _worsened(step: Step, per_doubling: int) -> tuple[tuple[str, float], ...]:
    def up(value: float) -> float:
        mantissa, exponent = math.frexp(value)
        return math.ldexp(math.ceil(mantissa * 2 * per_doubling) / (2 * per_doubling), exponent)

    match step:
        case Gaussian(sampling_rate=rate, noise_multiplier=noise):
            return ("sampling_rate", up(rate)), ("noise_multiplier", -up(-noise))
        case PureDP():
            return (("epsilon", up(step.epsilon)),)
        case ApproximateDP():
            return ("epsilon", up(step.epsilon)), ("delta", step.delta)
        case ZCDP():
            return (("rho", up(step.rho)),)
