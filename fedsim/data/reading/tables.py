"""One typed table from one source or several."""

import ctypes
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import find_column, match_column
from fedsim.data.reading.sources import read_sheet
from fedsim.dp.cells import RawTable
from fedsim.dp.cells.kinds import Part, whole_if_possible
from fedsim.dp.cells.words import Cells, Sheet
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column, Kind, Schema
from fedsim.errors import InputError

Source = str | PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class Reading:
    """The sources' rows in order. `header` also has the columns that were not asked for."""

    table: pd.DataFrame
    lengths: tuple[int, ...]
    header: tuple[str, ...]
    label: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RawReading:
    """As `Reading`, before the columns have kinds."""

    raw: RawTable
    lengths: tuple[int, ...]
    header: tuple[str, ...]
    label: str

    @property
    def notes(self) -> tuple[str, ...]:
        """For the analyst only. Giving a column its kind may add to them."""
        return tuple(self.raw.notes)


def read_table(source: Source, **hints: Any) -> pd.DataFrame:
    """A table of numbers, dates and categories from a file or a DataFrame.

    The keywords are those of `Hints`. What was skipped or could not be read is listed in the
    result's `attrs["notes"]`.
    """
    reading = read_tables({"the table": source}, Hints(**hints))
    reading.table.attrs["notes"] = reading.notes
    return reading.table


def read_tables(sources: Mapping[str, Source], hints: Hints) -> Reading:
    """As `read_raw`, with the kinds that the exact cells have. Those kinds are not private."""
    read = read_raw(sources, hints)
    columns: dict[str, Any] = {}
    for name, kind in read.raw.exact_kinds().items():
        column = read.raw.column(name, kind)
        columns[name] = whole_if_possible(column.to_numpy()) if kind == "number" else column
    table = pd.DataFrame(columns, copy=False)
    return Reading(table, read.lengths, read.header, read.label, read.notes)


def read_raw(sources: Mapping[str, Source], hints: Hints) -> RawReading:
    """Stacks tables whose columns agree but for order and spelling.

    Each file may have its own format.
    """
    sheets: dict[str, Sheet] = {}
    for name, given in sources.items():
        source = given if isinstance(given, pd.DataFrame) else Path(given)
        label = str(source) if isinstance(source, Path) else name
        sheets[label] = sheet = read_sheet(source, hints, label=label)
        if not sheet.rows or not sheet.columns:
            raise InputError(f"{label} has no rows. Give it some, or leave it out.")
    first_label, first = next(iter(sheets.items()))
    notes = [note for sheet in sheets.values() for note in sheet.notes]
    matches = {label: _align(first_label, first, label, sheet) for label, sheet in sheets.items()}
    parts = {
        name: [
            Part(
                label,
                sheet.columns[own := matches[label][name]],
                sheet.decimal,
                hints.decimal,
                hints.day_first,
                partial(_spelt, label, own, hints) if sheet.from_text else None,
            )
            for label, sheet in sheets.items()
        ]
        for name in first.columns
    }
    declared = {name: each for name in parts if (each := hints.declaration(name))}
    lengths = tuple(sheet.rows for sheet in sheets.values())
    schema = Schema(columns=declared | {EVERY_OTHER_NUMBER: hints.wildcard()})
    raw = RawTable(parts, sum(lengths), schema, set(filter(hints.is_verbatim, parts)))
    raw.notes += notes
    release_memory()
    header = tuple(dict.fromkeys([*first.header, *_skipped_elsewhere(first, sheets)]))
    return RawReading(raw, lengths, header, first_label)


def kind_of(column: "pd.Series[Any]") -> Kind:
    return (
        "date" if column.dtype.kind == "M" else "number" if column.dtype.kind in "iuf" else "text"
    )


def release_memory() -> None:
    """Hands freed memory back to the system: Arrow's own, and the C library's."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _spelt(path: str, name: str, hints: Hints) -> Cells:
    """Reads a file again if a column of text was taken for numbers, so that 00.10 is not 0.1."""
    columns = {**hints.columns, name: Column(kind="text")}
    return read_sheet(Path(path), replace(hints, columns=columns), label=path).columns[name]


def _align(first_label: str, first: Sheet, label: str, sheet: Sheet) -> dict[str, str]:
    theirs = list(sheet.columns)
    matches = {
        name: find_column(name, theirs, context=f"Unlike {first_label}, {label}")
        for name in first.columns
    }
    if extra := [name for name in theirs if name not in matches.values()]:
        raise InputError(
            f"{label} has a column {extra[0]!r} that {first_label} lacks. Add it to data.ignore."
        )
    if len(theirs) < len(matches):
        raise InputError(f"{label} has fewer columns than {first_label}. Give both the same.")
    return matches


def _skipped_elsewhere(first: Sheet, sheets: Mapping[str, Sheet]) -> list[str]:
    """Names that only later sources have. They were ignored, or `_align` would have refused."""
    names = dict.fromkeys(name for sheet in sheets.values() for name in sheet.header)
    return [name for name in names if match_column(name, first.header) is None]
