"""A site's personalised model against its own boosting, on real tables.

    pip install '.[benchmarks]'
    python benchmarks/personalising.py [--half unseen] [--sites 4 20] [--seeds 5] [--most N]
                                       [--set KEY=VALUE] [--csv FILE] [NAME ...]

Without `--half` it runs Adult, bank marketing and credit default. A quarter of the rows are held
out, and all rows are dealt to the sites at random. The shared model has the defaults, with shared
noise. A site personalises it on the very rows that it trained it with. `--most` scores only so many
of the sites. The score is AUC, or R².

"Own" is scikit-learn's histogram boosting on the site's raw columns, with early stopping. "Alone"
is the personalised model's own procedure without the shared model, so the gain over it is what
joining brought.

A site's share of the held-out rows is too small to show a gap of 0.002: at 20 sites the paired
error is about ten times that. Since the sites are alike, each site's models are scored on all the
held-out rows. "Worst" is the least gain of any one site on any one seed, and "below" counts those
under -0.002. "Own rows" is the worst on a site's own share, with its paired bootstrap error.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from public_tables import HALVES, SITE, TARGET, Table
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import fedsim
from fedsim.plan.files import parse_overrides
from fedsim.workflows.personalising import combined, without_shared
from fedsim.workflows.personalising.own_models import own_models
from fedsim.workflows.personalising.site_rows import read_site

ALLOWED = 0.002


def score(truth: NDArray[Any], predicted: NDArray[Any]) -> float:
    """R², or the mean AUC of the classes against the rest."""
    if predicted.ndim == 1:
        return 1 - np.mean((truth - predicted) ** 2) / truth.var()
    areas = []
    for label in [1] if predicted.shape[1] == 2 else range(predicted.shape[1]):
        if 0 < (hits := (truth == label).sum()) < len(truth):
            ranks = rankdata(predicted[:, label])[truth == label]
            areas.append((ranks.mean() - (hits + 1) / 2) / (len(truth) - hits))
    return np.mean(areas) if areas else np.nan


def own_boosting(
    inputs: pd.DataFrame, truth: NDArray[Any], asked: pd.DataFrame, classes: int, seed: int
) -> NDArray[Any]:
    if not classes:
        trees = HistGradientBoostingRegressor(max_iter=1000, early_stopping=True, random_state=seed)
        return trees.set_params(l2_regularization=1).fit(inputs, truth).predict(asked)
    stops = np.unique(truth, return_counts=True)[1].min() > 1
    trees = HistGradientBoostingClassifier(
        max_iter=1000 if stops else 100,
        early_stopping=stops,
        l2_regularization=1,
        random_state=seed,
    ).fit(inputs, truth)
    found = np.zeros((len(asked), classes))
    found[:, trees.classes_] = trees.predict_proba(asked)[:, : len(trees.classes_)]
    return found


def measure(
    table: Table, rows: pd.DataFrame, sites: int, seed: int, asked: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng([seed, sites])
    rows = rows.drop(columns=SITE, errors="ignore").sample(frac=1, random_state=rng)
    places = np.arange(len(rows))
    site_of, held = places % sites, places >= 0.75 * len(rows)
    settings = {"seed": seed, "data.test_fraction": 0, "privacy.noise": "shared"}
    if table.task == "amount":
        settings["data.task"], truth = "regression", rows[TARGET].to_numpy(float)
    else:
        truth, names = pd.factorize(rows[TARGET], sort=True)
        settings["data.classes"] = list(names)
    with tempfile.TemporaryDirectory() as scratch:
        shared = fedsim.run(
            {f"site-{k}": rows[~held & (site_of == k)] for k in range(sites)},
            target=TARGET,
            overrides=settings | {"report.pages": False} | parse_overrides(asked.set),
            engine="local",
            reproducible=True,
            out=Path(scratch) / "run",
        ).model
    inputs, classes = rows.drop(columns=TARGET), len(shared.classes)
    for name in inputs.columns.difference(inputs.select_dtypes("number").columns):
        common = inputs[name].astype(str).value_counts().index[:250]
        inputs[name] = pd.Categorical.from_codes(
            common.get_indexer(inputs[name].astype(str)), common
        )
    test = shared.encoder.read(rows[held])
    of_shared = np.concatenate([*shared.batches(test, allow_drift=True)])

    for site in range(min(sites, asked.most or sites)):
        mine, started = ~held & (site_of == site), time.process_time()
        # These are the steps of `fedsim.personalise`, whose own models also serve for "alone".
        known = read_site(shared, rows[mine], person_column=None, reading=None)[0]
        own = own_models(known, shared.encoder.layout, seed=seed)
        model, seconds = combined(shared, known, own), time.process_time() - started
        seen = inputs.columns[inputs[mine].nunique() > 0]
        found = {
            "shared": of_shared,
            "own": own_boosting(inputs[mine][seen], truth[mine], inputs[held][seen], classes, seed),
            "alone": without_shared(own, test) if own.models else None,
            "personalised": np.concatenate([*model.batches(test, allow_drift=True)]),
        }

        def gain(at: NDArray[Any], found: dict[str, Any] = found) -> float:
            return np.subtract(
                *(score(truth[held][at], found[n][at]) for n in ("personalised", "own"))
            )

        own_rows = np.flatnonzero(site_of[held] == site)
        yield {
            "table": table.name,
            "task": table.task,
            "sites": sites,
            "seed": seed,
            "site": site,
            **{n: score(truth[held], each) for n, each in found.items() if each is not None},
            "own rows": gain(own_rows),
            "error": np.nanstd([gain(rng.choice(own_rows, len(own_rows))) for _ in range(30)]),
            "seconds": seconds,
        }


def summary(cases: pd.DataFrame) -> str:
    means, gains = cases.mean(numeric_only=True), cases["personalised"] - cases["own"]
    unlucky = cases.loc[cases["own rows"].idxmin()]
    return (
        "".join(f"{means[name]:8.4f}" for name in ("shared", "own", "alone", "personalised"))
        + f"{gains.mean():+9.4f}{gains.min():+9.4f}{(gains < -ALLOWED).sum():4}/{len(cases):<4}"
        + f"{unlucky['own rows']:+8.3f} ± {unlucky['error']:.3f}{means['seconds']:7.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="run only these tables")
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--sites", type=int, nargs="+", default=[4, 20])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--most", type=int, help="score only this many of the sites")
    parser.add_argument("--set", action="append", default=[], help="override a setting")
    parser.add_argument("--csv", type=Path, help="write each site's scores here")
    asked = parser.parse_args()
    tables = {table.name: table for table in HALVES.get(asked.half) or HALVES["tuning"][:3]}
    if unknown := set(asked.names) - set(tables):
        parser.error(f"no table {min(unknown)} here. There are: {', '.join(tables)}.")

    print(f"{'table':<16}sites  shared     own   alone  person     gain    worst  below", end="")
    print("          own rows  CPU s")
    results = []
    for table in map(tables.__getitem__, asked.names or tables):
        rows = table.load()
        for sites in asked.sites:
            seeds = (measure(table, rows, sites, seed, asked) for seed in range(asked.seeds))
            results.append(pd.DataFrame([case for cases in seeds for case in cases]))
            print(f"{table.name:<16}{sites:5}{summary(results[-1])}", flush=True)
            if asked.csv:
                pd.concat(results).to_csv(asked.csv, index=False)
    for (amounts, sites), cases in (every := pd.concat(results, ignore_index=True)).groupby(
        [every["task"] == "amount", "sites"]
    ):
        print(f"{'all, R²' if amounts else 'all, AUC':<16}{sites:5}{summary(cases)}")


if __name__ == "__main__":
    main()
