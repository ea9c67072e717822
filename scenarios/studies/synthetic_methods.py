"""All six synthesisers side by side on a patient table, at epsilon 1."""

import time
from pathlib import Path

from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic import CTGAN, METHODS, TVAE, evaluate, fit
from fedsim.report.page import Heading, Table, Text, write_page
from fedsim.report.synthesis import write_evaluation
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._patients import SCHEMA, TARGET, comparison, patients


def run(out: Path, *, quick: bool = False) -> StudyResult:
    rows = 500 if quick else 20_000
    real, holdout = patients(rows, seed=0), patients(rows // 2, seed=1)
    methods = {name: kind() for name, kind in METHODS.items()}
    if quick:
        methods |= {"tvae": TVAE(steps=3), "ctgan": CTGAN(steps=3)}
    results, seconds = {}, []
    for name, method in methods.items():
        started = time.process_time()
        generator = fit(
            real, epsilon=1, method=method, schema=SCHEMA, stream=SecretStream.from_seed(0)
        )
        seconds.append(time.process_time() - started)
        target = None if quick else TARGET
        results[name] = evaluate(
            real, generator.sample(rows, seed=0), holdout=holdout, target=target
        )
        write_evaluation(out / f"synthetic_methods_{name}.html", results[name], generator)
    best = min(results, key=lambda name: results[name].two_way_tvd or 0.0)
    page = write_page(
        out / "synthetic_methods.html",
        title="Six ways to make a private synthetic table",
        lead=f"{rows:,} made-up patients, at epsilon 1 and delta 1e-9. Here {best} keeps pairs of "
        "columns best.",
        kind="study",
        blocks=[
            *comparison(results),
            Heading("Time to fit"),
            Table(["Method", *methods], [["CPU seconds", *seconds]]),
            Text(
                "Bounds and categories are declared. Each method's own evaluation, with every "
                "column's plot, lies beside this page as synthetic_methods_NAME.html."
            ),
        ],
    )
    return StudyResult(
        page, {"two_way_tvd": {name: each.two_way_tvd for name, each in results.items()}}
    )
