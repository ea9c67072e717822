"""The charts of a medical paper: a forest plot, and survival curves over their numbers at risk."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedsim.report.charts import drawing as kit
from fedsim.report.charts.drawing import FONT_SIZE, GREY, INK, SOFT, Drawing, OwnChart
from fedsim.report.markup import left_out
from fedsim.report.page import LineChart, Series

_MOST_EFFECTS, _MOST_GROUPS, _LINE = 60, 8, 17


@dataclass(frozen=True)
class ForestPlot(OwnChart):
    """A row for each of the `labels`: its estimate and limits, and then its text.

    `effects` has those three numbers for each. `ratios` are drawn on a log scale, about 1. A limit
    that has no place on the axis ends in an arrow.
    """

    labels: Sequence[str]
    effects: ArrayLike
    texts: Sequence[str]
    x_label: str
    _: KW_ONLY
    ratios: bool = False

    def description(self) -> str:
        return f"A forest plot of {self.x_label}, for {', '.join(self.labels)}."

    def draw_on(self, drawing: Drawing, width: float) -> float:
        given = np.reshape(np.asarray(self.effects, float), (-1, 3))[:_MOST_EFFECTS]
        placed, rows, null = (
            kit.drawable(given, self.ratios),
            np.arange(len(given)),
            int(self.ratios),
        )
        axes = kit.new_axes(drawing.figure, kit.fit(self.x_label, 0.5 * width), "", grid="x")
        axes.set(xscale="log" if self.ratios else "linear", ylim=(len(rows) - 0.4, -0.6))
        # An axis that ended at exactly 0 would get no margin.
        least, most = kit.scale_to(axes.xaxis, np.append(placed, null + 1e-12), 4)
        axes.set_yticks(rows, [kit.fit(label, 0.28 * width) for label in self.labels[: len(rows)]])
        axes.tick_params(axis="y", labelcolor=INK)
        axes.axvline(null, color=GREY, linewidth=1.2, dashes=(2.5, 2.5))
        pen = kit.pen_for(0) | {"linestyle": "none"}
        ends = given[:, 1:].clip(least, most).T
        kit.whiskers(axes, np.array([[end, rows] for end in ends]), pen["color"])
        kit.plot(axes, placed[:, 0], rows, **pen | {"marker": "s", "markersize": 7})
        for end, marker, side in zip(ends, "<>", (1, 2), strict=True):
            is_open = np.isnan(placed[:, side]) & ~np.isnan(given[:, side])
            kit.plot(axes, end[is_open], rows[is_open], **pen | {"marker": marker})
        for row, text in enumerate(self.texts[: len(rows)]):
            at = {"xycoords": axes.get_yaxis_transform(), "va": "center"}
            _write(axes, kit.fit(text, 0.34 * width), (1, row), (12, 0), color=INK, **at)
        drawing.notes.append(left_out(len(self.labels), len(rows), "rows"))
        return 58 + 26 * len(rows)


@dataclass(frozen=True)
class SurvivalPlot(OwnChart):
    """`curves` are in percent. `at_risk` has each one's rows at each of the `times`."""

    x_label: str
    curves: Sequence[Series]
    times: Sequence[float]
    at_risk: Mapping[str, Sequence[str]]
    remark: str = ""

    def description(self) -> str:
        return f"Survival curves with numbers at risk, for {', '.join(self.at_risk)}."

    def draw_on(self, drawing: Drawing, width: float) -> float:
        curves = self.curves[:_MOST_GROUPS]
        lows = kit.drawable(np.concatenate([[99.0], *(np.asarray(c.low) for c in curves)]))
        step = 10 if np.nanmin(lows) < 80 else 2
        floor = np.nanmin(lows) // step * step
        chart = LineChart(
            self.title,
            self.x_label,
            "Survival, %",
            curves,
            x_range=(0, self.times[-1]),
            y_range=(floor if floor > 30 else 0, 100),
        )
        # The notes would count the times at which a curve has ended.
        height = kit.draw_lines(chart, Drawing(drawing.figure), width)
        axes = drawing.figure.axes[0]
        axes.set_xticks(
            self.times, [f"{time:,.4g}" if time < 1e4 else f"{time:,.0f}" for time in self.times]
        )
        if self.remark:
            _write(axes, self.remark, (0, 0), (8, 10), xycoords="axes fraction", color=INK)
        foot: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "va": "top"}
        _write(axes, "At risk", (0, 0), (-30, -46), ha="right", color=SOFT, weight="bold", **foot)
        for row, curve in enumerate(curves):
            down, colour = -46 - _LINE * (row + 1), kit.pen_for(row)["color"]
            name = kit.fit(curve.name, 0.27 * width)
            _write(axes, name, (0, 0), (-30, down), ha="right", color=colour, **foot)
            for time, count in zip(self.times, self.at_risk[curve.name], strict=True):
                _write(axes, count, (time, 0), (0, down), ha="center", color=INK, **foot)
        for line in axes.lines:  # the numbers at risk are the legend
            line.set(label="", marker="none")
        drawing.notes.append(left_out(len(self.curves), len(curves), "groups"))
        return height + _LINE * (len(curves) + 1.5)


def _write(
    axes: Any, text: str, at: tuple[float, float], offset: tuple[float, float], **style: Any
) -> None:
    place = {"textcoords": "offset points", "annotation_clip": False, "size": FONT_SIZE}
    axes.annotate(text, at, offset, **place, **style)
