"""A regression asked by name, whose columns may be spelt as a scenario's other keys allow."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedsim.data.reading import find_column
from fedsim.dp import statistics
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.statistics.source import listed
from fedsim.errors import InputError

REGRESSIONS: Mapping[str, Callable[..., Release[Any]]] = {
    "glm": statistics.glm,
    "proportional_hazards": statistics.proportional_hazards,
}
_OF_ONE_COLUMN = ("outcome", "time", "event")


def columns_in(arguments: Mapping[str, Any]) -> list[str]:
    """The columns that a regression's arguments name."""
    keys = arguments.keys() & {*_OF_ONE_COLUMN, "features"}
    return [str(name) for key in sorted(keys) for name in listed(arguments[key])]


def ask_regression(
    kind: str, sites: Any, header: Sequence[str], arguments: Mapping[str, Any]
) -> Release[Any]:
    def find(name: object) -> str:
        return find_column(str(name), header, context="The table")

    function, found = REGRESSIONS[kind], dict(arguments)
    for key, each in inspect.signature(function).parameters.items():
        is_needed = each.default is each.empty and each.kind != each.VAR_KEYWORD
        if is_needed and key not in (*arguments, "data"):
            raise InputError(f"{kind} needs the key {key}.")
    for key, given in arguments.items():
        if key in _OF_ONE_COLUMN:
            found[key] = find(given)
        elif key == "features":
            found[key] = [*map(find, listed(given))]
        elif key in ("reference", "where") and isinstance(given, Mapping):
            found[key] = {find(name): value for name, value in given.items()} or None
        elif key == "interactions":
            pairs = (each.split(":") if isinstance(each, str) else each for each in listed(given))
            found[key] = [[*map(find, listed(pair))] for pair in pairs]
    return function(sites, **found)
