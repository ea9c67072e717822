"""`fedsim.run`: one call from a scenario or a table to a private model."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fedsim.data.options import TABLE_SUFFIXES
from fedsim.data.population import Population
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario
from fedsim.plan.scenario import Scenario

if TYPE_CHECKING:
    from fedsim.core import Computation
    from fedsim.federation.result import RoundRecord


def run(
    scenario: Any = None,
    *,
    data: Any = None,
    target: str | None = None,
    sites: int | None = None,
    site_column: str | None = None,
    ignore: Sequence[str] | None = None,
    epsilon: float | None = None,
    model: Any = None,
    strategy: Any = None,
    weighting: Any = None,
    loss: Any = None,
    correction: Any = None,
    computation: "Computation[Any] | None" = None,
    callback: "Callable[[RoundRecord], object] | str | None" = None,
    overrides: Mapping[str, Any] | None = None,
    engine: Literal["ray", "local"] | None = None,
    out: str | PathLike[str] | None = None,
    reproducible: bool = False,
    resume: bool = False,
    progress: bool = False,
) -> Any:
    """Trains one model across sites, or runs a computation there, and writes the run's folder.

    `scenario` is a TOML file, a bundled name, or a mapping of the same shape. The rows may come
    as `data` instead, or in the scenario's place: a DataFrame, a table's path or a pair of arrays
    (features, targets); or a list or mapping of those, one for each site.

    `model` is a built-in kind or a function that returns an `nn.Module`, and `strategy` a name or
    a Flower `Strategy`. `overrides` sets any key, such as `{"training.batch_size": 32}`.

    It returns a `Result`. With a `computation`, or a scenario that has [[analysis]] or [synthesis],
    nothing is trained and it returns a `ComputationResult`.
    """
    from fedsim.federation.folder import check_folder
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.study import execute

    is_kind = isinstance(model, str) and ":" not in model
    shorthands = {
        "model.kind" if is_kind else "model.factory": model,
        "strategy.name": strategy,
        "strategy.weighting": weighting,
        "training.loss": loss,
        "training.correction": correction,
        "callback": callback,
        "computation": computation
        and {**computation.model_dump(mode="json"), "kind": type(computation)},
        "engine.name": engine,
    }
    given = {key: value for key, value in shorthands.items() if value is not None}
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
    earlier = check_folder(folder, name=loaded.name, resume=resume)
    if not loaded.trains:
        from fedsim.workflows.computation import prepare_job

        job = prepare_job(loaded, supplied, reproducible=reproducible, earlier=earlier)
        return job.run(out=folder, resume=resume)
    study = prepare(loaded, supplied, reproducible=reproducible, earlier=earlier)
    if not progress:
        return execute(study, out=folder, resume=resume)
    from fedsim.report.terminal import live_progress

    with live_progress(study.plan) as on_round:
        return execute(study, out=folder, resume=resume, on_round=on_round)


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
        paths = _paths(data)
        settings = {"data.files": paths, "data.dataset": None, "data.generate": None}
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
    return load_scenario({} if source is None else source, {**settings, **(overrides or {})}), data


def _is_scenario(source: Any, target: str | None) -> bool:
    if isinstance(source, str | PathLike):
        path = Path(source)
        is_table = path.suffix.lower() in TABLE_SUFFIXES or (target is not None and path.is_file())
        return path.suffix.lower() == ".toml" or not is_table
    if isinstance(source, Mapping):  # of settings, or of each site's rows
        return not any(
            hasattr(value, "columns") or isinstance(value, tuple) for value in source.values()
        )
    return isinstance(source, Scenario)


def _paths(data: Any) -> list[str] | None:
    listed = data if isinstance(data, list | tuple) else [data]
    if listed and all(isinstance(each, str | PathLike) for each in listed):
        return [str(each) for each in listed]
    return None
