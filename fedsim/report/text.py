"""The blocks of a page that hold words and numbers. All their text is shown as it is written."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal

from markupsafe import Markup

from fedsim.report.markup import MISSING, join, left_out, shorten, show, tag

MOST_ROWS = 1000
_ROWS_WITHOUT_SCROLLING = 26
_LONGEST_CELL = 600


@dataclass(frozen=True)
class Heading:
    text: str

    def html(self) -> Markup:
        return tag("h2", self.text)


@dataclass(frozen=True)
class Text:
    text: str

    def html(self) -> Markup:
        return tag("p", self.text)


@dataclass(frozen=True)
class Notice:
    """A boxed message that a reader must not miss."""

    title: str
    text: str
    tone: Literal["note", "good", "warning"] = "note"

    def html(self) -> Markup:
        return tag("aside", tag("strong", self.title), " ", self.text, class_=self.tone)


@dataclass(frozen=True)
class Facts:
    """Terms down the left, each with its sentence or value."""

    facts: Mapping[str, object]

    def html(self) -> Markup:
        pairs = [
            join([tag("dt", term), tag("dd", show(fact))]) for term, fact in self.facts.items()
        ]
        return tag("dl", *pairs, class_="facts")


@dataclass(frozen=True)
class Figures:
    """Headline numbers. A value may be a pair: the number, and a line of small print."""

    values: Mapping[str, object]

    def html(self) -> Markup:
        tiles = []
        for label, given in self.values.items():
            value, detail = given if isinstance(given, tuple) else (given, None)
            text = show(value)
            figure = tag("dd", text, class_="wordy" if len(text) > 11 else None)
            small = tag("dd", detail, class_="detail") if detail else None
            tiles.append(tag("div", tag("dt", label), figure, small))
        return tag("dl", *tiles, class_="figures")


@dataclass(frozen=True)
class Table:
    """Numbers are rounded for reading and set to the right. None and NaN show as a dash."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    _: KW_ONLY
    note: str = ""

    def html(self) -> Markup:
        rows = self.rows[:MOST_ROWS]
        if any(len(row) != len(self.columns) for row in rows):
            raise ValueError(f"Each row needs a cell for each of the columns {self.columns}.")
        aligned = [
            "number" if at and 2 * sum(_is_numeric(row[at]) for row in rows) > len(rows) else None
            for at in range(len(self.columns))
        ]
        head = [
            tag("th", name, scope="col", class_=kind)
            for name, kind in zip(self.columns, aligned, strict=True)
        ]
        # One format call a row: a table of sites has thousands of cells.
        line = tag("tr", *[tag("td", "{}", class_=kind) for kind in aligned])
        body = [line.format(*[shorten(show(cell), _LONGEST_CELL) for cell in row]) for row in rows]
        table = tag("table", tag("thead", tag("tr", *head)), tag("tbody", *body))
        frame = "table long" if len(rows) > _ROWS_WITHOUT_SCROLLING else "table"
        note = f"{self.note} {left_out(len(self.rows), len(rows), 'rows')}".strip()
        return tag(
            "figure",
            tag("figcaption", self.caption) if self.caption else None,
            tag("div", table, class_=frame, tabindex=0),
            tag("p", note, class_="note") if note else None,
            class_="tabular",
        )


def _is_numeric(cell: object) -> bool:
    """Whether a cell is a number, or short text that opens with one, such as "0.8 ± 0.1"."""
    if isinstance(cell, str):
        opening = cell.lstrip("+-<>≤≥ ")[:1]
        return len(cell) <= 28 and (opening.isdigit() or opening in ("", "∞", MISSING))
    return cell is None or (isinstance(cell, Real) and not isinstance(cell, bool))
