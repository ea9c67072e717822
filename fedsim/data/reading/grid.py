"""From delimited text to columns of cells."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.reading.body import Body
from fedsim.data.reading.checks import check_for_totals, check_for_units
from fedsim.data.reading.delimited import Record, TextSource
from fedsim.data.reading.heading import HeaderRow, find_heading, sample_size
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import checked_header, match_columns
from fedsim.data.reading.typed import Sheet
from fedsim.dp.cells.columns import Origin, SourceCells
from fedsim.dp.cells.spellings import Strings, decimal_mark, matches
from fedsim.dp.cells.words import Cells, Words, pool
from fedsim.errors import InputError

COMMON_MARKS = pa.array(("", "?", "NA", "N/A", "NULL", "null", "n/a", ".", "-"))


def read_grid(text: TextSource, hints: Hints) -> Sheet:
    """Finds the header, and collects the wanted columns."""
    label, heading = text.label, find_heading(text, hints)
    names, header = heading.names, checked_header(filter(None, heading.names), text.label)
    if not (sample := list(islice(Body(text, heading, hints).rows(), sample_size(len(names))))):
        return Sheet(header, {}, 0)
    decimal = hints.decimal or _decimal_of(sample, text.separator)
    origin = Origin(label, decimal, hints.decimal, hints.day_first, text.separator == ",")

    wanted = hints.wanted(header)
    places = [place for place, name in enumerate(names) if name in wanted or not (name and place)]
    # A column with a part to play, such as a target of 0 and 1, is often asked for as text.
    roles = match_columns((n for n in hints.expected if not hints.declaration(n)), header)
    worded = {p for p in places if names[p] in roles and len({row[p] for row in sample}) <= 20}
    worded |= {p for p in places if (hints.is_text(names[p]) if names[p] else p)}
    cells = _collect(body := Body(text, heading, hints), places, worded, decimal)
    again = _SecondReading(text, heading, hints, body.kept, places)
    cells |= again.read([place for place in places if place not in cells])
    pool(cells.values())
    parts = {p: SourceCells(cells[p], origin, spelt=partial(again.words, p)) for p in places}
    for place, part in parts.items():
        # Leaving out such a column only while it is empty would let one row add it.
        if place and not names[place] and matches(part.words().distinct.strings, ".").any():
            raise InputError(
                f"{label}: column {place + 1} holds values, but has no name in the header. Give "
                "each column a name there, or with --header and --names (data.names). If the file "
                "has no header, pass --no-header (data.header = false)."
            )
    check_for_units(sample, hints, label)
    check_for_totals(list(parts.values()), body.lines_after, hints, label)

    notes = list(heading.notes)
    if body.dropped:
        notes.append(f"{label}: {body.dropped:,} empty rows, remarks or headers were skipped.")
    if body.kept_empty:
        notes.append(f"{label}: {body.kept_empty:,} empty rows were kept, so that results line up.")
    if not names[0] and any(row[0].strip() for row in sample):
        notes.append(f"{label}: the first column has no name, and was left out as row labels.")
    columns = {names[place]: part for place, part in parts.items() if names[place] in wanted}
    return Sheet(header, columns, body.kept, notes)


@dataclass
class _SecondReading:
    """The spelling of columns that were first taken for plain numbers: 00.10, and not 0.1."""

    text: TextSource
    heading: HeaderRow
    hints: Hints
    rows: int
    places: Sequence[int]
    found: dict[int, Any] = field(default_factory=dict)

    def read(self, places: Sequence[int]) -> dict[int, Cells]:
        if not places:
            return {}
        cells = _collect(body := Body(self.text, self.heading, self.hints), places, places)
        if body.kept != self.rows:
            raise InputError(f"{self.text.label} changed while it was being read. Try again.")
        return cells

    def words(self, place: int) -> Any:
        if place not in self.found:  # after a few, all come at once, so that time stays linear
            self.found |= self.read([place] if len(self.found) < 3 else self.places)
        return self.found[place]


def _decimal_of(records: Sequence[Record], separator: str) -> str | None:
    if separator == ";":  # which spreadsheets write where the decimal mark is a comma
        return decimal_mark(records, usual=",", presumed=False)
    mark = decimal_mark(records, usual=".", presumed=True)
    if mark != "." or separator == ",":
        return mark
    return mark if any(re.search(r"\d\.\d", " ".join(record)) for record in records) else None


def _collect(
    body: Body, places: Sequence[int], worded: Collection[int], decimal: str | None = None
) -> dict[int, Cells]:
    """Keeps plain numbers as floats from the start, which is smaller and faster than as text.

    A column in which text turns up after the first batch is left out, to be read again.
    """
    words: dict[int, list[Any]] = {place: [] for place in worded}
    numbers = {place: pa.BufferOutputStream() for place in places if place not in words}
    for batch in body.batches():
        for place in places:
            if place in numbers:
                if (floats := _plain_numbers(batch[place], decimal)) is not None:
                    numbers[place].write(floats.to_numpy(zero_copy_only=False))
                elif not numbers.pop(place).tell():
                    words[place] = []
            if place in words:
                words[place].append(batch[place].dictionary_encode())
    cells: dict[int, Cells] = {place: Words.of(chunks) for place, chunks in words.items()}
    return cells | {place: np.frombuffer(sink.getvalue()) for place, sink in numbers.items()}


def _plain_numbers(strings: Strings, decimal: str | None) -> Any:
    if decimal != "." and pc.any(pc.match_substring(strings, ".")).as_py():
        return None
    if decimal == ",":
        strings = pc.replace_substring(strings, ",", ".")
    if (floats := _floats(strings)) is not None:
        return floats
    strings = pc.ascii_trim_whitespace(strings)
    return _floats(pc.if_else(pc.is_in(strings, COMMON_MARKS), None, strings))


def _floats(strings: Strings) -> Any:
    try:
        strings[:64].cast(pa.float64())  # a failing cast is slow, so try a few first
        return strings.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
