"""One kit for every page: a single HTML file with no script, which needs no network.

A page is a list of blocks, whose text is shown as it is written. A chart is a plain description,
which `fedsim.report.charts` draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, count, groupby
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from fedsim.durable import writing
from fedsim.report.markup import MISSING, join, left_out, shorten, tag
from fedsim.report.markup import show as show

if TYPE_CHECKING:
    from matplotlib.figure import Figure


MOST_ROWS = 1000
_ROWS_WITHOUT_SCROLLING = 26
_LONGEST_CELL = 600
_WIDTH_BY_COLUMNS = {1: 760, 2: 486, 3: 314}
# The policy is a second defence: were markup ever to slip in, it could neither run nor load.
_DOCUMENT = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
""")


@dataclass(frozen=True)
class Heading:
    """The heading of a section.

    Args:
        text: The words, which are shown as written.
    """

    text: str

    def html(self) -> Markup:
        """The block as markup."""
        return tag("h2", self.text)


@dataclass(frozen=True)
class Text:
    """A paragraph.

    Args:
        text: The words, which are shown as written.
    """

    text: str

    def html(self) -> Markup:
        """The block as markup."""
        return tag("p", self.text)


@dataclass(frozen=True)
class Notice:
    """A boxed message that a reader must not miss.

    Args:
        title: A few words, in bold.
        text: The words, which are shown as written.
        tone: "note", "good" or "warning", which sets the colour.
    """

    title: str
    text: str
    tone: Literal["note", "good", "warning"] = "note"

    def html(self) -> Markup:
        """The block as markup."""
        return tag("aside", tag("strong", self.title), " ", self.text, class_=self.tone)


@dataclass(frozen=True)
class Facts:
    """Terms down the left, each with its sentence or value.

    Args:
        facts: The values, by term.
    """

    facts: Mapping[str, object]

    def html(self) -> Markup:
        """The block as markup."""
        pairs = [
            join([tag("dt", term), tag("dd", show(fact))]) for term, fact in self.facts.items()
        ]
        return tag("dl", *pairs, class_="facts")


