"""Sums over several sites' rows, for statistics and synthetic data that pool no rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate, groupby
from pathlib import Path
from typing import Literal

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries, Release
from fedsim.clients.messages import CONFIG, MEASURE, MEASUREMENTS
from fedsim.clients.querying import QuerySites
from fedsim.data.population import Indices
from fedsim.data.site_tables import SiteTables
from fedsim.dp.events import Event, Neighbours
from fedsim.dp.queries import Measurement
from fedsim.dp.queries.axes import persons_of
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.queries.rows import within_site_cap
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics.reading import WORD, is_mostly
from fedsim.engines.launch import open_engine
from fedsim.errors import InputError, suggest
from fedsim.federation.channel import Channel
from fedsim.plan.aggregation import Aggregation, NoiseMode
from fedsim.plan.scenario import Engine
from fedsim.settings import parse


def neighbours_of(sites: SiteTables, noise: str) -> Neighbours:
    """The noise that sites add grows with their number, which adding a row must then not change."""
    return "blank" if sites.from_rows and noise != "central" else "add_remove"


class FederatedSum:
    """A `NoisySum` across sites. Each call is one masked sum, booked in every site's ledger."""

    def __init__(
        self, channel: Channel, sites: QuerySites, tables: SiteTables, journal: Journal
    ) -> None:
        self._channel, self._sites, self._journal = channel, sites, journal
        self.site_names = tables.names
        self.neighbours = neighbours_of(tables, sites.aggregation.noise)
        self.unit = "record" if sites.persons is None else "person"
        self.columns = [str(name) for name in sites.table.columns]
        self._calls = max((each.number for each in journal.history(sites.ids).releases), default=0)

    @property
    def noise_factor(self) -> float:
        return self._sites.noise_scale * self._sites.aggregation.noise_factor(len(self.site_names))

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        if not measurements:
            return []
        self._calls += 1
        seed, sizes = self._sites.seed, [each.query.size for each in measurements]
        request = ConfigRecord({"json": MEASUREMENTS.dump_json(tuple(measurements)).decode()})
        total, factor, _ = self._channel.noisy_total(
            MEASURE,
            self._calls,
            dict.fromkeys(self._sites.ids, self._sites.noise_scale),
            RecordDict({CONFIG: request}),
            stream=SecretStream() if seed is None else SecretStream.from_seed(seed, self._calls),
            cell_scales=[
                (sum(each.query.size for each in alike), noise)
                for noise, alike in groupby(measurements, lambda each: each.noise_multiplier)
            ],
        )
        parts = np.split(total, list(accumulate(sizes))[:-1])
        return [
            Answer(part.reshape(each.query.shape), each.noise_multiplier * factor)
            for each, part in zip(measurements, parts, strict=True)
        ]

    def holds_words(self, column: str) -> bool:
        """Whether most of a column's cells are words. This is exact, and for refusals only."""
        return is_mostly(self._sites.table[column], WORD)

    def book(self, events: tuple[Event, ...]) -> None:
        """Enters in every site's ledger what the simulation measured of all their rows at once."""
        self._calls += 1
        releases = [Release(site, MEASURE, self._calls, events) for site in self._sites.ids]
        self._journal.append(Entries(releases))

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
    persons, scale = None, 1.0
    if person_column is not None:
        persons = _persons(sites, person_column, max_rows_per_person, max_sites_per_person)
        # Each site's own noise composes over a person's sites; in one sum their rows add up.
        spread = math.sqrt(max_sites_per_person) if noise == "local" else max_sites_per_person
        scale = max_rows_per_person * spread
    hosted = QuerySites(
        ids=range(count),
        table=sites.table,
        owners=sites.owners,
        aggregation=aggregation,
        persons=persons,
        rows_per_person=max_rows_per_person,
        noise_scale=scale,
        seed=reproducible_seed,
    )
    settings = parse(Engine, {"name": engine}, source="engine")
    with (
        closing(Journal(ledger, plan=repr(sites.names), neighbours=neighbours)) as journal,
        open_engine(settings, hosted, journal) as grid,
    ):
        channel = Channel(grid, aggregation, names=sites.names)
        yield FederatedSum(channel, hosted, sites, journal)


def _persons(sites: SiteTables, column: str, most_rows: int, most_sites: int) -> Indices:
    if column not in sites.table:
        raise InputError(f"There is no column {column!r}.{suggest(column, map(str, sites.table))}")
    if min(most_rows, most_sites) < 1:
        raise InputError("max_rows_per_person and max_sites_per_person must be at least 1.")
    persons = persons_of(sites.table[column])
    return np.where(within_site_cap(persons + 1, sites.owners, most_sites), persons, -1)
