"""What can be said of a model from noised counts of held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.intervals import Interval
from fedsim.federation.result import NoisedMetrics, NoisedScore, Result
from fedsim.federation.thresholds import share_above
from fedsim.report.markup import shorten
from fedsim.report.page import Block, Figures, Heading, LineChart, Series, Table, Text, show
from fedsim.report.run.diagnostics import Z95
from fedsim.report.run.quality import (
    MOST_WITH_INTERVALS,
    RANKING,
    RATES,
    calibration_chart,
    estimates_chart,
    roc_chart,
)
from fedsim.report.run.survival import noised_curves
from fedsim.report.wording import SCORE_NAMES, counted

_CALIBRATION = ("mean_predicted", "mean_observed", "calibration_gap", "calibration_slope")


def noised_figures(score: NoisedScore | None) -> dict[str, object]:
    if score is None:
        return {}
    label = "{}, noised" if score.deviation else "{}"
    return {
        label.format(SCORE_NAMES.get(name, name)): (
            value,
            f"± {show(score.margins[name])} from noise" if score.margins.get(name) else "",
        )
        for name, value in score.informative().items()
    }


def noised_quality(result: Result, *, threshold: float | None = None) -> list[Block]:
    score = result.noised_score
    if score is None:
        return [Text("No score was released with this model.")]
    rows = counted(score.rows, "held-out row")
    if result.test_after and score.noised_rows is not None:
        rows = f"about {counted(score.noised_rows, 'row')} with {result.test_after}"
    text = f"The model was scored on {rows}, which it never saw. "
    if score.deviation:
        text += (
            f"The scores come from sums with noise of deviation {show(score.deviation)} on each "
            "count, which was charged to those rows. Each ± covers that noise 19 times in 20, and "
            "leaves out the luck of which rows were held out."
        )
    else:
        text += "No noise was added to the scores."
    if not score.informative():
        text += " They were too few for any score to stand out of the noise."
    blocks: list[Block] = [Text(text)]
    if score.life_table:
        blocks += noised_curves(result, score)
    if len(score.counts) == 2:
        blocks += _binary(result, score, threshold)
    return [*blocks, *_table({"All rows": score}, _CALIBRATION, "", "Calibration"), *_groups(score)]


def _binary(result: Result, score: NoisedScore, threshold: float | None) -> list[Block]:
    counts, edges = np.array(score.counts), np.array(score.edges)
    if not score.gains():
        return [Text("One class has too few held-out rows to draw through the noise.")]
    false, true = share_above(counts[0]), share_above(counts[1])
    source = ", from noised counts" if score.deviation else ""
    blocks: list[Block] = [
        roc_chart(false, true, source=source),
        LineChart(
            f"By threshold{source}",
            "Threshold of probability",
            "Share",
            [Series("Sensitivity", edges, true), Series("Specificity", edges, 1 - false)],
            x_range=(0, 1),
            y_range=(0, 1),
            note=f"The positive class is “{shorten(result.classes[-1], 60)}”.",
        ),
    ]
    if (drawn := _reliability(counts, edges, score.deviation)) is not None:
        blocks.append(replace(drawn, title=f"Calibration{source}"))
    if threshold is not None and len(edges) > 2:
        at = 1 + int(np.abs(edges[1:-1] - threshold).argmin())
        detail = f"at a threshold of {edges[at]:.3g}"
        rates = {"Sensitivity": (true[at], detail), "Specificity": (1 - false[at], detail)}
        blocks.append(Figures(rates))
    return blocks


def _reliability(counts: Floats, edges: Floats, deviation: float) -> LineChart | None:
    """Joins neighbouring bins until each point stands clear of their noise."""
    points, first, middles = [], 0, (edges[:-1] + edges[1:]) / 2
    for last in range(1, counts.shape[1] + 1):
        own, noise = counts[:, first:last], deviation * np.sqrt(last - first)
        if own.sum() > max(12 * noise, counts.sum() / 20):
            share = own[1].sum() / own.sum()
            reach = Z95 * noise * np.hypot(share, 1 - share) / own.sum()
            claimed = np.average(middles[first:last], weights=own.sum(axis=0).clip(0))
            points.append([claimed, share, share - reach, share + reach])
            first = last
    if len(points) < 2 or counts.shape[1] < 6:  # a wide bin's middle says little of its rows
        return None
    return calibration_chart(np.clip(points, 0, 1))


def _groups(score: NoisedScore) -> list[Block]:
    if not score.groups:
        return []
    text = (
        "Each ± covers the noise. A dash is a score that noise hides, as it does in a small group."
    )
    if score.counts:
        text += f" A row is called positive from a probability of {score.threshold:g}."
    blocks: list[Block] = [Heading("Groups"), Text(text)]
    blocks += _table(score.groups, RANKING, "Group", "Scores")
    blocks += _table(score.groups, _CALIBRATION[:-1], "Group", "Calibration")
    found = [
        {
            name: Interval(value, *np.clip(value + each.margins[name] * np.array([-1, 1]), 0, 1))
            for name, value in each.clear().items()
            if name in RATES
        }
        for each in score.groups.values()
    ]
    if any(found) and len(found) <= MOST_WITH_INTERVALS:
        note = "The bars cover the noise."
        blocks.append(
            estimates_chart("Errors by group", [*score.groups], found, RATES, "Share", note)
        )
    return blocks


def _table(
    parts: Mapping[str, NoisedMetrics], scores: Sequence[str], noun: str, caption: str
) -> list[Block]:
    """Nothing if noise hides every one of the `scores`."""
    clear = {name: part.clear() for name, part in parts.items()}
    scores = [score for score in scores if any(score in each for each in clear.values())]
    rows = [
        [
            name,
            part.noised_rows,
            *(
                f"{show(part.metrics[score])} ± {show(part.margins.get(score, 0.0))}"
                if score in clear[name]
                else None
                for score in scores
            ),
        ]
        for name, part in parts.items()
    ]
    columns = [noun, "Rows, noised", *map(SCORE_NAMES.__getitem__, scores)]
    return [Table(columns, rows, caption)] if scores else []
