"""Delimited text as records. Workbooks become such text too."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from fedsim.data.reading.hints import Hints
from fedsim.errors import InputError

SEPARATORS = "\t;|,"  # the rarer inside a cell, the earlier
COMMENT = re.compile(r'"?sep=.?"?$|#[#!]|#\s(?!of\b)|#$|//\s|```\w*$|\x1a')
MAX_CELL_CHARACTERS = 16 << 20

Record = Sequence[str]


class TextRecord(NamedTuple):
    """A record, the line on which it starts, and the line after its end."""

    cells: Record
    number: int
    end: int


@dataclass(frozen=True)
class TextSource:
    """A source of lines that can be read more than once."""

    lines: Callable[[], Iterator[str]]
    separator: str
    label: str

    def records(self, lines: Iterable[str], first: int = 1, *, rough: bool) -> Iterator[TextRecord]:
        """A `rough` look, for titles, keeps leading spaces and forgives quotes."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        if (separator := self.separator) == " ":
            lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
        elif rough:
            lines = (line.replace(f'{separator} "', f'{separator}"') for line in lines)
        trim, number = separator == " " or not rough, first
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=trim, strict=not rough)
        try:
            for cells in reader:
                yield TextRecord(cells, number, number := first + reader.line_num)
        except csv.Error as error:
            raise InputError(
                f"{self.label}, line {number}: a quoted value is not closed properly ({error}). "
                'Close it, and write a quote inside it as "".'
            ) from None


def filled(record: Record) -> list[int]:
    return [place for place, cell in enumerate(record) if cell.strip()]


def usual_width(widths: Sequence[int]) -> int:
    """The commonest. Lines of one cell are titles or footers, unless they fill the lower half."""
    is_list = widths[len(widths) // 2 :].count(1) > max(1, len(widths) // 4)
    counts = Counter(width for width in widths if width > 1 or is_list)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def separator_of(lines: Callable[[], Iterator[str]], hints: Hints, label: str) -> str:
    """The one that splits the most lines alike. If one row could tip the choice, reading stops."""
    head = list(islice((line for line in lines() if line.strip() and not COMMENT.match(line)), 60))

    def agreeing(separator: str) -> list[int]:
        records = TextSource(lines, separator, label).records(head, rough=True)
        widths = {line.number: len(line.cells) for line in records}
        width = usual_width(list(widths.values()))
        return [number for number, each in widths.items() if each == width > 1]

    found = {
        separator: agreeing(separator) for separator in SEPARATORS if separator in "".join(head)
    }
    best = max(found, key=lambda separator: len(found[separator]), default=",")
    if not (ours := found.pop(best, None)):
        return " " if len(agreeing(" ")) >= 0.9 * len(head) > 0 else ","
    has_header = not (hints.names or hints.numbered) if hints.header is None else hints.header
    for rival, theirs in found.items():
        if len(theirs) < max(1, len(ours) - 1) or (has_header and theirs[0] > ours[0]):
            continue
        # A comma between digits, or before a space, is at home inside a cell.
        parting = sum(bool(re.search(r"\D,\S|,[^\d\s]", line)) for line in head)
        if rival != "," or 2 * parting > len(head):
            raise InputError(
                f"{label} could be separated by {best!r} or by {rival!r}. Say which with "
                "--separator (data.separator)."
            )
    return best
