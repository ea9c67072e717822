"""A survival model's curves beside those of Kaplan and Meier."""

import warnings
from typing import Any

import numpy as np

from fedsim.data.follow_up import survival_at, unsigned
from fedsim.dp.floats import Floats
from fedsim.dp.intervals import Interval
from fedsim.federation import survival_metrics
from fedsim.federation.metrics import Array
from fedsim.federation.result import HeldOut, NoisedScore, Result
from fedsim.report.markup import shorten
from fedsim.report.page import Block, LineChart, Series, Table, Text, show
from fedsim.report.run.diagnostics import with_interval
from fedsim.report.wording import counted

_BANDS = {2: ("Lower risk", "Higher risk"), 3: ("Lowest third", "Middle third", "Highest third")}
_EVENTS_FOR_THIRDS = 30
_POINTS = 120


def survival_quality(result: Result, held_out: HeldOut) -> list[Block]:
    """The mean predicted curve against the observed one: for all rows, and by predicted risk."""
    curves, targets, horizon = held_out.predictions, held_out.targets, result.horizon or 1.0
    (times, events), grid = unsigned(targets), np.linspace(0, horizon, _POINTS + 1)
    seen, name = int((events & (times <= horizon)).sum()), shorten(result.target, 60)
    names = _BANDS[3 if seen >= _EVENTS_FOR_THIRDS else 2]
    order = np.argsort(survival_metrics.log_risks(curves), kind="stable")
    parts = {"All rows": order, **dict(zip(names, np.array_split(order, len(names)), strict=True))}
    found = {
        label: (*kaplan_meier(targets[rows], grid), _mean_curve(curves[rows], grid))
        for label, rows in parts.items()
        if len(rows)
    }
    observed, low, high, predicted = found["All rows"]
    whole = [
        Series("Kaplan-Meier", grid, observed, low, high),
        Series("Mean predicted", grid, predicted, style="dashed"),
    ]
    by_risk = []
    for colour, label in enumerate(label for label in names if label in found):
        by_risk += [
            Series(label, grid, found[label][0], colour=colour),
            Series("", grid, found[label][-1], style="dashed", colour=colour),
        ]
    rows = []
    for label, (*estimate, predicted) in found.items():
        for at in range(_POINTS // 4, _POINTS + 1, _POINTS // 4):
            value, lower, upper = (float(each[at]) for each in estimate)
            shown = with_interval(Interval(value, lower, upper)) if lower < upper else show(value)
            followed = int((times[parts[label]] >= grid[at]).sum())
            rows.append(
                [label, f"{float(f'{grid[at]:.4g}'):,.12g}", followed, predicted[at], shown]
            )
    return [
        Text(
            f"Of {counted(len(times), 'held-out row')}, {seen:,} had the event by the horizon, "
            f"where {name} is {show(horizon)}. The C-index is the share of pairs in which the row "
            "with the earlier event was given the higher risk. Chance scores 0.5."
        ),
        _chart("Survival, predicted and observed", name, whole, "With a 95% band at each time."),
        _chart("Survival by predicted risk", name, by_risk, "Kaplan-Meier; dashed, the predicted."),
        Table(
            ["Rows", name, "At risk", "Predicted survival", "Kaplan-Meier, with 95% interval"],
            rows,
            "Survival at four times",
        ),
    ]


def noised_curves(result: Result, score: NoisedScore) -> list[Block]:
    """The observed curves of the lower and the higher bands of risk, if noise leaves them clear."""
    table, times = np.array(score.life_table), np.append(0, score.times)
    series, half = [], len(table) // 2
    for label, bands in zip(_BANDS[2], (table[:half], table[half:]), strict=True):
        cells = bands.sum(axis=0)
        if cells.sum() < 10 * score.deviation * np.sqrt(bands.size):
            return [Text("The held-out rows are too few to draw their curves through the noise.")]
        events, censored = np.split(cells[:-1], 2)
        at_risk = cells.sum() - (events + censored).cumsum() + events + censored / 2
        survival = np.cumprod(np.append(1, 1 - events / at_risk.clip(1))).clip(0, 1)
        clear = np.append(True, np.minimum.accumulate(at_risk) > 5 * score.deviation * half**0.5)
        series.append(Series(label, times[clear], np.minimum.accumulate(survival)[clear]))
    title = "Observed survival by predicted risk" + ", from noised counts" * bool(score.deviation)
    return [_chart(title, shorten(result.target, 60), series, "")]


def kaplan_meier(targets: Array, grid: Floats) -> tuple[Floats, Floats, Floats]:
    """The estimate and its 95% limits at these times. They are NaN once no row is left to tell."""
    from scipy import stats  # slow to import

    times, events = unsigned(targets)
    curve = stats.ecdf(stats.CensoredData.right_censored(times, ~events)).sf
    with warnings.catch_warnings(action="ignore"):  # the limits are undefined at 0 and 1
        limits: Any = curve.confidence_interval(method="log-log")
    value = curve.evaluate(grid)
    value = np.where((grid > times.max()) & (value > 0), np.nan, value)
    low, high = (each.evaluate(grid) + 0 * value for each in (limits.low, limits.high))
    return value, np.where(np.isnan(low), value, low), np.where(np.isnan(high), value, high)


def _mean_curve(curves: Floats, grid: Floats) -> Floats:
    """Of curves in order of risk, which a couple of thousand of them stand for."""
    step = len(curves) // 2000 + 1
    return np.asarray(survival_at(curves[step // 2 :: step], grid.tolist()).mean(axis=0))


def _chart(title: str, time: str, series: list[Series], note: str) -> LineChart:
    lowest = min(np.nanmin(np.asarray(each.y if each.low is None else each.low)) for each in series)
    limits = (max(0.0, 1 - 1.1 * (1 - float(lowest)) - 0.01), 1.0)
    return LineChart(title, time, "Share without the event", series, y_range=limits, note=note)
