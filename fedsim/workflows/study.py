"""Runs a prepared simulation of training, and writes its folder."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedsim import core
from fedsim.computations.planning import training_of
from fedsim.computations.training import ModelTraining, OnRound
from fedsim.core.execution import Transport
from fedsim.data.population import Population
from fedsim.federation.folder import claim_folder
from fedsim.federation.giveaways import giveaway_notes
from fedsim.federation.result import Result
from fedsim.plan.plan import Plan
from fedsim.strategies.choice import strategy_of
from fedsim.workflows.outputs import raise_if_failed, write_outputs
from fedsim.workflows.preflight import check_start
from fedsim.workflows.preparation import Preparation, Study
from fedsim.workflows.simulation import Simulation


def execute(
    study: Study,
    *,
    out: Path | None = None,
    save: bool = True,
    resume: bool = False,
    on_round: OnRound | None = None,
    tap: Callable[[Grid], Grid] | None = None,
) -> Result:
    """Runs the study. Without `save` nothing is written. `tap` may wrap the engine's Grid."""
    plan, population, name = study.plan, study.population, study.plan.scenario.name
    strategy = strategy_of(plan)
    check_start(plan, out=out, resume=resume, save=save)
    engines: list[Any] = []
    training = training_of(plan.scenario)(
        strategy=strategy,
        encoder=study.encoder,
        held_out_rows=population.test,
        inspect=lambda question: engines[-1].inspect(question),
        listeners=(on_round,) if on_round else (),
    )
    with claim_folder(out, name=name, resume=resume) if save else nullcontext() as folder:
        if folder:
            Preparation.of(study.shuffle, encoder=study.encoder).keep(folder)
        sites = Simulation(plan, population, study.encoder, tap, engines.append)
        return train(training, sites, folder, population=population)


def train(
    training: ModelTraining,
    transport: Transport,
    folder: Path | None,
    *,
    population: Population | None = None,
    notes: Sequence[str] = (),
) -> Result:
    """Trains over any transport, and writes the outputs. A simulation has its `population`."""
    plan, result = transport.plan, core.execute(training, transport, folder=folder).value
    assert isinstance(plan, Plan)
    if population:
        giveaways = giveaway_notes(population.train, population.layout) if folder else ()
        notes = (*giveaways, *population.notes)
    changes = {"folder": folder or Path(), "notes": (*result.notes, *notes)}
    result = result.model_copy(update=changes)
    if folder:
        write_outputs(folder, result, plan, rows=population.train if population else None)
    raise_if_failed(result, saved=folder is not None)
    return result
