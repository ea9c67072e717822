"""The budget and its reservations, as callers hold them."""

import getpass
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Protocol, Self

from fedsim.dp.budget.entries import Charge, Entry
from fedsim.dp.budget.ledger import BudgetLedger
from fedsim.dp.budget.rules import BudgetTerms, Cost, Rule
from fedsim.dp.budget.statement import BudgetStatement, statement_of
from fedsim.dp.budget.store import Store
from fedsim.dp.events import (
    Event,
    Neighbours,
    checked_delta,
    checked_neighbours,
    checked_number,
    checked_unit,
    shared_neighbours,
    sized_for,
)
from fedsim.dp.exact import exact
from fedsim.errors import BudgetExceededError, InputError

LONGEST_TEXT = 10_000


class Spendable(Protocol):
    """A budget or a reservation: whatever a release charges before it reads any data."""

    @property
    def remaining(self) -> Cost:
        """What can still be spent here. Its figures are rounded down, so they can all be used."""

    def spend(
        self,
        events: Event | Iterable[Event],
        *,
        description: str,
        delta: float | None = None,
        neighbours: Neighbours = "add_remove",
        unit: str = "record",
        analyst: str | None = None,
        key: str | None = None,
        dry_run: bool = False,
    ) -> Charge:
        """Charges one plan, durably, or raises and charges nothing. Call it before reading data.

        Args:
            events: One event or several.
            description: What it is for, in the audit trail.
            delta: Under the basic rule, the delta at which a plan with Gaussian or zCDP events is
                priced. Any other plan is priced by its sums.
            neighbours: Those for which the noise was sized. Events that name other neighbours than
                "add_remove" keep their own.
            unit: The one for which the noise was sized.
            analyst: Who signs the entry in the audit trail. By default this account's analyst.
            key: One that has paid for the same events is not charged again. Use it only to resume a
                plan, and never to repeat a release with fresh noise.
            dry_run: Refuses or returns just the same, and keeps nothing.

        Returns:
            The entry in the audit trail.
        """


class _Account(Spendable):
    """Spends from one named reservation, or from the unreserved part of the budget."""

    def __init__(self, store: Store, analyst: str | None, reservation: str | None) -> None:
        self._store = store
        self._reservation = reservation
        self.analyst = _login() if analyst is None else _text("analyst", analyst)

    @property
    def remaining(self) -> Cost:
        with self._ledger() as ledger:
            return ledger.terms.cost(ledger.available(self._reservation))

    def spend(
        self,
        events: Event | Iterable[Event],
        *,
        description: str,
        delta: float | None = None,
        neighbours: Neighbours = "add_remove",
        unit: str = "record",
        analyst: str | None = None,
        key: str | None = None,
        dry_run: bool = False,
    ) -> Charge:
        given = tuple(events) if isinstance(events, Iterable) else (events,)
        if not given:
            raise InputError("There is nothing to charge: events is empty.")
        given = sized_for(checked_neighbours(neighbours), given)
        if (shared := shared_neighbours(given)) is None:
            raise InputError(
                "Some of these events are for replacement, and some are not. Charge them apart."
            )
        with self._store.transaction(write=True, keep=not dry_run) as db:
            return BudgetLedger(db).spend(
                given,
                delta=None if delta is None else checked_delta(delta),
                neighbours=shared if given else neighbours,
                unit=checked_unit(unit),
                description=_text("description", description),
                analyst=self._acting(analyst),
                key=None if key is None else _text("key", key),
                reservation=self._reservation,
            )

    def _acting(self, analyst: str | None) -> str:
        return self.analyst if analyst is None else _text("analyst", analyst)

    @contextmanager
    def _ledger(self, *, write: bool = False) -> Iterator[BudgetLedger]:
        with self._store.transaction(write=write) as db:
            yield BudgetLedger(db)


