"""Simulated sites as a transport: in this process, or on Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from flwr.serverapp import Grid

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import SCALES
from fedsim.clients.site import Sites
from fedsim.core.execution import ledger_in
from fedsim.data.encoding import Encoder
from fedsim.data.population import Population, fingerprint
from fedsim.engines.launch import open_engine
from fedsim.federation.channel import Channel
from fedsim.federation.faulty_grid import FaultyGrid
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan


@dataclass(frozen=True)
class Simulation:
    """`tap` may wrap the engine's Grid, to see what the coordinator sees."""

    plan: StagedPlan
    population: Population
    encoder: Encoder | None = None
    tap: Callable[[Grid], Grid] = lambda grid: grid

    def ledger(self, folder: Path | None) -> Journal:
        # Rows are held out by position, so other rows or another order must not continue a run.
        identity = self.plan.settings_digest + (fingerprint(self.population) if folder else "")
        return Journal(ledger_in(folder), plan=identity, replays=self.plan.reproducible)

    @contextmanager
    def open(self, journal: Journal, key: bytes) -> Iterator[Channel]:
        plan, rows, names = self.plan, self.population, self.plan.metadata.names
        held = rows.train, rows.test, key, self.encoder, plan.scenario.data.factory
        sites = Sites(plan, range(len(names)), *held)
        with (_trainers if isinstance(plan, Plan) else _engine)(sites, journal) as grid:
            faulty, timeout = FaultyGrid(self.tap(grid), plan), plan.scenario.round_timeout
            yield Channel(faulty, plan.aggregation, names=names, timeout=timeout)

    def book_preparation(self, journal: Journal) -> None:
        costs = self.plan.preparation_costs() if self.plan.noised else {}
        unbooked = (site for site in costs if not journal.count(site, SCALES))
        journal.append(Entries([Booking(site, SCALES, 0, costs[site]) for site in unbooked]))


@contextmanager
def _engine(sites: Sites, journal: Journal) -> Iterator[Grid]:
    with open_engine(sites.plan.scenario.engine, sites, journal) as grid:
        yield grid


@contextmanager
def _trainers(sites: Sites, journal: Journal) -> Iterator[Grid]:
    plan = sites.plan
    with open_engine(
        plan.scenario.engine,
        sites,
        journal,
        one_thread=plan.reproducible,
        meanwhile=lambda: import_module("fedsim.computations.training.coordinator"),
    ) as grid:
        import torch

        # Idle threads here would spin on the workers' cores, and their number changes rounding.
        threads = torch.get_num_threads()
        if plan.reproducible or plan.scenario.engine.name == "ray":
            torch.set_num_threads(1)
        try:
            yield grid
        finally:
            torch.set_num_threads(threads)
