"""Telling a file's format, by its first bytes since exports often carry the wrong extension."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fedsim.data.reading.decoding import decode
from fedsim.data.reading.delimited import read_delimited
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.sheet import Sheet
from fedsim.data.reading.typed import read_frame, read_json, read_parquet, read_statistics_file
from fedsim.data.reading.workbooks import read_workbook
from fedsim.dp.cells.words import Words
from fedsim.errors import InputError, suggest

_ZIP = rb"PK\x03\x04"
_WORKBOOK = _ZIP + rb"|\xd0\xcf\x11\xe0"
_STATISTICS = {
    "Stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01[\x00\x01]",
    "SPSS": rb"\$FL[23]@",
    "SAS": rb"\x00{12}\xc2\xea\x81\x60",
    "SAS transport": rb"HEADER RECORD\*{7}",
}
_UNREAD_BYTES = {
    "an Arrow or Feather": rb"ARROW1\0|FEA1",
    "an SQLite": rb"SQLite format 3\0",
    "an HDF5": rb"\x89HDF",
    "a NumPy": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x02-\x05]",
    "an R data": rb"RD[XA][23]\n|X\n\0\0\0",
    "a MATLAB": rb"MATLAB \d\.\d MAT",
    "a PDF": rb"%PDF-",
    "an Avro": rb"Obj\x01",
    "an ORC": rb"ORC[\x00-\x08\n]",
    "a 7-Zip or RAR": rb"7z\xbc\xaf|Rar!\x1a",
    "a tar": rb"(?s).{257}ustar[\0 ]",
}
_UNREAD_TEXT = {
    "an ARFF": r"(?i)(?:\s|%[^\n]*\n)*+@relation\s",
    "an HTML or XML": r"(?i)\s*<(?:\?xml|!doctype|html|table)\b",
}
_JSON = r'\s*(?:\[\s*[\[{\]]|\{\s*")'


def read_sheet(source: Path | pd.DataFrame, hints: Hints, *, label: str) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return read_frame(source, hints, label)
    sheet, is_spelt = _read_file(source, hints, label)
    if is_spelt:
        plain = [name for name, part in sheet.columns.items() if not isinstance(part.cells, Words)]
        again = _SecondReading(source, hints, sheet.rows, plain)
        for name in plain:
            sheet.columns[name].spelt = partial(again.words, name)
    return sheet


@dataclass
class _SecondReading:
    """A text file's numbers as they are spelt, for the rare column that is wanted as text."""

    path: Path
    hints: Hints
    rows: int
    names: Collection[str]
    found: dict[str, Words] = field(default_factory=dict)

    def words(self, name: str) -> Words:
        if name not in self.found:
            # After a few columns all the others come at once, so that time stays linear.
            names = (name,) if len(self.found) < 3 else tuple(self.names)
            hints = replace(self.hints, only=names, verbatim=names)
            sheet, _ = _read_file(self.path, hints, str(self.path))
            if sheet.rows != self.rows or name not in sheet.columns:
                raise InputError(f"{self.path} changed while it was being read. Try again.")
            self.found |= {each: part.words() for each, part in sheet.columns.items()}
        return self.found[name]


def _read_file(path: Path, hints: Hints, label: str) -> tuple[Sheet, bool]:
    """The sheet, and whether its numbers came as text."""
    content = _content(path)
    if content.startswith(b"PAR1"):
        return read_parquet(content, hints, label), False
    if re.match(_WORKBOOK, content):
        return read_workbook(content, hints, label), True
    for package, signature in _STATISTICS.items():
        if re.match(signature, content):
            return read_statistics_file(content, package, hints, label), False
    _refuse([name for name, start in _UNREAD_BYTES.items() if re.match(start, content)], label)
    text, encoding = decode(content, hints.encoding, label=label)
    del content  # a large file is held in two forms at most
    _refuse([name for name, start in _UNREAD_TEXT.items() if re.match(start, text)], label)
    if re.match(_JSON, text) or {".json", ".jsonl", ".ndjson"} & set(path.suffixes):
        return read_json(text, hints, label), False
    content = text.encode(errors="replace")
    del text
    sheet = read_delimited(content, hints, label)
    if encoding == "windows-1252" and not hints.encoding:
        sheet.notes.append(f"{label} was read as Windows-1252. If it is not, pass --encoding.")
    return sheet, True


def _refuse(formats: list[str], label: str) -> None:
    if formats:
        raise InputError(
            f"{label} is {formats[0]} file, which fedsim does not read. Save it as CSV or Parquet."
        )


def _unzip(content: bytes) -> bytes:
    """A workbook as it is, and the one file of any other archive."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            return content
        if len(names) != 1:
            raise ValueError(f"it is a zip archive of {len(names)} files; give one table")
        return archive.read(names[0])


_UNPACK: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh\d1AY&SY": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
    rb"\x28\xb5\x2f\xfd": lambda packed: pa.input_stream(pa.py_buffer(packed), "zstd").read(),
    _ZIP: _unzip,
}


def _content(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        unpack = next((way for start, way in _UNPACK.items() if re.match(start, content)), None)
        return unpack(content) if unpack else content
    except FileNotFoundError:
        hint = suggest(path.name, (each.name for each in path.parent.glob("*")))
        raise InputError(f"There is no file {path}.{hint}") from None
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        lzma.LZMAError,
        zlib.error,
    ) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
