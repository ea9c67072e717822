"""Five unequal hospitals, the smallest unlike the rest, under each weighting."""

from pathlib import Path

from fedsim.report.page import Block, Heading, Text, show
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.charts import score_chart
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import EPSILON, against, federated, split

WEIGHTING = "strategy.weighting"
WEIGHTINGS = ["size", "power", "capped", "uniform", "inverse_variance"]
SMALLEST = "rural"


def run(out: Path, *, quick: bool = False) -> StudyResult:
    found = sweep(
        "five-hospitals",
        vary={
            EPSILON: [3.0] if quick else [float("inf"), 3.0],
            WEIGHTING: WEIGHTINGS[::3] if quick else WEIGHTINGS,
        },
        seeds=1 if quick else 6,
        baselines=["alone"],
        personalise=False,
        overrides={"rounds": 2} if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    sites, runs = federated(found.sites), federated(found.runs)
    smallest = sites[sites["site"] == SMALLEST]
    findings: list[Block] = [Heading("Who gains from each weighting")]
    figures = {}
    for (privacy, everyone), (_, own) in zip(
        split(runs, [EPSILON]), split(smallest, [EPSILON]), strict=True
    ):
        overall, rural = (
            rows.groupby(WEIGHTING, sort=False)["auc"].mean() for rows in (everyone, own)
        )
        figures[privacy] = {"all": overall.to_dict(), SMALLEST: rural.to_dict()}
        findings.append(
            Text(
                f"With {privacy}, {overall.idxmax()} weights are best over all rows (AUC "
                f"{show(overall.max())}), and {rural.idxmax()} weights for the {SMALLEST} hospital "
                f"({show(rural.max())}, against {show(rural['size'])} with size weights)."
            )
        )
    findings.append(Text(f"Each is set against size weights on the same seed. {sections.BANDS}"))
    for title, rows in (("All held-out rows", runs), (f"The {SMALLEST} hospital", smallest)):
        paired = against(rows, WEIGHTING, "size", by=[EPSILON], score="auc")
        findings.append(
            score_chart(
                title, paired, along=WEIGHTING, by=[EPSILON], score="gain", label="Change in AUC"
            )
        )
    findings += sections.joining(found)
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Five hospitals under each weighting",
        lead="They hold 1,000, 500, 200, 100 and 50 made-up rows. The smallest serves a different "
        "population, and under DP its update is also the noisiest.",
        findings=findings,
    )
    return StudyResult(page, figures)
