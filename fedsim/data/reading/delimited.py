"""Delimited text. Arrow reads a regular file fast; the csv module reads any, and counts lines."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsim.data.reading.grid import batches_of, read_grid
from fedsim.data.reading.heading import SAMPLE_RECORDS, Record, commonest, find_heading
from fedsim.data.reading.hints import Hints
from fedsim.dp.cells import spellings
from fedsim.dp.cells.spellings import Strings
from fedsim.dp.cells.words import Sheet, Words
from fedsim.errors import InputError

DELIMITERS = "\t;|,"  # the rarer inside a cell, the earlier
MARKED_ENCODINGS = {
    "utf_32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # first, as one begins like UTF-16's
    "utf_16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
NOT_UTF_8 = re.compile("[\udc80-\udcff]+")  # as the "surrogateescape" handler leaves such bytes
BLOCK_BYTES = 2 << 20
MAX_CELL_CHARACTERS = 16 << 20


@dataclass(frozen=True)
class TextFile:
    """With no `encoding`, bytes are UTF-8 where they can be, and Windows-1252 elsewhere.

    That is settled where they stand, so no row changes how another is read.
    """

    path: Path
    encoding: str | None
    delimiter: str = ","
    notes: set[str] = field(default_factory=set)

    @property
    def errors(self) -> str:
        return "strict" if self.encoding else "surrogateescape"

    def lines(self) -> Iterator[str]:
        stream = pa.input_stream(self.path)
        with io.TextIOWrapper(stream, self.encoding or "utf_8", self.errors, newline="") as text:
            yield self._mended(text.readline().removeprefix("\ufeff"))
            yield from map(self._mended, text)

    def strings(self, cells: pa.Array) -> Strings:
        """The text of cells that Arrow has read as bytes."""
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid:
            coded = cells.dictionary_encode()
            texts = (cell.decode(errors=self.errors) for cell in coded.dictionary.to_pylist())
            return pa.array(map(self._mended, texts), pa.string()).take(coded.indices)

    def _mended(self, text: str) -> str:
        if text.isascii() or not NOT_UTF_8.search(text):
            return text
        self.notes.add(
            f"{self.path}: what is not UTF-8 was read as Windows-1252. If the file has another "
            "encoding, set data.encoding."
        )
        return NOT_UTF_8.sub(lambda odd: odd[0].encode(errors=self.errors).decode("cp1252"), text)

    def records(self, lines: Iterable[str], *, strict: bool) -> Iterator[tuple[int, Record]]:
        """Each record with the number of its first line."""
        if self.delimiter == " ":
            lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for record in reader:
                yield line, record
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: a quoted value is not closed properly ({error}). "
                'Close it, and write a quote inside it as "".'
            ) from None


def read_delimited(path: Path, hints: Hints) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    file = TextFile(path, hints.encoding or _marked_encoding(path))
    try:
        sheet = _read(file, hints)
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} cannot be read as {file.encoding} text. Save it as UTF-8, or name its "
            "encoding in data.encoding."
            if file.encoding
            else f"{path} is not a table that fedsim can read. Give delimited text, a workbook or "
            "Parquet. For text in neither Unicode nor Windows-1252, set data.encoding."
        ) from None
    sheet.notes.extend(file.notes)
    return sheet


def _marked_encoding(path: Path) -> str | None:
    with pa.input_stream(path) as stream:
        start = stream.read(4)
    return next((name for name, marks in MARKED_ENCODINGS.items() if start.startswith(marks)), None)


def _read(file: TextFile, hints: Hints) -> Sheet:
    label = str(file.path)
    head = list(islice(file.lines(), SAMPLE_RECORDS))
    file = replace(file, delimiter=_delimiter_of(file, head))
    numbered = list(islice(file.records(file.lines(), strict=False), SAMPLE_RECORDS))
    sample = _without_remarks([record for _, record in numbered])
    heading = find_heading(sample, hints, label=label)
    body = numbered[heading.first_row :]
    if not body:
        return Sheet(heading.names, {}, 0)
    decimal = hints.decimal or _decimal_of([record for _, record in body], file.delimiter)
    read = partial(read_grid, heading, hints=hints, decimal=decimal, label=label)
    first_line, width = body[0][0], len(heading.names)

    if file.delimiter != " " and not any(f'{file.delimiter} "' in line for line in head):
        with suppress(pa.ArrowInvalid):
            sheet = read(partial(_arrow_batches, file, first_line, width))
            if not any(map(_spans_lines, sheet.columns.values())):
                return sheet
    return read(lambda positions: batches_of(_checked_records(file, first_line, width), positions))


def _decimal_of(records: Sequence[Record], delimiter: str) -> str | None:
    if delimiter == ";":  # which spreadsheets write where the decimal mark is a comma
        return spellings.decimal_mark(records, usual=",", presumed=False)
    mark = spellings.decimal_mark(records, usual=".", presumed=True)
    has_points = any(re.search(r"\d\.\d", cell) for record in records for cell in record)
    return None if mark == "." and delimiter != "," and not has_points else mark


def _delimiter_of(file: TextFile, head: Sequence[str]) -> str:
    """The one that splits the most lines into the same number of cells."""
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', head[0]):
        return stated[1]

    def agreement(delimiter: str) -> int:
        trial = replace(file, delimiter=delimiter)
        widths = [len(record) for _, record in trial.records(head, strict=False) if record]
        width = commonest(widths or [0])
        return widths.count(width) if width > 1 else 0

    best = max(DELIMITERS, key=agreement)
    lines = sum(bool(line.strip()) for line in head)
    return best if agreement(best) or agreement(" ") < 0.9 * lines else " "


def _without_remarks(records: Sequence[Record]) -> list[Record]:
    """Blanks the comments, and Excel's "sep=;", at the top of a file."""
    kept = list(records)
    for index, (record, below) in enumerate(pairwise(records)):
        if record and not re.match(r"sep=.?$|# (?!of\b)", record[0]):
            break
        above_numbers = any(re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", cell) for cell in below)
        is_header = len(record) == len(below) and above_numbers  # as NumPy writes one
        kept[index] = [record[0].removeprefix("# "), *record[1:]] if is_header else ()
    return kept


def _spans_lines(cells: object) -> bool:
    """Arrow lets a quote that is never closed swallow the lines after it."""
    return isinstance(cells, Words) and any(
        pc.any(pc.match_substring(cells.distinct, end)).as_py() for end in "\r\n"
    )


def _arrow_batches(
    file: TextFile, first_line: int, width: int, positions: Sequence[int]
) -> Iterator[Sequence[Strings]]:
    names = [str(place) for place in range(width)]
    wanted = [names[place] for place in positions]
    with pyarrow.csv.open_csv(
        file.path,
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=first_line - 1,
            encoding=file.encoding or "utf_8",
            block_size=BLOCK_BYTES,
            use_threads=False,
        ),
        pyarrow.csv.ParseOptions(delimiter=file.delimiter),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.binary()), include_columns=wanted
        ),
    ) as reader:
        for batch in reader:
            yield [file.strings(column) for column in batch.columns]


def _checked_records(file: TextFile, first_line: int, width: int) -> Iterator[Record]:
    """The records of the table's width. Lone lines of text may follow the table."""
    lone: tuple[int, Record] | None = None
    for line, record in file.records(file.lines(), strict=True):
        is_blank = not any(cell.strip() for cell in record) and len(record) != width
        if line < first_line or is_blank or (len(record) != width and record[0].startswith("#")):
            continue
        if len(record) > width and not any(cell.strip() for cell in record[width:]):
            record = record[:width]
        if len(record) == 1 < width and re.search(r"[^\W\d]{3}", record[0]):
            lone = lone or (line, record)
        elif lone or len(record) != width:
            line, record = lone or (line, record)
            found = f"{len(record)} values" if len(record) > 1 else "1 value"
            raise InputError(
                f"{file.path}, line {line}: {found}, where the table has {width} columns. Correct "
                f"the line, and put quotes round any value that holds {file.delimiter!r}."
            )
        else:
            yield record
