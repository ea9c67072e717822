"""Simulated sites as a transport: in this process, or on Ray."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import SCALES
from fedsim.clients.site import Sites
from fedsim.core.execution import ledger_in
from fedsim.data.encoding import Encoder
from fedsim.data.population import Population, fingerprint
from fedsim.engines.choice import with_engine
from fedsim.engines.launch import open_engine
from fedsim.federation.channel import Channel
from fedsim.federation.faulty_grid import FaultyGrid
from fedsim.federation.lookahead import CarryingGrid, OverlappedRounds
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

_MOST_TURNS, _MOST_ROUNDS = 100_000, 1000  # that are looked at, to balance workers


@dataclass(frozen=True)
class Simulation:
    """`tap` may wrap the engine's Grid, to see each site's reply as a coordinator would.

    `on_open` is shown that Grid, and changes nothing.
    """

    plan: StagedPlan
    population: Population
    encoder: Encoder | None = None
    tap: Callable[[Grid], Grid] | None = None
    on_open: Callable[[Any], object] = lambda _: None

    def __post_init__(self) -> None:
        object.__setattr__(self, "plan", with_engine(self.plan))  # so that the run's folder says

    def ledger(self, folder: Path | None) -> Journal:
        # Rows are held out by position, so other rows or another order must not continue a run.
        identity = self.plan.settings_digest + (fingerprint(self.population) if folder else "")
        return Journal(ledger_in(folder), plan=identity, replays=self.plan.reproducible)

    @contextmanager
    def open(self, journal: Journal, key: bytes) -> Iterator[Channel]:
        plan, rows, names = self.plan, self.population, self.plan.metadata.names
        held = rows.train, rows.test, key, self.encoder, plan.scenario.data.factory
        sites = Sites(plan, range(len(names)), *held)
        with _engine(sites, journal) as engine:
            self.on_open(engine)
            with _with_threads(plan, self.tap(engine) if self.tap else engine) as grid:
                yield _channel(plan, grid, is_tapped=self.tap is not None)

    def book_preparation(self, journal: Journal) -> None:
        costs = self.plan.preparation_costs() if self.plan.noised else {}
        unbooked = (site for site in costs if not journal.count(site, SCALES))
        journal.append(Entries([Booking(site, SCALES, 0, costs[site]) for site in unbooked]))


def _channel(plan: StagedPlan, grid: Grid, *, is_tapped: bool) -> Channel:
    scenario, faults = plan.scenario, plan.scenario.faults
    channel = partial(
        Channel,
        aggregation=plan.aggregation,
        names=plan.metadata.names,
        timeout=scenario.round_timeout,
        hosts_may_sum=not is_tapped,
    )
    # Only on Ray does an exchange cost enough to save. Taps and faults take stages one by one.
    is_watched = is_tapped or faults.dropout or faults.stragglers or faults.drop
    if is_watched or scenario.engine.name != "ray" or not isinstance(plan, Plan):
        return channel(FaultyGrid(grid, plan))
    engine = CarryingGrid(grid)
    return channel(engine, secure=lambda watch, _: OverlappedRounds(watch, engine, plan))


def _engine(sites: Sites, journal: Journal) -> AbstractContextManager[Grid]:
    plan, coordinator = sites.plan, "fedsim.computations.training.coordinator"
    return open_engine(
        plan.scenario.engine,
        sites,
        journal,
        one_thread=plan.reproducible,
        leave_warm=True,
        cohorts=_cohorts(plan),
        meanwhile=lambda: isinstance(plan, Plan) and import_module(coordinator),
    )


def _cohorts(plan: StagedPlan) -> list[tuple[int, ...]]:
    """The first rounds' sites, where they are public and Ray's workers share them."""
    if not isinstance(plan, Plan) or plan.scenario.engine.name != "ray":
        return []
    cohorts = plan.cohorts
    if cohorts.secret_rate is not None or cohorts.size == len(cohorts.candidates):
        return []
    known = min(plan.rounds, _MOST_TURNS // cohorts.size, _MOST_ROUNDS)
    return [cohorts.eligible(number + 1) for number in range(known)]


@contextmanager
def _with_threads(plan: StagedPlan, grid: Grid) -> Iterator[Grid]:
    if not isinstance(plan, Plan):  # which needs no torch
        yield grid
        return
    from fedsim.engines.threads import OnFreeCores, torch_threads

    # Idle threads here would spin on the workers' cores, and their number changes rounding.
    keeps_one = plan.reproducible or plan.scenario.engine.name == "ray"
    with torch_threads(1 if keeps_one else None) as count:
        yield OnFreeCores(grid) if count > 1 else grid
