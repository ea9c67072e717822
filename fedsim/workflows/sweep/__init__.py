"""A grid of settings over seeds, beside baselines, giving tidy tables and a report."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from fedsim.data.writing import write_table
from fedsim.durable import write_atomically
from fedsim.engines.ray_runtime import ray_session, worker_count
from fedsim.errors import InputError
from fedsim.federation.folder import RUNS
from fedsim.plan.files import ScenarioSource, load_scenario
from fedsim.plan.scenario import Engine, Scenario
from fedsim.report.page import figures_of, fragment
from fedsim.report.wording import SCORE_NAMES, counted
from fedsim.reprs import shown, summary
from fedsim.workflows.arguments import Data, StudyArguments, takes_study_arguments
from fedsim.workflows.baselines import baseline_scenario, chosen
from fedsim.workflows.datasets import sites_runtime
from fedsim.workflows.preflight import check_room
from fedsim.workflows.preparation import prepare
from fedsim.workflows.run import assemble
from fedsim.workflows.sweep.grid import Setting, Vary, settings_of
from fedsim.workflows.sweep.journal import SweepJournal, TrialOutcome, compose
from fedsim.workflows.sweep.report.page import (
    cost_in_brief,
    overview,
    usual_findings,
    write_sweep_page,
)
from fedsim.workflows.sweep.tables import (
    FEDERATED,
    LEFT_OUT,
    RESERVED,
    SweepTables,
    federated,
    tidy,
)
from fedsim.workflows.sweep.trials import Bench, Trial, digest_inputs, study_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JOURNAL, _SECRET = "journal.jsonl", "split.secret"
_TABLES = ("runs", "rounds", "sites", "groups", "joining", LEFT_OUT)


@dataclass(frozen=True, repr=False)
class Sweep(SweepTables):
    """A finished sweep. Its scores are exact, so it is for the analyst who holds the rows."""

    folder: Path
    reused: int  # runs that the folder had already

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def figures(self) -> dict[str, "Figure"]:
        """The report's charts as new matplotlib Figures, by title.

        Example: `found.figures()["AUC by epsilon"].savefig("auc.pdf")`.
        """
        return figures_of(usual_findings(self))

    def __repr__(self) -> str:
        runs, means = self.runs.drop_duplicates("run"), federated(self.summary())["mean"]
        failed = (runs["status"] == "failed").sum()
        span = " to ".join(dict.fromkeys(f"{end:.3f}" for end in (means.min(), means.max())))
        return summary(
            f"Sweep of {counted(len(runs), 'run')}"
            + f" over {shown(self.keys)}" * bool(self.keys)
            + f", of which {failed:,} failed" * bool(failed),
            f"{self.score} {span} (exact, for the analyst only)" * bool(means.count()),
            *cost_in_brief(self),
            f"report: {self.report}",
        )

    def _repr_html_(self) -> str:
        return fragment("Sweep", self.folder.name, overview(self), footer=f"Report: {self.report}")


@takes_study_arguments
def sweep(
    scenario: "ScenarioSource | Data | None" = None,
    *,
    vary: Vary | None = None,
    seeds: int | None = None,
    leave_sites_out: bool = False,
    baselines: bool | Iterable[str] = False,
    personalise: bool = True,
    overrides: Mapping[str, object] | None = None,
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    resume: bool = True,
    progress: bool | Callable[[int, int], object] = False,
    **arguments: Unpack[StudyArguments],
) -> Sweep:
    """Trains with every combination of some settings on several seeds, and writes a report.

    Every setting is planned first, so a mistake stops the sweep before any run. The scores are
    exact, so no guarantee covers them, or a winner that is chosen by them. Unless the
    engine is "local" the runs go side by side on Ray, each with its own copy of any callback.

    Args:
        vary: Values for each dotted key, or for `train_fraction`. A name of your own varies
            several keys together, as `{label: overrides}`.
        seeds: How many seeds to run, counted from the scenario's. By default three, or one with
            `leave_sites_out`.
        leave_sites_out: Whether to score each site in turn by a model of the other sites' rows.
            `by_left_out_site()` then has the scores.
        baselines: True for all, or some of "pooled", "pooled_dp", "federated_no_dp" and "alone".
        personalise: Whether a site that joins personalises the model, where it is compared with
            staying "alone".
        out: The sweep's folder. By default runs/NAME-sweep.
        reproducible: Whether the split and the noise follow from the seeds, which is not private.
        resume: Whether to keep the runs that the folder has already.
        progress: Whether to show a progress bar; or a function, which is called with how many runs
            are done, and how many there are.

    Returns:
        The tables `runs`, `rounds`, `sites` and `groups`, with their `summary()` and `joining()`;
        the `composed` epsilon of all the folder's runs; and the path of the `report`.

    Example:
        >>> import fedsim
        >>> scenario = {"rounds": 2, "data": {"generate": {"rows": 500, "features": 5}}}
        >>> found = fedsim.sweep(scenario, vary={"privacy.epsilon": [1, 8]}, engine="local")
        >>> found.summary()[["privacy.epsilon", "seeds"]].to_numpy().tolist()
        [[1, 3], [8, 3]]
    """
    base, supplied = assemble(scenario, overrides=overrides, **arguments)
    folder = RUNS / f"{Path(base.name).name[:80]}-sweep" if out is None else Path(out)
    bench = Bench(supplied, None if reproducible else _secret_of(folder))
    vary, names = dict(vary or {}), chosen(baselines)
    if LEFT_OUT in vary:
        raise InputError(f"Cannot vary {LEFT_OUT!r}. Choose another name, or leave_sites_out.")
    if leave_sites_out:
        if "alone" in names and baselines is not True:
            raise InputError("A site that is left out trains no model alone. Name other baselines.")
        names = tuple(name for name in names if name != "alone")
    if seeds is None:
        seeds = 1 if leave_sites_out else 3
    with sites_runtime(base):
        if leave_sites_out:
            vary[LEFT_OUT] = _each_site_out(base, bench)
        settings = settings_of(base, vary, seeds=seeds)
        design, classes = _design(settings, seeds, names, bench, reproducible)
    metrics = _dataset_metrics(settings, keys=vary)

    journal = _open_journal(folder)
    if bench.secret:
        write_atomically(folder / _SECRET, bench.secret.hex().encode())
    trials = {trial.key: trial for _, trial in design}
    if personalise and "alone" in names:
        joined = (trial for labels, trial in design if labels["training"] == FEDERATED)
        trials |= {trial.key: replace(trial, personalises=True) for trial in joined}
    outcomes = _reusable(journal, design) if resume else {}
    reused = len(outcomes)

    pending = [trial for key, trial in trials.items() if key not in outcomes]
    if charged := [trial for trial in pending if trial.scenario.privacy.budget]:
        with sites_runtime(base):
            check_room(study_of(trial, bench.dealing(trial)).plan for trial in charged)
    with _progress_bar(progress) as tell:

        def record(outcome: TrialOutcome) -> None:
            outcome = trials[outcome.key].shown(outcome)
            journal.add(outcome)
            outcomes[outcome.key] = outcome
            tell(len(outcomes), len(trials))

        tell(reused, len(trials))
        _run(pending, bench, base.engine, record)

    tables = tidy([(labels, outcomes[trial.key]) for labels, trial in design])
    found = Sweep(
        tuple(vary),
        classes,
        metrics=metrics,
        composed=compose(journal.spent),
        folder=folder,
        reused=reused,
        **tables,
    )
    tables |= {"joining": found.joining(), LEFT_OUT: found.by_left_out_site()}
    for name, table in tables.items():
        if table.empty:  # an earlier sweep's file would pass for this one's
            (folder / f"{name}.csv").unlink(missing_ok=True)
        else:
            write_table(table, folder / f"{name}.csv")
    lead = base.description or f"A sweep of {counted(len(trials), 'run')}."
    write_sweep_page(found.report, found, title=base.name, lead=lead)
    return found


@contextmanager
def _progress_bar(
    progress: bool | Callable[[int, int], object],
) -> Iterator[Callable[[int, int], object]]:
    """A bar on a terminal, and a few lines anywhere else. A function is told in their place."""
    if callable(progress) or not progress:
        yield progress if callable(progress) else lambda done, total: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    from fedsim.report.terminal import LINES_WHEN_LOGGED, plain_console

    console = plain_console(stderr=True)
    if not console.is_terminal:

        def log(done: int, total: int) -> None:
            if done == total or not done % math.ceil(total / LINES_WHEN_LOGGED):
                console.print(f"run {done:,}/{total:,}")

        yield log
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Runs", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _dataset_metrics(settings: Sequence[Setting], *, keys: Iterable[str]) -> tuple[str, ...]:
    """What runs on Datasets may measure, in the order given and then the loss. Tables have none."""
    scenarios = [each.scenario for each in settings if each.scenario.data.factory is not None]
    names = [name for each in scenarios for name in each.training.metrics or ["accuracy"]]
    if taken := {*names} & ({*RESERVED, *keys, "rows", LEFT_OUT} - {*SCORE_NAMES}):
        raise InputError(f"The results have a column {min(taken)!r} already. Rename that metric.")
    return (*dict.fromkeys(names), "loss") if scenarios else ()


def _each_site_out(base: Scenario, bench: Bench) -> dict[str, dict[str, object]]:
    """For each site that trains, the settings under which all the others' rows do."""
    never = base.data.test_sites
    dealt = bench.dealing(Trial(base, "federated", 1.0, False, "", ""))
    names = [name for name in dealt.site_names if name not in never]
    if len(names) < 2:
        raise InputError("Leaving each site out takes at least two sites that train.")
    return {name: {"data.test_sites": [*never, name], "data.test_fraction": 0.0} for name in names}


