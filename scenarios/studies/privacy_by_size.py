"""What each epsilon costs in accuracy, by the size of the data and by group."""

import math
from pathlib import Path

from fedsim.report.page import Text
from fedsim.scenarios.catalogue import StudyResult
from fedsim.workflows.sweep import sweep
from fedsim.workflows.sweep.report import sections
from fedsim.workflows.sweep.report.page import write_sweep_page
from fedsim.workflows.sweep.tables import EPSILON, value_text

EPSILONS = [0.5, 1, 2, 3, 5, 8, 15, math.inf]
SIZES = [5_000, 50_000, 500_000]


def run(out: Path, *, quick: bool = False) -> StudyResult:
    sizes = SIZES[:1] if quick else SIZES
    # Shares of one table, so that every size is scored on the same held-out rows.
    shares = {rows: {"train_fraction": rows / sizes[-1]} for rows in sizes}
    found = sweep(
        "privacy-by-size",
        vary={"rows": shares, EPSILON: [0.5, 2, 8, math.inf] if quick else EPSILONS},
        seeds=1 if quick else 3,
        overrides={"data.generate.rows": sizes[-1], "rounds": 2 if quick else None},
        engine="local" if quick else "ray",
        out=out,
        reproducible=True,
    )
    auc = found.runs.groupby(["rows", EPSILON])["auc"].mean().unstack()
    gains = auc[EPSILONS[0]] - auc[math.inf]
    changes = ", ".join(f"{gain:+.4f} on {rows:,} rows" for rows, gain in gains.items())
    page = write_sweep_page(
        found.report,
        found,
        kind="Study",
        title="Epsilon by size of data",
        lead="Five sites share 5,000, 50,000 or 500,000 made-up rows, a fifth of them from a "
        "minority whose outcome follows a somewhat different rule. Each site adds its own noise.",
        findings=[
            Text(f"Epsilon {EPSILONS[0]:g} changes AUC by {changes}."),
            *sections.scores(found),
            *sections.groups(found),
        ],
    )
    return StudyResult(page, {"auc": auc.rename(columns=value_text).to_dict("index")})
