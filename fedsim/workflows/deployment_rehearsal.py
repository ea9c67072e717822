"""A whole deployment on this machine: the same commands, keys and TLS, on loopback alone."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from fedsim.computations.planning import computation_of, plan_for
from fedsim.core.planning import layout_cost
from fedsim.data.dealing import Dealing, site_index
from fedsim.data.follow_up import unsigned
from fedsim.data.loading import by_site_name
from fedsim.data.population import Population
from fedsim.data.settings import DataSettings, DateSplit
from fedsim.deploy.address import LOOPBACK, free_port
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.mishaps import RehearsedFaults
from fedsim.deploy.flower.environment import QUIET
from fedsim.deploy.processes import Processes
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.terms import DataTerms
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column
from fedsim.errors import InputError
from fedsim.plan.costs import LAYOUT_SHARE
from fedsim.plan.faults import Faults
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.plan import Plan
from fedsim.plan.planner import make_plan
from fedsim.plan.scenario import Engine, Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.plan.units import planned_epsilon
from fedsim.workflows.computation import narrowed, reading_its_columns
from fedsim.workflows.deployment import deployable
from fedsim.workflows.preflight import preflight
from fedsim.workflows.preparation import allowance_of, before_discovery, deal, discover_layout

logger = logging.getLogger(__name__)

MOST_SITES = 32  # each takes half a gigabyte
PERSON, GROUP, LATER = "person number", "group to score", "held out by date"
SLACK = 1.25  # in a budget, since a site's own split can differ a little from the simulation's


Study = TypeVar("Study")


@dataclass(frozen=True)
class Cast(Generic[Study]):
    """Every party's folder, and the scenario as it reads for the sites' tables."""

    scenario: Study
    coordinator: CoordinatorFolder
    sites: tuple[SiteFolder, ...]


def cast(
    scenario: Scenario,
    folder: Path,
    *,
    policy: Mapping[str, Any] | None = None,
    runs: int = 1,
    address: str | None = None,
    listen: str | None = None,
) -> Cast[Scenario]:
    """Sets a federation up under `folder`. Each site's policy and budget allow just these runs."""
    scenario = scenario if scenario.trains else reading_its_columns(scenario)
    columns = None if scenario.trains else computation_of(scenario).columns()
    here = scenario.model_copy(update={"engine": Engine(name="local")})
    dealing = deal(here, None, None, reproducible=False, narrow=partial(narrowed, columns=columns))
    names = dealing.site_names
    if len(names) > MOST_SITES:
        raise InputError(
            f"The scenario has {len(names):,} sites, and a rehearsal starts at most {MOST_SITES}. "
            "Give it fewer, as with --set partition.sites=5."
        )
    for drop in scenario.faults.drop:
        site_index(drop.site, names, key="faults.drop")
    # The rows may be real, so what they must tell of the layout is paid for, as in a simulation.
    metadata, shared = PublicMetadata.of(dealing, scenario.privacy), deployable(scenario)
    if scenario.trains:
        whole = allowance_of(make_plan(before_discovery(shared), metadata, deployed=True))
        allowance = PrivacyFilter(rho=whole.rho * LAYOUT_SHARE)
    else:
        allowance = PrivacyFilter.of(layout_cost(shared, metadata))
    layout = discover_layout(dealing, scenario.privacy.unit, allowance, SecretStream())
    plan = plan_for(shared, metadata.with_layout(layout), deployed=True)
    population = dealing.population(layout)
    if isinstance(plan, Plan):
        preflight(plan)
    data = scenario.data
    tables: Sequence[Path | None]
    if data.factory is not None:
        tables = [None] * len(names)
    elif len(data.files) > 1 and scenario.partition is None and data.site_column is None:
        tables = list(by_site_name(data.files).values())
    else:
        layout = layout.model_copy(update={"names": None})
        data = _data_for_copies(data, population, dealing)
        scenario = scenario.model_copy(update={"data": data, "partition": None})
        tables = _copies(dealing, population, folder)
    terms = DataTerms.of(scenario, layout).model_copy(update={"discovered": metadata.discovered})
    spent = planned_epsilon(plan) if isinstance(plan, Plan) else 0
    sites = [
        SiteFolder.create(
            folder / f"site{site}",
            name=name,
            table=table,
            epsilon=SLACK * runs * max(spent, plan.scenario.privacy.epsilon or 0),
            delta=min(0.99, SLACK * runs * plan.delta),
            policy={**_policy_for(plan, terms.data), **(policy or {})},
        )
        for site, (name, table) in enumerate(zip(names, tables, strict=True))
    ]
    coordinator = CoordinatorFolder.create(
        folder / "coordinator",
        terms,
        [site.card for site in sites],
        address=address or f"{LOOPBACK}:{free_port()}",
        listen=listen,
    )
    for site in sites:
        site.join(coordinator.federation)
    return Cast(scenario, coordinator, tuple(sites))


