"""The append-only record of a sweep's runs: what resumes it, and what its epsilon comes from."""

import csv
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ValidationError

from fedsim import durable
from fedsim.dp.accounting import renyi_cost
from fedsim.dp.accounting.renyi import converted
from fedsim.errors import InputError
from fedsim.federation.result import Events
from fedsim.federation.statement import Epsilon, Record
from fedsim.plan.plan import Plan

# Whole orders are quick to compute, so the others are tried only when 2 is the best of those.
_HIGHER_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_LOWER_ORDERS = (1.75, 1.5, 1.35, 1.2, 1.1)

Score = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class Parts(Record):
    """Scores within each site or group."""

    names: tuple[str, ...] = ()
    columns: dict[str, list[Score]] = {}  # noqa: RUF012
    alone_models: tuple[str, ...] = ()  # what each site used, if it trained alone


class TrialSpending(Record):
    """What a run with noise cost. Every unit of privacy is under one of the `ledgers`."""

    unit: str
    delta: float
    ledgers: tuple[Events, ...]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """The most that the plan lets any unit spend. Missed rounds only lower it."""
        ledgers = tuple(plan.unit_events())
        return cls(unit=plan.scenario.privacy.unit, delta=plan.delta, ledgers=ledgers)


class TrialOutcome(Record):
    # The runs of format 1 were split by their seed alone. Before 3, baselines did not converge.
    format: Literal[1, 2, 3] = 3
    key: str
    error: str = ""  # why it failed, if it did
    seconds: float | None = None
    private: bool = False
    epsilon: Epsilon = math.inf
    spending: TrialSpending | None = None
    metrics: dict[str, float] = {}  # noqa: RUF012
    # Where a site was left out: its rows, and the 95% limits of each of the `metrics`.
    left_out: dict[str, Score] = {}  # noqa: RUF012
    aborted_rounds: int = 0
    rounds: tuple[dict[str, float], ...] = ()
    sites: Parts = Parts()
    groups: Parts = Parts()


class SweepJournal:
    """One line of JSON a run. Nothing is ever removed, so what was spent stays counted.

    What each run with noise cost is also in a file of its own, written first. So a run whose line
    is lost is made again, and `spent` has it twice. A folder that has lost both is refused.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._spending = path, path.with_name("spending.jsonl")
        self._tally = durable.Tally(self._spending)
        counted = self._tally.read()
        self.outcomes, self.spent = _read(path), _read(self._spending)
        booked, self._unbooked = Counter(each.key for each in self.spent), []
        for outcome in filter(lambda each: each.spending, self.outcomes):
            booked[outcome.key] -= 1
            if booked[outcome.key] < 0:
                self._unbooked.append(outcome)
        self._tally.check(held=len(self.spent) + len(self._unbooked), counted=counted)
        if counted is None:  # version 0.1.0 kept no tally, but its table names its last runs
            self._check_against(path.with_name("runs.csv"))

    def finished(self) -> dict[str, TrialOutcome]:
        return {outcome.key: outcome for outcome in self.outcomes if not outcome.error}

    def add(self, *outcomes: TrialOutcome) -> None:
        """With no outcomes, only checks that the files can be written, and completes `spent`."""
        with durable.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        kept = {"key", "seconds", "private", "epsilon", "spending"}
        costs = [
            TrialOutcome(**{name: getattr(each, name) for name in kept})
            for each in (*self._unbooked, *outcomes)
            if each.spending
        ]
        _append(self._spending, costs)
        self.spent, self._unbooked = self.spent + costs, []
        self._tally.raise_to(len(self.spent))
        _append(self.path, outcomes)
        self.outcomes += outcomes

    def _check_against(self, table: Path) -> None:
        if not (table.exists() and self.path.exists()):
            return
        with table.open(encoding="utf-8", errors="replace", newline="") as file:
            named = {row.get("run") for row in csv.DictReader(file) if row.get("private") == "True"}
        if named - {None, *(each.key for each in (*self.outcomes, *self.spent))}:
            raise InputError(f"{self.path} lacks runs that {table} has. {durable.LOST}.")


@dataclass(frozen=True)
class Composed:
    """The guarantee for releasing the models of all `runs`, which protect one kind of `unit`."""

    unit: str
    runs: int
    epsilon: float
    delta: float
    private: bool  # False when any run's noise came from the seed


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


def _read(path: Path) -> list[TrialOutcome]:
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [TrialOutcome.model_validate_json(line) for line in lines if _is_whole(line)]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError:
        raise InputError(
            f"{path} was not written by this version's sweep. Choose another folder."
        ) from None


def _append(path: Path, outcomes: Iterable[TrialOutcome]) -> None:
    # A line opens with its break, which parts it from one that a kill cut short.
    durable.append(path, "".join(f"\n{each.model_dump_json()}" for each in outcomes).encode())


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
