"""What is public about a table's columns, and reading its cells by those facts alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.dp.cells import NUMBER, RawTable
from fedsim.dp.cells.words import is_chosen
from fedsim.dp.queries.rows import Selection
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column, Schema
from fedsim.dp.synthetic.columns.dtypes import Kind, dtype_named, kind_of_dtype, name_of, zone_of
from fedsim.errors import InputError, suggest

MOST_COLUMNS = 300
MOST_CATEGORIES = 100_000
_DAYS = (3650, 100_000)  # the years 1980 to 2243


@dataclass(frozen=True)
class PublicColumn:
    """A column's public facts: its name, its kind, any dtype to write it in, and the schema's."""

    name: str
    kind: Kind
    dtype: str | None
    schema: Column
    may_be_missing: bool = True

    @property
    def needs_discovery(self) -> bool:
        return self.kind != "boolean" and not self.schema.categories

    @property
    def whole(self) -> bool:
        name = (self.dtype or "").lower()
        return name.startswith(("int", "uint", "date32", "date64"))


def cells_of_table(table: pd.DataFrame, schema: Schema) -> RawTable:
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"The table must be a pandas DataFrame, not {type(table).__name__}.")
    if not all(isinstance(name, str) for name in table.columns):
        raise InputError("The table needs text for every column's name.")
    return RawTable.of(table, Schema(columns=for_reading(schema.columns)))


def for_reading(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Bounds say that a column holds numbers, unless they could be dates, as days since 1970."""
    return {
        name: each.model_copy(update={"bounds": None})
        if each.bounds and _DAYS[0] <= each.bounds[1] <= _DAYS[1]
        else each
        for name, each in columns.items()
    }


def public_kinds(raw: RawTable, schema: Schema, *, public_dtypes: bool) -> dict[str, Kind | None]:
    """Each column's kind where the schema or a chosen dtype settles it. No cell is read."""
    names = raw.names
    if not 1 <= len(names) <= MOST_COLUMNS:
        raise InputError(
            f"The table has {len(names):,} columns; it needs at least one, and the limit is "
            f"{MOST_COLUMNS}."
        )
    for name in schema.columns.keys() - {*names, EVERY_OTHER_NUMBER}:
        raise InputError(f"The schema's column {name!r} is not in the table.{suggest(name, names)}")
    for name, column in schema.columns.items():
        if len(column.categories or ()) > MOST_CATEGORIES:
            raise InputError(f"{name!r} declares more than {MOST_CATEGORIES:,} categories.")
        if column.kind == "date" and column.categories:
            raise InputError(f'{name!r} holds dates. To list them, declare kind = "text" instead.')
    kinds: dict[str, Kind | None] = {}
    for name in names:
        dtype = raw.dtype(name)
        public = dtype is not None and (public_dtypes or is_chosen(dtype)) and name_of(dtype)
        own, declared = kind_of_dtype(dtype) if public else None, raw.declared_kind(name)
        column = schema.column(name, numeric=False)
        bounded = column.bounds and own != "date"
        overruled = (
            own is None or column.kind or bounded or (column.categories and own != "boolean")
        )
        kinds[name] = (declared if overruled else None) or own
    return kinds


def declare(
    raw: RawTable, schema: Schema, kinds: Mapping[str, Kind], *, public_dtypes: bool
) -> list[PublicColumn]:
    """The columns' facts, given every kind. A dtype is kept where it is public and suits that."""
    declared = []
    for name, kind in kinds.items():
        dtype, column = raw.dtype(name), schema.column(name, numeric=kind == "number")
        kind = "number" if column.bounds and kind == "text" and not column.kind else kind
        if kind == "number" and column.categories and column.is_text:
            kind = "text"
        kept = None
        if dtype is not None and (public_dtypes or is_chosen(dtype)):
            kept = name_of(dtype) if kind_of_dtype(dtype) == kind else None
        elif isinstance(dtype, pd.CategoricalDtype) and kind == "text":
            kept = "category"
        plain = public_dtypes and kept and isinstance(dtype, np.dtype) and dtype.kind in "iub"
        declared.append(PublicColumn(name, kind, kept, column, bool(column.missing) or not plain))
    return declared


def conform(
    raw: RawTable, columns: Sequence[PublicColumn], kept: Selection = slice(None)
) -> pd.DataFrame:
    """The `kept` rows as queries should see them. Each cell is read by public facts alone."""
    table = pd.DataFrame({each.name: _read(raw, each) for each in columns}, copy=False)
    return table.iloc[kept].reset_index(drop=True)


def _read(raw: RawTable, column: PublicColumn) -> "pd.Series[Any]":
    dtype = None if column.dtype is None else dtype_named(column.dtype)
    past_floats = any(
        isinstance(v, int) and abs(v) >= 2**53 for v in column.schema.categories or ()
    )
    if column.kind in ("text", "boolean") or past_floats:
        return raw.column(column.name, "text")
    if column.kind == "date":
        times, zone = raw.column(column.name, "date"), zone_of(dtype)
        if column.schema.kind and (raw.cell_kinds(column.name) == NUMBER).any():
            texts = raw.column(column.name, "text").astype("str")  # such as 20240131
            compact = texts.where(texts.str.len() == 8)
            times = times.fillna(pd.to_datetime(compact, format="%Y%m%d", errors="coerce"))
        # By the zone's own clock, so that whole days keep their midnights.
        return (
            times.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None) if zone else times
        )
    return raw.column(column.name, "number")
