"""A file as a stream of bytes or of lines, so that a large one is never held whole."""

import bz2
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from bs4 import UnicodeDammit

from fedsim.errors import InputError, suggest

ENCODING_REMEDY = (
    "Save it as UTF-8, or name its encoding, such as cp1251, with --encoding (data.encoding)."
)
# As Cyrillic, Greek or Chinese looks in Windows-1252, and no language of Western Europe does.
_ANOTHER_SCRIPT = re.compile(rb"[\xc0-\xff]{4}|[\xa1-\xff]{6}")
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # a failure is reported below


def _unzip(path: Path) -> IO[bytes]:
    """A workbook as it is, and the one file of any other archive."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            return path.open("rb")
        if len(names) != 1:
            raise OSError(f"it is a zip archive of {len(names)} files; give one table")
        return archive.open(names[0])


_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    rb"PK\x03\x04": _unzip,
}


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if they are compressed."""
    try:
        with path.open("rb") as file:
            start = file.peek(16)
            unpack = next((way for mark, way in _OPENERS.items() if re.match(mark, start)), None)
            with unpack(path) if unpack else file as stream:
                yield stream
    except FileNotFoundError:
        hint = suggest(path.name, (each.name for each in path.parent.glob("*")))
        raise InputError(f"There is no file {path}.{hint}") from None
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None


def encoding_of(path: Path, declared: str | None) -> str:
    """What a byte order mark says, or the `declared` one, or else UTF-8 or Windows-1252."""
    with opened(path) as stream:  # further blocks of ASCII say nothing, and need not be held
        blocks = iter(partial(stream.read, 4096), b"")
        telling = next(blocks, b"") + b"".join(block for block in blocks if not block.isascii())
    decoded = UnicodeDammit(telling, user_encodings=("utf-8", "windows-1252"))
    if named := decoded.detector.sniffed_encoding or declared:
        return named
    found = decoded.original_encoding
    if found == "utf-8" and not decoded.contains_replacement_characters:
        return "utf-8"
    if telling and (found != "windows-1252" or _ANOTHER_SCRIPT.search(telling)):
        raise InputError(f"{path} is not a table in UTF-8 or Windows-1252. {ENCODING_REMEDY}")
    if not telling.decode(errors="ignore").isascii():  # one stray row must not garble the rest
        raise InputError(f"{path} is UTF-8 in some places, and not in others. {ENCODING_REMEDY}")
    return "windows-1252"


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    try:
        with opened(path) as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            yield text.readline().removeprefix("\ufeff")
            yield from text
    except (UnicodeError, LookupError):
        raise InputError(f"{path} cannot be read as {encoding} text. {ENCODING_REMEDY}") from None
