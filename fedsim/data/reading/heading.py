"""Finding a table's header. The rows below it can stop the reading, but not move the header."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, tee, zip_longest

import numpy as np
from numpy.typing import NDArray

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import (
    Header,
    match_column,
    match_columns,
    name_key,
    numbered_names,
    tidy_name,
)
from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT
from fedsim.dp.cells.spellings import spellings_of
from fedsim.errors import InputError

Record = Sequence[str]
Line = tuple[int, Record]  # a record, and the number of the line on which it starts

MAX_COLUMNS = 50_000
MOST_TITLES = 30
COMMENT = re.compile(r'"?sep=.?"?$|#[#!]|#\s(?!of\b)|#$|//\s|```\w*$')
HEADER_REMEDY = (
    "If it has no header, pass --no-header (data.header = false) or name its columns with --names "
    "(data.names). If that line is the header, pass --header (data.header = true)."
)


@dataclass(frozen=True)
class Heading:
    names: list[str]  # empty for a column that the header leaves unnamed
    first_line: int  # the first that may hold data
    record: Record = ()  # the header as it is written
    notes: tuple[str, ...] = ()


def sample_size(width: int) -> int:
    return max(20, min(200, 200_000 // width))


def filled(record: Record) -> list[int]:
    return [place for place, cell in enumerate(record) if cell.strip(" \t\r\n\xa0\0\x1a")]


def commonest(values: Iterable[int]) -> int:
    """The largest of the most frequent values."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def kinds_of(records: Sequence[Record], width: int) -> NDArray[np.int8]:
    """The kind of each cell, with short records padded."""
    cells = [cell for record in records for cell in [*record, *[""] * width][:width]]
    return spellings_of(cells).kinds.reshape(len(records), width)


