"""What a sweep's runs cost together, were all of their models released."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from fedsim.dp.accounting import renyi_cost
from fedsim.dp.accounting.renyi import converted
from fedsim.federation.result import Events
from fedsim.plan.plan import Plan
from fedsim.plan.units import planned_units
from fedsim.workflows.sweep.journal import TrialOutcome, TrialSpending
from fedsim.workflows.sweep.tables import Composed

# Whole orders are quick to compute, so the others are tried only when 2 is the best of those.
_HIGHER_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_LOWER_ORDERS = (1.75, 1.5, 1.35, 1.2, 1.1)


def spending_of(plan: Plan) -> TrialSpending | None:
    """The most that the plan lets any unit spend. Missed rounds only lower it."""
    if not plan.noised:
        return None
    ledgers = tuple(unit.events for unit in planned_units(plan))
    return TrialSpending(unit=plan.scenario.privacy.unit, delta=plan.delta, ledgers=ledgers)


def compose(outcomes: Sequence[TrialOutcome]) -> tuple[Composed, ...]:
    """One guarantee for the noised runs of each unit of privacy, at the least of their deltas.

    From one seed to the next a record changes site, and may be held out, so no one ledger is its
    own. Each run is therefore priced at the greatest Rényi divergence of any of its ledgers, and
    those add up (Mironov 2017), whatever the path that the record takes through the runs.
    """
    noised = [(outcome, outcome.spending) for outcome in outcomes if outcome.spending]
    composed = []
    for unit in dict.fromkeys(spending.unit for _, spending in noised):
        runs, spendings = zip(*[pair for pair in noised if pair[1].unit == unit], strict=True)
        delta = min(spending.delta for spending in spendings)
        epsilon = runs[0].epsilon
        if len(runs) > 1:
            epsilon = _epsilon(Counter(frozenset(each.ledgers) for each in spendings), delta)
        private = all(run.private for run in runs)
        composed.append(Composed(unit, len(runs), epsilon, delta, private))
    return tuple(composed)


def _epsilon(runs: Counter[frozenset[Events]], delta: float) -> float:
    @cache
    def at(order: float) -> float:
        cost = sum(
            count * max(renyi_cost(events, order=order) for events in ledgers)
            for ledgers, count in runs.items()
        )
        return converted(cost, excess=order - 1, delta=delta)

    best = at(2)
    for orders in (_HIGHER_ORDERS, _LOWER_ORDERS):
        for order in orders:
            if at(order) > best:
                break
            best = at(order)
        if best < at(2):
            break
    return max(0.0, best)
