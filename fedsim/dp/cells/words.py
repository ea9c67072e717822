"""One source's column, before its kind is settled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.dp.cells import spellings
from fedsim.dp.cells.spellings import Strings
from fedsim.dp.queries.axes import spelling_of


@dataclass(frozen=True)
class Words:
    """A column of text as `distinct[codes]`, so that each spelling is parsed once."""

    distinct: Strings
    codes: NDArray[np.int32]

    @classmethod
    def of(cls, chunks: Sequence[Any]) -> Self:
        """From dictionary-encoded Arrow arrays without nulls."""
        if not chunks:
            return cls(pa.array([], pa.string()), np.zeros(0, np.int32))
        whole = pa.chunked_array(chunks).unify_dictionaries().combine_chunks()
        return cls(spellings.tidy(whole.dictionary), whole.indices.to_numpy())

    @classmethod
    def of_values(cls, values: "pd.Series[Any] | NDArray[Any]") -> Self:
        codes, distinct = pd.factorize(values)
        texts = [text_of(value) for value in distinct.tolist()]
        strings = spellings.tidy(pa.array([*texts, ""], pa.string()))
        return cls(strings, (codes % len(strings)).astype(np.int32))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Words":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Words(self.distinct.take(used), codes.astype(np.int32))

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.distinct))


# Numbers or datetime64 where the source has typed them, or where all parse plainly.
Cells = NDArray[Any] | Words


@dataclass
class Sheet:
    """A source's whole header, and the cells of the columns that were wanted."""

    header: list[str]
    columns: dict[str, Cells]
    rows: int
    decimal: str | None = "."  # for a column that could take either; None if nothing says
    notes: list[str] = field(default_factory=list)
    from_text: bool = False  # so its numbers had spellings, which are lost


def text_of(value: object) -> str:
    """A typed cell as the text that a delimited file would hold."""
    if isinstance(value, float):
        return "" if np.isnan(value) else spelling_of(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value).encode(errors="replace").decode()


def cells_of(column: "pd.Series[Any]") -> Cells:
    if column.dtype.kind == "M":
        if column.dt.tz is not None:
            column = column.dt.tz_convert(None)
        return column.to_numpy("datetime64[us]", na_value=np.datetime64("NaT"))
    if column.dtype.kind == "m":
        return np.asarray(column.to_numpy() / np.timedelta64(1, "D"))
    if column.dtype.kind in "iu" and not column.hasnans:
        return column.to_numpy()
    if column.dtype.kind in "iuf":
        single = column.dtype == np.float32
        return column.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    if column.dtype == object:  # may hold lists, and both 1 and True
        column = column.map(text_of, na_action="ignore")
    return Words.of_values(column)
