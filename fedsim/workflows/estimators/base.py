"""`fedsim.run` behind scikit-learn's `fit`: what the classifier and the regressor share."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from fedsim.data.reading.names import name_key
from fedsim.dp.budget import Budget
from fedsim.dp.schema import Schema, SchemaLike, Value
from fedsim.errors import InputError
from fedsim.federation.model import Model
from fedsim.federation.model_loading import load_model
from fedsim.plan.files import ScenarioSource
from fedsim.plan.scenario import Scenario
from fedsim.workflows.run import assemble, part_settings, train_scenario

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy
    from torch import Tensor, nn

    from fedsim.federation.result import LiveRound
    from fedsim.plan.weightings import SiteFacts

Found = TypeVar("Found")


class _LeftBehind:
    """Stands for a budget in memory in a pickled estimator, since a copy could spend it again."""


class FederatedEstimator(BaseEstimator):  # type: ignore[misc]
    """Each `fit` is a whole run, and spends its epsilon again on the rows that it is given.

    Five-fold cross-validation therefore costs five runs. A `budget` adds them up, and refuses the
    fit that would pass it. Steps before this one in a Pipeline, and every score computed
    afterwards, see exact rows and are outside the guarantee.

    Args:
        epsilon: The guarantee of one fit: 3 by default, and inf for no privacy.
        budget: A `dp.Budget`, or its file, that every fit is charged to. Clones share it. One in
            memory cannot reach other processes, so give it a path to use `n_jobs`.
        sites: How many simulated sites to deal the rows among: five by default.
        site_column: The column of `X` that says which site holds each row.
        schema: What is publicly known of the columns, as in `[data.columns]`.
        classes: A classifier's labels. By default they are found under noise.
        ignore: Columns to leave out.
        model: A built-in kind, or a function of the numbers of inputs and outputs.
        strategy, weighting, loss, correction, callback: As for `fedsim.run`.
        scenario: A TOML file or mapping to take all other settings from.
        overrides: Values for any of a scenario's keys, such as `{"privacy.noise": "shared"}`.
        engine: Whether the sites run in this process, or on Ray.
        out: A folder for the run, with its `model/` and report. By default nothing is written.
        reproducible: Whether the noise follows from the seed, which makes the fit not private.
        resume: Whether to carry on the run in `out`.
        progress: Whether to show a progress bar.
        allow_drift: Whether to predict even if a column plainly does not fit the model. By default
            that is an error, but in a clone only a warning, so that a fold that was paid for is
            scored.

    Attributes:
        model_: The trained `Model`, which is the part to share or export.
        result_: The run's `Result`. It is for the analyst alone, and a pickle leaves it out.
    """

    _task: ClassVar[str]

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        budget: Budget | str | PathLike[str] | None = None,
        sites: int | None = None,
        site_column: str | None = None,
        schema: SchemaLike = None,
        classes: Sequence[Value] | None = None,
        ignore: Sequence[str] | None = None,
        model: "str | Callable[..., nn.Module] | None" = None,
        strategy: "str | Strategy | type[Strategy] | None" = None,
        weighting: "str | Mapping[str, float] | Callable[[SiteFacts], float] | None" = None,
        loss: "str | Callable[[Tensor, Tensor], Tensor] | None" = None,
        correction: "str | Callable[[Tensor, Tensor], Tensor] | None" = None,
        callback: "Callable[[LiveRound], object] | str | None" = None,
        scenario: ScenarioSource | None = None,
        overrides: Mapping[str, object] | None = None,
        engine: Literal["ray", "local"] = "local",
        out: str | PathLike[str] | None = None,
        reproducible: bool = False,
        resume: bool = False,
        progress: bool = False,
        allow_drift: bool | None = None,
    ) -> None:
        self.epsilon, self.budget, self.sites = epsilon, budget, sites
        self.site_column, self.schema, self.classes = site_column, schema, classes
        self.ignore, self.model, self.strategy = ignore, model, strategy
        self.weighting, self.loss, self.correction = weighting, loss, correction
        self.callback, self.scenario, self.overrides = callback, scenario, overrides
        self.engine, self.out, self.reproducible = engine, out, reproducible
        self.resume, self.progress, self.allow_drift = resume, progress, allow_drift

    __init__.__doc__ = __doc__  # so that help() on either estimator gives the arguments

    @classmethod
    def from_model(cls, model: Model | str | PathLike[str], *, allow_drift: bool = False) -> Self:
        """A fitted estimator, at no cost.

        Args:
            model: A trained model, or its run's folder.
            allow_drift: Whether to predict even if a column plainly does not fit the model.

        Returns:
            The estimator. Fitting it again would start afresh, with the default settings.
        """
        model = model if isinstance(model, Model) else load_model(model)
        if (task := model.encoder.layout.task) != cls._task:
            raise InputError(f"This model's task is {task}, and {cls.__name__}'s is {cls._task}.")
        estimator = cls(allow_drift=allow_drift)
        estimator._adopt(model, None)
        estimator.feature_names_in_ = model.feature_names_in_
        estimator.n_features_in_ = model.n_features_in_
        return estimator

    def fit(self, X: ArrayLike, y: ArrayLike, sites: ArrayLike | None = None) -> Self:
        """Trains across the sites on all the rows, and charges the budget.

        Args:
            X: A DataFrame, whose columns need no encoding, scaling or filling in; or a matrix.
                A list of rows, or a DataFrame with numbered columns, must hold only numbers.
            y: Each row's target.
            sites: The site that holds each row. By default the rows are dealt at random.

        Returns:
            The estimator.
        """
        self.__dict__.pop("model_", None)
        table = self._table(X, reset=True)
        target = _free_name(getattr(y, "name", None), "y", table)
        labels = pd.Series(column_or_1d(_cell_by_cell(y), warn=True))
        check_consistent_length(table, labels, sites)
        site_column = self.site_column
        if sites is not None:
            if site_column is not None or np.ndim(sites) != 1:
                raise InputError("fit's sites names each row's site, in place of a site_column.")
            site_column = _free_name(None, "site", table.assign(**{target: 0}))
            table[site_column] = np.asarray(sites)
        scenario = self._scenario(table, target, site_column, deals=sites is None)
        scenario, table[target] = self._targets(scenario, labels)
        in_memory = self._budget_in_memory
        is_repeat = hasattr(self, "result_") or getattr(self, "_is_clone", False)
        result = train_scenario(
            scenario,
            table,
            out=None if self.out is None else Path(self.out),
            save=self.out is not None,
            budget=in_memory,
            reproducible=self.reproducible,
            resume=self.resume,
            progress=self.progress,
        )
        if is_repeat and result.privacy.private and not (in_memory or scenario.privacy.budget):
            warnings.warn(
                "Every fit spends its epsilon again, each fold and each setting too, and nothing "
                "is adding them up. Pass budget=fedsim.dp.Budget(...).",
                stacklevel=2,
            )
        self.result_ = result
        self._adopt(result.model, labels)
        return self

    def explain(self, X: ArrayLike, reasons: int = 3) -> pd.DataFrame:
        """Each row's main reasons.

        Args:
            X: Rows, as `predict` takes them.
            reasons: How many columns to name for each row.

        Returns:
            The table that `Model.explain` gives.
        """
        check_is_fitted(self)
        found = self._apply(partial(self.model_.explain, reasons=reasons), X)
        return found.set_axis(X.index) if isinstance(X, pd.DataFrame) else found

    @property
    def _budget_in_memory(self) -> Budget | None:
        return self.budget if isinstance(self.budget, Budget) and not self.budget.path else None

    def _apply(self, method: Callable[..., Found], X: ArrayLike) -> Found:
        rows = self._table(X)
        try:
            return method(rows, allow_drift=bool(self.allow_drift))
        except InputError as error:
            if self.allow_drift is not None or not getattr(self, "_is_clone", False):
                raise
            found = method(rows, allow_drift=True)  # any other mistake is raised again
            warnings.warn(str(error).partition(" Correct the rows")[0], stacklevel=3)
            return found

    def _scenario(
        self, table: pd.DataFrame, target: str, site_column: str | None, *, deals: bool
    ) -> Scenario:
        budget = self.budget.path if isinstance(self.budget, Budget) else self.budget
        if isinstance(budget, _LeftBehind):
            raise InputError(
                "This estimator's budget is in the memory of another process, or of the estimator "
                "that it was copied from. Give the budget a path, which n_jobs needs too."
            )
        if not isinstance(budget, str | PathLike | None):
            raise InputError(
                f"budget must be a dp.Budget or its file, not {type(budget).__name__}."
            )
        if self.resume and self.out is None:
            raise InputError("resume needs out, the folder of the run to carry on.")
        parts = ("model", "strategy", "weighting", "loss", "correction", "callback", "engine")
        settings = part_settings(**{name: getattr(self, name) for name in parts})
        settings["data.task"] = self._task
        if self.scenario is None:
            settings |= {"name": type(self).__name__, "data.test_fraction": 0}
            if deals and site_column is None and self.sites is None and len(table) < 5:
                settings["partition.sites"] = len(table)
        if budget is not None:
            settings["privacy.budget"] = Path(budget)
        if self.schema is not None:
            settings["data.columns"] = Schema.of(self.schema).columns
        if self.classes is not None:
            settings["data.classes"] = np.asarray(self.classes).tolist()
        return assemble(
            self.scenario,
            data=table,
            target=target,
            sites=self.sites if deals else None,
            site_column=site_column,
            ignore=self.ignore,
            epsilon=self.epsilon,
            overrides={**settings, **(self.overrides or {})},
        )[0]

    def _table(self, X: Any, *, reset: bool = False) -> pd.DataFrame:
        """A DataFrame's columns go by name, and a matrix's by position."""
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            if reset:
                validate_data(self, X, skip_check_array=True)
            if reset or hasattr(self, "feature_names_in_"):
                return X.reset_index(drop=True)
        X = _cell_by_cell(X)
        matrix = validate_data(
            self, X, reset=reset, dtype=None, accept_sparse="csr", ensure_all_finite=False
        )
        matrix = matrix.toarray() if hasattr(matrix, "toarray") else matrix
        numbered = [f"x{number}" for number in range(1, matrix.shape[1] + 1)]
        table = pd.DataFrame(matrix, columns=getattr(self, "feature_names_in_", numbered))
        # This dtype declares the columns to be numbers, so that nothing is spent on their kinds.
        if matrix.dtype.kind in "biuf":
            return table.astype("Float64")
        if reset and hasattr(X, "columns"):  # or one cell would decide what is spent on what
            raise InputError(
                "X has cells that are not numbers, so it must be a pandas DataFrame with text for "
                "its columns' names. Pass pd.DataFrame(X).rename(columns=str)."
            )
        return table

    def _targets(
        self, scenario: Scenario, labels: "pd.Series[Any]"
    ) -> "tuple[Scenario, pd.Series[Any]]":
        return scenario, labels

    def _adopt(self, model: Model, labels: "pd.Series[Any] | None") -> None:
        self.model_ = model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_clone__(self) -> Self:
        unbudgeted = copy.copy(self)
        unbudgeted.budget = None
        twin: Self = BaseEstimator.__sklearn_clone__(unbudgeted)
        twin.budget = self.budget
        twin._is_clone = True  # made to be fitted on the same rows as many others
        return twin

    def __getstate__(self) -> dict[str, object]:
        state = {name: each for name, each in super().__getstate__().items() if name != "result_"}
        if self._budget_in_memory is not None:
            state["budget"] = _LeftBehind()
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.non_deterministic = not self.reproducible
        return tags


def _cell_by_cell(values: Any) -> Any:
    """Lists as pandas holds them. In NumPy, one word or blank would change every other cell."""
    if isinstance(values, list | tuple) and np.ndim(values) in (1, 2):
        return (pd.Series if np.ndim(values) == 1 else pd.DataFrame)(list(values))
    return values


def _free_name(name: object, usual: str, table: pd.DataFrame) -> str:
    """`name` if it is text, or else the `usual` one, made unlike any of the table's."""
    chosen = name if isinstance(name, str) and name else usual
    taken = {*map(name_key, table.columns)}
    while name_key(chosen) in taken:
        chosen += "'"
    return chosen
