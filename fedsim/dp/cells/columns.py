"""One source's share of a column, read as numbers, dates or text."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.dp.cells import spellings
from fedsim.dp.cells.spellings import DATE, NO_VALUE, NUMBER, Spellings
from fedsim.dp.cells.words import Cells, Words, cells_of, kind_of_type, widened
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import Column, Kind
from fedsim.errors import InputError

# Each spelling's value by its column's vote, its value alone, and whether it has two readings.
Readings = tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]

CODES: dict[Kind, int] = {"number": NUMBER, "date": DATE}
_AMBIGUITIES = {
    "number": 'could have decimals or thousands. Set --decimal (data.decimal) to "," or "."',
    "date": "could have the day or the month first. Pass --day-first or --month-first "
    "(data.day_first), or write dates as 2024-12-31",
}


@dataclass(frozen=True)
class Origin:
    """A source's name and conventions."""

    label: str
    usual_decimal: str | None = "."  # for a column that could take either; None if nothing says
    decimal: str | None = None
    day_first: bool | None = None
    presumes_point: bool = True  # by its format, whatever its rows are


@dataclass
class SourceCells:
    """One source's cells of one column."""

    cells: Cells
    origin: Origin
    kind: Kind | None = None  # by the source's schema
    labels: Words | None = None  # what a statistics package shows for its codes
    spelt: Callable[[], Words] | None = None  # a text file's numbers as written: 00.10, not 0.1
    dtype: Any = None  # in a DataFrame, or as pandas would read a Parquet file

    @classmethod
    def of(cls, column: "pd.Series[Any]", origin: Origin) -> Self:
        """A DataFrame's column, whose dtype pandas may have inferred."""
        kind = kind_of_type(column.dtype, inferred=True)
        return cls(cells_of(column), origin, kind, dtype=column.dtype)

    def kinds(self, declared: Column) -> NDArray[np.int8]:
        """Each cell's kind."""
        cells = self.cells if self.labels is None else self.labels
        if isinstance(cells, Words):
            kinds = cells.distinct.kinds[cells.codes]
        else:
            kind = DATE if cells.dtype.kind == "M" else NUMBER
            kinds = np.where(np.isnan(cells), np.int8(NO_VALUE), np.int8(kind))
        if declared.missing:
            kinds[self._declared_missing(declared)] = NO_VALUE
        return np.asarray(kinds)

    def quantities(
        self, name: str, kind: Kind, declared: Column, *, as_text: bool = False
    ) -> NDArray[Any]:
        """Numbers or times, missing where a cell is something else.

        `as_text` says that the column is declared as text, and so has no convention.
        """
        cells, nothing = self.cells, np.datetime64("NaT", "us") if kind == "date" else np.nan
        if isinstance(cells, Words):
            values = self._parse(name, cells, kind, declared, as_text=as_text)[cells.codes]
        elif (cells.dtype.kind == "M") != (kind == "date"):
            values = np.full(len(cells), nothing)
        else:
            values = cells if kind == "date" else widened(cells)
        if not declared.missing:
            return np.asarray(values)
        # 9.999 is a code only under one decimal mark, so go by the number that was read.
        codes = np.isin(values, _codes(declared)) if kind == "number" else False
        return np.where(codes | self._declared_missing(declared, by_value=False), nothing, values)

    def words(self) -> Words:
        if self.labels is not None:
            return self.labels
        if isinstance(self.cells, Words):
            return self.cells
        return self.spelt() if self.spelt else Words.of_values(self.cells)

    def quote(self, row: int) -> str:
        """A cell and its place, for the analyst."""
        cells = self.cells
        value = cells.distinct.strings[cells.codes[row]] if isinstance(cells, Words) else cells[row]
        return f"{str(value).removesuffix('.0')[:40]!r} in row {row + 1:,}"

    def _declared_missing(self, declared: Column, *, by_value: bool = True) -> NDArray[np.bool_]:
        cells = self.cells
        if not isinstance(cells, Words):
            if cells.dtype.kind == "M":
                return np.isin(cells, _days(declared))
            return np.isin(widened(cells), _codes(declared))
        found = spellings.among(cells.distinct.strings, _marks(declared))
        found &= cells.distinct.kinds != NUMBER
        if by_value:
            found |= np.isin(cells.distinct.under(self.origin.usual_decimal), _codes(declared))
        return np.asarray(found[cells.codes])

    def _parse(
        self, name: str, words: Words, kind: Kind, declared: Column, *, as_text: bool
    ) -> NDArray[Any]:
        """A cell with two readings takes the one that its column votes for, or reading stops.

        A column that is mostly something else has no vote: such a cell is missing, unless the
        format settles it. One row cannot cross from one case to the other without a stop.
        """
        origin, cells = self.origin, words.distinct
        rows = words.counts() * ~spellings.among(cells.strings, _marks(declared))
        read = _numbers if kind == "number" else _dates
        values, alone, is_open = read(cells, rows, origin)
        others = rows[cells.kinds != NO_VALUE].sum() - 2 * rows[cells.kinds == CODES[kind]].sum()
        if as_text or others >= 3:
            return alone
        stops = is_open & (rows > 0) & (np.isnan(values) | ((others > 0) & (values != alone)))
        if stops.any():
            cell = self.quote(int(stops[words.codes].argmax()))
            raise InputError(f"{origin.label}, column {name!r}: {cell} {_AMBIGUITIES[kind]}.")
        return values