def _design(
    settings: Sequence[Setting],
    seeds: int,
    baselines: Sequence[str],
    bench: Bench,
    reproducible: bool,
) -> tuple[list[tuple[dict[str, Any], Trial]], int]:
    """Each row of the results with its trial, and how many classes the target has.

    Every setting is planned here first, so that a mistake in the last stops the sweep at once.
    """
    call, design, classes = secrets.token_hex(8), [], 0
    digest = cache(lambda files: digest_inputs(files, bench.supplied))
    for setting in settings:
        scenario = setting.scenario
        weights = (Path(scenario.model.weights),) if scenario.model.weights else ()
        inputs = digest((*scenario.data.files, *weights))
        first = Trial(
            scenario,
            "federated",
            setting.train_fraction,
            reproducible,
            inputs,
            call,
            setting.labels.get(LEFT_OUT),
        )
        plan = prepare(scenario, dealing := bench.dealing(first), reproducible=reproducible).plan
        if plan.metadata.layout.is_dataset:  # whose items are not read, but are counted
            first = replace(first, inputs=f"{inputs}{np.bincount(dealing.everyone.sites).tolist()}")
        if not any(plan.metadata.held_out_rows):
            raise InputError("A sweep compares held-out scores. Set data.test_fraction above 0.")
        classes = len(plan.metadata.layout.classes)
        variants = {name: baseline_scenario(name, scenario, plan) for name in baselines}
        for training, variant in {FEDERATED: scenario, **variants}.items():
            for seed in range(scenario.seed, scenario.seed + seeds):
                seeded = load_scenario(variant, {"seed": seed})
                trial = replace(first, scenario=seeded, arrangement=training.partition("_")[0])
                design.append(({**setting.labels, "training": training, "seed": seed}, trial))
    return design, classes


