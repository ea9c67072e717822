"""The error of a private mean against its clamping bound: bias below, noise above."""

from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.report.page import LineChart, Mark, Series, Table, write_page
from fedsim.scenarios.catalogue import StudyResult

ROWS, RATE, EPSILON = 200, 10, 0.5
BOUNDS = (10, 11, 12, 13, 14, 15, 16, 17, 18, 20, 25, 30, 40, 50)


def run(out: Path, *, quick: bool = False) -> StudyResult:
    samples = np.random.default_rng(0).poisson(RATE, (10 if quick else 400, ROWS))
    rows = []
    for bound in BOUNDS:
        # The same noise at every bound keeps chance out of the comparison between them.
        stream = dp.SecretStream.from_seed(0)
        releases = [
            dp.mean(
                sample,
                bounds=(0, bound),
                rows=ROWS,
                epsilon=EPSILON,
                neighbours="replace",
                stream=stream,
            )
            for sample in samples
        ]
        bias = _rms(samples.clip(0, bound).mean(axis=1) - samples.mean(axis=1))
        noise = 2**0.5 * releases[0].scale
        seen = _rms(np.array([release.value for release in releases]) - samples.mean(axis=1))
        rows.append([bound, bias, noise, float(np.hypot(bias, noise)), seen])
    _, biases, noises, totals, measured = np.array(rows).T
    best = int(totals.argmin())
    series = [
        Series("Both", BOUNDS, totals, colour=0),
        Series("Measured", BOUNDS, measured, style="points", colour=0),
        Series("Clamping alone", BOUNDS, biases, style="dashed", colour=1),
        Series("Noise alone", BOUNDS, noises, style="dashed", colour=2),
    ]
    mark = Mark(BOUNDS[best], totals[best], f"Least at {BOUNDS[best]}")
    page = write_page(
        out / "clamping_bound.html",
        title="Where to clamp",
        lead=f"A low bound cuts off real values, and a high one pays for noise. Here the best "
        f"bound is {BOUNDS[best]}. Choose a bound from public knowledge or with find_bounds: "
        "trying bounds on the real rows spends privacy.",
        blocks=[
            LineChart("Error against the sample mean", "Upper bound", "RMSE", series, marks=[mark]),
            Table(
                ["Bound", "Clamping alone", "Noise alone", "Both", "Measured"],
                rows,
                note=f"The mean of a public {ROWS} Poisson({RATE}) values at epsilon {EPSILON:g}, "
                f"for replacing one, over {len(samples):,} samples.",
            ),
        ],
    )
    return StudyResult(
        page, {"bounds": BOUNDS, "best": BOUNDS[best], "expected": totals, "measured": measured}
    )


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
