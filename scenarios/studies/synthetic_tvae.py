"""What privacy costs a TVAE: epsilon 5 against none."""

import math
from pathlib import Path

from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic import TVAE, evaluate, fit
from fedsim.report.page import Heading, Text, write_page
from fedsim.report.synthesis import histogram
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._patients import SCHEMA, TARGET, comparison, patients


def run(out: Path, *, quick: bool = False) -> StudyResult:
    rows = 500 if quick else 10_000
    real, holdout = patients(rows, seed=0), patients(rows // 2, seed=1)
    method, results = TVAE(steps=5 if quick else None), {}
    for name, epsilon in {"No privacy": math.inf, "Epsilon 5": 5.0}.items():
        generator = fit(
            real, epsilon=epsilon, method=method, schema=SCHEMA, stream=SecretStream.from_seed(0)
        )
        results[name] = evaluate(
            real, generator.sample(rows, seed=0), holdout=holdout, target=TARGET
        )
    plain, private = (result.two_way_tvd for result in results.values())
    fits = [{name: r.columns[place] for name, r in results.items()} for place in range(len(SCHEMA))]
    page = write_page(
        out / "synthetic_tvae.html",
        title="A TVAE with and without privacy",
        lead=f"On {rows:,} made-up patients, two-way TVD is {plain:.3f} with no privacy and "
        f"{private:.3f} at epsilon 5.",
        kind="study",
        blocks=[
            *comparison(results),
            Text(
                "Both have the same layers. The private one learns its columns' cells under noise "
                "and trains by DP-SGD, both within the one budget."
            ),
            Heading("Each column"),
            *map(histogram, fits),
        ],
    )
    return StudyResult(page, {"two_way_tvd": {"plain": plain, "private": private}})
