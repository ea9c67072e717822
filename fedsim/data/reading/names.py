"""Column names, which people spell in more than one way."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from fedsim.dp.cells.spellings import STORED_NUMBER
from fedsim.errors import InputError, suggest

UNNAMED = "column_"
_NOT_IN_A_NAME = re.compile(rf"[\ufeff\u200b{STORED_NUMBER}]|^'(?=[=+@-])")
_BETWEEN_WORDS = re.compile(r"[\s_.-]+")


class Header(tuple[str, ...]):
    """Names, among which one is found in constant time."""

    def __contains__(self, name: object) -> bool:
        return name in self.spelt_like(str(name))

    def spelt_like(self, name: str) -> list[str]:
        return self._by_key.get(name_key(name), [])

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self:
            found.setdefault(name_key(name), []).append(name)
        return found


def checked_header(names: Iterable[object], label: str) -> Header:
    header = Header(map(tidy_name, names))
    if twice := [name for name, count in Counter(header).items() if count > 1]:
        raise InputError(
            f"{label} has two columns named {twice[0]!r}. Rename or remove one. A text file's "
            "header can be replaced with --header and --names (data.names)."
        )
    return header


def tidy_name(name: object) -> str:
    return " ".join(_NOT_IN_A_NAME.sub("", unicodedata.normalize("NFC", str(name))).split())


def name_key(name: str) -> str:
    """What "Blood Pressure", "blood_pressure" and "blood-pressure" have in common."""
    return _BETWEEN_WORDS.sub("", unicodedata.normalize("NFKC", name).casefold()) or name


def numbered_names(count: int) -> list[str]:
    return [f"{UNNAMED}{place}" for place in range(1, count + 1)]


def is_numbered(name: str) -> bool:
    """Whether this is what a column is called in a file with no header."""
    return re.fullmatch(rf"{UNNAMED}\d+", name) is not None


def match_column(name: str, header: Sequence[str]) -> str | None:
    """The column of this name, or the only one that is another spelling of it."""
    if name in header:
        return name
    index = header if isinstance(header, Header) else Header(header)
    alike = index.spelt_like(name) + index.spelt_like(UNNAMED + name)
    return alike[0] if len(alike) == 1 else None


def match_columns(names: Iterable[str], header: Sequence[str]) -> set[str]:
    """Those of the header's columns that `names` stand for."""
    index = Header(header)
    return {found for name in names if (found := match_column(name, index)) is not None}


def find_column(name: str, header: Sequence[str], *, context: str) -> str:
    """As `match_column`, with an error that starts with `context` and names the near match."""
    if (found := match_column(name, header)) is not None:
        return found
    if header and all(map(is_numbered, header)):
        hint = (
            f" It has no header, so its columns are {header[0]} to {header[-1]}. "
            "Use those, or list their names with --names (data.names)."
        )
    else:
        listed = ", ".join(header[:30]) + (", ..." if len(header) > 30 else "")
        hint = suggest(name, header) or f" Its columns are: {listed}."
    raise InputError(f"{context} has no column {name!r}.{hint}")
