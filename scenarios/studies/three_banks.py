"""Three banks of very different sizes: which of them gains by joining?"""

from pathlib import Path

from fedsim.report.page import Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.page import write_sweep_page

SMALLER = {
    "rounds": 2,
    "training.local_steps": 2,
    "partition.sizes": [5000, 2000, 1000],
    "data.generate.test_rows": 5000,
}


def run(out: Path, *, quick: bool = False) -> StudyResult:
    found = sweep(
        "three-banks",
        seeds=1 if quick else 8,
        baselines=True,
        personalise=False,
        overrides=SMALLER if quick else {},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    banks = found.joining().set_index("site")
    changes = ", ".join(f"{gain:+.3f} for the {name} bank" for name, gain in banks["gain"].items())
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Three banks",
        lead="They hold 500,000, 50,000 and 10,000 made-up payments, and train one fraud model at "
        "epsilon 1. Fraud is so rare that the smallest bank has seen only a few dozen cases. "
        "The runs with DP weight fraud tenfold, so their risks are too high by design.",
        findings=[
            Text(f"Joining changes AUC by {changes}."),
            *sections.joining(found),
            *sections.baselines(found),
        ],
    )
    return StudyResult(page, {"banks": banks.to_dict("index")})
