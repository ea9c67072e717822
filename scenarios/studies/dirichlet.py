"""Ten classes over ten sites at Dirichlet 0.1 to 10: FedAvg, FedProx and SCAFFOLD."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.page import Block, Heading, Table, Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.charts import score_chart
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import split

ALPHA = "partition.alpha"
GOAL = 0.8


def run(out: Path, *, quick: bool = False) -> StudyResult:
    methods: dict[str, dict[str, Any]] = {"FedAvg": {"strategy.name": "fedavg"}}
    for mu in [1] if quick else [0.001, 0.01, 0.1, 1]:
        methods[f"FedProx, mu {mu}"] = {"strategy.name": "fedprox", "strategy.mu": mu}
    methods["SCAFFOLD"] = {"strategy.name": "scaffold"}
    found = sweep(
        "dirichlet",
        vary={ALPHA: [0.1] if quick else [0.1, 0.5, 1, 10], "method": methods},
        seeds=1 if quick else 3,
        overrides={"rounds": 2} if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    columns = ["Method", *(name for name, _ in split(found.runs, [ALPHA]))]
    rounds = [
        [method, *(rounds_to_goal(cell) for _, cell in split(rows, [ALPHA]))]
        for method, rows in split(found.rounds, ["method"])
    ]
    final = [
        [
            method,
            *(sections.mean_and_deviation(cell["accuracy"]) for _, cell in split(rows, [ALPHA])),
        ]
        for method, rows in split(found.runs, ["method"])
    ]
    accuracy = found.runs.groupby([ALPHA, "method"])["accuracy"].mean().unstack()
    skewed = accuracy.iloc[0]
    findings: list[Block] = [
        Heading("How fast, and how far"),
        Text(
            f"At alpha {accuracy.index[0]:g}, {skewed.idxmax()} ends highest, with an accuracy of "
            f"{skewed.max():.2f}. FedAvg ends at {skewed['FedAvg']:.2f}."
        ),
        Table(columns, rounds, f"Rounds to {GOAL:.0%} accuracy", note="The median over the seeds."),
        Table(columns, final, "Final accuracy", note="The mean and standard deviation."),
        Heading("Accuracy by round"),
        Text(f"{sections.BANDS} Methods that barely differ lie on top of one another."),
    ]
    findings += [
        score_chart(f"Dirichlet {name}", rows, along="round", by=["method"], score="accuracy")
        for name, rows in split(found.rounds, [ALPHA])
    ]
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Strategies under label skew",
        lead="Ten sites share 1,797 handwritten digits (UCI; Alpaydin 1998). The smaller alpha is, "
        "the fewer sites each digit goes to. DP is off, to show the skew alone.",
        findings=findings,
    )
    return StudyResult(
        page,
        {
            "accuracy": accuracy.to_dict("index"),
            "rounds_to_goal": {
                method: dict(zip(accuracy.index, cells, strict=True)) for method, *cells in rounds
            },
        },
    )


def rounds_to_goal(rounds: pd.DataFrame) -> str:
    """The median over the seeds, in which one that never gets there counts as the slowest."""
    reached = rounds["round"].where(rounds["accuracy"] >= GOAL, np.inf)
    median = reached.groupby(rounds["seed"]).min().median()
    return f"{median:g}" if np.isfinite(median) else f"> {rounds['round'].max()}"
