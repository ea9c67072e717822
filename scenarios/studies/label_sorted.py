"""IID against label-sorted sites, with FedAvg and FedProx, beside pooled training."""

from pathlib import Path

from fedsim.report.page import Block, Heading, Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.charts import score_chart
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import TRAININGS, federated, split

POOLED = TRAININGS["pooled"]
PARTITIONS = {"IID": {"partition.kind": "iid"}, "Label-sorted": {"partition.kind": "label_sorted"}}
METHODS: dict[str, dict[str, object]] = {
    "FedAvg": {"strategy.name": "fedavg"},
    "FedProx, mu 0.01": {"strategy.name": "fedprox", "strategy.mu": 0.01},
    "FedProx, mu 0.1": {"strategy.name": "fedprox", "strategy.mu": 0.1},
}


def run(out: Path, *, quick: bool = False) -> StudyResult:
    found = sweep(
        "label-sorted",
        vary={"sites": PARTITIONS, "method": METHODS},
        seeds=1 if quick else 3,
        baselines=["pooled"],
        overrides={"rounds": 2} if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    # The one pooled run of each split is listed under every method; here it is one more.
    methods = federated(found.runs)["method"].reindex(found.runs.index, fill_value=POOLED)
    runs = (
        found.runs.assign(method=methods).drop_duplicates().sort_values("training", kind="stable")
    )
    accuracy = runs.groupby(["sites", "method"])["accuracy"].mean().unstack()
    iid, skewed = (accuracy.loc[name] for name in PARTITIONS)
    findings: list[Block] = [Heading("Accuracy by round"), Text(sections.BANDS)]
    findings += [
        score_chart(sites, rows, along="round", by=["method"], score="accuracy")
        for sites, rows in split(found.rounds, ["sites"])
    ]
    findings += [
        Heading("Final accuracy"),
        Text(
            f"FedAvg reaches {iid['FedAvg']:.2f} on IID sites and {skewed['FedAvg']:.2f} on sorted "
            f"ones, where FedProx at its best reaches {skewed.filter(like='FedProx').max():.2f}. "
            f"Pooled training reaches {skewed[POOLED]:.2f}."
        ),
        score_chart("After the last round", runs, along="method", by=["sites"], score="accuracy"),
    ]
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="IID against label-sorted sites",
        lead="Ten sites share 1,797 handwritten digits (UCI; Alpaydin 1998), dealt at random or so "
        "that each holds about one digit. DP is off, to show the skew alone.",
        findings=findings,
    )
    return StudyResult(page, {"accuracy": accuracy.to_dict("index")})
