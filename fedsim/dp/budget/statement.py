"""A budget's state at one moment, for people and for programs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedsim.dp import accounting
from fedsim.dp.budget.entries import Charge, Entry
from fedsim.dp.budget.ledger import BudgetLedger
from fedsim.dp.budget.rules import Cost, Rule
from fedsim.dp.events import Event, Gaussian, Neighbours, change_in_words
from fedsim.reprs import abridged

if TYPE_CHECKING:
    from fedsim.dp.accounting import Guarantee

FORMAT = 1
SLACK_WITHOUT_DELTA = 1e-5

_RULES = {"basic": "basic (epsilons and deltas add)", "zcdp": "zcdp (rho adds)"}


@dataclass(frozen=True)
class Held:
    """An open reservation."""

    name: str
    analyst: str
    remaining: Cost


@dataclass(frozen=True, kw_only=True)
class BudgetStatement:
    """A budget at one moment. `str()` gives the readable report.

    Attributes:
        rule: How spends add up.
        neighbours: Those that it holds for, or None until the first charge sets them.
        may_weaken: Whether "add_remove" would give way to "blank", since none were stated.
        unit: What it protects, or None until the first charge sets it.
        total: The whole budget.
        spent: Everything charged so far.
        reserved: What open reservations still hold.
        remaining: What is neither spent nor reserved.
        reservations: The open ones, each with its `name`, `analyst` and `remaining`.
        entries: The audit trail, oldest first.
    """

    rule: Rule
    neighbours: Neighbours | None
    may_weaken: bool = False  # from add_remove to blank, since no neighbours were stated
    unit: str | None
    total: Cost
    spent: Cost
    reserved: Cost
    remaining: Cost
    reservations: tuple[Held, ...]
    entries: tuple[Entry, ...]

    __repr__ = abridged

    @cached_property
    def if_fixed_in_advance(self) -> "tuple[Guarantee, ...]":
        """Figures that hold only if no release's cost was chosen after seeing another's result."""
        from fedsim.dp.accounting.plans import doubled, plan_of

        events: list[Event] = []
        for charge in (entry for entry in self.entries if isinstance(entry, Charge)):
            if self.neighbours != "replace" or charge.neighbours == "replace":
                events += plan_of(charge.events) or ()
            else:  # `doubled` cannot carry sampling over to a Rényi curve, so give it up
                events += [
                    replace(event, sampling_rate=1) if isinstance(event, Gaussian) else event
                    for event in doubled(plan_of(charge.events) or (), "replace")
                ]
        if not events or self.neighbours is None:
            return ()
        delta = self.total.delta or SLACK_WITHOUT_DELTA
        found = (accounting.guarantee(events, delta=delta, method=m) for m in ("advanced", "rdp"))
        stated: dict[str, Any] = {"neighbours": self.neighbours, "unit": self.unit}
        return tuple(replace(each, **stated) for each in found if each.private)

    def to_dict(self) -> dict[str, object]:
        """The same facts, for JSON."""
        return {
            "format": FORMAT,
            **asdict(replace(self, entries=())),
            "entries": [_entry_dict(entry) for entry in self.entries],
            "if_fixed_in_advance": [
                {key: value for key, value in asdict(each).items() if key != "events"}
                for each in self.if_fixed_in_advance
            ],
        }

    def __str__(self) -> str:
        total = str(self.total)
        if self.total.rho is not None:
            total += f", which implies {replace(self.total, rho=None)}"
        summary = [
            ("Budget", total),
            ("Rule", _RULES[self.rule]),
            ("Neighbours", self._neighbours_in_words()),
            ("Unit", self.unit or "set by the first charge"),
            ("Spent", self.spent),
            ("Reserved", self.reserved),
            ("Remaining", self.remaining),
        ]
        sections = [_columns(summary)]
        if self.if_fixed_in_advance:
            figures = [
                (each.method, Cost(each.epsilon, each.delta), _order(each.order))
                for each in self.if_fixed_in_advance
            ]
            heading = "Had every cost been fixed in advance, the releases would also satisfy:"
            sections.append(f"{heading}\n{_columns(figures)}")
        if self.reservations:
            held = [(each.name, each.analyst, each.remaining) for each in self.reservations]
            sections.append(_columns([("Reservation", "Analyst", "Remaining"), *held]))
        if self.entries:
            header = ("#", "Time (UTC)", "Analyst", "Action", "Cost", "Description")
            sections.append(_columns([header, *map(_entry_row, self.entries)]))
        return "\n\n".join(sections)

    def _neighbours_in_words(self) -> str:
        if self.neighbours is None:
            return "set by the first charge"
        words = change_in_words(self.neighbours)
        if self.may_weaken:
            return f"{words}, until a release that shows the row counts is charged"
        return words if self.neighbours == "add_remove" else f"{words}; row counts are public"


def statement_of(ledger: BudgetLedger) -> BudgetStatement:
    terms = ledger.terms
    return BudgetStatement(
        rule=terms.rule,
        neighbours=ledger.neighbours,
        may_weaken=ledger.may_weaken,
        unit=ledger.unit,
        total=replace(terms.cost(ledger.total), epsilon=terms.epsilon),
        spent=terms.cost(ledger.spent),
        reserved=terms.cost(ledger.reserved),
        remaining=terms.cost(ledger.available()),
        reservations=tuple(
            Held(name, ledger.holder(name), terms.cost(ledger.available(name)))
            for name in ledger.open_reservations()
        ),
        entries=tuple(ledger.entries()),
    )


def _order(order: float | None) -> str:
    return "" if order is None else f"at order {order:.4g}"


def _entry_dict(entry: Entry) -> dict[str, Any]:
    stored = asdict(entry) | {"time": entry.time.isoformat()}
    if isinstance(entry, Charge):
        del stored["repeated"]
        stored["events"] = [event.to_dict() for event in entry.events]
    return stored


def _entry_row(entry: Entry) -> tuple[object, ...]:
    action: str = entry.action
    if entry.reservation is not None:
        action += f" {'from ' if entry.action == 'spend' else ''}{entry.reservation}"
    time = f"{entry.time:%Y-%m-%d %H:%M:%S}"
    return entry.number, time, entry.analyst, action, entry.cost, entry.description


def _columns(rows: Sequence[Sequence[object]]) -> str:
    """Aligned text. Control characters are escaped, so a description cannot forge a line."""
    cells = [
        ["".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell)) for cell in row]
        for row in rows
    ]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
