"""Survival's defaults: the C-index, and how far the mean curve lies from Kaplan and Meier's.

    python benchmarks/survival.py tcga-brca stroke-trial made-up --seeds 50

The named sets need FEDSIM_DATA. TCGA-BRCA keeps FLamby's split, so only the noise varies there.
"""

import argparse
import math

import numpy as np

from fedsim.data.follow_up import survival_at, unsigned
from fedsim.plan.files import load_scenario
from fedsim.report.run.survival import kaplan_meier
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

STUDIES = {
    "tcga-brca": {"data": {"dataset": "tcga-brca"}},
    "stroke-trial": {
        "data": {"dataset": "stroke-trial", "target": "TD", "event": "DIED", "horizon": 180},
        "partition": {"sites": 5},
    },
    "made-up": {"data": {"task": "survival", "generate": {"rows": 2000, "test_rows": 5000}}},
}


def measure(study: str, *, epsilon: float, noise: str, seed: int) -> list[float]:
    """The C-index, the calibration slope, events expected over those seen, and the curve's gap."""
    settings = {"seed": seed, "engine.name": "local", "report.evaluate_every": 1000}
    settings |= {"privacy.epsilon": epsilon, "privacy.noise": noise}
    prepared = prepare(load_scenario(STUDIES[study], settings), reproducible=True)
    result = execute(prepared, save=False)
    assert result.held_out is not None and result.horizon is not None
    # Against all the rows, as far as a tenth were followed: the held-out ones alone are too few.
    parts = prepared.population.train, prepared.population.test
    targets = np.concatenate([rows.targets for rows in parts])
    grid = np.linspace(0, min(result.horizon, np.quantile(unsigned(targets)[0], 0.9)), 25)[1:]
    curves = np.concatenate([*(b for rows in parts for b in result.model.batches(rows.features))])
    gap = survival_at(curves, grid.tolist()).mean(axis=0) - kaplan_meier(targets, grid)[0]
    found = result.metrics
    ratio = found["mean_predicted"] / found["mean_observed"]
    return [found["c_index"], found["calibration_slope"], ratio, float(np.abs(gap).max())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--noise", nargs="+", default=["shared", "local"])
    options = parser.parse_args()
    print(
        "| Study | Epsilon | Noise | C-index | Its deviation | Slope | Expected over seen | Gap |"
    )
    for study in options.studies:
        settings = [(epsilon, noise) for noise in options.noise for epsilon in (1, 3)]
        for epsilon, noise in [*settings, (math.inf, "local")]:
            seeds = range(options.seeds if epsilon < math.inf else min(3, options.seeds))
            found = np.array([measure(study, epsilon=epsilon, noise=noise, seed=s) for s in seeds])
            c_index, _, ratio, gap = found.mean(axis=0)
            print(
                f"| {study} | {epsilon} | {noise} | {c_index:.3f} | {found[:, 0].std():.3f} | "
                f"{np.median(found[:, 1]):.2f} | {ratio:.2f} | {gap:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
