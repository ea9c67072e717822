"""The lines of a budget's audit trail."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fedsim.dp.budget.rules import Cost
from fedsim.dp.events import Event, Neighbours

Action = Literal["spend", "reserve", "release"]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A line of the audit trail.

    Attributes:
        number: Its place in the trail.
        time: When it was written, in UTC.
        action: "spend", "reserve" or "release".
        analyst: Who did it.
        description: What it was for.
        cost: The amount that was spent, set aside or returned.
        reservation: The one that was made, drawn on or released, if any.
    """

    number: int
    time: datetime
    action: Action
    analyst: str
    description: str
    cost: Cost
    reservation: str | None


@dataclass(frozen=True, kw_only=True)
class Charge(Entry):
    """An `Entry` for a spend.

    Attributes:
        events: The releases that it paid for.
        neighbours: Those for which their noise was sized.
        unit: What they protect.
        key: The one given to `spend`, if any.
        repeated: Whether the key was paid for before, so that nothing was charged now.
    """

    events: tuple[Event, ...]
    neighbours: Neighbours
    unit: str
    key: str | None
    repeated: bool = False
