"""Bytes as text."""

import logging
import re

from bs4 import UnicodeDammit

from fedsim.errors import InputError

USUAL_ENCODINGS = ("utf-8", "windows-1252")
# As Cyrillic, Greek or Chinese looks in Windows-1252, and no language of Western Europe does.
_ANOTHER_SCRIPT = re.compile("[\xc0-\xff]{4}|[\xa1-\xff]{6}")

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # a failure is reported below


def decode(content: bytes, encoding: str | None, *, label: str) -> tuple[str, str]:
    """The text and its encoding: by a byte order mark, or `encoding`, or else a usual one."""
    allowed = (encoding,) if encoding else USUAL_ENCODINGS
    decoded = UnicodeDammit(content, user_encodings=allowed)
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if (
        used not in (decoded.detector.sniffed_encoding, *map(decoded.find_codec, allowed))
        or decoded.contains_replacement_characters
        or text[:200].count("\0") > len(text[:200]) // 4
    ) and content:
        problem = f"cannot be read as {encoding} text" if encoding else "is not a table in UTF-8"
    elif encoding or used != "windows-1252":
        return text, used
    elif not content.decode(errors="ignore").isascii():  # one stray row must not garble the rest
        problem = "is UTF-8 in some places, and not in others"
    elif _ANOTHER_SCRIPT.search(text):
        problem = "is neither UTF-8 nor Windows-1252"
    else:
        return text, used
    raise InputError(
        f"{label} {problem}. Save it as UTF-8, or name its encoding, such as cp1251 or utf-16-le, "
        "with --encoding (data.encoding)."
    )
