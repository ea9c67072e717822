"""Rebuilding a secret column from noisy subset counts, beside the bound that DP gives."""

import math
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.dp.attacks import random_subsets, reconstruct_bits, reconstruction_bound
from fedsim.report.page import LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult

PEOPLE = 100
QUERIES = 400
DELTA = 1e-5
DEVIATIONS = [0.5, 1, 2, 3, 5, 8, 12, 20, 35, 60, 100, 200, 400, 1000]


def run(out: Path, *, quick: bool = False) -> StudyResult:
    stream, trials = dp.SecretStream.from_seed(0), 2 if quick else 100
    rng = np.random.default_rng(0)
    subsets = random_subsets(people=PEOPLE, queries=QUERIES, stream=stream)
    # Changing one bit moves every count that it is in by 1.
    sensitivity = math.sqrt(subsets.sum(axis=0).max())
    epsilons = [
        dp.epsilon([dp.Gaussian(noise_multiplier=each / sensitivity)], delta=DELTA)
        for each in DEVIATIONS
    ]

    def share_rebuilt(deviation: float) -> float:
        bits = rng.integers(2, size=PEOPLE)
        answers = subsets @ bits + rng.normal(0, deviation, QUERIES)
        return float(np.mean(reconstruct_bits(subsets, answers, deviation=deviation) == bits))

    shares = np.array([[share_rebuilt(each) for _ in range(trials)] for each in DEVIATIONS])
    rebuilt, margin = shares.mean(axis=1), 1.96 * shares.std(axis=1, ddof=1) / math.sqrt(trials)
    simple, tight = (
        [reconstruction_bound(epsilon=each, delta=DELTA, tight=tight) for each in epsilons]
        for tight in (False, True)
    )

    def chart(title: str, label: str, along: list[float]) -> LineChart:
        series = [
            Series("Rebuilt", along, rebuilt, rebuilt - margin, rebuilt + margin),
            Series("DP's simple bound", along, simple, style="dashed"),
            Series("DP's tight bound", along, tight, style="dashed"),
            Series("Guessing", along, [0.5] * len(along), style="reference"),
        ]
        return LineChart(title, label, "Share of the bits right", series, log_x=True)

    page = write_page(
        out / "reconstruction.html",
        kind="Study",
        title="Too many accurate counts give the table away",
        lead=f"From {QUERIES} counts over random halves of {PEOPLE} people, each with noise of "
        f"deviation 1, least squares rebuilds {rebuilt[1]:.1%} of their secret bits.",
        blocks=[
            Text(
                "No single count says anything of one person, and each is noisy, but together they "
                "are a system of equations (Dinur and Nissim 2003). Only noise that grows with the "
                "number of counts helps, which is the noise that DP asks for. The simple bound is "
                f"e^epsilon / 2 + delta. Bands are 95% intervals over {trials} generated columns."
            ),
            chart("By the noise on each count", "Deviation", DEVIATIONS),
            chart("By the epsilon of all the counts", "Epsilon", epsilons),
            Table(
                ["Deviation", "Epsilon", "Rebuilt", "Tight bound"],
                list(zip(map(str, DEVIATIONS), epsilons, rebuilt, tight, strict=True)),
            ),
        ],
    )
    return StudyResult(
        page, {"deviations": DEVIATIONS, "epsilons": epsilons, "rebuilt": rebuilt, "bound": tight}
    )
