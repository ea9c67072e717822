"""Fifty unequal hospitals: local noise, inverse-variance weights and shared noise."""

from pathlib import Path

import pandas as pd

from fedsim.report.page import Block, Heading, Table, Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.charts import score_chart
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import TRAININGS, federated, split

METHODS = {
    "Local noise": {"privacy.noise": "local"},
    "Local, inverse variance": {"privacy.noise": "local", "strategy.weighting": "inverse_variance"},
    "Shared noise": {"privacy.noise": "shared"},
}
SMALLER = {
    "rounds": 2,
    "partition.sites": 5,
    "data.generate.rows": 1000,
    "data.generate.test_rows": 3000,
}


def run(out: Path, *, quick: bool = False) -> StudyResult:
    found = sweep(
        "small-hospitals",
        vary={"method": METHODS},
        seeds=1 if quick else 3,
        baselines=["pooled", "pooled_dp", "alone"],
        personalise=False,
        overrides=SMALLER if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    # The baselines are the same under each method: take them once, as further methods.
    others = found.sites[found.sites["method"] == "Local noise"].query("training != 'federated'")
    sites = pd.concat(
        [federated(found.sites), others.assign(method=others["training"].map(TRAININGS))]
    )
    smallest = sites[sites["training_rows"] <= sites["training_rows"].quantile(0.2)]
    means = {
        among: rows.groupby(["method", "seed"], sort=False)["auc"].mean().reset_index()
        for among, rows in (("The smallest fifth", smallest), ("All hospitals", sites))
    }
    both = pd.concat(rows.assign(among=among) for among, rows in means.items())
    table = [
        [method, *(sections.mean_and_deviation(cell["auc"]) for _, cell in split(rows, ["among"]))]
        for method, rows in split(both, ["method"])
    ]
    findings: list[Block] = [
        Heading("The smallest hospitals, and all"),
        Text(f"The AUC on each hospital's own held-out rows, averaged. {sections.BANDS}"),
        score_chart("Mean AUC of a hospital", both, along="method", by=["among"], score="auc"),
        Table(["Method", *means], table),
        *sections.joining(found),
    ]
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Small hospitals and shared noise",
        lead="Fifty hospitals hold 10 to 500 made-up rows each, at epsilon 1. With local noise the "
        "model carries fifty hospitals' noise. Inverse-variance weights turn the noisiest down; "
        "shared noise adds up to that of about one and a half.",
        findings=findings,
    )
    return StudyResult(
        page,
        {among: rows.groupby("method")["auc"].mean().to_dict() for among, rows in means.items()},
    )
