"""Whether the numbers that default settings give can be trusted, on real tables.

    pip install '.[benchmarks]'
    python benchmarks/defaults.py [--half tuning|unseen] [--seeds 5] [--plain]
                                  [--set KEY=VALUE] [NAME ...]

Without `--half` it runs the hard cases: a trial's real sites, a network, skewed targets, and
near-duplicate columns. Names choose among the tables, and `--plain` turns privacy off.

A fifth of the rows are held out. Beside each run are scikit-learn's converged linear fit on the
run's own features, and the training rows' constant. The loss is log loss, or squared error over the
constant's. The score is AUC, or R². "Mean" is calibration in the large: the mean prediction less
the observed rate, for the worst class; or the mean prediction over the true mean, less one.
That one is taken over all rows, since the mean of a fifth of a skewed target is itself too noisy.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from public_tables import HALVES, SITE, TARGET, Table, Task, read_named
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.model_selection import train_test_split

import fedsim
from fedsim.plan.files import parse_overrides

Floats = NDArray[np.float64]

LEAST_CHANCE = 1e-6
LARGE = 5000  # rows
# The trial's own forms and clinical ranges, not figures from the rows.
STROKE_DECLARED = {
    "AGE": {"bounds": (16, 100)},
    "RDELAY": {"bounds": (0, 48)},
    "RSBP": {"bounds": (60, 300)},
    "RCONSC": {"categories": ("F", "D", "U")},
    "SEX": {"categories": ("F", "M")},
    "STYPE": {"categories": ("TACS", "PACS", "POCS", "LACS", "OTH")},
    **{
        name: {"categories": ("N", "Y")}
        for name in ("RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24", "RASP3")
    },
    **{f"RDEF{number}": {"categories": ("N", "Y", "C")} for number in range(1, 9)},
}


def policies(target: str, rows: int = 10_000) -> pd.DataFrame:
    """Made-up policy holders, with mostly zero `claims`, a long-tailed `cost`, or `visits`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({
        "age": rng.integers(18, 85, rows),
        "mass": rng.normal(27, 4, rows).round(1),
        "income": rng.lognormal(10, 0.6, rows).round(),
        "plan": rng.choice(["basic", "family", "full"], rows),
        "smoker": rng.choice(["no", "yes"], rows, p=[0.8, 0.2]),
    })  # fmt: skip
    risk = ((table.age - 50) / 22 + (table.mass - 27) / 6 + (table.smoker == "yes")).to_numpy()
    targets = {
        "claims": (rng.random(rows) < expit(risk - 2.7)) * rng.lognormal(6.5, 0.6, rows),
        "cost": rng.lognormal(7.5 + 0.45 * risk, 1.0),
        "visits": rng.poisson(np.exp(0.5 * risk) * rng.gamma(1.5, 1 / 1.5, rows)),
    }
    return table.assign(**{TARGET: targets[target].round(2)})


def near_duplicates(rows: int = 1500) -> pd.DataFrame:
    """Two weights of each person, correlated by 0.99. The loss between them is most of the risk."""
    rng = np.random.default_rng(0)
    before, change, *others = rng.standard_normal((6, rows))
    table = pd.DataFrame({f"lab_{i}": 10 + 2 * values for i, values in enumerate(others)})
    table["before"] = 80 + 14 * before
    table["after"] = table["before"] + 2 * change
    ill = 0.6 * others[0] - 1.5 * change > rng.logistic(size=rows)
    return table.round(2).assign(**{TARGET: np.where(ill, "yes", "no")})


def hard_cases() -> Iterator[Table]:
    for sites, column in {"countries": "COUNTRY", "hospitals": "HOSPNUM"}.items():
        load = partial(read_named, "stroke-trial", column)
        yield Table(sites, "binary", load)
        yield Table(f"{sites}-declared", "binary", load, settings={"data.columns": STROKE_DECLARED})
    bank = partial(read_named, "bank-marketing")
    yield Table("bank-mlp", "binary", bank, settings={"model.kind": "mlp"})
    for target in ("claims", "cost", "visits"):
        yield Table(target, "amount", partial(policies, target))
    shared = {"privacy.epsilon": 1.0, "privacy.noise": "shared"}
    yield Table("near-duplicates", "binary", near_duplicates, settings=shared)


