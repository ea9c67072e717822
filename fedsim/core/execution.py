"""Runs a planned computation over any transport: its folder, its ledger, its charge, its sums."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import tomli_w

from fedsim.clients.journal import Journal
from fedsim.core.aggregator import Aggregator
from fedsim.core.answer_log import AnswerLog
from fedsim.core.computation import Computation
from fedsim.dp import accounting
from fedsim.dp.budget import Budget, Charge
from fedsim.dp.events import Neighbours
from fedsim.durable import write_atomically
from fedsim.errors import InputError
from fedsim.federation.channel import Channel
from fedsim.federation.folder import LEDGER, SCENARIO
from fedsim.plan.files import plain_values
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.plan.units import RUN_NEIGHBOURS, Events, moved_units, planned_units

Value = TypeVar("Value")


class Transport(Protocol):
    """The sites of one run, simulated or deployed."""

    @property
    def plan(self) -> StagedPlan: ...

    def ledger(self, folder: Path | None) -> Journal:
        """The run's ledger, bound to its plan and rows. It keeps what resuming needs beside it."""

    def open(self, journal: Journal, key: bytes) -> AbstractContextManager[Channel]:
        """A line to the sites, which books each release in `journal` before its reply arrives."""

    def book_preparation(self, journal: Journal) -> None:
        """Books whatever was read of the rows before any site was asked."""


class Executed(NamedTuple, Generic[Value]):
    """A computation's `value`, and the numbers of the sites that are `absent` from some sum."""

    value: Value
    absent: frozenset[int]


def execute(
    computation: Computation[Value], transport: Transport, *, folder: Path | None
) -> Executed[Value]:
    """Charges the plan once, however often it is resumed, and runs it. `fedsim.run` calls this.

    Args:
        computation: What to run.
        transport: The sites, and the plan that they hold the computation to.
        folder: A claimed folder in which the run keeps its ledger and answers, and carries on from
            them. With none, nothing is written.

    Returns:
        What the computation's `run` returns, and which sites dropped out.

    Example:
        >>> import fedsim.core
        >>> from fedsim.computations.planning import computation_of
        >>> from fedsim.plan.files import load_scenario
        >>> from fedsim.workflows.computation import prepare_job
        >>> from fedsim.workflows.simulation import Simulation
        >>> counting = {"analysis": [{"name": "rows", "kind": "count"}], "engine.name": "local"}
        >>> scenario = load_scenario({"data": {"generate": {"rows": 200}}}, counting)
        >>> job = prepare_job(scenario)
        >>> sites = Simulation(job.plan, job.population)
        >>> fedsim.core.execute(computation_of(scenario), sites, folder=None).absent
        frozenset()
    """
    with opened(transport, folder=folder) as aggregator:
        return Executed(computation.run(aggregator), frozenset(aggregator.absent))


@contextmanager
def opened(transport: Transport, *, folder: Path | None) -> Iterator[Aggregator]:
    """As `execute`, for a caller who asks for sums one by one."""
    plan = transport.plan
    with ExitStack() as stack:
        journal = stack.enter_context(closing(transport.ledger(folder)))
        if folder:  # with every default filled in, so that running it again makes the same plan
            write_atomically(folder / SCENARIO, tomli_w.dumps(plain_values(plan.scenario)).encode())
        log = AnswerLog(folder)
        channel = stack.enter_context(transport.open(journal, log.key))
        if budget := budget_of(plan):  # last, once nothing else can refuse the run
            journal.check_charge(budget)
            spend(plan, budget, key=journal.run_id)
            journal.note_charge(budget)
        transport.book_preparation(journal)
        yield Aggregator(plan, channel, journal, log, folder)


def ledger_in(folder: Path | None) -> Path | None:
    return folder and folder / LEDGER


def budget_of(plan: StagedPlan) -> Budget | None:
    if (path := plan.scenario.privacy.budget) is None:
        return None
    if not plan.noised or plan.reproducible:
        raise InputError("privacy.budget cannot cover a run with no noise, or a reproducible one.")
    return Budget.open(path)


def dearest(
    budget: Budget, units: Iterable[Events], *, moved: Iterable[Events], delta: float
) -> Events:
    """The events to charge. The unit that is dearest in the run need not be so to the budget.

    `moved` are those of a unit that its replacement takes from training to the score.
    """
    replacing = budget.statement().neighbours == "replace"
    price = (
        accounting.zcdp_cost if budget.rule == "zcdp" else partial(accounting.epsilon, delta=delta)
    )
    own: Neighbours = "replace" if replacing else RUN_NEIGHBOURS
    priced = [(price(each, neighbours=own), each) for each in sorted(units, key=repr)]
    priced += [(price(each, neighbours=RUN_NEIGHBOURS), each) for each in moved if replacing]
    return max(priced, key=itemgetter(0))[1]


def spend(plan: StagedPlan, budget: Budget, *, key: str | None, dry_run: bool = False) -> Charge:
    moved = moved_units(plan, planned_units(plan)) if isinstance(plan, Plan) else []
    return budget.spend(
        dearest(budget, plan.unit_events(), moved=[u.events for u in moved], delta=plan.delta),
        description=f"fedsim run {plan.scenario.name}",
        delta=plan.delta,
        neighbours=RUN_NEIGHBOURS,
        unit=plan.scenario.privacy.unit,
        key=key,
        dry_run=dry_run,
    )
