"""Runs a scenario's analyses, synthesis or own computation, and writes its release."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.computations.planning import computation_of, plan_for
from fedsim.computations.result import (
    ANALYSTS_OWN,
    METHODS,
    PRIVACY,
    RELEASE,
    ComputationResult,
    result_of,
)
from fedsim.computations.rows import rows_of
from fedsim.core.answer_log import forget_secret
from fedsim.core.execution import Transport, execute
from fedsim.core.planning import layout_cost
from fedsim.data.dealing import Dealing
from fedsim.data.named import data_set
from fedsim.data.pool import Pool
from fedsim.data.population import Population
from fedsim.data.reading.names import name_key
from fedsim.data.writing import write_table
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.durable import write_atomically
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.federation.folder import claim_folder
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.workflows.outputs import RESULT, load_result
from fedsim.workflows.preflight import check_start
from fedsim.workflows.preparation import Preparation, deal, discover_layout, within_site_cap
from fedsim.workflows.simulation import Simulation

_DROPOUTS = (
    "Some sites dropped out, so some sums lack their rows. Counts and totals may be too low, and "
    "no interval allows for that."
)


@dataclass(frozen=True)
class PreparedComputation:
    """A planned simulation of a computation. Nothing has been spent."""

    plan: StagedPlan
    population: Population
    preparation: Preparation

    def run(
        self, *, out: Path | None = None, save: bool = True, resume: bool = False
    ) -> ComputationResult:
        """Without `save` nothing is written."""
        check_start(self.plan, out=out, resume=resume, save=save)
        claim = partial(claim_folder, out, name=self.plan.scenario.name, resume=resume)
        with claim() if save else nullcontext() as folder:
            if folder:
                self.preparation.keep(folder)
            return release(Simulation(self.plan, self.population), folder)


def prepare_job(
    scenario: Scenario, data: Any = None, *, reproducible: bool = False, earlier: Path | None = None
) -> PreparedComputation:
    """Reads the rows and makes the plan, as `prepare` does for training."""
    kept = Preparation.kept_in(earlier) if earlier else None
    scenario = reading_its_columns(scenario)
    narrow = partial(narrowed, columns=computation_of(scenario).columns())
    dealing = unsplit(deal(scenario, data, kept, reproducible=reproducible, narrow=narrow))
    metadata, privacy = PublicMetadata.of(dealing, scenario.privacy), scenario.privacy
    if kept:
        metadata = metadata.with_layout(kept.found_layout)
    elif metadata.discovered:
        seeded = SecretStream.from_seed(scenario.seed, "discovery")
        allowance = PrivacyFilter.of(layout_cost(scenario, metadata))
        stream = seeded if reproducible else SecretStream()
        metadata = metadata.with_layout(discover_layout(dealing, privacy.unit, allowance, stream))
    plan, layout = plan_for(scenario, metadata, reproducible=reproducible), metadata.layout
    rows = rows_of(dealing, layout)
    population = Population(dealing.site_names, rows, rows.take(np.arange(0)), layout)
    preparation = Preparation.of(dealing.shuffle, layout=layout)
    return PreparedComputation(plan, within_site_cap(population, privacy), preparation)


def release(transport: Transport, folder: Path | None) -> ComputationResult:
    """Runs the plan's computation. `result.json` comes last, so a folder that has one is whole."""
    plan, computation = transport.plan, computation_of(transport.plan.scenario)
    if folder and (folder / RESULT).exists():
        with closing(transport.ledger(folder)):  # which refuses another run's settings or rows
            finished = load_result(folder)
            assert isinstance(finished, ComputationResult)
            forget_secret(folder)
            return finished
    try:
        value, absent = execute(computation, transport, folder=folder)
    except ProtocolError as error:
        raise TrainingError(
            f"A sum got no answer. {error} What was released stays charged. To carry on, pass "
            "--resume."
        ) from None
    tables = computation.tables(value)
    facts: dict[str, Any] = {"folder": folder or Path(), "notes": [*computation.notes(value)]}
    if plan.scenario.analysis:
        facts |= _of_analyses(computation, value, plan)
    elif absent:
        facts["notes"].append(_DROPOUTS)
    result = result_of(plan, value, tables, **facts)
    if result.analyses:
        from fedsim.computations.methods import methods_of

        result = result.model_copy(update={"methods": methods_of(result)})
    if folder:
        (folder / RELEASE).mkdir(exist_ok=True)
        for name, table in tables.items():
            if not re.fullmatch(r"\w[\w .-]*", name):
                raise InputError(f"The table {name!r} needs a name that a file can have.")
            write_table(table, folder / RELEASE / f"{name}.csv")
        computation.save(value, folder / RELEASE)
        if result.analyses:
            write_atomically(folder / RELEASE / METHODS, f"{result.methods}\n".encode())
        if result.analyses and plan.scenario.report.pages:
            from fedsim.report.analyses import write_reports

            write_reports(result)
        shared = result.model_dump_json(indent=1, exclude=ANALYSTS_OWN)
        write_atomically(folder / RELEASE / PRIVACY, shared.encode())
        write_atomically(folder / RESULT, result.model_dump_json(indent=1).encode())
        forget_secret(folder)
    return result


def _of_analyses(analyses: Any, answers: Mapping[str, Any], plan: StagedPlan) -> dict[str, Any]:
    sites = {name: release.sites for name, release in answers.items()}
    return {"analyses": analyses.records(answers, plan), "sites": sites}


def reading_its_columns(scenario: Scenario) -> Scenario:
    """A named set keeps from a model the columns that give its target away. Analyses need them."""
    data = scenario.data
    usual = data.dataset and not data.features and data_set(data.dataset).defaults.get("features")
    if not usual:
        return scenario
    features = tuple(dict.fromkeys([*usual, *(computation_of(scenario).columns() or ())]))
    return scenario.model_copy(update={"data": data.model_copy(update={"features": features})})


def narrowed(pool: Pool, *, columns: Sequence[str] | None) -> Pool:
    """Columns that no query reads then cost nothing to discover."""
    layout = pool.layout
    if columns is None or pool.raw_features is None:
        return pool
    from fedsim.data.reading import find_column

    header = list(layout.table_columns)
    wanted = {name_key(find_column(name, header, context="The table")) for name in columns}
    kinds = {name: kind for name, kind in layout.columns.items() if name_key(name) in wanted}
    declared = {n: c for n, c in layout.declared.items() if n in kinds or n not in layout.columns}
    return replace(pool, layout=layout.model_copy(update={"columns": kinds, "declared": declared}))


def unsplit(dealing: Dealing) -> Dealing:
    """A computation holds no rows out."""
    return replace(dealing, train=dealing.everyone, test=dealing.test.take(np.arange(0)))
