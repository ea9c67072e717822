"""One typed table from one source or several."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data.reading.checks import check_columns
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import Header, find_column, match_column
from fedsim.data.reading.repeats import check_for_repeats
from fedsim.data.reading.sources import read_sheet
from fedsim.data.reading.typed import Sheet
from fedsim.dp.cells import RawTable
from fedsim.dp.cells.columns import SourceCells
from fedsim.dp.cells.words import EXACT_IN_A_FLOAT
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Schema
from fedsim.errors import InputError
from fedsim.settings import parse

Source = str | PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class RawReading:
    """The sources' rows in order. `header` also has the columns that were not asked for."""

    raw: RawTable
    lengths: tuple[int, ...]
    header: tuple[str, ...]
    label: str

    @property
    def notes(self) -> tuple[str, ...]:
        """For the analyst only. Giving a column its kind may add to them."""
        return tuple(self.raw.notes)

    def find(self, name: str) -> str:
        """The sources' spelling of a column's name."""
        return find_column(name, self.header, context=self.label)

    def select(self, names: Iterable[str]) -> RawTable:
        """These columns, spelt as the caller spells them."""
        return self.raw.select({name: self.find(name) for name in names})


def read_table(source: Source, **options: object) -> pd.DataFrame:
    """Reads a table, giving each column the kind of nine tenths of its cells. This is not private.

    Args:
        source: A file in any format that fedsim reads, or a DataFrame.
        **options: What the file leaves open: `names`, `header`, `sheet`, `separator`, `encoding`,
            `decimal`, `day_first`, `skip_rows` and `skip_footer`, as in a scenario's [data].
            `columns` has declarations by name, and `only` or `skip` chooses columns.

    Returns:
        Numbers, dates and categories. `attrs["notes"]` lists what was skipped or unreadable.

    Example:
        >>> from pathlib import Path
        >>> from fedsim.data.reading import read_table
        >>> _ = Path("ward.csv").write_text("age;cost\\n61;1.204,50\\n70;87,20\\n")
        >>> read_table("ward.csv", decimal=",")["cost"].tolist()
        [1204.5, 87.2]
    """
    raw = read_raw({"the table": source}, parse(Hints, options, source="read_table")).raw
    columns = raw.typed(raw.exact_kinds()).items()
    table = pd.DataFrame(
        {name: _whole_if_possible(raw, each) for name, each in columns}, copy=False
    )
    table.attrs["notes"] = tuple(raw.notes)
    return table


def read_raw(sources: Mapping[str, Source], hints: Hints) -> RawReading:
    """Stacks the cells of `sources`, each a file or a DataFrame under a name, as `hints` say.

    Each may have its own format, and its columns in any order and spelling.
    """
    labels = [n if isinstance(s, pd.DataFrame) else str(Path(s)) for n, s in sources.items()]
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice, so its rows would be too. Give it once.")
    # A few columns cannot show whether two sources hold the same rows.
    asked = hints if len(sources) == 1 else Hints.of(hints, only=None, skip=())
    sheets: dict[str, Sheet] = {}
    for label, source in zip(labels, sources.values(), strict=True):
        given = source if isinstance(source, pd.DataFrame) else Path(source)
        sheets[label] = sheet = read_sheet(given, asked, label)
        if not sheet.rows or not sheet.columns:
            raise InputError(f"{label} has no rows. Give it some, or leave it out.")
    if len(sheets) > 1:
        check_for_repeats(list(sheets.values()), labels)
        for sheet in sheets.values():
            wanted = hints.wanted(sheet.header)
            sheet.columns = {name: part for name, part in sheet.columns.items() if name in wanted}
    first = sheets[labels[0]]
    aligned = [_align(labels[0], first, label, sheet) for label, sheet in sheets.items()]
    parts = {name: [each[name] for each in aligned] for name in first.columns}
    declared = {n: each for n in (*parts, EVERY_OTHER_NUMBER) if (each := hints.declaration(n))}
    lengths = tuple(sheet.rows for sheet in sheets.values())
    schema = Schema(columns=declared)
    raw = RawTable(parts, sum(lengths), schema, set(filter(hints.is_verbatim, parts)))
    raw.notes += (note for sheet in sheets.values() for note in sheet.notes)
    check_columns(raw)
    pa.default_memory_pool().release_unused()
    # Names that only later sources have were ignored, or `_align` would have refused them.
    later = (name for sheet in sheets.values() for name in sheet.header)
    ignored = dict.fromkeys(name for name in later if not match_column(name, first.header))
    header = Header([*first.header, *ignored])
    return RawReading(raw, lengths, header, labels[0])


def _whole_if_possible(raw: RawTable, column: "pd.Series[float]") -> "pd.Series[Any]":
    """Integers where every value is one. Long keys keep the digits that a float would lose."""
    if column.dtype != np.float64:
        return column
    values = column.to_numpy()
    if any((np.rint(each) != each)[~np.isnan(each)].any() for each in (values[:64], values)):
        return column
    if (np.abs(values) < EXACT_IN_A_FLOAT).all():
        return column.astype(np.int64)
    if not (np.abs(values) >= EXACT_IN_A_FLOAT).any():
        return column
    spelt = raw.column(str(column.name), "text").where(column.notna())
    try:
        exact = pd.Series(pa.array(spelt.astype("str")).cast(pa.int64()), dtype="int64[pyarrow]")
    except pa.ArrowInvalid:
        return column
    return exact.astype("Int64" if exact.hasnans else "int64")


def _align(first_label: str, first: Sheet, label: str, sheet: Sheet) -> dict[str, SourceCells]:
    theirs = Header(sheet.columns)
    matches = {
        name: find_column(name, theirs, context=f"Unlike {first_label}, {label}")
        for name in first.columns
    }
    if extra := sorted(set(theirs) - set(matches.values())):
        raise InputError(
            f"{label} has a column {extra[0]!r} that {first_label} lacks. Leave it out, with "
            "--ignore (data.ignore) or from the file."
        )
    if len(theirs) < len(matches):
        raise InputError(f"{label} has fewer columns than {first_label}. Give both the same.")
    return {name: sheet.columns[own] for name, own in matches.items()}
