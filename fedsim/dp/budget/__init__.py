"""A privacy budget that refuses to be overspent, with an append-only record of its use."""

from fedsim.dp.budget.budget import Budget, Reservation, Spendable
from fedsim.dp.budget.entries import Charge, Entry
from fedsim.dp.budget.rules import Cost, Rule
from fedsim.dp.budget.statement import BudgetStatement

__all__ = [
    "Budget",
    "BudgetStatement",
    "Charge",
    "Cost",
    "Entry",
    "Reservation",
    "Rule",
    "Spendable",
]