def _numbers(cells: Spellings, rows: NDArray[np.int64], origin: Origin) -> Readings:
    mark = origin.decimal or spellings.mark_of_column(cells, rows, origin.usual_decimal)
    is_open = cells.fit(".") & cells.fit(",") & (origin.decimal is None)
    point, comma = cells.numbers.T
    presumed = np.where((abs(point) < abs(comma)) & origin.presumes_point, point, np.nan)
    values = np.where(is_open & (mark is None), np.nan, cells.under(mark))
    return values, np.where(is_open, presumed, values), is_open


def _dates(cells: Spellings, rows: NDArray[np.int64], origin: Origin) -> Readings:
    day_first, is_open = spellings.date_orders(cells.strings, rows, origin.day_first)
    values = spellings.parse_dates(cells.strings, day_first == 1)
    nothing = np.datetime64("NaT", "us")
    values[np.isnan(day_first)] = nothing
    return values, np.where(is_open, nothing, values), is_open


def categories(parts: Sequence[SourceCells], declared: Column) -> pd.Categorical:
    """The parts' cells as text, in order."""
    kept = set(map(spelling_of, declared.categories or ()))
    marks = tuple(set(spellings.EMPTY) - kept) + _marks(declared)
    words = [part.words() for part in parts]
    strings = pa.concat_arrays([each.distinct.strings for each in words])
    merged = pc.if_else(spellings.among(strings, marks), None, strings).dictionary_encode()
    order = pc.sort_indices(merged.dictionary).to_numpy()
    places = np.append(np.argsort(order), -1)[merged.indices.fill_null(-1).to_numpy()]
    starts = np.cumsum([0, *(len(each.distinct) for each in words)])
    codes = np.concatenate([places[s + w.codes] for s, w in zip(starts, words, strict=False)])
    if declared.missing:
        codes[np.concatenate([part._declared_missing(declared) for part in parts])] = -1
    dtype = pd.CategoricalDtype(pd.Index(merged.dictionary.take(order), dtype="str"))
    # A copy leaves behind the lookup table that pandas checked them with: 100 bytes a category.
    dtype = copy.deepcopy(dtype) if len(order) > 1000 else dtype
    return pd.Categorical.from_codes(codes, dtype=dtype)


def _marks(declared: Column) -> tuple[str, ...]:
    return tuple(map(spelling_of, declared.missing))


def _codes(declared: Column) -> NDArray[np.float64]:
    return np.asarray(pd.to_numeric(_marks(declared), errors="coerce"), np.float64)


def _days(declared: Column) -> NDArray[np.datetime64]:
    marks = pa.array(_marks(declared), pa.string())
    return spellings.parse_dates(marks, np.ones(len(marks), bool))
