"""Finding a table's header among the first lines of a file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import UNNAMED, match_column, name_key, tidy_name
from fedsim.dp.cells import spellings
from fedsim.errors import InputError

Record = Sequence[str]

SAMPLE_RECORDS = 200
MAX_COLUMNS = 20_000


@dataclass(frozen=True)
class Heading:
    names: list[str]
    first_row: int  # the index of the first record of data
    unnamed: frozenset[int] = frozenset()
    notes: tuple[str, ...] = ()


def find_heading(sample: Sequence[Record], hints: Hints, *, label: str) -> Heading:
    """Skips titles, blank lines and a row of units, and tells a header from a row of data."""
    filled = {i: sum(bool(cell.strip()) for cell in record) for i, record in enumerate(sample)}
    used = [index for index, count in filled.items() if count]
    if not used:
        raise InputError(f"{label} is empty. Give it rows, or leave it out.")
    width = commonest(len(sample[index]) for index in used)
    if width > MAX_COLUMNS:
        raise InputError(f"{label} has {width:,} columns; at most {MAX_COLUMNS:,} can be read.")
    typical = commonest(filled[index] for index in used)
    candidates = [i for i in used if filled[i] >= min(typical, max(2, typical * 0.6))]
    marked = _first_marked(sample, candidates, [*hints.expected, *(hints.names or ())])
    wide = [index for index in candidates if len(sample[index]) >= width - 1]
    top = (wide or candidates)[0] if marked is None else marked
    rows = [index for index in used if index > top and len(sample[index]) == width]
    below = [sample[index] for index in rows]
    has_header = marked is not None or _is_header(sample[top], below)
    if not has_header:
        top = next(index for index in used if len(sample[index]) == width or index == top)
    notes = [f"{label}: what stands above row {top + 1} was skipped."] if top > used[0] else []
    first_row = top + has_header
    if has_header and rows[:1] == [first_row] and _is_units(below):
        notes.append(f"{label}: the row below the header was taken for units, and skipped.")
        first_row += 1

    if hints.names and marked is None:
        if len(hints.names) != width:
            raise InputError(f"data.names has {len(hints.names)} columns, but {label} has {width}.")
        given = list(hints.names)
    elif has_header:
        given = _padded(sample[top], width, below)
    else:
        given = [f"{UNNAMED}{place}" for place in range(1, width + 1)]
        notes.append(f"{label} has no header; its columns are {given[0]} to {given[-1]}.")
    names = [name or f"{UNNAMED}{place}" for place, name in enumerate(given, 1)]
    unnamed = frozenset(place for place, name in enumerate(given) if not name)
    return Heading(_distinct(names, hints, label), first_row, unnamed, tuple(notes))


def commonest(values: Iterable[int]) -> int:
    """The largest of the most frequent values."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _first_marked(
    sample: Sequence[Record], candidates: Sequence[int], expected: Sequence[str]
) -> int | None:
    """The first of the top rows with the most expected names, if any has one."""
    keys = {name_key(name) for name in expected if not name.isdigit()}
    hits = {i: len(keys & set(map(name_key, sample[i]))) for i in candidates[:20] if keys}
    best = max(hits, key=hits.__getitem__, default=None)
    if best is None or not hits[best]:
        return None
    # A target called "y" is also a value in many a row.
    recurs = sum(count == hits[best] for count in hits.values()) > max(2, len(hits) // 4)
    return None if recurs else best


def _is_header(top: Record, below: Sequence[Record]) -> bool:
    if not below or len(top) != len(below[0]) or list(top) == list(map(str, range(len(top)))):
        return True
    words, numbers = _words_above_numbers([top, *below])
    if words or numbers:
        return bool(words)
    recurring = [any(row[place] == cell for row in below) for place, cell in enumerate(top)]
    return sum(recurring) < len(top) / 2


def _is_units(records: Sequence[Record]) -> bool:
    words, numbers = _words_above_numbers(records)
    return words >= 2 and not numbers


def _words_above_numbers(records: Sequence[Record]) -> tuple[int, int]:
    """Of the columns of numbers or dates, how many have a word on top, and how many a number."""
    cells = spellings.tidy(pa.array([cell for record in records for cell in record], pa.string()))
    shape = (len(records), len(records[0]))
    quantity: NDArray[np.bool_] = spellings.are_quantities(cells).reshape(shape)
    present = ~spellings.among(cells, spellings.NO_QUANTITY).reshape(shape)
    numeric = quantity[1:].sum(axis=0) > 0.8 * present[1:].sum(axis=0)
    return int((numeric & present[0] & ~quantity[0]).sum()), int((numeric & quantity[0]).sum())


def _padded(header: Record, width: int, below: Sequence[Record]) -> list[str]:
    """A name, or nothing, for each column of the rows."""
    given = [tidy_name(cell) for cell in header]
    has_row_names = len({row[0] for row in below}) == len(below) > 1
    if (
        len(given) == width - 1
        and has_row_names
        and sum(bool(row[-1].strip()) for row in below) > 1
    ):
        given.insert(0, "")  # R leaves its row names without a heading
    while len(given) > width and not given[-1]:
        given.pop()
    if not any(cell.strip() for row in below for cell in row[len(given) :]):
        given += [""] * (width - len(given))
    return ["" if name.startswith("Unnamed: ") else name for name in given]


def _distinct(names: Sequence[str], hints: Hints, label: str) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        if seen[name] > 1 and match_column(name, hints.expected):
            raise InputError(f"{label} has two columns named {name!r}. Rename or remove one.")
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result
