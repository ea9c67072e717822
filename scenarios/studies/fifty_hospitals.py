"""Fifty hospitals at epsilon 1, as more and more of them drop out of each round."""

from pathlib import Path

from fedsim.report.page import Block, Heading, Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.charts import score_chart
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import federated

DROPOUT = "faults.dropout"
SMALLER = {
    "rounds": 2,
    "partition.sites": 6,
    "data.generate.rows": 5000,
    "data.generate.test_rows": 2000,
}


def run(out: Path, *, quick: bool = False) -> StudyResult:
    found = sweep(
        "fifty-hospitals",
        vary={DROPOUT: [0.0, 0.4] if quick else [0.0, 0.1, 0.3, 0.5]},
        seeds=1 if quick else 3,
        baselines=["pooled", "pooled_dp"],
        overrides=SMALLER if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    runs = federated(found.runs)
    auc = runs.groupby(DROPOUT)["auc"].mean().dropna()
    pooled = found.runs.query("training == 'pooled'")["auc"].mean()
    findings: list[Block] = [
        Heading("What dropouts cost"),
        Text(
            f"Up to a dropout rate of {auc.index[-1]:g}, AUC is at most {pooled - auc.min():.4f} "
            f"below the {pooled:.3f} of pooled training with no DP."
        ),
        Text(
            "A round goes ahead while two thirds of the hospitals survive it. With fewer it is "
            f"abandoned, and what was sent is charged all the same. {sections.BANDS}"
        ),
        score_chart("Final AUC", found.runs, along=DROPOUT, by=["training"], score="auc"),
        score_chart(
            "Rounds abandoned", runs, along=DROPOUT, score="aborted_rounds", label="Rounds"
        ),
        *sections.learning(found),
    ]
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Fifty hospitals with dropouts",
        lead="They hold 500 to 50,000 made-up rows each, and train at epsilon 1 under secure "
        "aggregation. Each may drop out of any round, at any stage of the masking.",
        findings=findings,
    )
    return StudyResult(
        page,
        {
            "auc": auc.to_dict(),
            "pooled": pooled,
            "aborted_rounds": runs.groupby(DROPOUT)["aborted_rounds"].mean().to_dict(),
        },
    )
