"""The boosted model beside a linear one and InterpretML's DP-EBM, paired on the same splits.

    pip install '.[benchmarks]'
    python benchmarks/boosting.py [--half named|tuning|unseen] [--amounts] [--epsilon 1 3]
        [--models boosted linear ebm] [--linear-from CHECKOUT] [--keep FOLDER] [NAME ...]
    python benchmarks/boosting.py --scale

Every run has five sites and shared noise, and a fifth of the rows are held out. DP-EBM has all the
rows in one place and each column's true bounds, and takes only two classes. `--linear-from` names a
checkout of another version of fedsim to train the linear model. `--keep` stores each model's
scores, and measures only what is not there yet. The scores are those of benchmarks/defaults.py.

`--scale` times one run on a million made-up rows of 50 columns, and gives its peak memory.
"""

import argparse
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from defaults import hard_cases, scores, split
from numpy.typing import NDArray
from public_tables import HALVES, SITE, TARGET, Table

import fedsim

Floats = NDArray[np.float64]
MODELS = ("boosted", "linear", "ebm")
NAMED = ("adult", "bank-marketing", "credit-default")


def federated(train: pd.DataFrame, test: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        model = fedsim.run(train, target=TARGET, overrides=settings, engine="local", out=out).model
    if not (classes := model.encoder.layout.classes):
        return pd.DataFrame({TARGET: model.predict(test)})
    return pd.DataFrame(model.predict_proba(test), columns=classes)


def ebm(train: pd.DataFrame, test: pd.DataFrame, epsilon: float) -> pd.DataFrame:
    """It takes no missing values, so it is given the true medians, and a category for them."""
    from interpret.privacy import DPExplainableBoostingClassifier

    known, new = (part.drop(columns=TARGET) for part in (train, test))
    numbers = known.select_dtypes("number").columns
    known, new = (
        part.astype(str).fillna("missing").assign(**part[numbers].fillna(known[numbers].median()))
        for part in (known, new)
    )
    model = DPExplainableBoostingClassifier(
        epsilon=epsilon,
        delta=1e-5,
        feature_types=["continuous" if name in numbers else "nominal" for name in known],
        privacy_bounds={name: (known[name].min(), known[name].max()) for name in numbers},
        n_jobs=1,
    ).fit(known, train[TARGET])
    return pd.DataFrame(model.predict_proba(new), columns=model.classes_)


def measure(job: dict[str, Any]) -> list[dict[str, float]]:
    """A model's scores on each seed's split of one table."""
    table, rows, epsilon = Table(**job["table"], load=pd.DataFrame), job["rows"], job["epsilon"]
    settings = {"model.kind": job["model"], "privacy.epsilon": epsilon, "privacy.noise": "shared"}
    settings |= {"data.test_fraction": 0, "report.pages": False, **table.settings}
    found = []
    for seed in range(job["seeds"]):
        (train, test), started = split(table, rows, seed), time.process_time()
        if job["model"] == "ebm":
            predicted = ebm(train, test, epsilon)
        elif table.task == "amount":
            predicted = federated(train, rows, settings | {"seed": seed, "data.task": "regression"})
        else:
            predicted = federated(train, test, settings | {"seed": seed})
        seconds = time.process_time() - started
        if table.task == "amount":
            own = scores(
                "amount", test[TARGET].to_numpy(), predicted[TARGET].to_numpy()[test.index]
            )
            own["mean"] = predicted[TARGET].mean() / rows[TARGET].mean() - 1
        else:
            classes = pd.Index(sorted(rows[TARGET].unique()))
            chances = predicted.reindex(columns=classes, fill_value=0).to_numpy()
            own = scores(table.task, classes.get_indexer(test[TARGET]), chances)
        found.append(own | {"seconds": seconds})
    return found


def measure_in(checkout: Path, jobs: list[dict[str, Any]]) -> list[list[dict[str, float]]]:
    path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    command, environment = [sys.executable, __file__, "--jobs"], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        command, input=pickle.dumps(jobs), env=environment, stdout=subprocess.PIPE, check=True
    )
    return pickle.loads(done.stdout)


def compare(table: Table, model: str, asked: argparse.Namespace) -> pd.DataFrame:
    kept = asked.keep and asked.keep / f"{table.name}-{model}.csv"
    if kept and kept.exists():
        return pd.read_csv(kept)
    job = {
        "table": {"name": table.name, "task": table.task, "settings": dict(table.settings)},
        "rows": table.load().drop(columns=SITE, errors="ignore"),
        "model": model,
        "seeds": asked.seeds,
    }
    jobs = [job | {"epsilon": epsilon} for epsilon in asked.epsilon]
    elsewhere = model == "linear" and asked.linear_from
    runs = measure_in(asked.linear_from, jobs) if elsewhere else map(measure, jobs)
    results = pd.concat(
        pd.DataFrame(each).assign(table=table.name, model=model, epsilon=epsilon)
        for each, epsilon in zip(runs, asked.epsilon, strict=True)
    )
    if kept:
        asked.keep.mkdir(parents=True, exist_ok=True)
        results.to_csv(kept, index=False)
    return results


def summarise(results: pd.DataFrame) -> None:
    for epsilon, own in results.groupby("epsilon"):
        means = own.groupby(["table", "model"], sort=False).mean().unstack()
        table = means["score"].copy()
        if "boosted" in table:
            table = table.join(means.xs("boosted", axis=1, level=1)[["mean", "slope"]])
        print(f"\nEpsilon {epsilon:g}\n{table.round(4).to_string()}")
        for other in set(MODELS[1:]) & set(table) if "boosted" in table else ():
            print(f"Mean gain over {other}: {(table['boosted'] - table[other]).mean():+.4f}")


def scale(rows: int = 1_000_000, columns: int = 50) -> None:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.standard_normal((rows, columns), np.float32)).add_prefix("x")
    risk = table.x0 + np.sin(2 * table.x1) + table.x2 * (table.x3 > 0) - 1
    table[TARGET] = (risk > random.logistic(size=rows)).astype(int)
    settings, started = {"privacy.noise": "shared"}, (time.perf_counter(), time.process_time())
    with tempfile.TemporaryDirectory() as scratch:
        options = {"engine": "local", "overrides": settings, "out": Path(scratch) / "run"}
        result = fedsim.run(table, target=TARGET, model="boosted", **options)
    wall, cpu = np.subtract((time.perf_counter(), time.process_time()), started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{wall:.1f} s ({cpu:.1f} s of CPU), {peak:.2f} GB, AUC {result.metrics['auc']:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these tables")
    parser.add_argument("--half", choices=["named", "hard", *HALVES], default="named")
    parser.add_argument("--amounts", action="store_true", help="regressions, in place of classes")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1.0, 3.0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--linear-from", type=Path)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--scale", action="store_true")
    parser.add_argument("--jobs", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.scale:
        return scale()
    if asked.jobs:
        jobs = pickle.load(sys.stdin.buffer)
        return pickle.dump(list(map(measure, jobs)), sys.stdout.buffer)
    named = [table for table in HALVES["tuning"] if table.name in NAMED]
    results = [
        compare(table, model, asked)
        for table in (HALVES | {"named": named, "hard": hard_cases()})[asked.half]
        if (table.name in asked.names if asked.names else (table.task == "amount") == asked.amounts)
        for model in asked.models
        if model != "ebm" or table.task == "binary"
    ]
    return summarise(pd.concat(results))


if __name__ == "__main__":
    main()
