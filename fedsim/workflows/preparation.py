"""A simulation before its first round: deal the rows, fix the plan, and discover the columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from fedsim.data.dealing import Dealing, check_training
from fedsim.data.discovery import find_layout
from fedsim.data.encoding import (
    Encoder,
    find_binned_encoder,
    find_encoder,
    undeclared_columns,
    unmeasured_encoder,
)
from fedsim.data.format_1 import as_in_format_1
from fedsim.data.loading import deal_rows
from fedsim.data.pool import Pool
from fedsim.data.population import Indices, Layout, Population
from fedsim.data.shuffling import Shuffle
from fedsim.dp.budget import Budget
from fedsim.dp.discovery import TableCounts
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import rows as query_rows
from fedsim.dp.randomness import SecretStream
from fedsim.durable import write_atomically
from fedsim.engines.choice import with_engine
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER, PREPARATION, SCENARIO
from fedsim.federation.statement import Record
from fedsim.plan.files import with_earlier_choices
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.plan import Plan
from fedsim.plan.planner import make_plan
from fedsim.plan.scenario import Privacy, Scenario
from fedsim.settings import read_toml
from fedsim.strategies.choice import with_client
from fedsim.workflows.datasets import check_examples, dataset_lengths
from fedsim.workflows.preflight import preflight


class Preparation(Record):
    """What a resumed run must not draw again. The secret is the analyst's, and not for sharing.

    A run of `format` 1 has no such file: it split by the seed, and read kinds and classes for free.
    """

    format: Literal[1, 2] = 2
    secret: str | None
    encoder: Encoder | None = None
    layout: Layout | None = None  # where nothing is trained, and so nothing encoded

    @classmethod
    def of(cls, shuffle: Shuffle | None, **found: Any) -> "Preparation":
        return cls(secret=shuffle.secret.hex() if shuffle and shuffle.secret else None, **found)

    @property
    def found_layout(self) -> Layout:
        if layout := self.encoder.layout if self.encoder else self.layout:
            return layout
        raise InputError(f"The run's {PREPARATION} is damaged.")

    def keep(self, folder: Path) -> None:
        """Writes it, for a run that is about to begin in `folder`."""
        if not (folder / LEDGER).exists() or not (folder / LEDGER).stat().st_size:
            write_atomically(folder / PREPARATION, self.model_dump_json().encode())

    @classmethod
    def kept_in(cls, folder: Path) -> "Preparation | None":
        path = folder / PREPARATION
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            from fedsim.computations.training.checkpoint import saved_encoder  # which needs torch

            encoder = saved_encoder(folder)
        except (OSError, ValidationError):
            raise InputError(f"{path} is damaged, or from a newer fedsim.") from None
        if encoder and encoder.format > 1:
            raise InputError(f"{path} is missing, so the run cannot hold out the same rows again.")
        return cls(format=1, secret=None, encoder=encoder) if encoder else None


@dataclass(frozen=True)
class Study:
    """A planned simulation. Its encoder is found when first asked for, which a dry run never is."""

    plan: Plan
    population: Population
    shuffle: Shuffle | None
    find_encoder: Callable[[], Encoder]

    @cached_property
    def encoder(self) -> Encoder:
        return self.find_encoder()


def prepare(
    scenario: Scenario,
    data: Any = None,
    *,
    reproducible: bool = False,
    earlier: Path | None = None,
) -> Study:
    """Reads the rows and makes the plan. Every mistake in the settings is raised here.

    `data` takes the place of the scenario's source: what `deal_rows` takes or gives, or a
    Population, whose layout then counts as declared. `earlier` is the folder of a run to resume.
    """
    if not scenario.trains:
        raise InputError(f"{scenario.name} trains no model. Use it with `fedsim run`.")
    scenario, kept = with_client(scenario), Preparation.kept_in(earlier) if earlier else None
    encoder = kept and kept.encoder
    if kept and not encoder:
        raise InputError(
            f"The run in {earlier} trains no model. Start a new run in another folder."
        )
    if earlier and (earlier / SCENARIO).exists():
        scenario = with_earlier_choices(scenario, read_toml(earlier / SCENARIO))
    rows = data
    if not isinstance(data, Population | Dealing):
        rows = deal(scenario, data, kept, reproducible=reproducible)
    if isinstance(rows, Dealing):
        check_training(rows)
    thresholds = _may_threshold(scenario) and not (kept and kept.format == 1)
    plan_for = partial(make_plan, reproducible=reproducible, thresholds=thresholds)
    metadata = PublicMetadata.of(rows, scenario.privacy)
    stream = SecretStream.from_seed(scenario.seed, "discovery") if reproducible else SecretStream()

    if kept and metadata.discovered:
        metadata = metadata.with_layout(kept.found_layout)
    if kept or not metadata.discovered:
        plan = plan_for(scenario, metadata)
        allowance = allowance_of(plan)
    else:
        booked = plan_for(before_discovery(scenario), metadata)
        allowance = allowance_of(booked)
        layout = discover_layout(rows, scenario.privacy.unit, allowance, stream)
        plan = plan_for(scenario, metadata.with_layout(layout))
        assert [site.costs for site in plan.sites] == [site.costs for site in booked.sites]
    preflight(plan)
    plan = with_engine(plan)

    shuffle, population = None, rows
    if isinstance(rows, Dealing):
        shuffle, population = rows.shuffle, rows.population(plan.metadata.layout)
    population = within_site_cap(population, scenario.privacy)
    if population.layout.is_dataset:
        check_examples(plan, population.train)
    find = partial(_encoder, plan, population, allowance, stream)
    return Study(plan, population, shuffle, (lambda: encoder) if encoder else find)


def deal(
    scenario: Scenario,
    supplied: Any,
    kept: Preparation | None,
    *,
    reproducible: bool,
    narrow: Callable[[Pool], Pool] = lambda pool: pool,
) -> Dealing:
    """The rows at their sites: by a new secret, or as the run that `kept` is of had them."""
    if scenario.data.factory is not None:
        supplied = dataset_lengths(scenario)
    dealt = partial(deal_rows, scenario.data, scenario.partition, supplied=supplied)
    if kept is None:
        return dealt(Shuffle.fresh(scenario.seed, reproducible=reproducible), adapt=narrow)
    layout = kept.found_layout

    def as_before(pool: Pool) -> Pool:
        pool = narrow(pool)
        if (pool.layout.target, [*pool.layout.columns]) != (layout.target, [*layout.columns]):
            raise InputError(
                "The run to resume has other columns. Resume it with the same settings (its "
                "scenario.toml has them), or start a new run in another folder."
            )
        return as_in_format_1(pool, layout) if kept.format == 1 else pool

    secret = bytes.fromhex(kept.secret or "") or None
    return dealt(Shuffle(seed=scenario.seed, secret=secret), adapt=as_before)


def _may_threshold(scenario: Scenario) -> bool:
    """A zCDP budget has no place for the thresholds' delta."""
    path = scenario.privacy.budget
    return path is None or not Path(path).exists() or Budget.open(path).rule != "zcdp"


