"""The rows below a header. A line is skipped only if its own cells prove it nobody's row."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsim.data.reading.delimited import COMMENT, Record, TextRecord, TextSource, filled
from fedsim.data.reading.heading import HeaderRow
from fedsim.data.reading.hints import Hints
from fedsim.dp.cells.spellings import Strings
from fedsim.errors import InputError

CELLS_A_BATCH = 300_000
FOOTER_KEPT = "If it is data, pass --skip-footer 0 (data.skip_footer = 0)."
_REMARK = re.compile(r"(?i)[#*†©]+\s|\*+[^\W\d]|\(\d+ rows?\b|(sources?|notes?|quelle)\s?:")


class Body:
    """One pass over the rows."""

    def __init__(self, text: TextSource, heading: HeaderRow, hints: Hints) -> None:
        self.kept = self.dropped = self.kept_empty = 0
        self.lines_after = 0  # the last row so far, empty ones aside
        self._text, self._heading, self._hints = text, heading, hints
        self._width, self._to_skip = len(heading.names), hints.skip_rows or 0
        self._footer: TextRecord | None = None
        end = None
        if hints.skip_footer:
            blank = text.separator + ' "\t\r\n'
            used = (place for place, line in enumerate(text.lines()) if line.strip(blank))
            end = deque(used, hints.skip_footer)[0]
        self._next = heading.first_line
        self._lines = islice(text.lines(), self._next - 1, end)

    def batches(self) -> Iterator[Sequence[Strings]]:
        """The rows, some at a time, as an array for each column."""
        while block := list(islice(self._lines, max(1000, CELLS_A_BATCH // self._width))):
            if columns := self._split_plainly(block):
                self._next, self.lines_after = self._next + len(block), 0
                self.kept += len(block)
                yield columns
            elif rows := list(self.rows(block)):
                yield [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]

    def rows(self, block: Sequence[str] = ()) -> Iterator[Record]:
        """The rows that start in `block`, or else all that are left."""
        end = self._next + len(block)
        for line in self._text.records(chain(block, self._lines), self._next, rough=False):
            self._next = line.end
            if self._is_row(line):
                self.kept += 1
                yield [*line.cells, *[""] * self._width][: self._width]
            if block and line.end >= end:
                return

    def _is_row(self, line: TextRecord) -> bool:
        cells, width, places = line.cells, self._width, filled(line.cells)
        if not places:
            is_kept = self._hints.keep_empty_rows and len(cells) == width and not self._to_skip
            self.kept_empty += is_kept
            self.dropped += not is_kept and len(cells) == width
            return is_kept
        is_lone, first, header = places == [0] and width > 1, cells[0].strip(), self._heading.record
        is_comment = COMMENT.match(first) and (is_lone or len(cells) != width)
        # Files that were joined may each begin with a byte order mark.
        is_header = width > 1 and [first.strip('\ufeff"'), *map(str.strip, cells[1:])] == header
        if self._to_skip or is_comment or is_header:
            self._to_skip -= bool(self._to_skip)
        elif is_lone and self._is_remark(first, is_padded=len(cells) > 1):
            self._footer = self._footer or line
        elif self._footer or not len(cells) >= width > places[-1]:
            raise self._misfit(self._footer or line)
        else:
            self.lines_after = 0
            return True
        self.dropped += 1
        self.lines_after += 1
        return False

    def _is_remark(self, cell: str, *, is_padded: bool) -> bool:
        if not is_padded:
            return sum(map(str.isalpha, cell)) > 2
        is_sentence = self._width > 2 and (len(cell.split()) > 2 or ": " in cell)
        return self._hints.skip_footer != 0 and (is_sentence or bool(_REMARK.match(cell)))

    def _misfit(self, line: TextRecord) -> InputError:
        """For a ragged row, or a remark above further rows, which may be a sparse row itself."""
        place, count = f"{self._text.label}, line {line.number}", len(line.cells)
        if count == self._width:
            return InputError(f"{place} looks like a remark. If so, remove it. {FOOTER_KEPT}")
        skip = "a footer with --skip-footer (data.skip_footer)"
        if self.kept == self.kept_empty:
            skip = "a rule or units below the header with --skip-rows (data.skip_rows)"
        return InputError(
            f"{place}: {count} value{'s' * (count > 1)}, where the table has {self._width} "
            "columns. Correct the line, and put quotes round any value that holds the separator. "
            f"Skip {skip}."
        )

    def _split_plainly(self, block: list[str]) -> Sequence[Strings] | None:
        """Arrow's fast reading, if it must agree with `rows`: each line is one ordinary row."""
        separator, names = self._text.separator, list(map(str, range(self._width)))
        # An open quote swallows the line that is added here, and so shows in the count.
        content = "".join([*block, "\n", separator.join(names), "\n"])
        is_odd = '"' in content and ' "' in content  # Arrow overlooks a quote after a space
        if is_odd or self._to_skip or self._footer or separator not in "\t;|,":
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(encoded := content.encode()),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(encoded), column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=separator),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != len(block) + 1:
            return None
        columns, suspects = table.to_batches()[0][:-1].columns, np.ones(len(block), bool)
        for place in range(self._width > 1, self._width):  # such rows are empty, lone or headers
            marks = pa.array(["", *self._heading.record[place : place + 1]])
            suspects &= np.asarray(pc.is_in(pc.utf8_trim_whitespace(columns[place]), marks))
            if not suspects.any():
                return list(columns)
        return None
