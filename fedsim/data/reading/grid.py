"""From a grid of text to a table: collecting its columns, and dropping rows that are not data."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.data.reading.heading import Heading, Record
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import match_column
from fedsim.dp.cells import spellings
from fedsim.dp.cells.spellings import Strings
from fedsim.dp.cells.words import Cells, Sheet, Words

# Yields the rows in batches, each an array of strings for every column position asked for.
Batches = Callable[[Sequence[int]], Iterator[Sequence[Strings]]]

CELLS_A_BATCH = 500_000
TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale?):?", re.IGNORECASE)
COMMON_MARKS = ("", "?", "NA", "N/A", "NULL", "null", "n/a", ".", "-")


def wanted_columns(header: Sequence[str], hints: Hints) -> list[int]:
    only = None if hints.only is None else {match_column(name, header) for name in hints.only}
    skipped = {match_column(name, header) for name in hints.skip}
    kept = [i for i, name in enumerate(header) if name not in skipped and name in (only or [name])]
    return kept or [0]


def batches_of(records: Iterable[Record], positions: Sequence[int]) -> Iterator[Sequence[Strings]]:
    records = iter(records)
    while batch := list(islice(records, max(100, CELLS_A_BATCH // (max(positions) + 1)))):
        columns = list(zip(*batch, strict=True))
        yield [pa.array(columns[position], pa.string()) for position in positions]


def read_grid(
    heading: Heading, batches: Batches, hints: Hints, *, decimal: str | None, label: str
) -> Sheet:
    """Collects the wanted columns, and drops empty rows, repeated headers, totals and footers."""
    names = heading.names
    wanted = wanted_columns(names, hints)
    # The first columns show which rows are totals and footers.
    positions = sorted({0, *wanted})
    text = {place for place in positions if hints.is_text(names[place])}
    cells = _collect(batches, positions, text, decimal)
    if late := [place for place in positions if place not in cells]:
        cells |= _collect(batches, late, late, decimal)
    data = _data_rows(
        [(names[place], cells[place]) for place in positions],
        len(names),
        keep_empty=hints.keep_empty_rows,
    )
    sheet = Sheet([], {}, int(data.sum()), decimal, list(heading.notes), from_text=True)
    if (odd := len(data) - sheet.rows) > 0:
        sheet.notes.append(f"{label}: {odd:,} empty, header, total or footer rows were skipped.")
    for place, name in enumerate(names):
        column = cells.pop(place, None)
        if column is not None and odd:
            column = column[data]
        if place in heading.unnamed and (column is None or _is_filler(column)):
            continue
        sheet.header.append(name)
        if column is not None and place in wanted:
            sheet.columns[name] = column
    return sheet


def _collect(
    batches: Batches, positions: Sequence[int], text: Collection[int], decimal: str | None
) -> dict[int, Cells]:
    """Keeps plain numbers as floats from the start, so that a large file is never held as text.

    A column in which text turns up after the first batch is left out, to be read again.
    """
    words: dict[int, list[Any]] = {place: [] for place in text}
    numbers = {place: pa.BufferOutputStream() for place in positions if place not in words}
    marked: set[int] = set()
    for batch in batches(positions):
        for place, strings in zip(positions, batch, strict=True):
            if place in numbers:
                floats = None if place in marked else _plain_numbers(strings, decimal)
                if floats is None:
                    marked.add(place)
                    floats = _plain_numbers(_without_marks(strings), decimal)
                if floats is not None:
                    numbers[place].write(floats.to_numpy(zero_copy_only=False))
                elif not numbers.pop(place).tell():
                    words[place] = []
            if place in words:
                words[place].append(strings.dictionary_encode())
    cells: dict[int, Cells] = {place: Words.of(chunks) for place, chunks in words.items()}
    return cells | {place: np.frombuffer(sink.getvalue()) for place, sink in numbers.items()}


def _without_marks(strings: Strings) -> Strings:
    strings = pc.ascii_trim_whitespace(strings)
    return pc.if_else(pc.is_in(strings, pa.array(COMMON_MARKS)), None, strings)


def _plain_numbers(strings: Strings, decimal: str | None) -> Any:
    if decimal != "." and pc.any(pc.match_substring(strings, ".")).as_py():
        return None
    if decimal == ",":
        strings = pc.replace_substring(strings, ",", ".")
    try:
        strings[:16].cast(pa.float64())  # a failing cast is slow, so try a few first
        return strings.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _blank(cells: Cells) -> NDArray[np.bool_]:
    if isinstance(cells, Words):
        return spellings.among(cells.distinct, spellings.MISSING)[cells.codes]
    return np.isnan(cells)


def _data_rows(
    columns: Sequence[tuple[str, Cells]], width: int, *, keep_empty: bool
) -> NDArray[np.bool_]:
    filled = np.zeros(len(columns[0][1]), np.int32)
    heading = np.full(len(filled), width > 1)
    for name, cells in columns:
        blank = _blank(cells)
        filled += ~blank
        if isinstance(cells, Words):
            blank |= spellings.among(cells.distinct, (name.lower(),))[cells.codes]
        heading &= blank
    # When few columns are read, a row that is blank in them may well be data.
    data = ~heading | (filled == 0) if keep_empty or len(columns) < width else ~heading
    first = columns[0][1]
    if isinstance(first, Words) and width > 2:
        for row in np.flatnonzero(data)[:0:-1][:20]:
            text = first.distinct[first.codes[row]].as_py()
            is_note = filled[row] == 1 < len(columns) and " " in text and not keep_empty
            if not (is_note or TOTAL.fullmatch(text)):
                break
            data[row] = False
    return data


def _is_filler(cells: Cells) -> bool:
    """Whether a column without a name is empty, or only numbers the rows."""
    if _blank(cells).all():
        return True
    if isinstance(cells, Words):
        numbers = spellings.parse_numbers(cells.distinct, cells.counts(), declared=".", usual=None)
        cells = numbers[cells.codes]
    return bool((cells % 1 == 0).all() and len(np.unique(cells)) == len(cells))
