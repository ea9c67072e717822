"""Sums over several sites' rows, for statistics and synthetic data that pool no rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import MEASURE
from fedsim.clients.site import Sites
from fedsim.core.aggregator import Aggregator
from fedsim.core.answer_log import AnswerLog
from fedsim.data.population import Indices, Layout, Rows
from fedsim.data.site_tables import SiteTables
from fedsim.dp.events import Event, Neighbours
from fedsim.dp.queries import Measurement
from fedsim.dp.queries.axes import persons_of
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.queries.rows import within_site_cap
from fedsim.dp.queries.sums import TABLE_QUERIES
from fedsim.dp.statistics.reading import WORD, is_mostly
from fedsim.engines.launch import open_engine
from fedsim.errors import InputError, suggest
from fedsim.federation.channel import Channel
from fedsim.plan.aggregation import Aggregation, NoiseMode
from fedsim.plan.census import Census
from fedsim.plan.scenario import Privacy, Scenario
from fedsim.plan.stages import Stage, StagedPlan
from fedsim.settings import parse

_STAGE = Stage("measure", TABLE_QUERIES, cost=(), max_calls=10**9)


def neighbours_of(sites: SiteTables, noise: str) -> Neighbours:
    """The noise that sites add grows with their number, which adding a row must then not change."""
    return "blank" if sites.from_rows and noise != "central" else "add_remove"


class FederatedSum:
    """A `NoisySum` across sites. Each call is one masked sum, booked in every site's ledger."""

    def __init__(self, aggregator: Aggregator, tables: SiteTables) -> None:
        self._aggregator, self._journal, self._table = aggregator, aggregator.journal, tables.table
        self._sums = aggregator.noisy_sum(_STAGE.name)
        self.site_names, self.unit = tables.names, self._sums.unit
        self.neighbours = neighbours_of(tables, aggregator.plan.aggregation.noise)
        self.noise_factor = self._sums.noise_factor
        self.columns = [str(name) for name in tables.table.columns]

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        self._aggregator.skip(_STAGE.name, self._next_number())
        return self._sums(measurements)

    def _next_number(self) -> int:
        """Numbers go on from what a ledger on disk already holds."""
        return max(self._journal.last(MEASURE), 0) + 1

    def holds_words(self, column: str) -> bool:
        """Whether most of a column's cells are words. This is exact, and for refusals only."""
        return is_mostly(self._table[column], WORD)

    def book(self, events: tuple[Event, ...]) -> None:
        """Enters in every site's ledger what the simulation measured of all their rows at once."""
        number, sites = self._next_number(), range(len(self.site_names))
        self._journal.append(Entries([Booking(site, MEASURE, number, events) for site in sites]))

    def events(self) -> dict[str, tuple[Event, ...]]:
        """What each site's ledger holds."""
        return {name: self._journal.events(s, MEASURE) for s, name in enumerate(self.site_names)}


@contextmanager
def federated_sum(
    sites: SiteTables,
    *,
    noise: NoiseMode = "local",
    colluders: int = 1,
    threshold: int | None = None,
    person_column: str | None = None,
    max_rows_per_person: int = 1,
    max_sites_per_person: int = 1,
    engine: Literal["ray", "local"] = "local",
    ledger: Path | None = None,
    neighbours: Neighbours = "add_remove",
    reproducible_seed: int | None = None,
) -> Iterator[FederatedSum]:
    """Sites that answer queries under the mask, with the noise local, shared or central.

    With `person_column`, the unit of privacy is a person: each query counts at most
    `max_rows_per_person` of their rows at each of the `max_sites_per_person` sites that hold most
    of them, and the noise grows to match. `ledger` keeps
    the sites' releases on disk, for `neighbours`: `blank` if the caller reads the row counts.
    With `reproducible_seed` the answers are not private.
    """
    count = len(sites.names)
    aggregation = Aggregation(
        masked=count > 1, threshold=threshold, noise=noise, colluders=colluders
    )
    if noise not in ("local", "shared", "central"):
        raise InputError(f"noise is local, shared or central, not {noise!r}.")
    aggregation.check(count)
    privacy: dict[str, Any] = {"noise": noise, "colluders": colluders}
    rows, spread = Rows(sites.table, np.zeros(len(sites.owners)), sites.owners), {}
    if person_column is not None:
        persons = _persons(sites, person_column, max_rows_per_person, max_sites_per_person)
        rows = replace(rows, persons=persons)
        privacy |= {"unit": "person", "max_rows_per_person": max_rows_per_person}
        spread = {"max_sites_per_person": max_sites_per_person}
    scenario = parse(Scenario, {"engine": {"name": engine}, "synthesis": {}}, source="The sites")
    # The seed and a person's sites may pass a scenario's limits.
    terms = parse(Privacy, privacy, source="The sites").model_copy(update=spread)
    layout = Layout(
        columns=dict.fromkeys(map(str, sites.table), "number"), target="", task="regression"
    )
    plan = StagedPlan(
        scenario=scenario.model_copy(update={"privacy": terms, "seed": reproducible_seed or 0}),
        census=Census(names=sites.names, rows=(), held_out_rows=(), layout=layout),
        aggregation=aggregation,
        stages=(_STAGE,),
        delta=0.0,
        reproducible=reproducible_seed is not None,
        deployed=False,
    )
    log = AnswerLog(None)
    hosted = Sites(plan, range(count), rows, rows.take(np.arange(0)), log.key)
    with (
        closing(Journal(ledger, plan=repr(sites.names), neighbours=neighbours)) as journal,
        open_engine(plan.scenario.engine, hosted, journal) as grid,
    ):
        channel = Channel(grid, aggregation, names=sites.names)
        yield FederatedSum(Aggregator(plan, channel, journal, log), sites)


def _persons(sites: SiteTables, column: str, most_rows: int, most_sites: int) -> Indices:
    if column not in sites.table:
        raise InputError(f"There is no column {column!r}.{suggest(column, map(str, sites.table))}")
    if min(most_rows, most_sites) < 1:
        raise InputError("max_rows_per_person and max_sites_per_person must be at least 1.")
    persons = persons_of(sites.table[column])
    return np.where(within_site_cap(persons + 1, sites.owners, most_sites), persons, -1)
