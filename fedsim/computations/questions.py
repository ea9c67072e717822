"""A statistic asked by name, with whatever a schema declares filled in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fedsim.data.reading import find_column
from fedsim.dp import statistics
from fedsim.dp.budget import Spendable
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.schema import Schema
from fedsim.dp.statistics.counts import USUAL_BINS
from fedsim.errors import InputError, suggest

STATISTICS: Mapping[str, Callable[..., Release[Any]]] = {
    "count": statistics.count,
    "fraction": statistics.fraction,
    "histogram": statistics.histogram,
    "proportions": statistics.proportions,
    "sum": statistics.sum,
    "mean": statistics.mean,
    "variance": statistics.variance,
    "standard-deviation": statistics.standard_deviation,
    "median": statistics.median,
    "quantiles": statistics.quantiles,
    "bounds": statistics.find_bounds,
}
OF_ONE_COLUMN = ("histogram", "proportions")


@dataclass(frozen=True, kw_only=True)
class Question:
    """A statistic by name, with its keyword `arguments`. In `by`, None means unlisted keys."""

    statistic: str
    columns: Sequence[str] = ()
    by: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = self.statistic
        if name not in STATISTICS:
            hint = suggest(name, STATISTICS) or f" There are: {', '.join(STATISTICS)}."
            raise InputError(f"There is no statistic {name!r}.{hint}")
        given = {*self.arguments, *["column"] * bool(self.columns), *["by"] * bool(self.by)}
        for argument in sorted(given - {*self._takes, "delta", "neighbours"}):
            raise InputError(f"{name} takes no --{argument}.")
        if "column" in self._takes and not self.columns:
            raise InputError(f"{name} needs a --column.")
        if name in OF_ONE_COLUMN and len(self.columns) > 1:
            raise InputError(f"{name} takes one --column. Give the others as --by.")
        if name == "fraction" and "rows" not in self.arguments:
            raise InputError("fraction needs --rows, the public number of rows to divide by.")

    @property
    def _takes(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(STATISTICS[self.statistic]).parameters

    def with_terms(self, **terms: float) -> Self:
        """The same question, with these arguments wherever it gives none."""
        return replace(self, arguments={**terms, **self.arguments})

    def ask(
        self, data: Any, header: Sequence[str], schema: Schema, budget: Spendable | None
    ) -> Release[Any]:
        """Takes from the schema whatever bounds, categories and keys the question does not give."""

        def find(name: str) -> str:
            return find_column(name, header, context="The table")

        columns = [find(name) for name in self.columns]
        arguments = dict(self.arguments)
        declared = {name: schema.column(name, numeric=True) for name in columns}
        if columns:
            arguments["column"] = columns if len(columns) > 1 else columns[0]
        if self.statistic in OF_ONE_COLUMN:
            own = schema.column(columns[0], numeric=False).categories
            if own and not arguments.keys() & {"categories", "bins", "bounds"}:
                arguments["categories"] = own
        if "bounds" in self._takes and not isinstance(arguments.get("bins"), list):
            numeric = {name: each.bounds for name, each in declared.items() if each.bounds}
            if numeric and "categories" not in arguments:
                arguments.setdefault("bounds", numeric)
        if self.statistic in OF_ONE_COLUMN and declared[columns[0]].kind in ("number", "date"):
            arguments |= {} if arguments.keys() & {"categories", "bins"} else {"bins": USUAL_BINS}
        if self.where:
            arguments["where"] = {find(name): values for name, values in self.where.items()}
        if self.by:
            keys = {
                find(name): listed or schema.column(find(name), numeric=False).categories
                for name, listed in self.by.items()
            }
            if any(keys.values()) and not all(keys.values()):
                raise InputError("List the keys of every --by column, or of none.")
            arguments["by"] = keys if all(keys.values()) else list(keys)
        return STATISTICS[self.statistic](data, budget=budget, **arguments)
