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
from fedsim.dp.statistics.source import listed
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
    "describe": statistics.describe,
    "compare": statistics.compare,
    "kaplan-meier": statistics.kaplan_meier,
    "glm": statistics.glm,
    "proportional-hazards": statistics.proportional_hazards,
}
OF_ONE_COLUMN = ("histogram", "proportions")
_NAMING_COLUMNS = ("outcome", "time", "event", "features")
_DECLARING = ("bounds", "categories")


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
        given = {*self.arguments, *[self._subject] * bool(self.columns), *["by"] * bool(self.by)}
        allowed = {
            *self._takes,
            "delta",
            "neighbours",
            *_DECLARING * (name in ("describe", "compare")),
        }
        for argument in sorted(given - (allowed - {"data", "schema", "options"})):
            raise InputError(f"{name} takes no --{argument}.")
        if self._subject in self._takes and self._subject not in given and name != "glm":
            raise InputError(f"{name} needs a --column.")
        if name in (*OF_ONE_COLUMN, "compare") and len(self.columns) > 1:
            raise InputError(f"{name} takes one --column. Give the others as --by.")
        if name == "fraction" and "rows" not in self.arguments:
            raise InputError("fraction needs --rows, the public number of rows to divide by.")
        for key, each in self._takes.items():
            if each.default is each.empty and key not in {*given, "data", "epsilon", "options"}:
                raise InputError(f"{name} needs --{key}.")

    @property
    def covers_sampling(self) -> bool:
        """Whether its value is a table whose intervals cover sampling error too."""
        return "schema" in self._takes

    @property
    def measured(self) -> list[str]:
        """The columns that it reads, other than to group and filter rows."""
        named = (listed(self.arguments.get(key, ())) for key in _NAMING_COLUMNS)
        return [*self.columns, *(str(name) for names in named for name in names)]

    @property
    def _subject(self) -> str:
        return "columns" if "columns" in self._takes else "column"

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
            arguments[self._subject] = columns if len(columns) > 1 else columns[0]
        if self.covers_sampling:
            arguments = _with_schema(arguments, columns, schema, find)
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
                find(name): values or schema.column(find(name), numeric=False).categories
                for name, values in self.by.items()
            }
            if any(keys.values()) and not all(keys.values()):
                raise InputError("List the keys of every --by column, or of none.")
            arguments["by"] = keys if all(keys.values()) else list(keys)
        return STATISTICS[self.statistic](data, budget=budget, **arguments)


def _with_schema(
    given: Mapping[str, Any], columns: Sequence[str], schema: Schema, find: Callable[[str], str]
) -> dict[str, Any]:
    """Arguments with the table's own spellings. Any bounds or categories declare the `columns`."""

    def all_of(names: object) -> list[str]:
        return [find(str(name)) for name in listed(names)]

    found = {key: each for key, each in given.items() if key not in _DECLARING}
    for key, each in found.items():
        if key == "features" or (key == "quartiles" and not isinstance(each, bool)):
            found[key] = all_of(each)
        elif key in _NAMING_COLUMNS:
            found[key] = find(str(each))
        elif key == "reference" and isinstance(each, Mapping):
            found[key] = {find(name): value for name, value in each.items()}
        elif key == "interactions":
            found[key] = [all_of(p.split(":") if isinstance(p, str) else p) for p in listed(each)]
    declared: dict[str, Any] = dict(schema.columns)
    if own := {key: given[key] for key in _DECLARING if key in given}:
        declared |= {
            c: {**own, "missing": schema.column(c, numeric=False).missing} for c in columns
        }
    return {**found, "schema": Schema.of(declared)}
