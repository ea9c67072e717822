"""Private against plain linear regression, with a search over the split of its budget."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.dp.statistics.regression import USUAL_SPLIT
from fedsim.report.page import Heading, Heatmap, LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult

ROWS, EPSILONS, SEARCHED_AT = 2000, (0.1, 0.3, 1.0, 3.0, 10.0), 1.0
X_BOUNDS, Y_BOUNDS = (0, 10), (0, 30)
WEIGHTS = (0.5, 2, 4, 16)


def run(out: Path, *, quick: bool = False) -> StudyResult:
    random = np.random.default_rng(0)
    x = random.uniform(*X_BOUNDS, ROWS)
    y = (2 * x + 5 + random.normal(0, 2, ROWS)).clip(*Y_BOUNDS)
    plain, trials = dp.Line(*np.polyfit(x, y, 1)), 2 if quick else 50

    def fits(epsilon: float, split: Mapping[str, float]) -> list[dp.Line]:
        stream = dp.SecretStream.from_seed(0)
        return [
            dp.linear_regression(
                x,
                y,
                bounds=X_BOUNDS,
                target_bounds=Y_BOUNDS,
                epsilon=epsilon,
                split=split,
                stream=stream,
            ).value
            for _ in range(trials)
        ]

    def gap(lines: list[dp.Line]) -> float:
        return float(
            np.median([np.abs(each.predict(x) - plain.predict(x)).mean() for each in lines])
        )

    def split_of(xx: float, xy: float) -> dict[str, float]:
        return {**USUAL_SPLIT, "xx": xx, "xy": xy}

    by_epsilon = {epsilon: fits(epsilon, USUAL_SPLIT) for epsilon in EPSILONS}
    grid = np.array(
        [[gap(fits(SEARCHED_AT, split_of(xx, xy))) for xy in WEIGHTS] for xx in WEIGHTS]
    )
    best_xx, best_xy = (WEIGHTS[place] for place in np.unravel_index(grid.argmin(), grid.shape))

    ends = np.linspace(*X_BOUNDS, 30)
    series = [
        Series("Rows", x[:120], y[:120], style="points"),
        Series("Plain", ends, plain.predict(ends)),
    ]
    for epsilon in (EPSILONS[0], SEARCHED_AT):
        lines = [each.predict(ends) for each in by_epsilon[epsilon]]
        low, middle, high = np.quantile(lines, [0.05, 0.5, 0.95], axis=0)
        series.append(Series(f"Epsilon {epsilon:g}", ends, middle, low, high, style="dashed"))
    rows = [
        [
            f"{epsilon:g}",
            np.median([abs(each.slope - plain.slope) for each in lines]),
            np.median([abs(each.intercept - plain.intercept) for each in lines]),
            gap(lines),
        ]
        for epsilon, lines in by_epsilon.items()
    ]
    page = write_page(
        out / "private_regression.html",
        title="A private line against the plain one",
        lead=f"On {ROWS:,} made-up rows the plain line is {plain}. The private one comes from five "
        "kinds of noisy sum, which share one epsilon.",
        blocks=[
            LineChart("Nine in ten private lines lie in each band", "x", "y", series),
            Table(
                ["Epsilon", "Slope's error", "Intercept's error", "Mean gap between the lines"],
                rows,
                note=f"Medians of {trials} releases, with the default split.",
            ),
            Heading("Splitting the budget"),
            Heatmap(
                f"Mean gap at epsilon {SEARCHED_AT:g}, the other weights as by default",
                [f"xx {weight:g}" for weight in WEIGHTS],
                [f"xy {weight:g}" for weight in WEIGHTS],
                grid,
            ),
            Text(
                f"The least gap here is {grid.min():.3f}, with xx {best_xx:g} and xy {best_xy:g}; "
                f"the default split gives {gap(by_epsilon[SEARCHED_AT]):.3f}. Search on public or "
                "made-up rows like these: on real ones, every trial would be charged."
            ),
        ],
    )
    return StudyResult(
        page,
        {
            "gap": {epsilon: gap(lines) for epsilon, lines in by_epsilon.items()},
            "best_split_gap": grid.min(),
        },
    )
