"""The bookkeeping of a budget inside one transaction. Every refusal is decided here."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from fedsim.dp.budget.entries import Action, Charge, Entry
from fedsim.dp.budget.rules import Amount, BudgetTerms
from fedsim.dp.events import (
    Event,
    Gaussian,
    Neighbours,
    change_in_words,
    event_from_dict,
    merge,
    sized_for,
)
from fedsim.errors import BudgetExceededError, InputError, suggest

# Version 0.1.0 booked runs and synthesis across sites as add_remove, though they show row counts.
_SHOWED_COUNTS = """neighbours = 'add_remove' AND (
    key IS NOT NULL AND description GLOB 'fedsim run *'
    OR description GLOB 'synthetic data by *, across sites'
    OR description GLOB 'DP-SGD on a *, taking the number of *s as public*')"""
_NEIGHBOURS = f"iif({_SHOWED_COUNTS}, 'blank', neighbours)"
_COLUMNS = f"*, {_NEIGHBOURS} AS holds_for"


class BudgetLedger:
    """Keeps `spent + reserved` within `total`, and each reservation's spending within itself."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        terms = db.execute("SELECT * FROM terms").fetchone()
        self.terms = BudgetTerms(terms["epsilon"], terms["delta"], terms["rule"])
        self.total = Amount.parse(terms["total"])
        last = self._row("1 ORDER BY number DESC")
        self.spent = Amount.parse(last["spent"]) if last else Amount()
        self.reserved = Amount.parse(last["reserved"]) if last else Amount()
        first = self._row("action = 'spend' ORDER BY number")
        self._stated: Neighbours | None = terms["neighbours"]
        self._first: Neighbours | None = first["neighbours"] if first else None
        self.unit: str | None = terms["unit"] or (first or terms)["unit"]

    @property
    def neighbours(self) -> Neighbours | None:
        """Those for which everything charged so far is within the budget."""
        named = self._stated or self._first
        return "blank" if named == "add_remove" and self._row("holds_for = 'blank'") else named

    @property
    def may_weaken(self) -> bool:
        """Whether it holds for adding or removing only because no charge has shown a count yet."""
        return self._stated is None and self.neighbours == "add_remove"

    def paid(self, key: str) -> bool:
        return self._row("key = ?", key) is not None

    @classmethod
    def begin(
        cls,
        db: sqlite3.Connection,
        terms: BudgetTerms,
        neighbours: Neighbours | None,
        unit: str | None,
    ) -> "BudgetLedger":
        """Writes the terms into a new store. One that already has terms keeps its own."""
        if not db.execute("SELECT 1 FROM terms").fetchone():
            total = terms.amount(epsilon=terms.epsilon, delta=terms.delta, rho=None)
            values = (terms.epsilon, terms.delta, terms.rule, neighbours, unit, str(total))
            db.execute("INSERT INTO terms VALUES (?, ?, ?, ?, ?, ?)", values)
        return cls(db)

    def available(self, reservation: str | None = None) -> Amount:
        if reservation is None:
            return self.total - self.spent - self.reserved
        return Amount.parse(self._latest(reservation)["left_in_reservation"])

    def open_reservations(self) -> list[str]:
        rows = self._db.execute(
            "SELECT reservation, action, max(number) FROM entries WHERE reservation IS NOT NULL "
            "GROUP BY reservation ORDER BY 3"
        )
        return [row["reservation"] for row in rows if row["action"] != "release"]

    def holder(self, reservation: str) -> str:
        return str(self._latest(reservation)["analyst"])

    def entries(self) -> list[Entry]:
        rows = self._db.execute(f"SELECT {_COLUMNS} FROM entries ORDER BY 1")
        return [self._entry(row) for row in rows]

    def spend(
        self,
        events: tuple[Event, ...],
        *,
        delta: float | None,
        neighbours: Neighbours,
        unit: str,
        description: str,
        analyst: str,
        key: str | None,
        reservation: str | None,
    ) -> Charge:
        # Even a person's guarantee is not a record's: one row less changes a person, who stays.
        if self.unit not in (None, unit):
            raise InputError(
                f"This budget protects one {self.unit}, and this release one {unit}, so their "
                f"costs cannot be added. Make the release for one {self.unit}, or use a budget "
                f"made with unit={unit!r}."
            )
        self._check_neighbours(neighbours)
        # The entry has a column for the neighbours that all its events share.
        plain = merge(replace(event, neighbours="add_remove") for event in events)
        written = json.dumps(sorted((event.to_dict() for event in plain), key=repr))
        query = f"SELECT {_COLUMNS} FROM entries WHERE key = ? AND holds_for = ?"
        for paid in map(self._charge, self._db.execute(query, (key, neighbours)).fetchall()):
            if _essence(paid.events) == _essence(events):
                return replace(paid, repeated=True)

        # Events are in terms of their own neighbours, so only a change to replacement costs more.
        doubles = neighbours != "replace" and (self._stated or self._first) == "replace"
        amount = self.terms.price(
            plain, delta=delta, neighbours="replace" if doubles else "add_remove"
        )
        if reservation is not None:
            self._check_holder(reservation, analyst)
        left = self._take(amount, description, reservation)
        self.spent += amount
        if reservation is not None:
            self.reserved -= amount
        row = self._append(
            "spend",
            amount,
            analyst=analyst,
            description=description,
            events=written,
            neighbours=neighbours,
            unit=unit,
            key=key,
            reservation=reservation,
            left_in_reservation=None if reservation is None else str(left),
        )
        return self._charge(row)

    def reserve(self, name: str, amount: Amount, *, analyst: str, description: str) -> None:
        last = self._row("reservation = ? ORDER BY number DESC", name)
        if last and last["action"] != "release":
            raise InputError(
                f"There is a reservation {name!r} already. Release it, or rename this."
            )
        self._take(amount, f"Reserving {name!r}", None)
        self.reserved += amount
        self._append(
            "reserve",
            amount,
            analyst=analyst,
            description=description,
            reservation=name,
            left_in_reservation=str(amount),
        )

    def release(self, name: str, *, analyst: str) -> None:
        if self._latest(name)["action"] == "release":
            return
        self._check_holder(name, analyst)
        left = self.available(name)
        self.reserved -= left
        self._append(
            "release",
            left,
            analyst=analyst,
            description="",
            reservation=name,
            left_in_reservation=str(Amount()),
        )

    def _take(self, amount: Amount, purpose: str, reservation: str | None) -> Amount:
        """What would be left after the amount, which must fit."""
        available = self.available(reservation)
        if available.covers(amount):
            return available - amount
        cost = self.terms.cost
        source = "the budget" if reservation is None else f"the reservation {reservation!r}"
        message = f"{purpose} needs {cost(amount)}, but {source} has {cost(available)} left"
        if amount.delta > available.delta == 0:
            message += " and no delta"
        elif str(cost(amount)) == str(cost(available)):
            short = amount - available
            message += f" (short by {float(max(short.loss, short.delta)):.2g})"
        if reservation is None and self.reserved != Amount():
            message += f", besides {cost(self.reserved)} in reservations"
        raise BudgetExceededError(f"{message}. Nothing was charged.")

    def _check_neighbours(self, release: Neighbours) -> None:
        if release == "replace" and (self._stated or self._first or release) != "replace":
            assert self.neighbours
            raise InputError(
                f"This budget protects {change_in_words(self.neighbours)}, and a release made for "
                "replacement need not: it can reveal how many there are, or that one is blank. "
                "Make the release with neighbours='add_remove', or use a budget made with "
                "neighbours='replace'. Nothing was charged."
            )
        if release == "blank" and self._stated == "add_remove" == self.neighbours:
            raise InputError(
                "This budget protects adding or removing a unit, and this release reveals exactly "
                "how many there are. Use a budget made with neighbours='blank' (`fedsim budget "
                "create --neighbours blank`), which takes the counts as public. Nothing was "
                "charged."
            )

    def _check_holder(self, reservation: str, analyst: str) -> None:
        if analyst != (holder := self.holder(reservation)):
            raise BudgetExceededError(
                f"The reservation {reservation!r} is held by {holder!r}, not {analyst!r}."
            )

    def _latest(self, reservation: str) -> sqlite3.Row:
        row = self._row("reservation = ? ORDER BY number DESC", reservation)
        if row is None:
            raise InputError(
                f"This budget has no reservation {reservation!r}."
                + suggest(reservation, self.open_reservations())
            )
        return row

    def _row(self, condition: str, *values: object) -> sqlite3.Row | None:
        query = f"SELECT {_COLUMNS} FROM entries WHERE {condition} LIMIT 1"
        row: sqlite3.Row | None = self._db.execute(query, values).fetchone()
        return row

    def _append(self, action: Action, amount: Amount, **columns: str | None) -> sqlite3.Row:
        columns |= {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "action": action,
            "amount": str(amount),
            "spent": str(self.spent),
            "reserved": str(self.reserved),
        }
        names, slots = ", ".join(columns), ", ".join(f":{name}" for name in columns)
        query = f"INSERT INTO entries ({names}) VALUES ({slots}) RETURNING {_COLUMNS}"
        row: sqlite3.Row = self._db.execute(query, columns).fetchall()[0]
        return row

    def _entry(self, row: sqlite3.Row) -> Entry:
        return self._charge(row) if row["action"] == "spend" else Entry(**self._common(row))

    def _charge(self, row: sqlite3.Row) -> Charge:
        events = sized_for(row["holds_for"], map(event_from_dict, json.loads(row["events"])))
        own = {"neighbours": row["holds_for"], "unit": row["unit"], "key": row["key"]}
        return Charge(**self._common(row), events=events, **own)

    def _common(self, row: sqlite3.Row) -> dict[str, Any]:
        kept = ("number", "action", "analyst", "description", "reservation")
        return {
            **{name: row[name] for name in kept},
            "time": datetime.fromisoformat(row["time"]),
            "cost": self.terms.cost(Amount.parse(row["amount"])),
        }


def _essence(events: Iterable[Event]) -> tuple[str, set[Event]]:
    """Equal for events that cost the same: unsampled Gaussians add up to exactly one."""
    precision, others = 0.0, set()
    for event in merge(replace(event, neighbours="add_remove") for event in events):
        if isinstance(event, Gaussian) and event.sampling_rate == 1 and event.private:
            precision += event.count / event.noise_multiplier**2
        else:
            others.add(event)
    return f"{precision:.9g}", others
