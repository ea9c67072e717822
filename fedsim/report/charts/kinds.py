"""Plain descriptions of charts. A page draws them, and so does `Chart.figure`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Chart:
    title: str
    note: str = field(default="", kw_only=True)

    def figure(self, width: float = 6.5) -> "Figure":
        """The chart under its title, as a new matplotlib Figure that is `width` inches wide."""
        from fedsim.report.charts.drawing import draw

        return draw(self, width=72 * width, titled=True).figure


@dataclass(frozen=True)
class Series:
    """`low` and `high` draw a band, or error bars on points. NaN leaves a gap.

    A "reference" is a thin grey dashed line. `colour` numbers a colour, so that series can share.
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
    """A ring and a label on one point of interest."""

    x: float
    y: float
    label: str
    falling: bool = False  # the curve falls through the point, so the label keeps to its left


@dataclass(frozen=True)
class LineChart(Chart):
    """Lines and scatters. A point beyond `x_range` or `y_range` rests on that edge."""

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
    """Bars stand upright, or lie sideways when that gives long labels room.

    `low` and `high` give error bars to the series they name. Bars grow from `baseline`.
    "dots" mark the values alone, so that the axis can close in on small differences.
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
    """`values[i][j]` belongs to `rows[i]` and `columns[j]`. `limits` fixes the colour scale."""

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
    """Small pictures, [height, width] or [height, width, 3], over their captions.

    Each is stretched from black to white by itself, unless `limits` fixes one scale for all.
    """

    images: Mapping[str, ArrayLike]
    _: KW_ONLY
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for caption, image in self.images.items():
            shape = np.shape(image)
            if not all(shape) or len(shape) < 2 or shape[2:] not in ((), (3,)):
                raise ValueError(f"Image {caption!r} has the shape {shape}.")
