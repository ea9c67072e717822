"""Draws a chart on a matplotlib Figure of its own, with no pyplot and no change to rcParams.

Lengths are in points, which a page shows as pixels.
"""

import io
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator, ScalarFormatter
from numpy.typing import ArrayLike

from fedsim.dp.floats import Floats
from fedsim.report.markup import left_out, scientific, shorten, show
from fedsim.report.page import BarChart, Chart, Heatmap, Images, LineChart, Mark, Series

INK, SOFT, GREY = "#1d252d", "#56616d", "#79838e"
# Okabe and Ito's colours, which stay distinct under colour blindness; a darker yellow for white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222a33", "#8c7a00")
_MARKERS = "os^DvP>"  # seven against eight colours: neighbours differ on grey paper too
# One hue from light to dark, which reads the same in grey and to every eye.
_RAMP = ["#f3f8fc", "#86bee0", "#0072b2", "#083057"]
_LINES: dict[str, dict[str, Any]] = {
    "points": {"linestyle": "none"},
    "dashed": {"dashes": (3, 2)},
    "steps": {"drawstyle": "steps-post"},
    "reference": {"dashes": (2.5, 2.5), "linewidth": 1.2, "color": GREY},
}
FONT_SIZE = 11.5
# These bound a page's size, however much a chart is given.
_MOST_SERIES, _MOST_POINTS, _MOST_BARS, _MOST_CELLS_A_SIDE, MOST_IMAGES = 24, 1600, 600, 50, 120


class ChartFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Without pyplot, a notebook would not know how to show the figure."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


@dataclass
class Drawing:
    figure: Figure
    notes: list[str] = field(default_factory=list)  # what was left out
    # Two corners in the first Axes' data, and what a pointer between them is told.
    hints: list[tuple[ArrayLike, str]] = field(default_factory=list)


class OwnChart(Chart):
    """A kind of chart that is defined elsewhere, and draws itself."""

    def draw_on(self, drawing: Drawing, width: float) -> float:
        """Returns the height that it needs."""
        raise NotImplementedError

    def description(self) -> str:
        """What a screen reader says of it."""
        raise NotImplementedError


def draw(chart: Chart, *, width: float, titled: bool) -> Drawing:
    """A page sets the title and notes itself. A `titled` figure has them above the chart."""
    figure = ChartFigure((width / 72, 4), dpi=144, facecolor="white")
    drawing = Drawing(figure)
    match chart:
        case LineChart():
            height = draw_lines(chart, drawing, width)
        case BarChart():
            height = _bars(chart, drawing, width)
        case Heatmap():
            height = _heatmap(chart, drawing, width)
        case Images():
            height = _images(chart, drawing, width)
        case OwnChart():
            height = chart.draw_on(drawing, width)
        case _:
            raise TypeError(f"A {type(chart).__name__} is not a kind of chart.")
    below = _legend(figure, width)
    heading = [fit(line, 0.8 * width) for line in (chart.title, *drawing.notes) if line and titled]
    height += below + 24 * len(heading)
    if heading:
        title = "\n".join(heading)
        figure.suptitle(title, x=0.01, y=1 - 3 / height, ha="left", weight="bold", color=INK)
    figure.set_figheight(height / 72)
    figure.set_layout_engine("tight", pad=0.3, rect=(0, below / height, 1, 1))
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
    return drawing


