"""Runs a prepared simulation: spends, trains and writes its folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from flwr.serverapp import Grid

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries, Release
from fedsim.clients.messages import SCALES
from fedsim.clients.study import StudySites
from fedsim.data.fingerprint import fingerprint
from fedsim.engines.launch import open_engine
from fedsim.federation.faulty_grid import FaultyGrid
from fedsim.federation.folder import LEDGER, claim_folder
from fedsim.federation.giveaways import giveaway_notes
from fedsim.federation.result import Result, RoundRecord
from fedsim.plan.plan import Plan
from fedsim.strategies.choice import strategy_of
from fedsim.workflows.outputs import raise_if_failed, write_outputs, write_scenario
from fedsim.workflows.preflight import charge_budget, check_start
from fedsim.workflows.preparation import Study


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
    plan, population, scenario = study.plan, study.population, study.plan.scenario
    strategy = strategy_of(plan)
    check_start(plan, out=out, resume=resume, save=save)
    encoder = study.encoder
    with ExitStack() as stack:
        folder = None
        if save:
            folder = stack.enter_context(claim_folder(out, name=scenario.name, resume=resume))
            study.keep(folder)
        # Rows are held out by position, so other rows or another order must not continue a run.
        identity = plan.settings_digest + (fingerprint(population) if save else "")
        journal = Journal(folder and folder / LEDGER, plan=identity, replays=plan.reproducible)
        stack.callback(journal.close)
        if folder:
            write_scenario(folder, plan)
        with _engine(study, journal) as grid:
            from fedsim.federation.coordinator import coordinate

            charge_budget(plan, journal)  # last, once nothing else can refuse the run
            _book_discovery(plan, journal)
            result = coordinate(
                plan,
                FaultyGrid(tap(grid), plan),
                strategy=strategy,
                journal=journal,
                folder=folder,
                encoder=encoder,
                held_out_rows=population.test,
                on_round=on_round or (lambda _: None),
            )
        giveaways = giveaway_notes(population.train, population.layout) if save else ()
        notes = (*result.notes, *giveaways, *population.notes)
        result = result.model_copy(update={"folder": folder or Path(), "notes": notes})
        if folder:
            write_outputs(folder, result, plan, rows=population.train)
    raise_if_failed(result, saved=save)
    return result


def _book_discovery(plan: Plan, journal: Journal) -> None:
    sites = [site for site in sorted(plan.surveyed) if not journal.count(site, SCALES)]
    if plan.noised:
        releases = (Release(site, SCALES, 0, plan.sites[site].costs.discovery) for site in sites)
        journal.append(Entries(list(releases)))


@contextmanager
def _engine(study: Study, journal: Journal) -> Iterator[Grid]:
    plan, population = study.plan, study.population
    sites = StudySites(
        plan, range(len(plan.sites)), population.train, population.test, study.encoder
    )
    with open_engine(
        plan.scenario.engine,
        sites,
        journal,
        one_thread=plan.reproducible,
        meanwhile=lambda: import_module("fedsim.federation.coordinator"),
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
