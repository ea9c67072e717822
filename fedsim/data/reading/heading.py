"""Finding a table's header. The rows below it can stop the reading, but not move the header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, dropwhile, islice

import numpy as np
from numpy.typing import NDArray

from fedsim.data.reading.delimited import COMMENT, Record, TextSource, filled, usual_width
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import match_columns, name_key, numbered_names, tidy_name
from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT
from fedsim.dp.cells.spellings import spellings_of
from fedsim.errors import InputError

MAX_COLUMNS = 50_000
MOST_TITLES = 30
MOST_WIDE_TITLES = 4
TITLE_REMEDY = "remove it, or pass --header, --names and a --skip-rows that takes in the header."


@dataclass(frozen=True)
class HeaderRow:
    names: Sequence[str]  # empty for a column that the header leaves unnamed
    first_line: int  # the first that may hold data
    record: Record = ()  # the header as it is written, less padding
    notes: tuple[str, ...] = ()


def sample_size(width: int) -> int:
    return max(20, min(200, 200_000 // width))


def find_heading(text: TextSource, hints: Hints) -> HeaderRow:
    """Skips comments and titles, and stops if the first row could be either header or data."""
    label, lines = text.label, text.records(text.lines(), rough=True)
    used = dropwhile(lambda line: _is_comment(line.cells), (n for n in lines if filled(n.cells)))
    if not (sample := list(islice(used, MOST_TITLES))):
        raise InputError(f"{label} is empty. Give it rows, or leave it out.")
    sample += islice(used, max(0, sample_size(len(sample[-1].cells)) - MOST_TITLES))
    records = [line.cells for line in sample]
    if (width := usual_width([len(record) for record in records])) > MAX_COLUMNS:
        raise InputError(f"{label} has {width:,} columns; at most {MAX_COLUMNS:,} can be read.")
    top = _top_row(records, width)
    top += _wide_titles(records[top:], width, hints)
    indent = [""] * _has_row_numbers(records[top:], width)
    record = [cell.strip() for cell in [*indent, *records[top], *[""] * width][:width]]
    cells = ["" if re.match(r"Unnamed: \d", cell) else tidy_name(cell) for cell in record]
    cells[0] = cells[0].removeprefix("# ") if COMMENT.match(cells[0]) else cells[0]
    names = hints.names_under(cells)
    if names and len(names) != width:
        raise InputError(f"--names (data.names) has {len(names)} columns, but {label} has {width}.")
    if _is_declared_headless(cells, names, hints, label):
        # Any line of the table's width may be a row, however empty, so none is a title.
        lines = text.records(text.lines(), rough=True)
        start = next(line.number for line in lines if len(line.cells) == width)
        return HeaderRow(names or numbered_names(width), start)
    own, *others = ([tidy_name(row[0]), *row[1:]] for row in records[top:])
    below = [row for row in others if len(row) >= width and row != own]
    if hints.header is None and (doubt := _doubt(cells, below, hints)):
        raise InputError(
            f"{label}, line {sample[top].number}, may be a row of data and not a header: {doubt}. "
            "If it has no header, pass --no-header (data.header = false) or name its columns with "
            "--names (data.names). If that line is the header, pass --header (data.header = true). "
            f"If it is a title, {TITLE_REMEDY}"
        )
    notes = (f"{label}: what stands above line {sample[top].number} was skipped.",) if top else ()
    return HeaderRow(names or cells, sample[top].end, record, notes)


def _is_comment(record: Record) -> bool:
    """All but "# a,b,c", as NumPy writes a header."""
    is_header = len(record) > 1 and all(re.match(r"[^\s#]", c.removeprefix("# ")) for c in record)
    return COMMENT.match(record[0]) is not None and not is_header


def _top_row(records: Sequence[Record], width: int) -> int:
    """The first record that is no title: one that fills over half of the columns in use."""
    fills = np.zeros((len(records) + 1, width), np.int32)
    for row, record in zip(fills, records, strict=False):
        row[filled(record[:width])] = 1
    # A column counts once two lines fill it, and content under no name stops the reading. So no
    # one row can turn a header into a title.
    in_use = (np.cumsum(fills[::-1], axis=0)[::-1] > 1).sum(axis=1)
    for place, record in enumerate(records[:MOST_TITLES]):
        places = filled(record)
        is_prose = len(record) < width and re.search(r"\n\s|\n[\d/.: -]+$", "\n".join(record))
        fits = len(record) >= width - 1 and places[-1] < width and not is_prose
        if fits and (2 * len(places) > in_use[place + 1] or (width, places) == (2, [1])):
            return place
    return 0


def _wide_titles(records: Sequence[Record], width: int, hints: Hints) -> int:
    """How many lines as wide as the table stand above the one that has the expected names.

    None may be like a row. As the first has no such name, the alternative is a stop.
    """
    expected = {name for name in hints.expected if not name.isdigit()}
    if not expected or hints.names or hints.header is False:
        return 0
    for place, record in enumerate(records[: MOST_WIDE_TITLES + 1]):
        if named := match_columns(expected, list(map(tidy_name, record))):
            if not place or len(named) < len(expected):
                break
            below = [row for row in records[place:] if len(row) >= width and row != record]
            looks = (compare(line[:width], below) for line in records[: place + 1])
            return place * all(
                not recurring and (heads or not np.isin(kinds, (NUMBER, DATE)).any())
                for kinds, heads, recurring in looks
            )
    return 0


def _has_row_numbers(records: Sequence[Record], width: int) -> bool:
    """Whether the header is short by a first column of row numbers, as R writes them.

    The last column of rows that only end in a separator is empty. One value in it is a stop.
    """
    rows = [row for row in records[1:] if len(row) == width]
    numbers = {row[0] for row in rows if row[0].strip().isdigit()}
    is_full = sum(bool(row[-1].strip()) for row in rows) > 1
    return len(records[0]) == width - 1 and len(numbers) == len(rows) and is_full


def _is_declared_headless(top: Record, names: Record | None, hints: Hints, label: str) -> bool:
    if hints.header is not None:
        return not hints.header
    if not names:
        return bool(hints.numbered) and not match_columns(hints.numbered, top)
    ours, theirs = list(map(name_key, names)), list(map(name_key, top))
    if ours != theirs and 2 * len(set(ours) & set(theirs)) > len(ours):
        raise InputError(
            f"{label} has a header of its own, which differs from --names (data.names). Leave the "
            "names out, or pass --header (data.header = true) to have them replace it."
        )
    return ours != theirs


def compare(top: Record, below: Sequence[Record]) -> tuple[NDArray[np.int8], list[str], set[str]]:
    """The kinds of `top`'s cells, its words that stand above numbers or dates, and its cells that
    recur in their column."""
    cells = [cell for record in (top, *below) for cell in record[: len(top)]]
    kinds = spellings_of(cells).kinds.reshape(-1, len(top))
    quantities = np.isin(kinds[1:], (NUMBER, DATE)).sum(axis=0)
    heads = (kinds[0] == TEXT) & (quantities > 0.8 * (kinds[1:] != MISSING).sum(axis=0))
    columns = zip(top, *below, strict=False)
    recurring = {c for c, *rest in columns if c.strip() and c.strip() in map(str.strip, rest)}
    return kinds[0], list(compress(top, heads)), recurring


def _doubt(top: Record, below: Sequence[Record], hints: Hints) -> str | None:
    """Why `top` may be a row like those below it."""
    kinds, heads, recurring = compare(top, below)
    expected = match_columns((name for name in hints.expected if not name.isdigit()), top)
    if (quantities := np.isin(kinds, (NUMBER, DATE))).any():
        counts_up = len(top) > 2 and top == list(map(str, range(len(top))))
        vouched = expected - recurring or (counts_up and not recurring)
        return None if vouched else f"it holds {top[int(quantities.argmax())][:40]!r}"
    if not (kinds == TEXT).any():
        return "it names nothing"
    # A column "smoker" may well hold "smoker", which is no sign where many words head numbers.
    if len(recurring - expected) > (len(heads) > 3) or recurring == set(filter(None, top)):
        return f"{min(recurring)[:40]!r} is also a value in its column"
    return None