def are_quantities(kinds: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Which columns mostly hold numbers or dates."""
    quantities = np.isin(kinds, (NUMBER, DATE)).sum(axis=0)
    return np.asarray(quantities > 0.8 * (kinds != MISSING).sum(axis=0))


def find_heading(lines: Iterable[Line], hints: Hints, *, label: str) -> Heading:
    """Skips comments and titles, and stops if the first row could be either header or data."""
    lines, every_line = tee(lines)
    comments, sample = _first_lines(lines)
    if not sample:
        raise InputError(f"{label} is empty. Give it rows, or leave it out.")
    widths = [len(record) for _, record in sample]
    width = commonest(each for each in widths if each > 1 or 2 * widths.count(1) > len(widths))
    if width > MAX_COLUMNS:
        raise InputError(f"{label} has {width:,} columns; at most {MAX_COLUMNS:,} can be read.")
    if comments and (names := _commented_header(comments[-1][1], width)):
        sample.insert(0, (comments[-1][0], names))
    if hints.names and len(hints.names) != width:
        raise InputError(
            f"--names (data.names) has {len(hints.names)} columns, but {label} has {width}."
        )
    records = [record for _, record in sample]
    top = _top_row(records, width, hints)
    line, record = sample[top]
    if _is_declared_headless(record, hints, label):
        # Any line of the table's width may be a row, however empty, so none is a title.
        start = next(number for number, each in every_line if len(each) == width)
        return Heading(list(hints.names or numbered_names(width)), start)
    below = [row for row in records[top + 1 :] if len(row) == width and row != record]
    if hints.header is None and (doubt := _doubt(record, below, hints)):
        raise InputError(
            f"{label}, line {line}, may be a row of data and not a header: {doubt}. {HEADER_REMEDY}"
        )
    names = list(hints.names or _padded(record, width, below, label))
    notes = (f"{label}: what stands above line {line} was skipped.",) if top else ()
    first_line = next((number for number, _ in every_line if number > line), line + 1)
    return Heading(_distinct(names, hints, label), first_line, record, notes)


def _first_lines(lines: Iterable[Line]) -> tuple[list[Line], list[Line]]:
    """The comments at the top, and a sample of the lines that follow."""
    comments: list[Line] = []
    used = (line for line in lines if any(map(str.strip, line[1])))
    for line in used:
        if not COMMENT.match(line[1][0]):
            start = [line, *islice(used, MOST_TITLES)]
            more = sample_size(commonest(len(record) for _, record in start))
            return comments, [*start, *islice(used, max(0, more - MOST_TITLES))]
        comments.append(line)
    return comments, []


def _commented_header(record: Record, width: int) -> Record | None:
    """The names in "# a,b,c", as NumPy writes a header."""
    names = [record[0].removeprefix("# "), *record[1:]]
    whole = len(filled(names)) == len(names) == width > 1
    return names if whole and not any(name[0] in " #" for name in names) else None


def _top_row(records: Sequence[Record], width: int, hints: Hints) -> int:
    """The first record that is no title, or the first such that has every expected name."""
    fills = np.zeros((len(records) + 1, width), np.int32)
    for row, record in zip(fills, records, strict=False):
        row[filled(record[:width])] = 1
    # A column counts once two lines fill it, and content under no name stops the reading. So no
    # one row can turn a header into a title.
    used = (np.cumsum(fills[::-1], axis=0)[::-1] > 1).sum(axis=1)
    candidates = [
        place
        for place, record in enumerate(records[:MOST_TITLES])
        if not _is_title(record, width, used[place + 1])
    ] or [0]
    for place in candidates if hints.expected and hints.header is None else ():
        header = Header(map(tidy_name, records[place]))
        if all(match_column(name, header) for name in hints.expected):
            is_data = np.isin(kinds_of([records[place]], width), (NUMBER, DATE)).any()
            return candidates[0] if is_data else place
    return candidates[0]


def _is_title(record: Record, width: int, columns_below: int) -> bool:
    places = filled(record)
    if len(record) < width - 1 or (places or [0])[-1] >= width:
        return True
    if len(record) == width - 1 and any(re.search(r"^\s|^[\d/.: -]+$", c) for c in record[1:]):
        return True  # "Admissions, 2024"
    return 2 * len(places) <= columns_below and (width, places) != (2, [1])


def _is_declared_headless(top: Record, hints: Hints, label: str) -> bool:
    if hints.header is not None:
        return not hints.header
    cells = [tidy_name(cell) for cell in top]
    if not hints.names:
        return bool(hints.numbered) and not match_columns(hints.numbered, cells)
    ours, theirs = (list(map(name_key, names)) for names in (hints.names, cells))
    if ours != theirs and 2 * len(set(ours) & set(theirs)) > len(ours):
        raise InputError(
            f"{label} has a header of its own, which differs from --names (data.names). Leave the "
            "names out, or pass --header (data.header = true) to have them replace it."
        )
    return ours != theirs


def _doubt(top: Record, below: Sequence[Record], hints: Hints) -> str | None:
    """Why `top` may be a row like those below it."""
    cells = [tidy_name(cell) for cell in top]
    kinds = kinds_of([top, *below], len(top))
    recurring = {
        cell
        for cell, column in zip(cells, zip_longest(*below, fillvalue=""), strict=False)
        if cell and cell in map(str.strip, column)
    }
    expected = match_columns((name for name in hints.expected if not name.isdigit()), cells)
    quantities = np.isin(kinds[0], (NUMBER, DATE))
    if quantities.any():
        counts_up = len(cells) > 2 and cells == list(map(str, range(len(cells))))
        vouched = expected - recurring or (counts_up and not recurring)
        return None if vouched else f"it holds {cells[quantities.argmax()][:40]!r}"
    if not (kinds[0] == TEXT).any():
        return "it names nothing"
    # A column "smoker" may well hold "smoker", which is no sign where many words head numbers.
    allowed = (are_quantities(kinds[1:]) & (kinds[0] == TEXT)).sum() > 3
    if len(recurring - expected) > allowed or recurring == set(filter(None, cells)):
        return f"{min(recurring)[:40]!r} is also a value in its column"
    return None


def _padded(header: Record, width: int, below: Sequence[Record], label: str) -> list[str]:
    """A name, or nothing, for each column of the rows."""
    given = ["" if re.match(r"Unnamed: \d", cell) else tidy_name(cell) for cell in header[:width]]
    if len(given) == width - 1 and any(row[-1].strip() for row in below):
        # R gives its row names no heading, and leaves no cell empty.
        if len({row[0] for row in below if row[-1].strip()}) < max(2, len(below)):
            raise InputError(
                f"{label} has {width} values in a row, and {width - 1} names in its header. "
                "Give each column a name."
            )
        given.insert(0, "")
    return given + [""] * (width - len(given))


def _distinct(names: Sequence[str], hints: Hints, label: str) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += bool(name)
        if seen[name] > 1 and match_column(name, hints.expected):
            raise InputError(f"{label} has two columns named {name!r}. Rename or remove one.")
        result.append(name if seen[name] < 2 else f"{name} ({seen[name]})")
    return result