def allowance_of(plan: Plan) -> PrivacyFilter:
    """For one sum over all sites, in which each unit counts once. The strictest site sets it."""
    booked = {plan.sites[site].costs.discovery for site in plan.surveyed} or {()}
    filters = (PrivacyFilter.of(plan.exposure.of_person(events)) for events in booked)
    return min(filters, key=lambda each: each.rho)


def before_discovery(scenario: Scenario) -> Scenario:
    """The scenario less what names a class or presumes a task. It plans the same events."""
    unweighted = scenario.training.model_copy(update={"class_weights": {}})
    by_loss = scenario.stopping.model_copy(update={"metric": "loss"})
    return scenario.model_copy(update={"training": unweighted, "stopping": by_loss})


def discover_layout(
    dealing: Dealing, unit: str, allowance: PrivacyFilter, stream: SecretStream
) -> Layout:
    """From one training row of each unit."""

    def units(readable: NDArray[np.bool_]) -> Indices:
        rows = dealing.train.take(np.flatnonzero(readable[dealing.train.targets]))
        places: Indices = rows.targets[rows.one_a_unit(unit, stream)]
        return places

    return find_layout(dealing.pool, allowance, stream, units=units)


def _encoder(
    plan: Plan, population: Population, allowance: PrivacyFilter, stream: SecretStream
) -> Encoder:
    layout, unit, rows = plan.metadata.layout, plan.scenario.privacy.unit, population.train
    if not (undeclared_columns(layout) or plan.mode.boosts):
        return unmeasured_encoder(layout)
    if unit != "record":
        rows = rows.take(rows.one_a_unit(unit, stream))
    counts = TableCounts(rows.table(layout), allowance, stream)
    find = find_binned_encoder if plan.mode.boosts else find_encoder
    return find(layout, counts, rows=plan.metadata.units(plan.metadata.trainers, unit=unit))


def within_site_cap(population: Population, privacy: Privacy) -> Population:
    """A person's rows at further sites become blanks, so that no error depends on them."""
    if privacy.unit != "person":
        return population
    parts = []
    for rows in (population.train, population.test):
        assert rows.persons is not None
        counted = query_rows.within_site_cap(rows.persons, rows.sites, privacy.max_sites_per_person)
        parts.append(rows if counted.all() else rows.take(np.flatnonzero(counted)))
    notes = population.notes
    if lost := len(population.train) + len(population.test) - sum(map(len, parts)):
        notes += (
            f"{lost:,} rows add nothing, since their person has rows at more than "
            f"{privacy.max_sites_per_person} sites. Raise privacy.max_sites_per_person.",
        )
    return replace(population, train=parts[0], test=parts[1], notes=notes)
