"""Rows whose columns have no kind yet."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.cells.columns import Origin, SourceCells, categories
from fedsim.dp.cells.spellings import DATE, NO_VALUE, NOT_A_QUANTITY, NUMBER, among
from fedsim.dp.cells.words import Words, pool
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column, Kind, Schema
from fedsim.errors import InputError

LEAST_SHARE_OF_KIND = 0.9


class RawTable:
    """Cells that can be read as any kind, each by itself.

    `parts` has each column's share from every source, and `verbatim` names columns that are always
    text. `notes` quote cells, and are for the analyst only.
    """

    def __init__(
        self,
        parts: Mapping[str, Sequence[SourceCells]],
        rows: int,
        schema: Schema,
        verbatim: Collection[str] = (),
    ) -> None:
        self.names = tuple(parts)
        self.notes: list[str] = []
        self.parts = parts
        self._rows, self._schema, self._verbatim = rows, schema, verbatim
        pool(part.cells for column in parts.values() for part in column)

    @classmethod
    def of(cls, frame: pd.DataFrame, schema: Schema | None = None) -> "RawTable":
        """The cells of `frame`, under its own column names, with what `schema` declares."""
        origin = Origin("The table")
        parts = {str(name): [SourceCells.of(each, origin)] for name, each in frame.items()}
        if len(parts) < frame.shape[1]:
            twice = frame.columns[frame.columns.map(str).duplicated()][0]
            raise InputError(f"The table has two columns named {twice!r}. Rename or remove one.")
        return cls(parts, len(frame), schema or Schema())

    def __len__(self) -> int:
        return self._rows

    def select(self, names: Mapping[str, str]) -> "RawTable":
        """Under each key of `names`, the column that its value names. The notes are shared."""
        pairs = (*names.items(), (EVERY_OTHER_NUMBER, EVERY_OTHER_NUMBER))
        declared = {new: each for new, old in pairs if (each := self._schema.columns.get(old))}
        parts = {new: self.parts[old] for new, old in names.items()}
        verbatim = {new for new, old in pairs if old in self._verbatim}
        table = RawTable(parts, len(self), Schema(columns=declared), verbatim)
        table.notes = self.notes
        return table

    def without(self, names: Collection[str]) -> "RawTable":
        return self.select({name: name for name in self.names if name not in names})

    def dtype(self, name: str) -> Any:
        """The dtype that all the sources give this column, or None."""
        first, *others = (part.dtype for part in self.parts[name])
        return first if all(str(each) == str(first) for each in others) else None

    def declaration(self, name: str, kind: Kind | None = None) -> Column:
        """What is declared of this column by name, or by "*" if it is read as numbers."""
        return self._schema.column(name, numeric=kind == "number")

    def declared_kind(self, name: str) -> Kind | None:
        """The kind that declarations or the sources' schemas settle, without a look at any cell."""
        declared = self.declaration(name)
        if name in self._verbatim:
            return "text"
        if declared.kind:
            return declared.kind
        if declared.categories:
            worded = any(isinstance(value, str | bool) for value in declared.categories)
            return "text" if worded else "number"
        stored = {part.kind for part in self.parts[name]}
        return "number" if declared.bounds else stored.pop() if len(stored) == 1 else None

    def cell_kinds(self, name: str) -> NDArray[np.int8]:
        """MISSING, NUMBER, DATE or TEXT for each row. A mark such as NA counts as MISSING."""
        return np.concatenate([part.kinds(self.declaration(name)) for part in self.parts[name]])

    def column(self, name: str, kind: Kind) -> "pd.Series[Any]":
        """The column as floats, times in UTC or categories. A cell that does not fit is missing."""
        return pd.Series(self._values(name, kind), name=name, copy=False)

    def typed(self, kinds: Mapping[str, Kind]) -> pd.DataFrame:
        """These columns as these kinds. Plain numbers are shared with this table, not copied."""
        columns = {name: self._values(name, kind) for name, kind in kinds.items()}
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)), copy=False)

    def exact_kinds(self) -> dict[str, Kind]:
        """The declared kinds, or else those of nine tenths of the cells. This is not private."""
        return {
            name: self.declared_kind(name) or exact_kind(parts, self.declaration(name))
            for name, parts in self.parts.items()
        }

    def _values(self, name: str, kind: Kind) -> "NDArray[Any] | pd.Categorical":
        declared, parts = self.declaration(name, kind), self.parts[name]
        if kind == "text":
            return categories(parts, declared)
        as_text = self.declared_kind(name) == "text"
        pieces = [part.quantities(name, kind, declared, as_text=as_text) for part in parts]
        for part, values in zip(parts, pieces, strict=True):
            if isinstance(part.cells, Words):
                self._note_misfits(name, kind, part, np.isnan(values), declared)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _note_misfits(
        self, name: str, kind: Kind, part: SourceCells, missing: NDArray[np.bool_], declared: Column
    ) -> None:
        if (unread := missing & (part.kinds(declared) != NO_VALUE)).any():
            note = (
                f"{part.origin.label}, column {name!r}: {unread.sum():,} non-{kind}s count as "
                f"missing, such as {part.quote(int(unread.argmax()))}."
            )
            if note not in self.notes:
                self.notes.append(note)


def exact_kind(parts: Sequence[SourceCells], declared: Column) -> Kind:
    """The kind of nine tenths of the cells that have a value."""
    counts = np.sum([np.bincount(part.kinds(declared), minlength=4) for part in parts], axis=0)
    if not (present := counts.sum() - counts[NO_VALUE]):
        words = (part.cells for part in parts if isinstance(part.cells, Words))
        answers = any(among(each.distinct.strings, NOT_A_QUANTITY).any() for each in words)
        return "text" if answers else "number"
    if counts[DATE] >= LEAST_SHARE_OF_KIND * present:
        return "date"
    return "number" if counts[NUMBER] >= LEAST_SHARE_OF_KIND * present else "text"
