"""What vertical training and prediction take from a budget."""

from dataclasses import replace
from functools import partial

from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.dp.events import Event
from fedsim.errors import InputError


def check_private(budget: Budget | Reservation | None, *, private: bool) -> None:
    if budget is not None and not private:
        raise InputError("A budget cannot cover a run with no noise, or a reproducible one.")


def charge(
    budget: Budget | Reservation | None, cost: Event, purpose: str, *, dry_run: bool = False
) -> None:
    """Charges `cost` for one person, whose values are replaced at every party.

    A blank row is one such replacement, so a budget that protects blanks takes the same cost.
    """
    if budget is None:
        return
    spend = partial(
        budget.spend, description=f"{purpose}, taking the keys as public", unit="person"
    )
    try:
        spend(replace(cost, neighbours="replace"), dry_run=dry_run)
    except InputError:
        spend(replace(cost, neighbours="blank"), dry_run=dry_run)
