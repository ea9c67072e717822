"""`fedsim.run`: one call from a scenario or a table to a private model."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fedsim.data.datasets import GivenDatasets, is_dataset
from fedsim.data.options import TABLE_SUFFIXES
from fedsim.data.population import Population
from fedsim.errors import InputError
from fedsim.plan.files import ScenarioSource, load_scenario
from fedsim.plan.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd
    from flwr.serverapp.strategy import Strategy
    from numpy.typing import ArrayLike
    from torch import Tensor, nn

    from fedsim.computations.result import ComputationResult
    from fedsim.core.computation import Computation, Value
    from fedsim.data.hugging_face import Partitioner
    from fedsim.dp.budget import Budget
    from fedsim.dp.sgd.datasets import Dataset
    from fedsim.federation.result import LiveRound, Result
    from fedsim.plan.weightings import SiteFacts

_OneSource: TypeAlias = "pd.DataFrame | str | PathLike[str] | tuple[ArrayLike, ArrayLike] | Dataset"
# A table, its path, arrays of features and targets, or a Dataset; or one of those for each site.
Data: TypeAlias = "_OneSource | Sequence[_OneSource] | Mapping[str, _OneSource] | Partitioner"


def run(
    scenario: "ScenarioSource | Data | None" = None,
    *,
    data: "Data | None" = None,
    target: str | None = None,
    sites: int | None = None,
    site_column: str | None = None,
    ignore: Sequence[str] | None = None,
    epsilon: float | None = None,
    model: "str | Callable[..., nn.Module] | None" = None,
    strategy: "str | Strategy | type[Strategy] | None" = None,
    weighting: "str | Mapping[str, float] | Callable[[SiteFacts], float] | None" = None,
    loss: "str | Callable[[Tensor, Tensor], Tensor] | None" = None,
    metrics: "Mapping[str, str | Callable[[Tensor, Tensor], Tensor]] | None" = None,
    collate: "str | Callable[[list[object]], object] | None" = None,
    correction: "str | Callable[[Tensor, Tensor], Tensor] | None" = None,
    computation: "Computation[Value] | None" = None,
    callback: "Callable[[LiveRound], object] | str | None" = None,
    overrides: Mapping[str, object] | None = None,
    engine: Literal["ray", "local"] | None = None,
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    resume: bool = False,
    progress: bool = False,
) -> "Result | ComputationResult":
    """Trains one model across sites, or runs a computation there, and writes the run's folder.

    Any function may also be given by its import path, as "package.module:name".

    Args:
        scenario: A TOML file, a bundled name, or a mapping of the same shape. Or else the rows.
        data: The rows: a DataFrame, a table's path, a pair of arrays (features, targets) or a
            map-style Dataset; or a list or mapping of those, one for each site; or a partitioner of
            flwr-datasets.
        target: The column to predict.
        sites: How many simulated sites to deal one table among.
        site_column: The column that says which site holds each row.
        ignore: Columns to leave out.
        epsilon: The guarantee over the whole run: 3 by default, and inf for no privacy.
        model: A built-in kind, an `nn.Module`, or a function that returns one.
        strategy: A built-in name, or a Flower `Strategy`.
        weighting: A built-in name, a weight for each site, or a function of a site's public facts.
        loss: From outputs and targets to one loss for each example.
        metrics: For a Dataset, functions like a loss, by name. The result has each one's mean.
        collate: For a Dataset, from a list of items to a batch. It is given each item alone.
        correction: From a site's weights and the round's first ones to a term for each gradient.
        computation: Your own `Computation`, to run in place of training.
        callback: Given each round's record, which has its `model`. It may raise `StopTraining`.
        overrides: Values for any of the scenario's keys, such as `{"training.batch_size": 32}`.
        engine: Whether the sites run on Ray, or in this process.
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

    given = part_settings(
        model=model,
        strategy=strategy,
        weighting=weighting,
        loss=loss,
        metrics=metrics,
        collate=collate,
        correction=correction,
        callback=callback,
        engine=engine,
    )
    if computation:
        given["computation"] = {**computation.model_dump(mode="json"), "kind": type(computation)}
    loaded, supplied = assemble(
        scenario,
        data=data,
        target=target,
        sites=sites,
        site_column=site_column,
        ignore=ignore,
        epsilon=epsilon,
        overrides={**given, **(overrides or {})},
    )
    if isinstance(supplied, Population):
        raise InputError("A Population's kinds and classes were read for free. Pass its source.")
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


def part_settings(**parts: object) -> dict[str, object]:
    """Those of `run`'s plug-in arguments that were given, under a scenario's keys."""
    is_kind = isinstance(model := parts.get("model"), str) and ":" not in model
    keys = {
        "model": "model.kind" if is_kind else "model.factory",
        "strategy": "strategy.name",
        "weighting": "strategy.weighting",
        "loss": "training.loss",
        "metrics": "training.metrics",
        "collate": "training.collate",
        "correction": "training.correction",
        "callback": "callback",
        "engine": "engine.name",
    }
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
    source: Any,
    *,
    data: Any = None,
    target: str | None = None,
    sites: int | None = None,
    site_column: str | None = None,
    ignore: Sequence[str] | None = None,
    epsilon: float | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Scenario, Any]:
    """The scenario that these arguments describe, and the rows if they were given in memory."""
    if data is None and not _is_scenario(source, target):
        source, data = None, source
    if source is None and data is None:
        raise InputError("Give a scenario, or a table and its target.")
    if sites is not None and site_column is not None:
        raise InputError("Give a number of sites or a site column, not both.")
    settings: dict[str, Any] = {}
    if data is not None:
        paths, given = _paths(data), GivenDatasets.of(data)
        settings = {"data.files": paths, "data.dataset": None, "data.generate": None}
        settings["data.factory"], data = given, None if given else data
        if paths:
            data = None
            settings |= {"name": Path(paths[0]).stem} if source is None else {}
    shorthands = {
        "data.target": target,
        "partition.sites": sites,
        "data.site_column": site_column,
        "data.ignore": [ignore] if isinstance(ignore, str) else list(ignore or ()) or None,
        "privacy.epsilon": epsilon,
    }
    settings |= {key: value for key, value in shorthands.items() if value is not None}
    scenario = load_scenario({} if source is None else source, {**settings, **(overrides or {})})
    if settings.get("data.factory"):
        from fedsim.workflows.datasets import with_examples

        scenario = with_examples(scenario)
    return scenario, data


def _is_scenario(source: Any, target: str | None) -> bool:
    if isinstance(source, str | PathLike):
        path = Path(source)
        is_table = path.suffix.lower() in TABLE_SUFFIXES or (target is not None and path.is_file())
        return path.suffix.lower() == ".toml" or not is_table
    if isinstance(source, Mapping):  # of settings, or of each site's rows
        return not any(
            hasattr(value, "columns") or isinstance(value, tuple) or is_dataset(value)
            for value in source.values()
        )
    return isinstance(source, Scenario)


def _paths(data: Any) -> list[str] | None:
    listed = data if isinstance(data, list | tuple) else [data]
    if listed and all(isinstance(each, str | PathLike) for each in listed):
        return [str(each) for each in listed]
    return None