def draw_lines(chart: LineChart, drawing: Drawing, width: float) -> float:
    height = 330 if width > 600 else 290
    axes = new_axes(drawing.figure, fit(chart.x_label, width - 70), fit(chart.y_label, height - 60))
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    shown = chart.series[:_MOST_SERIES]
    placed = [_points(series, chart) for series in shown]
    every = np.hstack([np.empty((4, 0)), *placed])
    ticks = chart.x_ticks or {}
    scale_to(axes.xaxis, np.append(every[0], list(ticks)), max(4, int(width // 80)), chart.x_range)
    scale_to(axes.yaxis, every[1:], 5, chart.y_range)
    if ticks:
        _label_x(axes, ticks, width)
    coloured = 0
    for series, points in zip(shown, placed, strict=True):
        pen = pen_for(coloured if series.colour is None else series.colour)
        coloured += series.style != "reference"
        line = _series(axes, _thinned(axes, points, series.style), series.style, pen)
        if series.name and (len(shown) > 1 or series.style == "reference"):
            line.set_label(f" {series.name}")  # a leading underscore would hide it
    for mark in chart.marks:
        _ring(axes, mark, width)
    given = sum(np.sum(~np.isnan(np.array([s.x, s.y], dtype=float)).any(axis=0)) for s in shown)
    drawing.notes.append(left_out(len(chart.series), _MOST_SERIES, "series"))
    if lost := given - np.sum(~np.isnan(every[0])):
        drawing.notes.append(f"Points with no place on these axes, and so left out: {lost:,}.")
    elif not given:
        drawing.notes.append("There is nothing to draw.")
    return height


def _points(series: Series, chart: LineChart) -> Floats:
    """Rows of x, y, low and high, with a column of NaN for a point that cannot be drawn."""
    edges = [series.y if edge is None else edge for edge in (series.low, series.high)]
    heights = drawable(np.array([series.y, *edges]), chart.log_y)
    points = np.vstack([drawable(series.x, chart.log_x), heights])
    points[2:] = np.where(np.isnan(points[2:]), points[1], points[2:])
    points[:, np.isnan(points[:2]).any(axis=0)] = np.nan
    return points


def _thinned(axes: Axes, points: Floats, style: str) -> Floats:
    """At most about `_MOST_POINTS` of them, within the axes, with every spike and outlier."""
    points = np.vstack(
        [np.clip(points[0], *axes.get_xlim()), np.clip(points[1:], *axes.get_ylim())]
    )
    count = points.shape[1]
    if count <= _MOST_POINTS:
        return points
    if style == "points":  # one to a cell of the picture
        kept, cell = np.flatnonzero(~np.isnan(points[0])), 1.0
        while len(kept) > _MOST_POINTS:
            column, row = (axes.transData.transform(points[:2, kept].T) // cell).T
            kept = kept[np.unique(column * 4096 + row, return_index=True)[1]]
            cell *= 1.3
        return points[:, kept]
    stretch = -(-count // (_MOST_POINTS // 3))  # the ends, and each short stretch's extremes
    heights = np.pad(points[1], (0, -count % stretch), constant_values=np.nan).reshape(-1, stretch)
    starts = stretch * np.arange(len(heights))
    least = starts + np.nan_to_num(heights, nan=np.inf).argmin(axis=1)
    most = starts + np.nan_to_num(heights, nan=-np.inf).argmax(axis=1)
    return points[:, np.unique([0, count - 1, *least, *most])]


def _series(axes: Axes, points: Floats, style: str, pen: dict[str, Any]) -> Line2D:
    x, y, low, high = points
    pen = {**pen, "linewidth": 2, "solid_capstyle": "butt", **_LINES.get(style, {})}
    known = np.pad(~np.isnan(x), 1)
    alone = known[1:-1] & ((style == "points") | (~known[:-2] & ~known[2:]))
    if style == "points":
        pen["alpha"] = 0.55 if len(x) > 60 else None
    elif style != "line" or len(x) > 16:
        pen |= {"markevery": alone} if alone.any() else {"marker": "none"}
    if np.any(high != low, where=known[1:-1]):
        whiskers(axes, np.array([[x, low], [x, high]])[..., alone & (high != low)], pen["color"])
        if style != "points":
            step: Any = "post" if style == "steps" else None
            axes.fill_between(x, low, high, step=step, color=pen["color"], alpha=0.15, linewidth=0)
    return plot(axes, x, y, **pen)


def _ring(axes: Axes, mark: Mark, width: float) -> None:
    x, y = float(np.clip(mark.x, *axes.get_xlim())), float(np.clip(mark.y, *axes.get_ylim()))
    if math.isnan(x + y):
        return
    across, up = (axes.transScale + axes.transLimits).transform((x, y))
    leftwards = across > (0.25 if mark.falling else 0.65)
    plot(axes, [x], [y], marker="o", ms=14, mfc="none", mec=INK, mew=1.5, linestyle="none")
    axes.annotate(
        fit(mark.label, 0.25 * width),
        (x, y),
        (-9 if leftwards else 9, 10 if up < 0.12 else -19),
        textcoords="offset points",
        ha="right" if leftwards else "left",
        color=INK,
        size=FONT_SIZE,
        weight="bold",
        annotation_clip=False,
        in_layout=False,
    )


def _bars(chart: BarChart, drawing: Drawing, width: float) -> float:
    names = list(chart.series)[:_MOST_SERIES]
    labels = [str(label) for label in chart.labels[: _MOST_BARS // max(1, len(names))]]
    count, dots, sideways = len(labels), chart.style == "dots", _lies_sideways(labels, width)
    rows = [
        [part.get(name, chart.series[name]) for part in (chart.series, chart.low, chart.high)]
        for name in names
    ]
    values = drawable(np.array(rows), chart.log).reshape(len(names), 3, len(chart.labels))[
        ..., :count
    ]
    if sideways:
        height = 56 + count * max(22, 8 + 10 * len(names))
        axes = new_axes(drawing.figure, fit(chart.y_label, 0.55 * width), "", grid="x")
        axes.set_ylim(count - 0.5, -0.5)
        axes.set_yticks(range(count), [fit(label, 0.42 * width) for label in labels])
    else:
        height = 290
        axes = new_axes(drawing.figure, fit(chart.x_label, width - 70), fit(chart.y_label, 230))
        axes.set_xlim(-0.5, max(1, count) - 0.5)
        _label_x(axes, dict(enumerate(labels)), width)
    sizes, order = (axes.xaxis, -1) if sideways else (axes.yaxis, 1)
    axes.set(**{f"{'x' if sideways else 'y'}scale": "log" if chart.log else "linear"})
    reach = np.append(values, [] if dots else chart.baseline)
    least, most = scale_to(sizes, reach, 4 if sideways and width < 600 else 5)
    base = min(max(chart.baseline, least), most)
    thickness = min(0.76 / max(1, len(names)), 0.14 * count) * (0.6 if dots and not sideways else 1)
    for index, (name, (value, low, high)) in enumerate(zip(names, values, strict=True)):
        at = np.arange(count) + (index - (len(names) - 1) / 2) * thickness
        pen = pen_for(index) | {"label": f" {name}" if len(names) > 1 else ""}
        bars = []
        for slot in np.flatnonzero(~np.isnan(value)):
            near, far, end = at[slot] - 0.46 * thickness, at[slot] + 0.46 * thickness, value[slot]
            bars.append(np.array([(near, base), (near, end), (far, end), (far, base)])[:, ::order])
            hint = f"{shorten(labels[slot], 200)} · {shorten(name, 200)}: {show(end)}"
            drawing.hints.append((np.array([(near, least), (far, most)])[:, ::order], hint))
        if dots:
            plot(axes, *(at, value)[::order], linestyle="none", **pen | {"markersize": 7})
        else:
            filled = PolyCollection(bars, facecolor=pen["color"], linewidth=0, label=pen["label"])
            axes.add_collection(filled, autolim=False)
        ends = np.array([[at, low], [at, high]])[:, ::order, np.abs(high - low) > 0]
        whiskers(axes, ends, pen["color"] if dots else INK)
    drawing.notes.append(left_out(len(chart.labels), count, "labels"))
    drawing.notes.append(left_out(len(chart.series), len(names), "series"))
    return height


def _lies_sideways(labels: Sequence[str], width: float) -> bool:
    """Upright bars skip the labels that have no room, which suits only a histogram's numbers."""
    numbers = len(labels) > 12 and all(label.lstrip("-")[:1].isdigit() for label in labels)
    if numbers or not 0 < len(labels) <= 40:
        return False
    return max(map(text_width, labels)) + 8 > (width - 70) / len(labels)


def _heatmap(chart: Heatmap, drawing: Drawing, width: float) -> float:
    rows, columns = (
        [fit(str(name), 0.3 * width) for name in names[:_MOST_CELLS_A_SIDE]]
        for names in (chart.rows, chart.columns)
    )
    if not rows or not columns:
        drawing.notes.append("There is nothing to draw.")
        return 20
    given = np.asarray(chart.values)[: len(rows), : len(columns)]
    norm = _norm(drawable(given), chart.limits)
    across = (width - 70 - max(map(text_width, rows))) / len(columns)
    longest, size = max(map(text_width, columns)), min(FONT_SIZE, 0.9 * across)
    upright = longest + 4 > across
    axes = new_axes(drawing.figure, "", "", grid="")
    ramp = LinearSegmentedColormap.from_list("", _RAMP, N=48).with_extremes(bad="#e4e6e9")
    mesh = axes.pcolormesh(drawable(given), cmap=ramp, norm=norm, clip_on=False)
    axes.hlines(range(1, len(rows)), 0, len(columns), color="white", linewidth=1)
    axes.vlines(range(1, len(columns)), 0, len(rows), color="white", linewidth=1)
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0, labelbottom=False, labeltop=True, labelsize=size)
    turned: dict[str, Any] = {
        "rotation": 90,
        "rotation_mode": "anchor",
        "ha": "left",
        "va": "center",
    }
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, **turned if upright else {})
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    for (row, column), value in np.ndenumerate(given):
        text = show(value)
        if across >= 30 and text_width(text) < across:
            ink = "white" if norm(drawable(value)) > 0.55 else INK
            place: dict[str, Any] = {"ha": "center", "va": "center", "in_layout": False}
            axes.text(column + 0.5, row + 0.5, text, color=ink, size=FONT_SIZE, **place)
        else:
            corners = [(column, row), (column + 1, row + 1)]
            drawing.hints.append((corners, f"{rows[row]} · {columns[column]}: {text}"))
    key = drawing.figure.colorbar(mesh, fraction=14 / width, pad=10 / width, format=_Numbers())
    key.ax.collections[-1].set_edgecolor("face")  # or seams show between the shades
    key.ax.spines["outline"].set_visible(False)
    key.ax.tick_params(length=0, labelsize=FONT_SIZE, labelcolor=SOFT)
    drawing.notes.append(left_out(len(chart.rows), len(rows), "rows"))
    drawing.notes.append(left_out(len(chart.columns), len(columns), "columns"))
    return (longest + 14 if upright else 26) + max(50, min(30, across) * len(rows))


def _images(chart: Images, drawing: Drawing, width: float) -> float:
    columns = max(1, int(width // 112))
    shown = list(chart.images.items())[:MOST_IMAGES]
    rows = math.ceil(len(shown) / columns)
    for place, (caption, image) in enumerate(shown, start=1):
        axes = drawing.figure.add_subplot(
            rows, columns, place, xticks=[], yticks=[], frame_on=False
        )
        axes.imshow(shades(image, chart.limits), interpolation="nearest", origin="upper")
        axes.set_xlabel(fit(caption, 130), size=9, color=SOFT)
    drawing.notes.append(left_out(len(chart.images), len(shown), "images"))
    return 10 + 125 * rows


def shades(image: ArrayLike, limits: tuple[float, float] | None) -> Floats:
    """An image's red, green and blue between 0 and 1, with at most 256 pixels a side."""
    values = np.atleast_3d(drawable(image))
    stride = -(-max(values.shape[:2]) // 256)
    values = values[::stride, ::stride] * np.ones(3)
    return np.asarray(np.nan_to_num(_norm(values, limits)(values)))


def _norm(values: Floats, limits: tuple[float, float] | None) -> Normalize:
    known = values[~np.isnan(values)]
    low, high = limits or ((known.min(), known.max()) if known.size else (0, 1))
    return Normalize(low, high, clip=True)


def new_axes(figure: Figure, x_label: str, y_label: str, *, grid: str = "y") -> Axes:
    axes = figure.add_subplot(facecolor="none", axisbelow=True)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set(color="#9aa4ae", linewidth=1)
    for name, axis, label in (("x", axes.xaxis, x_label), ("y", axes.yaxis, y_label)):
        axis.set_label_text(label, color=INK, size=12)
        axis.labelpad = 6
        axis.set_tick_params(labelsize=FONT_SIZE, labelcolor=SOFT, color="#9aa4ae", pad=4)
        axis.set_tick_params(gridOn=name == grid, grid_color="#e9ecef", grid_linewidth=1)
    axes.yaxis.set_tick_params(left=False)
    return axes


class _Numbers(ScalarFormatter):
    """Each tick written in full, with no offset or power of ten that stands elsewhere."""

    def __init__(self, *, log: bool = False) -> None:
        super().__init__(useOffset=False, useMathText=False, useLocale=False, usetex=False)
        self.set_scientific(False)
        self._log = log

    def format_ticks(self, values: list[float]) -> list[str]:
        largest = max(map(abs, values), default=0)
        labels = []
        for value, plain in zip(values, super().format_ticks(values), strict=True):
            size = abs(value) if self._log else largest
            if abs(value) <= 1e-12 * size:
                labels.append("0")
            elif not 1e-3 <= size < 1e12:
                labels.append(scientific(value, digits=10))
            elif size >= 1e4:
                labels.append(f"{value:,.12g}" if np.ptp(values) < size / 100 else _short(value))
            else:
                labels.append(f"{value:,.10g}" if self._log or size >= 1e3 else plain)
        return labels


_short = EngFormatter(sep="", usetex=False, useMathText=False).format_eng


def scale_to(
    axis: Axis, values: Floats, ticks: int, limits: tuple[float, float] | None = None
) -> tuple[float, float]:
    """Fits an axis to the values, or to `limits`, with about `ticks` ticks. Returns its ends."""
    log = axis.get_scale() == "log"
    known = drawable(limits or values, log)
    known = known[~np.isnan(known)]
    ends = np.array([known.min(), known.max()] if known.size else [1.0, 1.0])
    if ends[1] - ends[0] <= max(1e-9 * abs(ends[1]), 1e-100):
        ends = ends * [0.5, 2] if log else ends + np.array([-1, 1]) * max(0.1 * abs(ends[1]), 1e-3)
    elif not limits and log:
        ends *= (ends[1] / ends[0]) ** np.array([-0.04, 0.04])
    elif not limits:
        ends += (ends != 0) * np.ptp(ends) * [-0.04, 0.04]  # an axis that starts at 0 stays there
    (axis.axes.set_xlim if axis is axis.axes.xaxis else axis.axes.set_ylim)(*ends)
    if log and ends[1] > 4 * ends[0]:
        few = 3 * math.log10(ends[1] / ends[0]) <= ticks + 2
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if few else (1,), numticks=ticks + 2))
    else:
        whole = not limits and known.size > 1 and np.ptp(known) > 1 and not np.any(known % 1)
        axis.set_major_locator(MaxNLocator(ticks + 2, steps=[1, 2, 5, 10], integer=bool(whole)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(_Numbers(log=log))
    return float(ends[0]), float(ends[1])


def _label_x(axes: Axes, labels: Mapping[Any, str], width: float) -> None:
    """Labels those of these places that have room, from the left."""
    kept, taken, (low, high) = {}, -math.inf, axes.get_xlim()
    for at, label in sorted(item for item in labels.items() if low <= item[0] <= high):
        x = (width - 70) * (axes.transScale + axes.transLimits).transform((at, 1))[0]
        reach = text_width(label := fit(label, 150)) / 2
        if x - reach > taken:
            kept[at], taken = label, x + reach + 4
    axes.set_xticks(list(kept), list(kept.values()))


def _legend(figure: Figure, width: float) -> float:
    """Puts a legend under the chart, in as many columns as fit, and returns its height."""
    handles, labels = figure.axes[0].get_legend_handles_labels() if figure.axes else ([], [])
    names = [fit(label[1:], width - 50) for label in labels]
    if not names:
        return 0
    widths = [text_width(name) + 42 for name in names]
    columns = len(names) if sum(widths) <= width else max(1, int(width // max(widths)))
    figure.legend(
        handles,
        names,
        loc="lower left",
        ncols=columns,
        frameon=False,
        fontsize=FONT_SIZE,
        labelcolor=INK,
        borderaxespad=0,
        borderpad=0.2,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    return 6 + 18 * math.ceil(len(names) / columns)


def pen_for(index: int) -> dict[str, Any]:
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": marker, "markersize": 6, "mew": 0}


def plot(axes: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> Line2D:
    # Unclipped, so that a mark on the edge is whole.
    return axes.add_line(Line2D(x, y, clip_on=False, in_layout=False, **style))


def whiskers(axes: Axes, ends: Floats, colour: str) -> None:
    """Error bars from [end, x or y, bar], as one line with gaps, which keeps a page small."""
    if ends.size:
        x, y = np.vstack([ends, np.full_like(ends[:1], np.nan)]).transpose(1, 2, 0).reshape(2, -1)
        plot(axes, x, y, color=colour, linewidth=1.3, alpha=0.7, solid_capstyle="butt")


def drawable(values: ArrayLike, log: bool = False) -> Floats:
    """The values as floats, with NaN in place of any that has no position on an axis."""
    numbers = np.asarray(values, dtype=np.float64)
    placed = np.abs(numbers) <= 1e100  # much beyond, an axis's own arithmetic overflows
    return np.where(placed & (numbers >= 1e-100) if log else placed, numbers, np.nan)


def text_width(text: str) -> float:
    """A generous guess at a label's points, since only the reader's browser knows the font."""
    return sum(map(_character_width, text))


def _character_width(character: str) -> float:
    if character in "MWmw@%…" or unicodedata.east_asian_width(character) in "WF":
        return 11.5
    return 4.2 if character in " .,:;'()-fijlrtI" else 8.4 if character.isupper() else 7.3


def fit(text: str, room: float) -> str:
    """The text on one line of at most `room` points, without its middle if need be."""
    text = shorten(text, max(3, int(room / 4)))
    text = "".join(each if each.isprintable() else " " for each in text)
    limit = len(text)
    while limit > 3 and text_width(shorten(text, limit)) > room:
        limit -= 1
    return shorten(text, max(3, limit))