class Reservation(_Account):
    """A part of a budget that only its holder can spend. A `with` block releases what is left.

    Get one from `Budget.reserve`, `Budget.allocate` or `Budget.reservation`.

    Args:
        store: The budget's storage.
        analyst: Who holds it.
        name: Its name in the budget.

    Example:
        >>> from fedsim import dp
        >>> budget = dp.Budget(epsilon=3)
        >>> with budget.reserve("pilot", epsilon=1) as pilot:
        ...     _ = dp.laplace(120.0, sensitivity=1, epsilon=0.25, budget=pilot)
        >>> print(budget.remaining)
        epsilon 2.75
    """

    def __init__(self, store: Store, analyst: str, name: str) -> None:
        super().__init__(store, analyst, name)
        self.name = name

    def release(self) -> None:
        """Returns what is unspent to the budget. What was spent stays spent."""
        with self._ledger(write=True) as ledger:
            ledger.release(self.name, analyst=self.analyst)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Reservation {self.name!r} for {self.analyst!r}: {self.remaining} left>"


class Budget(_Account):
    """Everything charged here is together (epsilon, delta)-DP, however each spend was chosen.

    Args:
        epsilon: The total privacy loss.
        delta: The total delta. Gaussian noise and the zCDP rule need one above 0.
        rule: "basic" adds epsilons and deltas. "zcdp" adds rho, which suits many releases.
        path: A SQLite file that any number of processes can share. An existing one is opened if its
            terms are the same. With None, the budget lives in memory.
        neighbours: A release that is untrue for these is refused, and a budget for "replace"
            charges the other two kinds at twice their distance. By default those of the first
            charge, but then "add_remove" gives way to "blank" once a release that shows the row
            counts is charged.
        unit: A release for another unit is refused. By default that of the first charge.
        analyst: Who signs the entries. By default the login name.

    Example:
        >>> from fedsim import dp
        >>> budget = dp.Budget(epsilon=1)
        >>> _ = dp.laplace(120.0, sensitivity=1, epsilon=0.25, budget=budget)
        >>> print(budget.remaining)
        epsilon 0.75
    """

    def __init__(
        self,
        epsilon: float,
        delta: float = 0,
        *,
        rule: Rule = "basic",
        path: str | PathLike[str] | None = None,
        neighbours: Neighbours | None = None,
        unit: str | None = None,
        analyst: str | None = None,
    ) -> None:
        terms = BudgetTerms(epsilon, delta, rule)
        neighbours = None if neighbours is None else checked_neighbours(neighbours)
        unit = None if unit is None else checked_unit(unit)
        super().__init__(Store(None if path is None else Path(path).absolute()), analyst, None)
        with self._store.transaction(create=True) as db:
            ledger = BudgetLedger.begin(db, terms, neighbours, unit)
            fixed = None if ledger.may_weaken else ledger.neighbours
        protects_same = neighbours in (None, fixed) and unit in (None, ledger.unit)
        if ledger.terms != terms or not protects_same:
            raise InputError(
                f"The budget {self.path} exists with {ledger.terms}, for neighbours "
                f"{fixed or 'not yet fixed'} and unit {ledger.unit or 'not yet fixed'}"
                ", and terms never change. Open it as it is, or name another file."
            )
        self._terms = terms

    @classmethod
    def open(cls, path: str | PathLike[str], *, analyst: str | None = None) -> Self:
        """Opens an existing budget, whatever its terms.

        Args:
            path: Its file.
            analyst: Who signs the entries. By default the login name.

        Returns:
            The budget.
        """
        budget = cls.__new__(cls)
        _Account.__init__(budget, Store(Path(path).absolute()), analyst, None)
        with budget._ledger() as ledger:
            budget._terms = ledger.terms
        return budget

    @property
    def epsilon(self) -> float:
        """The total epsilon, spent or not."""
        return self._terms.epsilon

    @property
    def delta(self) -> float:
        """The total delta, spent or not."""
        return self._terms.delta

    @property
    def rule(self) -> Rule:
        """How spends add up: "basic" or "zcdp"."""
        return self._terms.rule

    @property
    def path(self) -> Path | None:
        """The budget's file, or None if it lives in memory."""
        return self._store.path

    @property
    def spent(self) -> Cost:
        """Everything charged so far, through reservations too."""
        with self._ledger() as ledger:
            return ledger.terms.cost(ledger.spent)

    def paid(self, key: str) -> bool:
        """Looks for an earlier charge.

        Args:
            key: As given to `spend`.

        Returns:
            Whether anything has been charged under it.
        """
        with self._ledger() as ledger:
            return ledger.paid(key)

    def reserve(
        self,
        name: str,
        *,
        epsilon: float | None = None,
        delta: float = 0,
        rho: float | None = None,
        description: str | None = None,
        analyst: str | None = None,
    ) -> Reservation:
        """Sets an amount aside for one analyst, until it is spent or released.

        Args:
            name: The reservation's name.
            epsilon: The amount. Give this or `rho`.
            delta: The delta that goes with `epsilon`.
            rho: The amount, under the zCDP rule.
            description: What it is for, in the audit trail.
            analyst: Who holds it. By default this budget's analyst.

        Returns:
            The reservation, to pass as a release's `budget`.
        """
        name, holder = _text("name", name), self._acting(analyst)
        purpose = "" if description is None else _text("description", description)
        with self._ledger(write=True) as ledger:
            amount = ledger.terms.amount(epsilon=epsilon, delta=delta, rho=rho)
            ledger.reserve(name, amount, analyst=holder, description=purpose)
        return Reservation(self._store, holder, name)

    def allocate(
        self, weights: Mapping[str, float], *, analyst: str | None = None
    ) -> dict[str, Reservation]:
        """Splits all that remains, delta too, into a reservation for each stage of a pipeline.

        Args:
            weights: Each stage's name, and its share relative to the others.
            analyst: Who holds them. By default this budget's analyst.

        Returns:
            The reservations, by name.
        """
        if not isinstance(weights, Mapping) or not weights:
            raise InputError("weights must name at least one stage, such as {'training': 3}.")
        holder = self._acting(analyst)
        parts = {
            _text("name", name): exact(checked_number(f"The weight of {name!r}", w, positive=True))
            for name, w in weights.items()
        }
        whole = sum(parts.values())
        with self._ledger(write=True) as ledger:
            free = ledger.available()
            if free.loss == 0:
                raise BudgetExceededError("The budget has nothing left to allocate.")
            for number, (name, part) in enumerate(parts.items(), start=1):
                # The last stage also takes the crumbs that rounding the others down has left.
                share = free.share(part / whole) if number < len(parts) else ledger.available()
                purpose = f"{float(part / whole):.1%} of what remained"
                ledger.reserve(name, share, analyst=holder, description=purpose)
        return {name: Reservation(self._store, holder, name) for name in parts}

    def reservation(self, name: str) -> Reservation:
        """Finds a reservation that was made earlier, perhaps by another process.

        Args:
            name: Its name.

        Returns:
            The reservation, to use as this budget's analyst.
        """
        with self._ledger() as ledger:
            ledger.available(_text("name", name))
        return Reservation(self._store, self.analyst, name)

    def entries(self) -> list[Entry]:
        """The audit trail, oldest first. Its spends are `Charge`s."""
        with self._ledger() as ledger:
            return ledger.entries()

    def statement(self) -> BudgetStatement:
        """The totals, reservations and audit trail at one moment."""
        with self._ledger() as ledger:
            return statement_of(ledger)

    def report(self) -> str:
        """The statement, as text for people."""
        return str(self.statement())

    def __repr__(self) -> str:
        return f"<Budget of {self._terms}: {self.remaining} left>"


def open_spendable(
    path: Path | None, *, reservation: str | None = None, analyst: str | None = None
) -> Spendable | None:
    """What a command's options name: a budget, a reservation in it, or nothing."""
    if path is None:
        for option, value in (("reservation", reservation), ("analyst", analyst)):
            if value is not None:
                raise InputError(f"--{option} needs --budget.")
        return None
    budget = Budget.open(path, analyst=analyst)
    return budget if reservation is None else budget.reservation(reservation)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > LONGEST_TEXT:
        raise InputError(f"{name} must be text of 1 to {LONGEST_TEXT:,} characters.")
    return value.encode(errors="backslashreplace").decode()  # a file's name may not be Unicode


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
