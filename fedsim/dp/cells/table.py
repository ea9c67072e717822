"""Rows whose columns have no kind yet."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.cells import spellings
from fedsim.dp.cells.kinds import Part, convert_column, marks_of, settle_kind
from fedsim.dp.cells.words import Words, cells_of
from fedsim.dp.schema import Kind, Schema

MISSING, NUMBER, DATE, TEXT = range(4)


class RawTable:
    """Cells that can be read as any kind. `notes` are for the analyst only."""

    def __init__(
        self,
        parts: Mapping[str, Sequence[Part]],
        rows: int,
        schema: Schema,
        verbatim: Collection[str] = (),
    ) -> None:
        self.names = tuple(parts)
        self.notes: list[str] = []
        self._parts, self._rows, self._schema, self._verbatim = parts, rows, schema, verbatim

    @classmethod
    def of(cls, frame: pd.DataFrame, schema: Schema | None = None) -> "RawTable":
        """The cells of `frame`, under its own column names, with what `schema` declares."""
        parts = {
            str(name): [Part("The table", cells_of(each), ".")] for name, each in frame.items()
        }
        return cls(parts, len(frame), schema or Schema())

    def __len__(self) -> int:
        return self._rows

    def declared_kind(self, name: str) -> Kind | None:
        """The kind that declarations settle, without a look at any cell."""
        declared = self._schema.column(name, numeric=False)
        if name in self._verbatim:
            return "text"
        if declared.kind:
            return declared.kind
        if declared.categories:
            worded = any(isinstance(value, str | bool) for value in declared.categories)
            return "text" if worded else "number"
        return "number" if declared.bounds else None

    def cell_kinds(self, name: str) -> NDArray[np.int8]:
        """MISSING, NUMBER, DATE or TEXT for each row, by its own cell."""
        marks = spellings.NO_QUANTITY + marks_of(self._schema.column(name, numeric=False))
        found = []
        for cells in (part.cells for part in self._parts[name]):
            if isinstance(cells, Words):
                strings = cells.distinct
                tests = [
                    spellings.among(strings, marks),
                    spellings.are_numbers(strings),
                    spellings.are_dates(strings),
                ]
                found.append(np.select(tests, [MISSING, NUMBER, DATE], TEXT)[cells.codes])
            else:
                kind = DATE if cells.dtype.kind == "M" else NUMBER
                found.append(np.where(pd.isna(cells), MISSING, kind))
        return np.concatenate(found).astype(np.int8)

    def column(self, name: str, kind: Kind) -> "pd.Series[Any]":
        """Floats, times in UTC or categories. A cell that does not fit is missing."""
        declared = self._schema.column(name, numeric=kind == "number")
        values = convert_column(
            name, self._parts[name], kind, declared, self.notes, verbatim=name in self._verbatim
        )
        return pd.Series(values, name=name, copy=False)

    def typed(self, kinds: Mapping[str, Kind]) -> pd.DataFrame:
        """These columns as these kinds. Plain numbers are shared, not copied."""
        columns = {name: self.column(name, kind) for name, kind in kinds.items()}
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)), copy=False)

    def exact_kinds(self) -> dict[str, Kind]:
        """The kind of nine tenths of each column's cells. This is not private."""
        return {
            name: self.declared_kind(name)
            or settle_kind([p.cells for p in parts], self._schema.column(name, numeric=False))
            for name, parts in self._parts.items()
        }
