"""Telling a file's format, by its first bytes since exports often carry the wrong extension."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd

from fedsim.data.reading.delimited import TextSource, separator_of
from fedsim.data.reading.files import ENCODING_REMEDY, encoding_of, lines_of, opened
from fedsim.data.reading.grid import read_grid
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.packages import read_json, read_statistics_file
from fedsim.data.reading.typed import Sheet, read_frame, read_parquet
from fedsim.data.reading.workbooks import read_workbook
from fedsim.errors import InputError

_READERS: dict[bytes, Callable[[bytes, Hints, str], Sheet]] = {
    rb"PAR1": read_parquet,
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": read_workbook,
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01[\x00\x01]": partial(read_statistics_file, "Stata"),
    rb"\$FL[23]@": partial(read_statistics_file, "SPSS"),
    rb"\x00{12}\xc2\xea\x81\x60": partial(read_statistics_file, "SAS"),
    rb"HEADER RECORD\*{7}": partial(read_statistics_file, "SAS transport"),
}
_UNREAD = {
    rb"(?i)(?:\s|%[^\n]*\n)*+@relation\s": "an ARFF",
    rb"(?i)\W*<(?:\?xml|!doctype|html|table)\b": "an HTML or XML",
    rb"ARROW1\0|FEA1": "an Arrow or Feather",
    rb"SQLite format 3\0": "an SQLite",
    rb"RD[XA][23]\n|X\n\0\0\0": "an R data",
    rb"\x89HDF|MATLAB \d\.\d MAT": "an HDF5 or MATLAB",
    rb"\x93NUMPY|\x80[\x02-\x05]": "a NumPy or pickle",
    rb"%PDF-": "a PDF",
}


def read_sheet(source: Path | pd.DataFrame, hints: Hints, label: str) -> Sheet:
    if isinstance(source, pd.DataFrame):
        return read_frame(source, hints, label)
    with opened(source) as stream:
        start = stream.read(1 << 16)
        for mark, read in _READERS.items():
            if re.match(mark, start):
                return read(start + stream.read(), hints, label)
    for mark, name in _UNREAD.items():
        if re.match(mark, start):
            raise InputError(f"{label} is {name} file, which is not read. Save it as CSV.")
    encoding = encoding_of(source, hints.encoding)
    lines = partial(lines_of, source.absolute(), encoding)
    head = "".join(islice(lines(), 3))
    if head.count("\0") > 2:
        raise InputError(f"{label} is not a table in {encoding}. {ENCODING_REMEDY}")
    if re.match(r'\s*(?:\[\s*[\[{\]]|\{\s*")', head) or ".json" in "".join(source.suffixes):
        return read_json("".join(lines()), hints, label)
    sheet = read_grid(
        TextSource(lines, hints.separator or separator_of(lines, hints, label), label), hints
    )
    if encoding == "windows-1252" and not hints.encoding:
        sheet.notes.append(f"{label} was read as Windows-1252. If it is not, pass --encoding.")
    return sheet
