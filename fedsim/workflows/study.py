"""Runs a prepared simulation of training, and writes its folder."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from flwr.serverapp import Grid

from fedsim import core
from fedsim.federation.folder import claim_folder
from fedsim.federation.giveaways import giveaway_notes
from fedsim.federation.result import Result, RoundRecord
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
    on_round: Callable[[RoundRecord], object] | None = None,
    tap: Callable[[Grid], Grid] = lambda grid: grid,
) -> Result:
    """Runs the study. Without `save` nothing is written. `tap` may wrap the engine's Grid."""
    plan, population, name = study.plan, study.population, study.plan.scenario.name
    strategy = strategy_of(plan)
    check_start(plan, out=out, resume=resume, save=save)
    encoder = study.encoder

    def train(aggregator: "core.Aggregator") -> Result:
        from fedsim.computations.training.coordinator import coordinate

        return coordinate(
            aggregator,
            strategy=strategy,
            encoder=encoder,
            held_out_rows=population.test,
            on_round=on_round or (lambda _: None),
        )

    with claim_folder(out, name=name, resume=resume) if save else nullcontext() as folder:
        if folder:
            Preparation.of(study.shuffle, encoder=encoder).keep(folder)
        result = core.execute(train, Simulation(plan, population, encoder, tap), folder=folder)
        giveaways = giveaway_notes(population.train, population.layout) if save else ()
        notes = (*result.notes, *giveaways, *population.notes)
        result = result.model_copy(update={"folder": folder or Path(), "notes": notes})
        if folder:
            write_outputs(folder, result, plan, rows=population.train)
    raise_if_failed(result, saved=save)
    return result
