"""A chart as part of a page: inline SVG, whose words are real text in the page's own font."""

import base64
import hashlib
import io
import re
from typing import Any

from markupsafe import Markup
from matplotlib.backend_bases import FigureCanvasBase, GraphicsContextBase
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.image import imsave
from matplotlib.text import Text

from fedsim.report.charts.drawing import FONT_SIZE, MOST_IMAGES, OwnChart, draw, shades, text_width
from fedsim.report.markup import join, left_out, shorten, tag
from fedsim.report.page import BarChart, Chart, Heatmap, Images, LineChart


def chart_html(chart: Chart, width: int) -> Markup:
    """The chart between its caption and its note, laid out for `width` pixels."""
    body, notes = _tiles(chart) if isinstance(chart, Images) else _svg(chart, width)
    note = " ".join(filter(None, [chart.note, *notes]))
    caption = tag("figcaption", chart.title)
    return tag("figure", caption, body, tag("p", note, class_="note") if note else None)


class _Renderer(RendererSVG):
    """Keeps the words apart from the shapes. Only a global setting has matplotlib write text."""

    def __init__(self, width: float, height: float) -> None:
        self.shapes, self.words = io.StringIO(), list[Markup]()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        super().__init__(width, height, self.shapes, metadata=no_metadata)  # type: ignore[no-untyped-call]

    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: object
    ) -> tuple[float, float, float]:
        size = prop.get_size_in_points()
        return text_width(s) * size / FONT_SIZE, size, 0.22 * size

    def draw_text(
        self,
        gc: GraphicsContextBase,
        x: float,
        y: float,
        s: str,
        prop: FontProperties,
        angle: float,
        ismath: object = False,
        mtext: Text | None = None,
    ) -> None:
        # The width was a guess, so the text hangs from the point that it is aligned on.
        aligned = mtext.get_horizontalalignment() if mtext else "left"
        anchor, share = {"left": ("start", 0), "center": ("middle", 0.5), "right": ("end", 1)}[
            aligned
        ]
        word = tag(
            "text",
            s,
            x=float(share * self.get_text_width_height_descent(s, prop, False)[0]),
            transform=f"translate({x:.1f} {y:.1f})" + (f" rotate({-angle:g})" if angle else ""),
            text_anchor=anchor,
            fill=to_hex(gc.get_rgb()),
            font_size=prop.get_size_in_points(),
            class_="callout" if prop.get_weight() == "bold" else None,
        )
        self.words.append(word)

    def open_group(self, s: str, gid: Any = None) -> None:
        """Groups would repeat their ids from chart to chart."""

    def close_group(self, s: str) -> None:
        pass


class _Canvas(FigureCanvasBase):
    def __init__(self, figure: Figure) -> None:
        super().__init__(figure)
        figure.set_dpi(72)
        self._renderer = _Renderer(figure.bbox.width, figure.bbox.height)

    def get_renderer(self) -> _Renderer:
        return self._renderer


def _svg(chart: Chart, width: int) -> tuple[Markup, list[str]]:
    drawing = draw(chart, width=width, titled=False)
    figure, height = drawing.figure, 72 * drawing.figure.get_figheight()
    renderer = _Canvas(figure).get_renderer()
    figure.draw(renderer)
    renderer.finalize()  # type: ignore[no-untyped-call]
    hints = []
    for corners, text in drawing.hints:
        (left, low), (right, high) = figure.axes[0].transData.transform(corners)
        outline = f"M{left:.1f} {height - low:.1f}H{right:.1f}V{height - high:.1f}H{left:.1f}z"
        hints.append(tag("path", tag("title", text), d=outline, class_="hint"))
    parts = [tag("desc", _description(chart)), _compact(renderer.shapes.getvalue())]
    box = f"0 0 {width} {height:.0f}"
    words = [tag("title", chart.title), *parts, *renderer.words, *hints]
    return tag("svg", *words, viewBox=box, role="img", class_="chart"), drawing.notes


def _compact(document: str) -> Markup:
    """The shapes of matplotlib's document, to a tenth of a pixel, and the same on every run."""
    shapes = document[document.index("</defs>") + len("</defs>") : document.rindex("</svg>")]
    shapes = re.sub(r'(?<=\d\.\d)\d{2,}|\s+(?=[<"]|[MLCz]\s)|xlink:', "", shapes)
    random_id = re.compile(r"\b[mp][0-9a-f]{10}\b")
    own = hashlib.sha256(random_id.sub("", shapes).encode()).hexdigest()[:8]
    ids: dict[str, int] = {}
    return Markup(random_id.sub(lambda at: f"c{own}-{ids.setdefault(at[0], len(ids))}", shapes))


def _description(chart: Chart) -> str:
    """What a screen reader says of the chart."""
    if isinstance(chart, OwnChart):
        return shorten(chart.description(), 400)
    if isinstance(chart, LineChart):
        names = [series.name for series in chart.series]
        kind = f"A plot of {chart.y_label or 'values'} against {chart.x_label or 'position'}"
    elif isinstance(chart, BarChart):
        names = [str(label) for label in chart.labels]
        kind = f"{chart.style.capitalize()} of {chart.y_label or ', '.join(chart.series)}"
    else:
        names = [str(row) for row in chart.rows] if isinstance(chart, Heatmap) else []
        kind = "A heatmap"
    listed = ", ".join(filter(None, names))
    return shorten(f"{kind}, for {listed}." if listed else f"{kind}.", 400)


def _tiles(chart: Images) -> tuple[Markup, list[str]]:
    """Images are tiles of the page, so that they wrap on a narrow screen."""
    tiles = []
    for caption, image in list(chart.images.items())[:MOST_IMAGES]:
        png = io.BytesIO()
        imsave(png, shades(image, chart.limits), format="png", origin="upper")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        element = Markup('<img src="{}" alt="{}">').format(source, caption)
        tiles.append(tag("div", element, tag("bdi", shorten(caption, 80))))
    notes = [left_out(len(chart.images), len(tiles), "images")]
    return tag("div", join(tiles), class_="images"), notes
