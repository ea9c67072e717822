"""Delimited text. Arrow reads a regular file fast; the csv module reads any, and counts lines."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.csv

from fedsim.data.reading.grid import batches_of, read_grid
from fedsim.data.reading.heading import COMMENT, Heading, Line, Record, commonest, find_heading
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.rows import Batch
from fedsim.data.reading.sheet import Sheet
from fedsim.dp.cells.spellings import decimal_mark, matches
from fedsim.errors import InputError

SEPARATORS = "\t;|,"  # the rarer inside a cell, the earlier
BLOCK_BYTES = 2 << 20
BLOCK_BYTES_A_COLUMN = 4 << 10
MAX_CELL_CHARACTERS = 16 << 20


def read_delimited(text: bytes, hints: Hints, label: str) -> Sheet:
    """Reads `text`, which is UTF-8."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    separator = hints.separator or _separator_of(text, hints, label)
    heading = find_heading(_records(_lines(text), separator, label, rough=True), hints, label=label)
    read = partial(
        read_grid, heading, usual_decimal=partial(_decimal_of, separator), hints=hints, label=label
    )
    if separator.isascii() and separator != " " and not (hints.skip_rows or hints.skip_footer):
        with suppress(pa.ArrowInvalid):
            return read(partial(_arrow_batches, text, separator, heading))

    def body() -> Iterator[Line]:  # a title need not keep the rules of quoting
        return _records(_lines(text), separator, label, skip=heading.first_line - 1)

    return read(lambda: batches_of(body(), heading, hints, label))


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _records(
    lines: Iterable[str], separator: str, label: str, *, skip: int = 0, rough: bool = False
) -> Iterator[Line]:
    """Each record after `skip` lines. A `rough` look keeps leading spaces and forgives quotes."""
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    elif rough:
        lines = (line.replace(f'{separator} "', f'{separator}"') for line in lines)
    reader = csv.reader(
        islice(lines, skip, None),
        delimiter=separator,
        skipinitialspace=separator == " " or not rough,
        strict=not rough,
    )
    line = skip + 1
    try:
        for record in reader:
            yield line, record
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{label}, line {line}: a quoted value is not closed properly ({error}). "
            'Close it, and write a quote inside it as "".'
        ) from None


def _separator_of(text: bytes, hints: Hints, label: str) -> str:
    """The one that splits the most lines alike. If one row could tip the choice, reading stops."""
    if stated := re.match(rb'"?sep=([ -~\t])"?\s*?[\r\n]', text):
        return stated[1].decode()
    used = (line for line in _lines(text) if line.strip() and not COMMENT.match(line))
    head = list(islice(used, 20))
    head += islice(used, 180 if sum(map(len, head)) < 100_000 else 0)

    def agreeing(separator: str) -> list[int]:
        widths = {line: len(cells) for line, cells in _records(head, separator, label, rough=True)}
        width = commonest(widths.values())
        if width == 1 and list(widths.values())[len(widths) // 2 :].count(1) < 2:
            width = commonest(each for each in widths.values() if each > 1)  # under many titles
        return [line for line, each in widths.items() if each == width > 1]

    lines = {separator: agreeing(separator) for separator in SEPARATORS}
    best = max(lines, key=lambda separator: len(lines[separator]))
    if not lines[best]:
        return " " if len(agreeing(" ")) >= 0.9 * len(head) > 0 else ","
    has_header = not (hints.names or hints.numbered) if hints.header is None else hints.header
    for rival in SEPARATORS.replace(best, ""):
        close = len(lines[rival]) >= max(1, len(lines[best]) - 1)
        if not close or (has_header and lines[rival][0] > lines[best][0]):
            continue
        # A comma between digits, or before a space, is at home inside a cell.
        parts = re.compile(rf"\D\{rival}\S|\{rival}[^\d\s]").search
        is_rarer = SEPARATORS.index(rival) < SEPARATORS.index(best)
        if is_rarer or 2 * sum(bool(parts(line)) for line in head) > len(head):
            raise InputError(
                f"{label} could be separated by {best!r} or by {rival!r}. Say which with "
                "--separator (data.separator)."
            )
    return best


def _decimal_of(separator: str, records: Sequence[Record]) -> str | None:
    if separator == ";":  # which spreadsheets write where the decimal mark is a comma
        return decimal_mark(records, usual=",", presumed=False)
    mark = decimal_mark(records, usual=".", presumed=True)
    if mark != "." or separator == ",":
        return mark
    return mark if any(re.search(r"\d\.\d", " ".join(record)) for record in records) else None


def _arrow_batches(text: bytes, separator: str, heading: Heading) -> Iterator[Batch]:
    """Raises ArrowInvalid for any file that the csv module might read in another way."""
    names = [str(place) for place in range(len(heading.names))]
    has_quotes = b'"' in text
    with pyarrow.csv.open_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=heading.first_line - 1,
            block_size=max(BLOCK_BYTES, BLOCK_BYTES_A_COLUMN * len(names)),
            use_threads=False,
        ),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    ) as reader:
        for batch in reader:
            columns = batch.columns
            # Arrow lets an open quote swallow lines, and overlooks one that follows a space.
            if has_quotes and any(map(_is_oddly_quoted, columns)):
                raise pa.ArrowInvalid
            yield columns


def _is_oddly_quoted(cells: pa.Array) -> bool:
    content = bytes(cells.buffers()[2] or b"")
    if b"\n" in content or b"\r" in content:
        return True
    return b' "' in content and bool(matches(cells, '^ +"').any())
