"""A column's cells as they came: stored numbers and times, or else text."""

import datetime
import decimal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.dp.cells.spellings import STORED_NUMBER, Spellings, spellings_of
from fedsim.dp.schema import Kind

EXACT_IN_A_FLOAT = 2**53
# pandas chooses among these by the values, so that one cell can change a column's.
_INFERRED = ("int64", "uint64", "float64", "bool", "datetime64")


@dataclass(frozen=True)
class Words:
    """A column of text as `distinct[codes]`, so that each spelling is parsed once."""

    distinct: Spellings
    codes: NDArray[np.integer[Any]]

    @classmethod
    def of(cls, chunks: Sequence[Any]) -> Self:
        """From dictionary-encoded Arrow arrays without nulls."""
        whole = chunks[0] if len(chunks) == 1 else pa.chunked_array(chunks).combine_chunks()
        return cls(Spellings(whole.dictionary), whole.indices.to_numpy())

    @classmethod
    def of_values(cls, values: "pd.Series[Any] | NDArray[Any]") -> Self:
        """From values of one type, each spelt as a delimited file would have it."""
        codes, distinct = pd.Series(values, copy=False).factorize()
        texts = [*map(text_of, np.asarray(distinct) if _is_single(distinct) else distinct), ""]
        return cls(spellings_of(texts), (codes % len(texts)).astype(np.int32))

    def __len__(self) -> int:
        return len(self.codes)

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.distinct))


# Numbers or datetime64 where the source has typed them, or where all parse plainly.
Cells = NDArray[Any] | Words


def pool(columns: Iterable[Cells]) -> None:
    """Examines many short columns of text at once."""
    Spellings.pool([each.distinct for each in columns if isinstance(each, Words)])


def text_of(value: object) -> str:
    """A typed cell as text, by that cell alone."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return text_of(pd.Timedelta(value) / pd.Timedelta(days=1))
    if isinstance(value, pd.Period):
        return text_of(value.start_time)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.float16 | np.float32):
        value = float(widened(np.array([value]))[0])
    if isinstance(value, float | decimal.Decimal):
        text = str(value).lower()
        whole, _, decimals = text.partition(".")
        if decimals.strip("0"):
            return STORED_NUMBER + text
        return "" if "nan" in text else "0" if whole == "-0" else whole
    try:
        return text_of(str(value))
    except ValueError:  # an integer of thousands of digits
        return ""


def widened(values: NDArray[Any]) -> NDArray[np.float64]:
    """As float64. A single-precision 0.1 becomes 0.1, and not 0.10000000149."""
    if not _is_single(values):
        return values.astype(np.float64, copy=False)
    shortest = pa.array(values if values.dtype == np.float32 else values.astype(str))
    return np.asarray(shortest.cast(pa.string()).cast(pa.float64()))


def cells_of(column: "pd.Series[Any]") -> Cells:
    """A column of any pandas or Arrow type. Durations are numbers of days."""
    dtype = column.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return cells_of(column.dt.start_time)
    if isinstance(dtype, pd.SparseDtype):
        return cells_of(pd.Series(np.asarray(column)))
    if isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(stored := dtype.pyarrow_dtype):
        return cells_of(column.astype(pd.ArrowDtype(stored.value_type)))
    if dtype.kind in "Mm":
        times = pa.array(column)
        if dtype.kind == "m":
            return np.asarray(times.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"))
        return np.asarray(times.to_numpy(zero_copy_only=False), "datetime64[us]")
    if dtype.kind in "iu" and not column.hasnans:
        return column.to_numpy()
    if dtype.kind in "iuf":
        width: Any = getattr(dtype, "numpy_dtype", dtype) if dtype.kind == "f" else np.float64
        values = column.to_numpy(width, na_value=np.nan)
        if dtype.kind == "f" or not (np.abs(values) >= EXACT_IN_A_FLOAT).any():
            return values
    elif not isinstance(dtype, pd.StringDtype | pd.CategoricalDtype) and dtype.kind not in "bU":
        # Objects may be lists, or 1 beside True, which compare equal.
        column = pd.Series(list(map(text_of, column.tolist())), dtype=object)
    return Words.of_values(column)


def kind_of_type(dtype: Any, *, inferred: bool) -> Kind | None:
    """The kind that a type settles. Text may spell numbers or dates, and so settles none.

    A DataFrame's types may have been `inferred` from its values, unlike those in a file's schema.
    """
    if inferred and isinstance(dtype, np.dtype) and dtype.name.startswith(_INFERRED):
        return None
    if dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype):
        return "date"
    if dtype.kind in "iufm" or dtype.type is decimal.Decimal:
        return "number"
    return "text" if dtype.kind == "b" else None


def is_chosen(dtype: Any) -> bool:
    """Whether only a user can have given a column this dtype, which then counts as declared.

    pandas infers the others from the values, so that one person's blank or word changes them.
    """
    return kind_of_type(dtype, inferred=True) is not None or (dtype.type is str and dtype != "str")


def _is_single(values: Any) -> bool:
    return bool(values.dtype.kind == "f" and values.dtype.itemsize < 8)
