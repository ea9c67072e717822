"""What every accountant takes and returns, and the cases on which all of them agree."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fedsim.dp.accounting.plans import Plan, plan_of
from fedsim.dp.events import (
    Event,
    Neighbours,
    checked_delta,
    checked_neighbours,
    merge,
    shared_neighbours,
)
from fedsim.dp.guarantees import NOT_PRIVATE as NOT_PRIVATE
from fedsim.dp.guarantees import Guarantee as Guarantee


class Bound(NamedTuple):
    """One method's answer. `tight` says that no other method could do noticeably better."""

    epsilon: float
    order: float | None = None
    tight: bool = False


NO_BOUND = Bound(math.inf)


def relations(events: tuple[Event, ...], asked: Neighbours) -> tuple[Neighbours, Neighbours]:
    """How to price the events (`replace` is twice the distance), and what the figure holds for.

    A guarantee never names neighbours for which one of its events is untrue.
    """
    own, asked = shared_neighbours(events), checked_neighbours(asked)
    if own == "replace":
        return "add_remove", own
    if own is None or asked == "replace":
        return "replace", "replace"
    return "add_remove", "blank" if "blank" in (own, asked) else "add_remove"


@dataclass(frozen=True)
class Accountant:
    """One way of composing a sequence of events whose parameters were fixed in advance.

    Each release may depend on earlier outputs. The result is never below the true epsilon.

    Attributes:
        name: Its key in `ACCOUNTANTS`.
        summary: The method, in a few words.
        bound: The mathematics, as a function of merged events, delta and neighbours.
    """

    name: str
    summary: str
    bound: Callable[[Plan, float, Neighbours], Bound]

    def guarantee(
        self,
        events: Event | Iterable[Event],
        *,
        delta: float,
        neighbours: Neighbours = "add_remove",
        unit: str = "record",
    ) -> Guarantee:
        """Composes events by this method alone.

        Args:
            events: One event or several.
            delta: The chance that the bound by epsilon fails, such as 1e-5.
            neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
            unit: What is protected: "record", "person" or "site".

        Returns:
            The guarantee, whose epsilon is infinite if the method proves nothing.
        """
        delta, events = checked_delta(delta), merge(events)
        priced, neighbours = relations(events, neighbours)
        plan = plan_of(events)
        if plan is None:
            bound = NO_BOUND
        else:
            bound = self.bound(plan, delta, priced) if plan else Bound(0.0)
        return Guarantee(
            epsilon=float(max(bound.epsilon, 0.0)),
            delta=delta,
            neighbours=neighbours,
            method=NOT_PRIVATE if plan is None else self.name,
            order=bound.order,
            unit=unit,
        )
