"""Noise and error of a private count at several epsilons, on two neighbouring tables."""

import math
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.report.page import Heading, LineChart, Series, Table, write_page
from fedsim.scenarios.catalogue import StudyResult

COUNT, EPSILONS, DRAWN = 500, (0.01, 0.1, 0.5, 1.0, 3.0), (0.1, 1.0, 3.0)
FIGURES = ("epsilon", "real_error", "integer_error", "bound", "within", "odds", "most_odds")


def run(out: Path, *, quick: bool = False) -> StudyResult:
    trials, stream = 5000 if quick else 400_000, dp.SecretStream.from_seed(0)
    charts, rows = [], []
    for epsilon in EPSILONS:
        without, with_one = (
            dp.geometric(np.full(trials, count), epsilon=epsilon, stream=stream)
            for count in (COUNT, COUNT + 1)
        )
        real = dp.laplace(np.zeros(trials), sensitivity=1, epsilon=epsilon, stream=stream)
        errors = np.abs(without.value - COUNT)
        odds = np.mean(with_one.value > COUNT) / np.mean(without.value > COUNT)
        rows.append(
            [
                f"{epsilon:g}",
                np.abs(real.value).mean(),
                errors.mean(),
                without.error,
                np.mean(errors <= without.error),
                odds,
                math.exp(epsilon),
            ]
        )
        if epsilon in DRAWN:
            reach = max(round(4 / epsilon), 3)
            answers = np.arange(COUNT - reach, COUNT + reach + 2)
            series = [
                Series(name, answers, [np.mean(release.value == answer) for answer in answers])
                for name, release in ((f"{COUNT} people", without), ("One more", with_one))
            ]
            charts.append(LineChart(f"Epsilon {epsilon:g}", "Answer", "Probability", series))
    columns = ["Epsilon", "Mean error, real", "Mean error, integer", "95% bound", "Within it"]
    page = write_page(
        out / "noisy_counts.html",
        title="What epsilon does to a count",
        lead=f"Two tables differ by one person. A count's mean error is {rows[0][2]:.3g} at "
        f"epsilon {EPSILONS[0]:g}, and {rows[-1][2]:.2g} at {EPSILONS[-1]:g}. The larger the "
        "error, the more the two tables' answers overlap.",
        blocks=[
            *charts,
            Heading("Error, and what an observer learns"),
            Table(
                [*columns, "Odds", "e^epsilon"],
                rows,
                note=f"From {trials:,} releases each. Real is the Laplace mechanism, and integer "
                f"the geometric one. Odds is how many times likelier an answer above {COUNT} is "
                "with the extra person. No test can do better than e^epsilon.",
            ),
        ],
    )
    return StudyResult(page, dict(zip(FIGURES, zip(*rows, strict=True), strict=True)))