def split(table: Table, rows: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    strata = None if table.task == "amount" else rows[TARGET]
    return train_test_split(rows, test_size=0.2, random_state=seed, stratify=strata)


def scores(task: Task, truth: NDArray[Any], predicted: Floats) -> dict[str, float]:
    """For classes, `truth` holds indices and `predicted` a column of chances for each class."""
    if task == "amount":
        varies = np.ptp(predicted) > 0
        return {
            "loss": float(np.mean((truth - predicted) ** 2)),
            "slope": np.polyfit(predicted, truth, 1)[0] if varies else np.nan,
            "score": r2_score(truth, predicted),
        }
    chances = predicted.clip(LEAST_CHANCE, 1 - LEAST_CHANCE)
    chances /= chances.sum(axis=1, keepdims=True)
    happened = truth[:, None] == np.arange(chances.shape[1])
    judged = [1] if task == "binary" else range(chances.shape[1])
    slopes = [
        LogisticRegression(C=1e6).fit(logit(chances[:, [k]]), happened[:, k]).coef_.item()
        for k in judged
    ]
    return {
        "loss": log_loss(truth, chances),
        "mean": max((chances - happened).mean(axis=0)[judged], key=abs),
        "slope": float(np.average(slopes, weights=happened.mean(axis=0)[judged])),
        "score": float(np.mean([roc_auc_score(happened[:, k], chances[:, k]) for k in judged])),
    }


def converged(task: Task, inputs: Floats, truth: NDArray[Any], new_inputs: Floats) -> Floats:
    if task == "amount":
        return Ridge().fit(inputs, truth).predict(new_inputs)
    model = LogisticRegression(solver="newton-cg", tol=1e-7, max_iter=1000)
    return model.fit(inputs, truth).predict_proba(new_inputs)


def measure(table: Table, rows: pd.DataFrame, seed: int, asked: dict[str, Any]) -> dict[str, float]:
    train, test = split(table, rows, seed)
    settings = {"seed": seed, "data.test_fraction": 0, **table.settings}
    settings |= {"data.task": "regression"} if table.task == "amount" else {}
    settings |= asked
    if settings.get("privacy.noise") == "shared":  # it rests on the masking
        settings.pop("secure_aggregation.enabled", None)
    started = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        model = fedsim.run(
            train,
            target=TARGET,
            site_column=SITE if SITE in rows else None,
            overrides=settings,
            engine="local",
            out=Path(scratch) / "run",
        ).model
    seconds = time.process_time() - started

    if table.task == "amount":
        known, truth = (part[TARGET].to_numpy(float) for part in (train, test))
        predicted, constant = model.predict(test), np.full(len(test), known.mean())
    else:
        classes = pd.Index(sorted(rows[TARGET].unique()))
        known, truth = (classes.get_indexer(part[TARGET]) for part in (train, test))
        chances = pd.DataFrame(model.predict_proba(test), columns=model.encoder.layout.classes)
        predicted = chances.reindex(columns=classes, fill_value=0).to_numpy()
        constant = np.tile(np.bincount(known) / len(known), (len(test), 1))
    inputs, new_inputs = (model.encoder.features(part).astype(float) for part in (train, test))
    own, fit, flat = (
        scores(table.task, truth, each)
        for each in (predicted, converged(table.task, inputs, known, new_inputs), constant)
    )
    unit = 1.0
    if table.task == "amount":
        unit, own["mean"] = flat["loss"], model.predict(rows).mean() / rows[TARGET].mean() - 1
    return {
        "loss": own["loss"] / unit,
        "fit loss": fit["loss"] / unit,
        "constant": flat["loss"] / unit,
        "mean": own["mean"],
        "slope": own["slope"],
        "score": own["score"],
        "fit score": fit["score"],
        "seconds": seconds,
    }


def summarise(results: pd.DataFrame) -> None:
    classes = results[results["task"] != "amount"]
    gaps, large = classes["fit score"] - classes["score"], classes["rows"] > LARGE
    for label, figure in {
        f"Worst AUC gap above {LARGE:,} rows": gaps[large].max(),
        "Mean AUC gap on the rest": gaps[~large].mean(),
        "Worst log loss above the fit's": (classes["loss"] - classes["fit loss"]).max(),
        "Worst loss over the constant's": (results["loss"] / results["constant"]).max(),
    }.items():
        print(f"{label:<34}{figure:8.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these tables")
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plain", action="store_true", help="train with no privacy")
    parser.add_argument("--set", action="append", default=[], help="override a setting")
    asked = parser.parse_args()
    settings = parse_overrides(asked.set) | ({"privacy.epsilon": np.inf} if asked.plain else {})
    tables = {table.name: table for table in HALVES.get(asked.half) or hard_cases()}
    if unknown := set(asked.names) - set(tables):
        parser.error(f"no table {min(unknown)} here. There are: {', '.join(tables)}.")

    results = []
    for table in map(tables.__getitem__, asked.names or tables):
        rows = table.load()
        runs = [measure(table, rows, seed, settings) for seed in range(asked.seeds)]
        means = pd.DataFrame(runs).mean()
        if not results:
            print(f"{'table':<20}{'rows':>7}", *(f"{name:>9}" for name in means.index))
        print(f"{table.name:<20}{len(rows):7,}", *(f"{each:9.4f}" for each in means), flush=True)
        results.append({"task": table.task, "rows": len(rows), **means})
    if asked.half:
        summarise(pd.DataFrame(results))


if __name__ == "__main__":
    main()
