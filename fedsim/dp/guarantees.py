"""The record of a guarantee, which accountants give, budgets charge and releases carry."""

import math
from dataclasses import dataclass

from fedsim.dp.events import Event, Neighbours, change_in_words
from fedsim.reprs import abridged

NOT_PRIVATE = "not private"


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """(epsilon, delta)-DP for one `unit` under `neighbours`.

    Attributes:
        epsilon: The bound. If it is infinite, nothing is proved.
        delta: The chance that the bound fails.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        events: What a ledger books for it, if it is to be charged.
        method: The accountant that proved it, if one did.
        order: The best Rényi order, for the methods that have one.
    """

    epsilon: float
    delta: float
    neighbours: Neighbours
    unit: str = "record"
    events: tuple[Event, ...] = ()
    method: str = ""
    order: float | None = None

    __repr__ = abridged

    @property
    def private(self) -> bool:
        """Whether it proves anything."""
        return math.isfinite(self.epsilon)

    def __str__(self) -> str:
        if not self.private:
            return (
                f"no bound by {self.method}"
                if self.method not in ("", NOT_PRIVATE)
                else NOT_PRIVATE
            )
        method = f" ({self.method})" if self.method else ""
        return (
            f"epsilon {self.epsilon:.4g} at delta {self.delta:g}, "
            f"for {change_in_words(self.neighbours, self.unit)}{method}"
        )
