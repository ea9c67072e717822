"""One kit for every page: a single HTML file with no script, which needs no network."""

from collections.abc import Sequence
from itertools import chain, count, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup

from fedsim.durable import writing
from fedsim.report.charts.kinds import BarChart, Chart, Heatmap, Images, LineChart, Mark, Series
from fedsim.report.markup import join, show, tag
from fedsim.report.text import Facts, Figures, Heading, Notice, Table, Text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "BarChart",
    "Block",
    "Facts",
    "Figures",
    "Heading",
    "Heatmap",
    "Images",
    "LineChart",
    "Mark",
    "Notice",
    "Series",
    "Table",
    "Text",
    "figures_of",
    "show",
    "write_page",
]

Block = Heading | Text | Notice | Facts | Figures | Table | Chart

_SHARE_A_ROW = (LineChart, BarChart, Heatmap)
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


def write_page(
    path: str | Path, *, title: str, lead: str = "", blocks: Sequence[Block], kind: str = ""
) -> Path:
    """Writes the page, making its folder. Charts that follow one another share a row.

    `kind` is a word or two above the title that says what sort of document this is.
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


def figures_of(blocks: Sequence[Block]) -> dict[str, "Figure"]:
    """The charts among these blocks as matplotlib Figures, by title. A repeat gets a number."""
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
