"""Federated algorithms with their default settings, as means over seeds.

    python benchmarks/algorithms.py [unlike buffered correlated stopping] [--seeds 3]

The named sets need FEDSIM_DATA. Masking is off, since it changes no sum.
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits

from fedsim.plan.files import load_scenario
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

DIGITS = load_digits()
TASKS = {
    "digits, MLP": ({"model.hidden": [32], "data.classes": [*range(10)]}, "accuracy"),
    "made up, 10 classes": ({"data.generate": {"rows": 20000, "classes": 10}}, "accuracy"),
    "adult": ({"data.dataset": "adult"}, "auc"),
    "credit-default, MLP": ({"data.dataset": "credit-default", "model.kind": "mlp"}, "auc"),
    "stroke-trial": ({"data.dataset": "stroke-trial"}, "auc"),
    "bank-marketing, MLP": ({"data.dataset": "bank-marketing", "model.kind": "mlp"}, "auc"),
}


def study(task, seed, settings):
    usual = {"seed": seed, "engine.name": "local", "secure_aggregation.enabled": False}
    rows = (DIGITS.data / 16, DIGITS.target) if task.startswith("digits") else None
    scenario = load_scenario({}, usual | TASKS[task][0] | settings)
    return prepare(scenario, rows, reproducible=True)


def run(task, seed, settings):
    return execute(study(task, seed, settings), save=False)


def compare(task, seeds, common, variants):
    metric, cells = TASKS[task][1], []
    for name, settings in variants.items():
        found = [run(task, seed, common | settings).metrics[metric] for seed in range(seeds)]
        cells.append(f"{name} {np.mean(found):.3f}")
    print(f"  {task}: {metric} {', '.join(cells)}", flush=True)


def unlike(seeds):
    skewed = {"partition": {"kind": "dirichlet", "sites": 10, "alpha": 0.3}}
    steps = {"training.batch_size": 64, "training.local_epochs": 1}
    names = {name: {"strategy.name": name} for name in ("fedavg", "scaffold", "fednova", "feddyn")}
    for epsilon in (math.inf, 3):
        print(f"Ten unlike sites, an epoch a round, epsilon {epsilon}")
        for task in TASKS:
            compare(task, seeds, skewed | steps | {"privacy.epsilon": epsilon}, names)


def buffered(seeds):
    """FedBuff has FedAvg's own local training, and as many rounds as fit in half of its time."""
    for epsilon in (math.inf, 8):
        print(f"40 sites whose speeds span a factor of 10, epsilon {epsilon}")
        for task, (_, metric) in TASKS.items():
            common = {"partition.sites": 40, "clock.spread": 10, "privacy.epsilon": epsilon}
            common |= {"training.calibrated": False, "report.evaluate_every": 1000}
            found = []
            for seed in range(seeds):
                waiting = run(task, seed, common)
                training = study(task, seed, common).plan.scenario.training
                settings = common | {"strategy.name": "fedbuff", "training": training}
                buffers = study(task, seed, settings | {"rounds": 400}).plan.cohorts.buffers
                rounds = sum(each.seconds <= waiting.simulated_seconds / 2 for each in buffers)
                arriving = run(task, seed, settings | {"rounds": rounds})
                found.append([waiting.metrics[metric], arriving.metrics[metric]])
            fedavg, fedbuff = np.mean(found, axis=0)
            print(f"  {task}: {metric} fedavg {fedavg:.3f}, fedbuff {fedbuff:.3f}", flush=True)


def correlated(seeds):
    variants = {
        "independent": {"strategy.sampling": "cyclic"},
        "correlated": {"privacy.correlation": "blt"},
        "secret cohorts": {},
    }
    common = {"privacy.unit": "site", "privacy.noise": "central", "strategy.fraction": 0.05}
    common |= {"partition.sites": 400, "report.evaluate_every": 1000}
    for epsilon in (2, 8):
        print(f"400 sites as the unit, 20 a round, epsilon {epsilon}")
        for task in TASKS:
            compare(task, seeds, common | {"privacy.epsilon": epsilon}, variants)


def stopping(seeds):
    variants = {"every round": {}, "patience 2": {"stopping.patience": 2}}
    for title, settings in {
        "Default training": {},
        "A rate that is too high": {"training.learning_rate": 10, "training.batch_size": 64},
    }.items():
        print(f"{title}, epsilon 3")
        for task in TASKS:
            compare(task, seeds, settings, variants)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (unlike, buffered, correlated, stopping)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.seeds)
