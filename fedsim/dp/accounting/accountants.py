"""The accountants by name, and the tightest guarantee that they give."""

from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from types import MappingProxyType

from fedsim.dp.accounting.classic import advanced_bound, basic_bound
from fedsim.dp.accounting.interface import Accountant, Bound, Guarantee, relations
from fedsim.dp.accounting.plans import Plan, plan_of
from fedsim.dp.accounting.pld import pld_bound
from fedsim.dp.accounting.renyi import rdp_bound, zcdp_bound
from fedsim.dp.events import Event, Gaussian, Neighbours, checked_delta, merge
from fedsim.errors import InputError, suggest

_cached_pld = lru_cache(maxsize=2**14)(pld_bound)

ACCOUNTANTS: Mapping[str, Accountant] = MappingProxyType(
    {
        accountant.name: accountant
        for accountant in (
            Accountant("basic", "adds the releases' epsilons", basic_bound),
            Accountant("advanced", "the advanced composition theorem", advanced_bound),
            Accountant(
                "zcdp-classic", "zCDP, textbook conversion", partial(zcdp_bound, classic=True)
            ),
            Accountant("zcdp", "zCDP, which gains nothing from sampling", zcdp_bound),
            Accountant(
                "rdp-classic", "Rényi DP, textbook conversion", partial(rdp_bound, classic=True)
            ),
            Accountant("rdp", "Rényi DP at its best order", rdp_bound),
            Accountant("pld", "the privacy loss distribution", _cached_pld),
        )
    }
)


def guarantee(
    events: Event | Iterable[Event],
    *,
    delta: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    method: str | None = None,
) -> Guarantee:
    """The guarantee of events whose parameters were fixed in advance, by the tightest method.

    It is never below the true epsilon. Spending that is chosen after seeing results needs a
    `Budget` instead.

    Args:
        events: One event or several.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        neighbours: "add_remove", "blank" or "replace". The result names these if all the events
            hold for them, and otherwise the events' own.
        unit: Only labels the result: it is whatever the events' sensitivity bounds.
        method: A key of `ACCOUNTANTS`, to use in place of the tightest.

    Returns:
        The epsilon, with what it holds for and the method that proved it.

    Example:
        >>> from fedsim import dp
        >>> print(dp.guarantee(dp.Gaussian(noise_multiplier=2), delta=1e-5))
        epsilon 1.993 at delta 1e-05, for adding or removing one record (pld)
    """
    events = merge(events)
    if method is None:
        plan = plan_of(events)
        delta, priced = checked_delta(delta), relations(events, neighbours)[0]
        method = _tightest(plan, delta, priced) if plan else "basic"
    elif method not in ACCOUNTANTS:
        raise InputError(
            f"method must be one of {', '.join(ACCOUNTANTS)}, not {method!r}."
            + suggest(str(method), ACCOUNTANTS)
        )
    return ACCOUNTANTS[method].guarantee(events, delta=delta, neighbours=neighbours, unit=unit)


def epsilon(
    events: Event | Iterable[Event], *, delta: float, neighbours: Neighbours = "add_remove"
) -> float:
    """The epsilon of events whose parameters were fixed in advance, as `guarantee` finds it.

    Args:
        events: One event or several.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".

    Returns:
        An upper bound: 0 for no events, and infinite for a release without noise.

    Example:
        >>> from fedsim import dp
        >>> round(dp.epsilon(dp.Gaussian(noise_multiplier=2, count=4), delta=1e-5), 2)
        4.38
    """
    return guarantee(events, delta=delta, neighbours=neighbours).epsilon


def compare(
    events: Event | Iterable[Event], *, delta: float, neighbours: Neighbours = "add_remove"
) -> dict[str, Guarantee]:
    """Prices the same events by every accountant.

    Args:
        events: One event or several.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".

    Returns:
        Each accountant's guarantee, by its name.

    Example:
        >>> from fedsim import dp
        >>> from fedsim.dp import accounting
        >>> found = accounting.compare(dp.PureDP(epsilon=0.1, count=100), delta=1e-5)
        >>> [round(found[name].epsilon, 1) for name in ("basic", "advanced", "pld")]
        [10.0, 5.9, 4.3]
    """
    events = merge(events)
    return {
        name: accountant.guarantee(events, delta=delta, neighbours=neighbours)
        for name, accountant in ACCOUNTANTS.items()
    }


@lru_cache(maxsize=2**14)
def _tightest(plan: Plan, delta: float, neighbours: Neighbours) -> str:
    bounds: dict[str, Bound] = {"pld": _cached_pld(plan, delta, neighbours)}
    if not bounds["pld"].tight:
        rivals = ["basic", "advanced", "zcdp", "rdp"]
    else:  # a short sum of pure releases can beat the grid by its rounding
        rivals = [] if any(isinstance(event, Gaussian) for event in plan) else ["basic"]
    bounds |= {name: ACCOUNTANTS[name].bound(plan, delta, neighbours) for name in rivals}
    return min(bounds, key=lambda name: bounds[name].epsilon)