@dataclass(frozen=True)
class Figures:
    """Headline numbers.

    Args:
        values: By label. A value may be a pair: the number, and a line of small print.
    """

    values: Mapping[str, object]

    def html(self) -> Markup:
        """The block as markup."""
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
    """A table. Numbers are rounded for reading and set to the right, and None and NaN are dashes.

    Args:
        columns: The headings.
        rows: A cell for each column, in each row. The first 1,000 rows are shown.
        caption: A line above the table.
        note: A line below it.
        journal: Whether to rule it as a journal does, and never to scroll it.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    _: KW_ONLY
    note: str = ""
    journal: bool = False

    def html(self) -> Markup:
        """The block as markup."""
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
        frame = "table journal" if self.journal else frame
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


@dataclass(frozen=True)
class Chart:
    """What every chart has.

    Args:
        title: A line above the chart.
        note: A line below it.
    """

    title: str
    note: str = field(default="", kw_only=True)

    def figure(self, width: float = 6.5) -> "Figure":
        """Draws the chart under its title, for a paper or a notebook.

        Args:
            width: In inches.

        Returns:
            A new matplotlib Figure.
        """
        from fedsim.report.charts.drawing import draw

        return draw(self, width=72 * width, titled=True).figure


@dataclass(frozen=True)
class Series:
    """One line, or set of points, of a `LineChart`.

    Args:
        name: Its label in the legend.
        x: The positions.
        y: A value at each. NaN leaves a gap.
        low: The lower edge of a band, or of error bars on points.
        high: The upper edge.
        style: "line", "points", "dashed", "steps", or "reference" for a thin grey dashed line.
        colour: Numbers a colour, so that series can share one.
    """

    name: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    style: Literal["line", "points", "dashed", "steps", "reference"] = "line"
    colour: int | None = None

    def __post_init__(self) -> None:
        given = [values for values in (self.x, self.y, self.low, self.high) if values is not None]
        if len({np.shape(values) for values in given}) > 1 or np.ndim(self.x) != 1:
            raise ValueError(f"Series {self.name!r} needs flat lists of one length.")


@dataclass(frozen=True)
class Mark:
    """A ring and a label on one point of interest.

    Args:
        x: The point's position.
        y: Its value.
        label: The words beside it.
        falling: Whether the curve falls through the point, so that the label keeps to its left.
    """

    x: float
    y: float
    label: str
    falling: bool = False


@dataclass(frozen=True)
class LineChart(Chart):
    """Lines and scatters, under a `title`.

    Args:
        x_label: The horizontal axis's name.
        y_label: The vertical axis's name.
        series: What to draw.
        log_x: Whether the horizontal axis is logarithmic.
        log_y: Whether the vertical one is.
        x_range: The horizontal axis's ends. A point beyond them rests on that edge.
        y_range: The same for the vertical axis.
        x_ticks: Labels by position, in place of numbers.
        marks: Points to ring.

    Example:
        >>> from fedsim.report import page
        >>> loss = page.Series("held out", x=[1, 2, 3], y=[0.7, 0.5, 0.4])
        >>> page.LineChart("Loss", "Round", "Loss", [loss]).figure().savefig("loss.svg")
    """

    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False
    _: KW_ONLY
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    x_ticks: Mapping[float, str] | None = None
    marks: Sequence[Mark] = ()


@dataclass(frozen=True)
class BarChart(Chart):
    """Bars under a `title`. They stand upright, or lie sideways when that gives long labels room.

    Args:
        labels: One for each group of bars.
        series: By name, a value for each label.
        y_label: The name of the values' axis.
        x_label: The name of the labels' axis.
        low: The lower ends of error bars, for the series that it names.
        high: Their upper ends.
        baseline: The value that bars grow from.
        log: Whether the values' axis is logarithmic.
        style: "bars", or "dots" to mark the values alone, so that the axis can close in on small
            differences.
    """

    labels: Sequence[object]
    series: Mapping[str, ArrayLike]
    y_label: str = ""
    _: KW_ONLY
    x_label: str = ""
    low: Mapping[str, ArrayLike] = field(default_factory=dict)
    high: Mapping[str, ArrayLike] = field(default_factory=dict)
    baseline: float = 0.0
    log: bool = False
    style: Literal["bars", "dots"] = "bars"

    def __post_init__(self) -> None:
        for name, values in (*self.series.items(), *self.low.items(), *self.high.items()):
            if np.shape(values) != (len(self.labels),):
                raise ValueError(f"Series {name!r} needs one value for each label.")


@dataclass(frozen=True)
class Heatmap(Chart):
    """A grid of coloured cells, under a `title`.

    Args:
        rows: The rows' labels.
        columns: The columns' labels.
        values: [rows, columns].
        limits: Fixes the ends of the colour scale.
    """

    rows: Sequence[object]
    columns: Sequence[object]
    values: ArrayLike
    _: KW_ONLY
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        shape = len(self.rows), len(self.columns)
        if np.shape(self.values) != shape and all(shape):
            raise ValueError(f"Heatmap {self.title!r} needs a value for each row and column.")


@dataclass(frozen=True)
class Images(Chart):
    """Small pictures over their captions, under a `title`.

    Args:
        images: By caption, each [height, width] or [height, width, 3].
        limits: Fixes black and white for all. By default each is stretched by itself.
    """

    images: Mapping[str, ArrayLike]
    _: KW_ONLY
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for caption, image in self.images.items():
            shape = np.shape(image)
            if not all(shape) or len(shape) < 2 or shape[2:] not in ((), (3,)):
                raise ValueError(f"Image {caption!r} has the shape {shape}.")


Block = Heading | Text | Notice | Facts | Figures | Table | Chart
_SHARE_A_ROW = (LineChart, BarChart, Heatmap)


def write_page(
    path: str | Path, *, title: str, lead: str = "", blocks: Sequence[Block], kind: str = ""
) -> Path:
    """Writes one HTML file, which has no script and needs no network.

    Args:
        path: The file. Its folder is made if need be.
        title: The page's heading.
        lead: A sentence under it.
        blocks: The content, in order. Charts that follow one another share a row.
        kind: A word or two above the title that says what sort of document this is.

    Returns:
        The path.

    Example:
        >>> from fedsim.report import page
        >>> blocks = [page.Figures({"AUC": 0.91}), page.Table(["Site", "Rows"], [["north", 120]])]
        >>> page.write_page("study.html", title="Readmissions", blocks=blocks).name
        'study.html'
    """
    header = tag(
        "header",
        tag("p", f"fedsim · {kind}" if kind else "fedsim", class_="kind"),
        tag("h1", title),
        tag("p", lead, class_="lead") if lead else None,
    )
    parts = [header]
    for _, neighbours in groupby(blocks, key=lambda block: isinstance(block, _SHARE_A_ROW)):
        group = list(neighbours)
        if charts := [block for block in group if isinstance(block, _SHARE_A_ROW)]:
            parts.append(_row(charts))
        else:
            parts += [_row([each]) if isinstance(each, Chart) else each.html() for each in group]
    style = Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8"))
    document = _DOCUMENT.format(title=title, style=style, body=Markup("\n").join(parts))
    path = Path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(document, encoding="utf-8", errors="replace")
    return path


def fragment(kind: str, title: str, blocks: Sequence[Block], *, footer: str = "") -> str:
    """Lays some blocks out for a notebook's cell, in its own colours. No style reaches outside.

    Args:
        kind: A word or two that says what this is.
        title: Its name.
        blocks: The content, in order. Charts are left out, since they are slow to draw.
        footer: A line of small print.

    Returns:
        HTML with no script, as `_repr_html_` gives it.

    Example:
        >>> from fedsim.report import page
        >>> "<p>1 &lt; 2</p>" in page.fragment("Study", "Sizes", [page.Text("1 < 2")])
        True
    """
    style = Markup(Path(__file__).with_name("notebook.css").read_text(encoding="utf-8"))
    view = tag(
        "div",
        tag("style", style),
        tag("p", f"fedsim · {kind} ", tag("strong", shorten(title, 120)), class_="kind"),
        *(block.html() for block in blocks if not isinstance(block, Chart)),
        tag("p", footer, class_="note") if footer else None,
        # The other two keep a notebook from typesetting users' text between dollar signs.
        class_="fedsim-view tex2jax_ignore mathjax_ignore",
    )
    return str(view).encode(errors="replace").decode()


def figures_of(blocks: Sequence[Block]) -> dict[str, "Figure"]:
    """Draws the charts among some blocks.

    Args:
        blocks: As for `write_page`.

    Returns:
        matplotlib Figures, by title. A repeated title gets a number.

    Example:
        >>> from fedsim.report import page
        >>> list(page.figures_of([page.Text("Sizes"), page.BarChart("Rows", ["a"], {"n": [3]})]))
        ['Rows']
    """
    figures: dict[str, Figure] = {}
    for chart in blocks:
        if isinstance(chart, Chart):
            names = chain([chart.title], (f"{chart.title} ({number})" for number in count(2)))
            figures[next(name for name in names if name not in figures)] = chart.figure()
    return figures


def _row(charts: Sequence[Chart]) -> Markup:
    from fedsim.report.charts.svg import chart_html

    columns = len(charts) if len(charts) in _WIDTH_BY_COLUMNS else 2
    drawn = join(chart_html(chart, _WIDTH_BY_COLUMNS[columns]) for chart in charts)
    return tag("div", drawn, class_=f"charts across-{columns}")