def _reusable(
    journal: SweepJournal, design: Sequence[tuple[dict[str, Any], Trial]]
) -> dict[str, TrialOutcome]:
    """The design's finished runs, less baselines without DP from before they converged."""
    found = journal.finished()
    for labels, trial in design:
        is_plain = labels["training"] != FEDERATED and trial.is_plain
        if is_plain and trial.key in found and found[trial.key].format < 3:
            del found[trial.key]
    return {trial.key: trial.shown(found[trial.key]) for _, trial in design if trial.key in found}


def _secret_of(folder: Path) -> bytes | None:
    """What deals and splits the rows for every run of the folder's sweep."""
    try:
        return bytes.fromhex((folder / _SECRET).read_text())
    except (FileNotFoundError, NotADirectoryError):
        journal = SweepJournal(folder / _JOURNAL)
        # A sweep of format 1 split by the seed, and its further runs must pair with those.
        return (
            None if any(each.format == 1 for each in journal.outcomes) else secrets.token_bytes(32)
        )
    except (OSError, ValueError):
        raise InputError(f"Cannot read {folder / _SECRET}. Choose another folder.") from None


def _open_journal(folder: Path) -> SweepJournal:
    journal = SweepJournal(folder / _JOURNAL)
    for name in ("report.html", *(f"{table}.csv" for table in _TABLES)):
        if (folder / name).exists() and not journal.path.exists():
            raise InputError(f"{folder / name} is not from a sweep. Choose another folder (--out).")
    journal.add()
    return journal


def _run(
    trials: list[Trial], bench: Bench, engine: Engine, record: Callable[[TrialOutcome], None]
) -> None:
    # Those that start from the same rows follow one another, so the rows are loaded once.
    trials.sort(key=lambda trial: (trial.scenario.seed, trial.source))
    workers = 0 if engine.address else worker_count(engine.workers, most=len(trials))
    if engine.name == "local" or not trials or workers == 1:
        for trial in trials:
            record(bench.run(trial))
        return
    with ray_session(workers=workers, address=engine.address):
        from fedsim.workflows.sweep.workers import run_on_ray

        workers = workers or worker_count(engine.workers, most=len(trials), address=engine.address)
        run_on_ray(trials, bench, workers=workers, record=record)
