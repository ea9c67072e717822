"""Settling whether a column holds numbers, dates or text, and converting it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.dp.cells import spellings
from fedsim.dp.cells.spellings import NO_QUANTITY
from fedsim.dp.cells.words import Cells, Words
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import Column, Kind
from fedsim.errors import InputError

# A column's kind is public, so a few stray cells must not decide it.
LEAST_SHARE_OF_KIND = 0.9


@dataclass(frozen=True)
class Part:
    """One source's share of a column."""

    label: str
    cells: Cells
    decimal: str | None
    declared_decimal: str | None = None
    day_first: bool | None = None
    spelt: Callable[[], Cells] | None = None  # reads a file's numbers again, as text


def convert_column(
    name: str,
    parts: Sequence[Part],
    kind: Kind,
    declared: Column,
    notes: list[str],
    *,
    verbatim: bool,
) -> "NDArray[Any] | pd.Categorical":
    if kind == "text":
        return _text(parts, declared, ("",) if verbatim else spellings.MISSING)
    pieces = [_quantities(name, part, kind, declared, notes) for part in parts]
    values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return values.astype(np.float64, copy=False) if kind == "number" else values


def settle_kind(parts: Sequence[Cells], declared: Column) -> Kind:
    """One kind for all the sources' shares of a column."""
    marks = NO_QUANTITY + marks_of(declared)
    present = numbers = dates = words = 0
    for cells in parts:
        if isinstance(cells, Words):
            counts = cells.counts()
            words += counts[spellings.among(cells.distinct, spellings.NOT_A_QUANTITY)].sum()
            counts = counts * ~spellings.among(cells.distinct, marks)
            present += counts.sum()
            numbers += counts[spellings.are_numbers(cells.distinct)].sum()
            dates += counts[spellings.are_dates(cells.distinct)].sum()
        elif len(parts) == 1:
            return "date" if cells.dtype.kind == "M" else "number"
        else:
            present += (count := (~pd.isna(cells)).sum())
            dates += count * (cells.dtype.kind == "M")
            numbers += count * (cells.dtype.kind != "M")
    if dates and dates >= LEAST_SHARE_OF_KIND * present:
        return "date"
    mostly_numbers = numbers >= LEAST_SHARE_OF_KIND * present and (present or not words)
    return "number" if mostly_numbers or declared.bounds else "text"


def marks_of(declared: Column) -> tuple[str, ...]:
    return tuple(map(spelling_of, declared.missing))


def _text(parts: Sequence[Part], declared: Column, marks: tuple[str, ...]) -> pd.Categorical:
    kept = set(map(spelling_of, declared.categories or ()))
    marks = tuple(set(marks) - kept) + marks_of(declared)
    spelt = [p.spelt() if p.spelt and not isinstance(p.cells, Words) else p.cells for p in parts]
    words = [cells if isinstance(cells, Words) else _as_words(cells) for cells in spelt]
    strings = pa.concat_arrays([each.distinct for each in words])
    merged = pc.if_else(spellings.among(strings, marks), None, strings).dictionary_encode()
    order = pc.sort_indices(merged.dictionary).to_numpy()
    places = np.append(np.argsort(order), -1)[merged.indices.fill_null(-1).to_numpy()]
    starts = np.cumsum([0, *(len(each.distinct) for each in words)])
    codes = np.concatenate([places[s + w.codes] for s, w in zip(starts, words, strict=False)])
    dtype = pd.CategoricalDtype(pd.Index(merged.dictionary.take(order), dtype="str"))
    # A copy leaves behind the lookup table that pandas checked them with: 100 bytes a category.
    return pd.Categorical.from_codes(codes, dtype=copy.deepcopy(dtype))


def _as_words(values: NDArray[Any]) -> Words:
    return Words.of_values(pd.Series(values))


def _quantities(
    name: str, part: Part, kind: Kind, declared: Column, notes: list[str]
) -> NDArray[Any]:
    cells = part.cells
    if not isinstance(cells, Words) and (cells.dtype.kind == "M") != (kind == "date"):
        cells = _as_words(cells)
    if isinstance(cells, Words):
        cells = _parse(f"{part.label}, column {name!r}", cells, part, kind, declared, notes)
    if kind == "number" and declared.missing:
        marks = pd.to_numeric(pd.Series(declared.missing, dtype=object), errors="coerce")
        cells = np.where(np.isin(cells, marks.to_numpy(np.float64)), np.nan, cells)
    return cells


def _parse(
    where: str,
    words: Words,
    part: Part,
    kind: Kind,
    declared: Column,
    notes: list[str],
) -> NDArray[Any]:
    missing = spellings.among(words.distinct, NO_QUANTITY + marks_of(declared))
    strings = pc.if_else(missing, "", words.distinct)
    counts = words.counts()
    values: NDArray[Any]
    try:
        if kind == "date":
            values = spellings.parse_dates(strings, counts, day_first=part.day_first)
        else:
            values = spellings.parse_numbers(
                strings, counts, declared=part.declared_decimal, usual=part.decimal
            )
    except spellings.AmbiguousError as error:
        cell = _locate(words, error.position)
        raise InputError(f"{where}: {cell} {error.remedy}.") from None
    unread = counts * (pd.isna(values) & ~missing)
    if unread.any():
        cell = _locate(words, int(unread.argmax()))
        # Discovery may read any column as any kind, so only a declared kind can be wrong.
        is_declared = declared.kind or declared.bounds
        if is_declared and unread.sum() > max(1, counts[~missing].sum() / 2):
            raise InputError(
                f"{where} should hold {kind}s, but most of its values are not, such as {cell}. "
                'Correct them, or declare the column with kind = "text".'
            )
        notes.append(f"{where}: {unread.sum():,} non-{kind}s count as missing, such as {cell}.")
    return values[words.codes]


def _locate(words: Words, position: int) -> str:
    row = int((words.codes == position).argmax()) + 1
    return f"{words.distinct[position].as_py()[:40]!r} in row {row:,}"


def whole_if_possible(values: NDArray[np.float64]) -> NDArray[Any]:
    for trial in (values[:64], values):
        if not ((np.abs(trial) < 2.0**53) & (trial == np.rint(trial))).all():
            return values
    return values.astype(np.int64)