class Rehearsal(Generic[Study]):
    """Starts the parties. Their processes are named "link", "site0", "node0" and so on."""

    def __init__(self, parties: Cast[Study], processes: Processes) -> None:
        self.cast, self.processes = parties, processes
        self.environment = {
            **QUIET,
            "OMP_NUM_THREADS": "1",
            "no_proxy": "*",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # the scenario's code
        }

    def start(self, name: str, *arguments: object) -> None:
        home = {"FLWR_HOME": str(self.processes.folder / f"{name}-flower")}
        self.processes.start(name, *arguments, environment=self.environment | home)

    def start_everything(self, *, stock: bool = False) -> None:
        everyone = range(len(self.cast.sites))
        self.start_link()
        for site in everyone:
            self.start_site(site)
            self.start_node(site, stock=stock)
        self.wait_for_sites(everyone)

    def start_link(self) -> None:
        self.start("link", "deploy", "link", self.cast.coordinator.path)

    def start_site(self, site: int) -> None:
        self.processes.stop(f"site{site}")
        self.cast.sites[site].node.socket.unlink(missing_ok=True)
        self.start(f"site{site}", "site", "serve", self.cast.sites[site].path)

    def start_node(self, site: int, *, stock: bool = False) -> None:
        folder = self.cast.sites[site].node.path
        self.start(f"node{site}", "site", "node", folder, *["--stock"] * stock)

    def mishaps(self, faults: Faults) -> RehearsedFaults:
        """A slow site's process is frozen in earnest, so the coordinator waits in earnest."""
        return RehearsedFaults(
            faults, lambda site, seconds: self.processes.pause(f"site{site}", seconds)
        )

    def wait_for_sites(self, sites: Sequence[int]) -> None:
        sockets = [self.cast.sites[site].node.socket for site in sites]
        self.processes.wait_until(lambda: all(socket.exists() for socket in sockets))


def rehearsal(
    scenario: Scenario, *, stock: bool = False, **terms: Any
) -> AbstractContextManager[Rehearsal[Scenario]]:
    """A running federation for this scenario. `terms` are those of `cast`."""
    return staged(partial(cast, scenario, **terms), stock=stock)


@contextmanager
def staged(
    prepare: Callable[[Path], Cast[Study]], *, stock: bool = False
) -> Iterator[Rehearsal[Study]]:
    """Runs the federation that `prepare` sets up in a folder.

    Afterwards its processes, keys, ledgers and copies of rows are gone.
    """
    with Processes() as processes:
        stage = Rehearsal(prepare(processes.folder), processes)
        stage.start_everything(stock=stock)
        try:
            yield stage
        finally:  # a site keeps its errors to its own log, which is about to go
            by_words = {words: name for name, words in processes.failures().items()}
            for words, name in by_words.items():
                logger.warning("From the log of the process %r:\n%s", name, words)


def _policy_for(plan: StagedPlan, data: DataSettings) -> dict[str, Any]:
    scenario, privacy = plan.scenario, plan.scenario.privacy
    shared = Proposal.of(plan, run="0" * 32).scenario()
    code = (*shared.site_code, data.factory)
    noises = (
        [site.costs.round.noise_multiplier for site in plan.sites]
        if isinstance(plan, Plan)
        else [1]
    )
    return {
        "computations": [scenario.kind],
        "unit": privacy.unit,
        "person_column": data.person_column,
        "column_names": data.names,
        "max_run_delta": plan.delta,
        "noise": [privacy.noise],
        "min_noise_multiplier": min(noises) / 2,
        "min_colluders": privacy.colluders,
        "masking": plan.aggregation.masked,
        "min_cohort": max(2, min(3, plan.aggregation.cohort_size or 0)),
        "code": [path for path in code if path],
        "weights": [scenario.model.weights.absolute()] if scenario.model.weights else [],
    }


def _data_for_copies(data: DataSettings, population: Population, dealing: Dealing) -> DataSettings:
    layout = population.layout
    if layout.array and population.train.persons is not None and not layout.feature_columns:
        raise InputError("A site's arrays cannot say whose row is whose. Use a table.")
    group, columns = data.group_column, dict(layout.declared)
    if (
        group not in layout.columns
        and population.test.groups is not None
        and layout.feature_columns
    ):
        declared = data.columns.get(group or "", Column())
        made_up = data.generate and tuple(data.generate.groups or ())
        group, columns[GROUP] = GROUP, Column(categories=made_up or declared.categories)
    return DataSettings(
        target=layout.target,
        event=layout.event or None,
        horizon=layout.horizon,
        group_column=group,
        test_after=layout.test_after and DateSplit(column=LATER, value=0),
        task=layout.table_task,
        classes=layout.classes or None,
        columns=columns,
        person_column=None if population.train.persons is None else PERSON,
        test_fraction=_held_out_share(data, dealing),
        test_sites=data.test_sites,
    )


def _held_out_share(data: DataSettings, dealing: Dealing) -> float:
    """The scenario's, unless its source came with test rows of its own."""
    pool = dealing.pool
    return data.test_fraction if pool.test_rows is None else pool.test_rows / len(pool)


def _copies(dealing: Dealing, population: Population, folder: Path) -> list[Path]:
    """A file for each site. A table keeps its rows that have no target, since they are counted."""
    layout, paths = population.layout, []
    everything = dealing.table(layout) if layout.feature_columns else None
    for site in range(len(population.site_names)):
        if everything is None:
            parts = [rows.of_sites([site]) for rows in (population.train, population.test)]
            targets = np.concatenate([rows.targets for rows in parts])
            if layout.event:
                targets = np.column_stack(unsigned(targets))
            paths.append(folder / f"site{site}.npz")
            np.savez(
                paths[-1],
                features=np.concatenate([rows.features for rows in parts]),
                targets=np.array(layout.classes)[targets] if layout.classes else targets,
            )
        else:
            rows = everything.of_sites([site])
            pool, places = dealing.pool, dealing.everyone.of_sites([site]).targets
            by_place = {GROUP: pool.groups, LATER: pool.later}
            roles = {name: each[places] for name, each in by_place.items() if each is not None}
            roles |= {} if rows.persons is None else {PERSON: rows.persons}
            paths.append(folder / f"site{site}.parquet")
            rows.frame.assign(**roles).to_parquet(paths[-1], index=False)
    return paths
