"""Laplace against Gaussian noise on a vector of means, as the vector grows."""

import math
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.report.page import LineChart, Series, Table, write_page
from fedsim.scenarios.catalogue import StudyResult

ROWS, EPSILON, DELTA = 10_000, 1.0, 1e-5
LENGTHS = (1, 2, 5, 10, 20, 50, 100, 300, 1000)


def run(out: Path, *, quick: bool = False) -> StudyResult:
    values, stream = 200 if quick else 5000, dp.SecretStream.from_seed(0)

    def errors(length: int) -> tuple[float, float]:
        zeros, l1, l2 = np.zeros(length), length / ROWS, math.sqrt(length) / ROWS
        draws = [
            (
                dp.laplace(
                    zeros, sensitivity=l1, epsilon=EPSILON, neighbours="replace", stream=stream
                ).value,
                dp.gaussian(
                    zeros,
                    sensitivity=l2,
                    epsilon=EPSILON,
                    delta=DELTA,
                    neighbours="replace",
                    stream=stream,
                ).value,
            )
            for _ in range(math.ceil(values / length))
        ]
        laplace, gaussian = np.sqrt(np.mean(np.array(draws) ** 2, axis=(0, 2)))
        return laplace, gaussian

    measured = np.array([errors(length) for length in LENGTHS])
    crossing = dp.gaussian_noise_for(epsilon=EPSILON, delta=DELTA) ** 2 * EPSILON**2 / 2
    series = [
        Series("Laplace", LENGTHS, measured[:, 0]),
        Series("Gaussian", LENGTHS, measured[:, 1]),
    ]
    rows = [
        [length, length / ROWS, math.sqrt(length) / ROWS, *pair]
        for length, pair in zip(LENGTHS, measured, strict=True)
    ]
    page = write_page(
        out / "laplace_or_gaussian.html",
        title="Laplace or Gaussian noise?",
        lead="Laplace noise grows with the number of values released, and Gaussian noise with its "
        f"root. At epsilon {EPSILON:g} and delta {DELTA:g}, Gaussian wins from "
        f"{math.ceil(crossing)} values on.",
        blocks=[
            LineChart("Error in each mean", "Means released", "RMS error", series, True, True),
            Table(
                ["Means", "L1 sensitivity", "L2 sensitivity", "Laplace error", "Gaussian error"],
                rows,
                note=f"Means of features in [0, 1] over a public {ROWS:,} rows, for replacing one "
                "row. Laplace noise needs no delta.",
            ),
        ],
    )
    return StudyResult(
        page,
        {
            "lengths": LENGTHS,
            "crossing": math.ceil(crossing),
            "laplace": measured[:, 0],
            "gaussian": measured[:, 1],
        },
    )
