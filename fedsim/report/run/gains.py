"""What acting on the predictions would give: the chosen threshold, gains, lift and cost."""

from dataclasses import replace

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.federation.result import HeldOut, Result
from fedsim.federation.thresholds import SHARES, Gains
from fedsim.report.page import Block, Figures, Heading, LineChart, Mark, Series, Table, Text, show
from fedsim.report.run.diagnostics import Z95, share
from fedsim.report.run.quality import CHANCE
from fedsim.report.wording import percent

_LEAST_FLAGGED = 10  # rows, or deviations of their noise, below which lift is mostly luck


def acting(result: Result, held_out: HeldOut | None, threshold: float) -> list[Block]:
    """From the exact held-out rows, or else from the noised counts. Nothing without two classes."""
    if not (gains := result.gains_of(held_out)):
        return []
    source = "" if gains.exact else ", from noised counts"
    flagged, caught = (float(each) for each in gains.at(threshold))
    figures: dict[str, object] = {
        "Threshold": (threshold, result.decision.why if threshold == result.threshold else ""),
        "Rows flagged": percent(flagged),
        "Positives caught": percent(caught),
        "Lift": (caught / flagged if flagged else None, "times what chance would catch"),
    }
    here, rate = f"threshold {threshold:.3g}", gains.base_rate
    shares, catches = gains.at(gains.edges[::-1])
    noise = 0.0 if gains.exact or not result.noised_score else result.noised_score.deviation
    fewest = _LEAST_FLAGGED * max(1, noise * np.sqrt(gains.counts.shape[1]))
    steps = np.geomspace(np.clip(fewest / gains.counts.sum(), 0.01, 0.5), 1, 100)
    lifts = gains.table(steps)
    charts: list[Block] = [
        LineChart(
            f"Gains{source}",
            "Share of rows reviewed, likeliest first",
            "Share of positives caught",
            [Series("Model", shares, catches), CHANCE],
            x_range=(0, 1),
            y_range=(0, 1),
            marks=[Mark(flagged, caught, here)],
        ),
        LineChart(
            f"Lift{source}",
            "Share of rows reviewed, likeliest first",
            "Lift",
            [Series("Model", lifts["flagged"], lifts["lift"]), replace(CHANCE, y=[1, 1])],
            x_range=(0, 1),
            marks=[Mark(flagged, caught / flagged, here)] if flagged >= steps[0] else [],
        ),
    ]
    if miss_cost := result.decision.miss_cost:
        cost, blind = 1000 * float(gains.costs(threshold, miss_cost)), [miss_cost * rate, 1 - rate]
        detail = f"{show(1000 * min(blind))} by flagging {('none', 'all')[np.argmin(blind)]}"
        figures["Cost of 1,000 rows"] = (cost, f"false alarms, against {detail}")
        charts.append(_costs(gains, miss_cost, Mark(flagged, cost, here), source))
    text = "A row is flagged at or above the threshold."
    if result.decision.review_share and gains.exact:
        text += " This one was read from the held-out rows, so it is not private, or in the model."
    table = _table(result, held_out, gains, source)
    return [Heading("Thresholds, gains and lift"), Text(text), Figures(figures), *charts, table]


def _costs(gains: Gains, miss_cost: float, chosen: Mark, source: str) -> LineChart:
    edges = gains.edges[::-1]
    costs, flagged = 1000 * gains.costs(edges, miss_cost), gains.at(edges)[0]
    return LineChart(
        f"Cost{source}",
        "Share of rows reviewed, likeliest first",
        "Cost of 1,000 rows, in false alarms",
        [Series("Model", flagged, costs), replace(CHANCE, y=costs[[0, -1]])],
        x_range=(0, 1),
        marks=[chosen],
        note=f"In hindsight the least is {show(costs.min())}, at {edges[costs.argmin()]:.3g}. If "
        "that is much lower, check the calibration.",
    )


def _table(result: Result, held_out: HeldOut | None, gains: Gains, source: str) -> Table:
    found = gains.table(sorted({*SHARES, result.decision.review_share or SHARES[0]})).dropna()
    if held_out:
        positive = held_out.targets == 1
        persons = None if held_out.persons is None else held_out.persons[positive]
        rates = [share(held_out.predictions[positive, 1] >= t, persons) for t in found["threshold"]]
        limits = np.array([[each.lower, each.upper] for each in rates if each])
        note = "With 95% intervals."
    else:
        assert result.noised_score is not None
        reach = _noise_in_caught(gains, found.index.to_numpy(), result.noised_score.deviation)
        limits = (found["caught"].to_numpy() + reach * [[-1], [1]]).T.clip(0, 1)
        note = (
            "The intervals cover the noise 19 times in 20. Figures are interpolated within "
            f"{gains.counts.shape[1]} bins of probability, so small shares are rough."
        )
    rows = [
        [
            percent(row["flagged"]),
            row["threshold"],
            f"{percent(row['caught'])} ({percent(low)} to {percent(high)})",
            percent(row["precision"]),
            row["lift"],
        ]
        for row, (low, high) in zip(found.to_dict("records"), limits, strict=True)
    ]
    columns = ["Rows reviewed", "Threshold", "Positives caught", "Precision", "Lift"]
    return Table(columns, rows, f"Reviewing the likeliest rows{source}", note=note)


def _noise_in_caught(gains: Gains, shares: Floats, deviation: float) -> Floats:
    """95% half-widths, by drawing the noise again around the noised counts."""
    noise = deviation * np.random.default_rng(0).standard_normal((200, *gains.counts.shape))
    redrawn = (replace(gains, counts=gains.counts + each) for each in noise)
    caught = [each.at(each.thresholds(shares))[1] for each in redrawn if 0 < each.base_rate < 1]
    return np.asarray(Z95 * np.std(caught, axis=0))
