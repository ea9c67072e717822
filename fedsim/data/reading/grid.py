"""From a grid of text to columns of cells."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.reading.heading import COMMENT, Heading, Line, Record, filled, sample_size
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import Header, match_columns
from fedsim.data.reading.rows import Batch, RowFilter, check_for_totals, check_for_units
from fedsim.data.reading.sheet import Sheet
from fedsim.dp.cells.columns import Origin, Part
from fedsim.dp.cells.spellings import Spellings, Strings, matches
from fedsim.dp.cells.words import Cells, Words
from fedsim.errors import InputError

CELLS_A_BATCH = 500_000
COMMON_MARKS = pa.array(("", "?", "NA", "N/A", "NULL", "null", "n/a", ".", "-"))


def batches_of(
    lines: Iterable[Line], heading: Heading, hints: Hints, label: str
) -> Iterator[Batch]:
    """The lines below the header, less those that the user has said to skip."""
    lines = (line for line in lines if line[0] >= heading.first_line)
    deque(islice((line for line in lines if filled(line[1])), hints.skip_rows or 0), maxlen=0)
    if hints.skip_footer:
        lines = _without_last(lines, hints.skip_footer)
    records = _of_one_width(lines, len(heading.names), label)
    while batch := list(islice(records, max(250, CELLS_A_BATCH // len(heading.names)))):
        yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]


def _without_last(lines: Iterable[Line], count: int) -> Iterator[Line]:
    held: deque[list[Line]] = deque()  # each line that is not empty, with the empty ones after it
    for line in lines:
        if any(map(str.strip, line[1])):
            held.append([line])
            yield from held.popleft() if len(held) > count else ()
        elif held:
            held[-1].append(line)


def _of_one_width(lines: Iterable[Line], width: int, label: str) -> Iterator[Record]:
    """Stops at a ragged row. A line of one cell may follow the table, and a comment any row."""
    lone: Line | None = None
    for line, record in lines:
        if len(record) != width:
            if not (places := filled(record)):
                continue
            is_comment = COMMENT.match(record[0])
            if is_comment or (len(record) == 1 and sum(map(str.isalpha, record[0])) > 2):
                lone = lone if is_comment else lone or (line, record)
                yield ["#", *[""] * (width - 1)]  # for the row filter to count and drop
                continue
            if len(record) > width > places[-1]:
                record = record[:width]
        if len(record) != width or (lone and filled(record)):
            line, record = lone or (line, record)
            raise InputError(
                f"{label}, line {line}: {len(record)} value{'s' * (len(record) > 1)}, where the "
                f"table has {width} columns. Correct the line, and put quotes round any value that "
                "holds the separator. Skip a footer with --skip-footer (data.skip_footer)."
            )
        yield record


def read_grid(
    heading: Heading,
    batches: Callable[[], Iterable[Batch]],
    usual_decimal: Callable[[Sequence[Record]], str | None],
    hints: Hints,
    label: str,
) -> Sheet:
    """Collects the wanted columns. `usual_decimal` finds the mark that the first rows favour."""
    names = heading.names
    header = Header(filter(None, names))
    rows = RowFilter(heading, hints, label)
    sample, data = _peek(rows(_with_unnamed_empty(batches(), heading, label)), len(names))
    if not sample:
        return Sheet(header, {}, 0)
    check_for_units(sample, hints, label)
    decimal = hints.decimal or usual_decimal(sample)
    origin = Origin(label, decimal, hints.decimal, hints.day_first)

    wanted = hints.wanted(header)
    places = [place for place, name in enumerate(names) if name in wanted or not place]
    # A column with a part to play, such as a target of 0 and 1, is often asked for as text.
    named = match_columns((n for n in hints.expected if not hints.declaration(n)), header)
    text = {
        place
        for place in places
        if hints.is_text(names[place])
        or (names[place] in named and len({row[place] for row in sample}) <= 20)
    }
    cells = _collect(data, places, text, decimal)
    if late := [place for place in places if place not in cells]:
        cells |= _collect(RowFilter(heading, hints, label)(batches()), late, set(late), decimal)
    Spellings.pool([each.distinct for each in cells.values() if isinstance(each, Words)])
    parts = {names[place]: Part(cells[place], origin) for place in places}
    check_for_totals(list(parts.values()), rows.lines_after, hints, label)

    notes = list(heading.notes)
    if rows.dropped:
        notes.append(f"{label}: {rows.dropped:,} empty rows, remarks or headers were skipped.")
    if rows.kept_empty:
        notes.append(f"{label}: {rows.kept_empty:,} empty rows were kept, so that results line up.")
    if not names[0] and any(row[0].strip() for row in sample):
        notes.append(f"{label}: the first column has no name, and was left out as row labels.")
    columns = {name: part for name, part in parts.items() if name in wanted}
    return Sheet(header, columns, rows.kept, notes)


def _peek(batches: Iterator[Batch], width: int) -> tuple[list[Record], Iterator[Batch]]:
    """The first rows, and then all the batches."""
    sample: list[Record] = []
    seen: list[Batch] = []
    while (lacking := sample_size(width) - len(sample)) and (batch := next(batches, None)):
        sample += zip(*(column[:lacking].to_pylist() for column in batch), strict=True)
        seen.append(batch)
    return sample, chain(seen, batches)


def _with_unnamed_empty(batches: Iterable[Batch], heading: Heading, label: str) -> Iterator[Batch]:
    """A column with no name is left out whatever it holds, so only row labels may be in one."""
    unnamed = [place for place, name in enumerate(heading.names) if place and not name]
    for batch in batches:
        for place in unnamed:
            if (used := matches(batch[place], r"[^\pZ\s]")).any():
                raise InputError(
                    f"{label}: column {place + 1} has no name in the header, but holds "
                    f"{batch[place][used.argmax()].as_py()[:40]!r}. Name it, or remove it. If the "
                    "file has no header, pass --no-header (data.header = false)."
                )
        yield batch


def _collect(
    batches: Iterable[Batch], places: Sequence[int], text: Collection[int], decimal: str | None
) -> dict[int, Cells]:
    """Keeps plain numbers as floats from the start, which is smaller and faster than as text.

    A column in which text turns up after the first batch is left out, to be read again.
    """
    words: dict[int, list[Any]] = {place: [] for place in text}
    numbers = {place: pa.BufferOutputStream() for place in places if place not in words}
    marked: set[int] = set()
    for batch in batches:
        for place in places:
            strings = batch[place]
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
    return pc.if_else(pc.is_in(strings, COMMON_MARKS), None, strings)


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
