"""The one place where text becomes HTML, and where numbers become text."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from markupsafe import Markup, escape

MISSING = "\N{EN DASH}"


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element whose text and attributes are escaped, unless they are elements themselves.

    `class_` and `stroke_width` spell `class` and `stroke-width`. None is left out.
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def join(parts: Iterable[object]) -> Markup:
    return Markup("").join(escape(part) for part in parts if part is not None)


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else escape(value)


def show(value: object) -> str:
    """A value as a reader wants it: about three significant digits, and a dash for none."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if not isinstance(value, Real):
        return str(value)
    number = float(value)
    size = abs(number)
    if math.isnan(number):
        return MISSING
    if math.isinf(number):
        return "∞" if number > 0 else "-∞"
    if number == 0:
        return "0"
    if size < 1e-3 or size >= 1e9:
        return scientific(number)
    decimals = 4 if size < 0.01 else 3 if size <= 1 else 2 if size < 10 else 1 if size < 100 else 0
    return f"{number:,.{decimals}f}"


def scientific(number: float, digits: int = 3) -> str:
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{int(exponent)}"


def shorten(text: str, limit: int) -> str:
    """Cuts the middle out of a long name, since like names tend to differ at their ends."""
    if len(text) <= limit:
        return text
    tail = max(1, limit // 3)
    return f"{text[: max(1, limit - tail - 1)]}…{text[-tail:]}"


def left_out(total: int, shown: int, things: str) -> str:
    return f"The first {shown:,} of {total:,} {things} are shown." if total > shown else ""
