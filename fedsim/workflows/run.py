"""`fedsim.run`: one call from a scenario or a table to a private model."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fedsim.data.datasets import GivenDatasets, is_dataset
from fedsim.data.options import TABLE_SUFFIXES
from fedsim.data.population import Population
from fedsim.errors import InputError
from fedsim.plan.files import ScenarioSource, load_scenario
from fedsim.plan.scenario import Scenario
from fedsim.workflows.arguments import Data as Data
from fedsim.workflows.arguments import StudyArguments, takes_study_arguments

if TYPE_CHECKING:
    from fedsim.computations.result import ComputationResult
    from fedsim.dp.budget import Budget
    from fedsim.federation.result import Result


@takes_study_arguments
def run(
    scenario: "ScenarioSource | Data | None" = None,
    *,
    overrides: Mapping[str, object] | None = None,
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    resume: bool = False,
    progress: bool = False,
    **arguments: Unpack[StudyArguments],
) -> "Result | ComputationResult":
    """Trains one model across sites, or runs a computation there, and writes the run's folder.

    Args:
        out: The run's folder. By default a new one under runs/.
        reproducible: Whether the noise follows from the seed, which makes the run not private.
        resume: Whether to carry on the run in `out`, or else the latest of its name.
        progress: Whether to show a progress bar.

    Returns:
        A `Result` if it trains. A computation, [[analysis]] or [synthesis] gives a
        `ComputationResult`.

    Example:
        >>> import fedsim
        >>> study = {"data": {"generate": {"rows": 600}}, "report": {"pages": False}}
        >>> result = fedsim.run(study, sites=3, epsilon=2, engine="local")
        >>> result.status, result.privacy.epsilon <= 2
        ('completed', True)
    """
    from fedsim.federation.folder import check_folder

    loaded, supplied = assemble(scenario, overrides=overrides, **arguments)
    folder = None if out is None else Path(out)
    if loaded.trains:
        return train_scenario(
            loaded,
            supplied,
            out=folder,
            reproducible=reproducible,
            resume=resume,
            progress=progress,
        )
    from fedsim.workflows.computation import prepare_job

    earlier = check_folder(folder, name=loaded.name, resume=resume)
    job = prepare_job(loaded, supplied, reproducible=reproducible, earlier=earlier)
    return job.run(out=folder, resume=resume)


def part_settings(**parts: Any) -> dict[str, object]:
    """Those of the `StudyArguments` that were given, but for the rows, under a scenario's keys."""
    is_kind = isinstance(model := parts.get("model"), str) and ":" not in model
    keys = {
        "target": "data.target",
        "sites": "partition.sites",
        "site_column": "data.site_column",
        "ignore": "data.ignore",
        "epsilon": "privacy.epsilon",
        "model": "model.kind" if is_kind else "model.factory",
        "strategy": "strategy.name",
        "weighting": "strategy.weighting",
        "loss": "training.loss",
        "metrics": "training.metrics",
        "collate": "training.collate",
        "correction": "training.correction",
        "computation": "computation",
        "callback": "callback",
        "engine": "engine.name",
    }
    if (ignore := parts.get("ignore")) is not None:
        parts["ignore"] = [ignore] if isinstance(ignore, str) else list(ignore) or None
    if (own := parts.get("computation")) is not None:
        parts["computation"] = {**own.model_dump(mode="json"), "kind": type(own)}
    return {keys[name]: part for name, part in parts.items() if part is not None}


def train_scenario(
    scenario: Scenario,
    rows: object,
    *,
    out: Path | None,
    reproducible: bool,
    resume: bool,
    progress: bool,
    save: bool = True,
    budget: "Budget | None" = None,
) -> "Result":
    """Without `save` nothing is written. `budget` is one in memory, which no scenario can name."""
    from fedsim.core.execution import spend
    from fedsim.federation.folder import check_folder
    from fedsim.workflows.datasets import sites_runtime
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.study import execute

    earlier = check_folder(out, name=scenario.name, resume=resume) if save else None
    with sites_runtime(scenario):
        study = prepare(scenario, rows, reproducible=reproducible, earlier=earlier)
        if budget is not None:
            if not study.plan.noised or reproducible:
                raise InputError(
                    "A budget cannot cover a run with no noise, or a reproducible one."
                )
            if budget.rule == "zcdp":  # its plan must do without thresholds, which a file tells it
                raise InputError("A zCDP budget covers training only as a file. Give it a path.")
            spend(study.plan, budget, key=None)
        if not progress:
            return execute(study, out=out, save=save, resume=resume)
        from fedsim.report.terminal import live_progress

        with live_progress(study.plan) as on_round:
            return execute(study, out=out, save=save, resume=resume, on_round=on_round)


def assemble(
    source: Any, *, overrides: Mapping[str, Any] | None = None, **arguments: Unpack[StudyArguments]
) -> tuple[Scenario, Any]:
    """The scenario that these arguments describe, and the rows if they were given in memory."""
    data = arguments.pop("data", None)
    if data is None and not _is_scenario(source, arguments.get("target")):
        source, data = None, source
    if isinstance(data, Population):
        raise InputError("A Population's kinds and classes were read for free. Pass its source.")
    if source is None and data is None:
        raise InputError("Give a scenario, or a table and its target.")
    if arguments.get("sites") is not None and arguments.get("site_column") is not None:
        raise InputError("Give a number of sites or a site column, not both.")
    settings: dict[str, Any] = {}
    if data is not None:
        paths, given = _paths(data), GivenDatasets.of(data)
        settings = {"data.files": paths, "data.dataset": None, "data.generate": None}
        settings["data.factory"], data = given, None if given else data
        if paths:
            data = None
            settings |= {"name": Path(paths[0]).stem} if source is None else {}
    settings |= part_settings(**arguments)
    scenario = load_scenario({} if source is None else source, {**settings, **(overrides or {})})
    if settings.get("data.factory"):
        from fedsim.workflows.datasets import with_examples

        scenario = with_examples(scenario)
    return scenario, data


def _is_scenario(source: Any, target: str | None) -> bool:
    if isinstance(source, str | PathLike):
        path = Path(source)
        is_table = _is_table_path(path) or (target is not None and path.is_file())
        return path.suffix.lower() == ".toml" or not is_table
    if isinstance(source, Mapping):  # of settings, or of each site's rows
        return not any(
            hasattr(value, "columns")
            or isinstance(value, tuple)
            or (isinstance(value, list) and key not in Scenario.model_fields and _are_items(value))
            or (key not in Scenario.model_fields and _is_table_path(value))
            or is_dataset(value)
            for key, value in source.items()
        )
    return isinstance(source, Scenario)


def _is_table_path(value: object) -> bool:
    return isinstance(value, str | PathLike) and Path(value).suffix.lower() in TABLE_SUFFIXES


def _are_items(values: list[object]) -> bool:
    """A misspelt [[analysis]] is a list too, but of tables that name their kind."""
    return not all(isinstance(each, Mapping) and "kind" in each for each in values[:1])


def _paths(data: Any) -> list[str] | None:
    listed = data if isinstance(data, list | tuple) else [data]
    if listed and all(isinstance(each, str | PathLike) for each in listed):
        return [str(each) for each in listed]
    return None
