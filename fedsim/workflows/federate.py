"""Sums over several sites' rows, for statistics and synthetic data that pool no rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import MEASURE
from fedsim.core.aggregator import Aggregator
from fedsim.core.execution import opened
from fedsim.data.population import Layout, Population, Rows
from fedsim.data.site_tables import SiteAssignment
from fedsim.dp.events import Event, Neighbours
from fedsim.dp.queries import Measurement
from fedsim.dp.queries.axes import persons_of
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.queries.rows import within_site_cap
from fedsim.dp.statistics.queries import STATISTIC_QUERIES
from fedsim.dp.statistics.reading import WORD, is_mostly
from fedsim.plan.aggregation import Aggregation, NoiseMode
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Privacy, Scenario
from fedsim.plan.stages import Stage, StagedPlan
from fedsim.reprs import shown, summary
from fedsim.settings import Settings, parse
from fedsim.workflows.simulation import Simulation

_STAGE = Stage("measure", STATISTIC_QUERIES, cost=(), max_calls=10**9)


class SiteTerms(Settings):
    """How simulated sites answer. `open_sites` describes each."""

    noise: NoiseMode = "local"
    colluders: int = Field(default=1, ge=0)
    threshold: int | None = None
    max_rows_per_person: int = Field(default=1, ge=1, le=10**6)
    max_sites_per_person: int = Field(default=1, ge=1)
    engine: Literal["ray", "local"] = "local"
    ledger: Path | None = None
    reproducible_seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class _OpenEnded(Simulation):
    """Its ledger goes on from one question to the next, and so is bound to the sites alone."""

    path: Path | None
    neighbours: Neighbours

    def ledger(self, folder: Path | None) -> Journal:
        return Journal(self.path, plan=repr(self.population.site_names), neighbours=self.neighbours)


class FederatedSum:
    """A `NoisySum` across sites. Each call is one masked sum, booked in every site's ledger."""

    def __init__(self, aggregator: Aggregator, table: pd.DataFrame, neighbours: Neighbours) -> None:
        self._aggregator, self._journal, self._table = aggregator, aggregator.journal, table
        self._sums = sums = aggregator.noisy_sum(_STAGE.name)
        self.site_names, self.neighbours = aggregator.metadata.names, neighbours
        self.unit, self.columns, self.noise_factor = sums.unit, sums.columns, sums.noise_factor
        self.rows_per_unit = sums.rows_per_unit

    def __repr__(self) -> str:
        return summary_of(self, self.site_names, self.unit, self.columns)

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        self._aggregator.skip(_STAGE.name, self._next_number())
        return self._sums(measurements)

    def _next_number(self, purpose: str = MEASURE) -> int:
        """Numbers go on from what a ledger on disk already holds."""
        return max(self._journal.last(purpose), 0) + 1

    def holds_words(self, column: str) -> bool:
        """Whether most of a column's cells are words. This is exact, and for refusals only."""
        return is_mostly(self._table[column], WORD)

    def book(self, events: tuple[Event, ...], purpose: str = MEASURE) -> None:
        """Enters in every site's ledger what is read of their rows other than by these sums."""
        number, sites = self._next_number(purpose), range(len(self.site_names))
        self._journal.append(Entries([Booking(site, purpose, number, events) for site in sites]))

    def events(self) -> dict[str, tuple[Event, ...]]:
        """What each site's ledger holds."""
        return {name: self._journal.events(s, MEASURE) for s, name in enumerate(self.site_names)}


def summary_of(sites: object, names: Sequence[str], unit: str, columns: Sequence[str]) -> str:
    headline = f"{type(sites).__name__}: {len(names):,} sites, protecting each {unit}"
    return summary(headline, f"columns: {shown(columns)}")


@contextmanager
def federated_sum(
    table: pd.DataFrame,
    sites: SiteAssignment,
    terms: SiteTerms,
    *,
    person_column: str | None = None,
    reads_sizes: bool = False,
) -> Iterator[FederatedSum]:
    """A simulation, as a scenario's is, with one stage whose sums are booked as they come.

    Unlike a scenario's, its plan does not hold the sites' sizes, so its guarantee can be for adding
    a row. It is for a blank if the caller `reads_sizes`, or if the rows showed how many sites add
    noise.
    """
    count, noise, seed = len(sites.names), terms.noise, terms.reproducible_seed
    aggregation = Aggregation(
        masked=count > 1, threshold=terms.threshold, noise=noise, colluders=terms.colluders
    )
    aggregation.check(count)
    privacy, persons = Privacy(noise=noise, colluders=terms.colluders), None
    if person_column is not None:
        persons = persons_of(table[person_column])
        counted = within_site_cap(persons + 1, sites.owners, terms.max_sites_per_person)
        caps = terms.model_dump(include={"max_rows_per_person", "max_sites_per_person"})
        # The seed and a person's sites may pass a scenario's limits, and so are not validated.
        privacy = privacy.model_copy(update={"unit": "person", **caps})
        persons = np.where(counted, persons, -1)
    scenario = parse(Scenario, {"engine": {"name": terms.engine}, "synthesis": {}}, source="sites")
    layout = Layout(columns=dict.fromkeys(map(str, table), "number"), target="", task="regression")
    plan = StagedPlan(
        scenario=scenario.model_copy(update={"privacy": privacy, "seed": seed or 0}),
        metadata=PublicMetadata(names=sites.names, rows=(), held_out_rows=(), layout=layout),
        aggregation=aggregation,
        stages=(_STAGE,),
        delta=0.0,
        reproducible=seed is not None,
        deployed=False,
    )
    rows = Rows(table, np.zeros(len(sites.owners)), sites.owners, persons)
    is_blank = reads_sizes or (sites.from_rows and noise != "central")
    if is_blank and sites.blanks is not None and sites.blanks.any():
        # Counted as missing, a blank would leave one cell and enter another.
        rows = rows.take(np.flatnonzero(~sites.blanks))
    population = Population(sites.names, rows, rows.take(np.arange(0)), layout)
    neighbours: Neighbours = "blank" if is_blank else "add_remove"
    simulation = _OpenEnded(plan, population, path=terms.ledger, neighbours=neighbours)
    with opened(simulation, folder=None) as aggregator:
        yield FederatedSum(aggregator, table, neighbours)
