"""The arguments that `run`, `sweep` and `check` share, with their types and documentation."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, cleandoc, signature
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeAlias, TypedDict, TypeVar

if TYPE_CHECKING:
    import pandas as pd
    from flwr.serverapp.strategy import Strategy
    from numpy.typing import ArrayLike
    from torch import Tensor, nn

    from fedsim.core.computation import Computation
    from fedsim.data.hugging_face import Partitioner
    from fedsim.dp.sgd.datasets import Dataset
    from fedsim.federation.result import LiveRound
    from fedsim.plan.weightings import SiteFacts

Given = ParamSpec("Given")
Found = TypeVar("Found")

_OneSource: TypeAlias = "pd.DataFrame | str | PathLike[str] | tuple[ArrayLike, ArrayLike] | Dataset"
# A table, its path, arrays of features and targets, or a Dataset; or one of those for each site.
Data: TypeAlias = "_OneSource | Sequence[_OneSource] | Mapping[str, _OneSource] | Partitioner"


class StudyArguments(TypedDict, total=False):
    """What a call may say of a study beside its scenario. None leaves the scenario's value."""

    data: "Data | None"
    target: str | None
    sites: int | None
    site_column: str | None
    ignore: Sequence[str] | None
    epsilon: float | None
    model: "str | Callable[..., nn.Module] | None"
    strategy: "str | Strategy | type[Strategy] | None"
    weighting: "str | Mapping[str, float] | Callable[[SiteFacts], float] | None"
    loss: "str | Callable[[Tensor, Tensor], Tensor] | None"
    metrics: "Mapping[str, str | Callable[[Tensor, Tensor], Tensor]] | None"
    collate: str | Callable[[list[object]], object] | None
    correction: "str | Callable[[Tensor, Tensor], Tensor] | None"
    computation: "Computation[Any] | None"
    callback: "str | Callable[[LiveRound], object] | None"
    engine: Literal["auto", "ray", "local"] | None


_ARGS = """Any function may also be given by its import path, as "package.module:name".

    Args:
        scenario: A TOML file, a bundled name, or a mapping of the same shape. Or else the rows.
        data: The rows: a DataFrame, a table's path, a pair of arrays (features, targets) or a
            map-style Dataset; or a list or mapping of those, one for each site; or a partitioner of
            flwr-datasets.
        target: The column to predict.
        sites: How many simulated sites to deal one table among.
        site_column: The column that says which site holds each row.
        ignore: Columns to leave out.
        epsilon: The guarantee over a whole run: 3 by default, and inf for no privacy.
        model: A built-in kind, an `nn.Module`, or a function that returns one.
        strategy: A built-in name, or a Flower `Strategy`.
        weighting: A built-in name, a weight for each site, or a function of a site's public facts.
        loss: From outputs and targets to one loss for each example.
        metrics: For a Dataset, functions like a loss, by name. A run measures each one's mean.
        collate: For a Dataset, from a list of items to a batch. It is given each item alone.
        correction: From a site's weights and the round's first ones to a term for each gradient.
        computation: Your own `Computation`, to run in place of training, but not in a sweep.
        callback: Given each round's record, which has its `model`. It may raise `StopTraining`.
        engine: Whether the work is done on Ray, or in this process. "auto" chooses by the work.
        overrides: Values for any of the scenario's keys, such as `{"training.batch_size": 32}`.
"""


def takes_study_arguments(call: Callable[Given, Found]) -> Callable[Given, Found]:
    """Spells out a call's `**arguments` for `help()` and completion, and refuses any others."""
    *own, _ = (written := signature(call)).parameters.values()
    shared = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=getattr(kind, "__forward_arg__", kind),
        )
        for name, kind in StudyArguments.__annotations__.items()
    ]
    by_position = sum(each.kind is not each.KEYWORD_ONLY for each in own)
    whole = written.replace(parameters=[*own[:by_position], *shared, *own[by_position:]])

    @wraps(call)
    def checked(*arguments: Given.args, **keywords: Given.kwargs) -> Found:
        if unknown := sorted(keywords.keys() - whole.parameters.keys()):
            raise TypeError(f"{call.__name__}() got an unexpected keyword argument {unknown[0]!r}")
        return call(*arguments, **keywords)

    checked.__signature__ = whole  # type: ignore[attr-defined]
    # From Python 3.13 a docstring has lost its indent already.
    checked.__doc__ = cleandoc(call.__doc__ or "").replace("Args:\n", f"{cleandoc(_ARGS)}\n", 1)
    return checked
