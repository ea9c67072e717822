"""Short text for objects that may hold thousands of rounds or sites, arrays of rows, or keys."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

_MOST_ITEMS, _MOST_LINES = 12, 8
_LONGEST_TEXT, _LONGEST_LINE, _LONGEST_RECORD = 80, 200, 500


def abridged(record: object) -> str:
    """A dataclass's or a pydantic model's fields, less any defaults, as deep as is still short."""
    texts = (_record(record, depth) for depth in (3, 2, 1, 0))
    return next((each for each in texts if len(each) <= _LONGEST_RECORD), _record(record, 0))


def summary(headline: str, *lines: str) -> str:
    """A few lines in angle brackets. Users' text in them cannot steer a terminal."""
    kept = [headline, *filter(None, lines)]
    if (hidden := len(kept) - _MOST_LINES) > 1:
        kept[_MOST_LINES:] = [f"and {hidden:,} more"]
    plain = (_cut(line, _LONGEST_LINE) for line in kept)
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in plain)
    return "<" + "\n  ".join(printable) + ">"


def shown(value: Any, depth: int = 1) -> str:
    """An array or a table by its shape, a long collection by its size, and bytes never."""
    kind = type(value).__name__
    if isinstance(value, str | PurePath):
        return repr(_cut(str(value), _LONGEST_TEXT))
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value):.6g}"
    if len(shape := getattr(value, "shape", ()) if hasattr(value, "ndim") else ()):
        return f"<{kind} of {' by '.join(f'{size:,}' for size in shape)}>"
    if isinstance(value, bytes | tuple | list | set | frozenset | Mapping):
        return _collection(value, depth)
    if not isinstance(value, type) and (is_dataclass(value) or hasattr(value, "model_fields_set")):
        return _record(value, depth - 1) if depth else f"{kind}(...)"
    if value is None or type(value).__module__ in ("datetime", "numpy") or isinstance(value, int):
        return str(value)
    return f"<{_cut(getattr(value, '__name__', kind), _LONGEST_TEXT)}>"


def _collection(values: Collection[object], depth: int) -> str:
    if values and (isinstance(values, bytes) or not depth or len(values) > _MOST_ITEMS):
        return f"<{type(values).__name__} of {len(values):,}>"
    if isinstance(values, Mapping):
        # A list under a name may be a site's examples.
        pairs = ((key, 0 if isinstance(each, list) else depth - 1) for key, each in values.items())
        return "{" + ", ".join(f"{shown(key)}: {shown(values[key], to)}" for key, to in pairs) + "}"
    items = ", ".join(shown(each, depth - 1) for each in values)
    return f"[{items}]" if isinstance(values, list) else f"({items}{',' * (len(values) == 1)})"


def _record(record: Any, depth: int) -> str:
    if is_dataclass(record):
        defaults = {each.name: each.default for each in fields(record) if each.repr}
    else:
        declared = type(record).model_fields.items()
        defaults = {name: each.default for name, each in declared if each.repr}
        defaults |= dict.fromkeys(record.model_extra or ())
    parts = []
    for name, default in defaults.items():
        value = getattr(record, name)
        is_unset = name not in getattr(record, "model_fields_set", defaults)
        if not (is_unset or (type(value) is type(default) and value == default)):
            parts.append(f"{name}={shown(value, depth)}")
    return f"{type(record).__name__}({', '.join(parts)})"


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
