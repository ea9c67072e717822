"""Predicting, explaining and scoring by ONNX, on a million rows drawn from bank marketing.

    python benchmarks/production.py bank-full.csv [KIND ...]

It prints CPU seconds on one thread. A command's include starting, reading the CSV and writing
Parquet. The difference is from `predict_proba`, with a tenth of the cells missing and a tenth of
the text unseen.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
import pandas as pd

import fedsim
from fedsim.data.reading import read_table


def seconds(work: Callable[[], object]) -> str:
    start = sum(os.times()[:4])
    work()
    return f"{sum(os.times()[:4]) - start:.1f}"


def measure(kind: str, X: pd.DataFrame, y: pd.Series, rows: pd.DataFrame) -> list[str]:
    estimator = fedsim.FederatedClassifier(epsilon=3, model=kind)
    row = [kind, seconds(lambda: estimator.fit(X, y))]
    (model := estimator.model_).save(Path(kind))
    row += [seconds(lambda: model.predict_proba(rows)), seconds(lambda: model.explain(rows, 3))]
    for words in (
        f"predict {kind} rows.csv --explain 3 --out scored.parquet",
        f"export {kind} --out model.onnx",
    ):
        command = [sys.executable, "-m", "fedsim", *words.split()]
        row.append(seconds(lambda c=command: subprocess.run(c, check=True, capture_output=True)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", options)
    feed = {name: rows[[name]].fillna("").to_numpy(object) for name in rows.select_dtypes("str")}
    feed |= {name: rows[[name]].to_numpy(float) for name in rows.select_dtypes("number")}
    found, one = [], {name: cells[:1] for name, cells in feed.items()}
    row.append(seconds(lambda: found.extend(session.run(None, feed))))
    start = time.process_time()
    for _ in range(200):
        session.run(None, one)
    row.append(f"{(time.process_time() - start) * 5:.1f}")
    return [*row, f"{np.abs(found[0] - model.predict_proba(rows)).max():.0e}"]


if __name__ == "__main__":
    table, rng = read_table(sys.argv[1]), np.random.default_rng(0)
    X, y = table.drop(columns=["y", "duration"]), table["y"]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "str"))
    rows = X.sample(1_000_000, replace=True, random_state=0, ignore_index=True)
    for name in rows.select_dtypes("str"):
        rows[name] = rows[name].mask(rng.random(len(rows)) < 0.1, f"unseen {name}")
    rows = rows.mask(rng.random(rows.shape) < 0.1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows.to_csv("rows.csv", index=False)
        print(
            "model | fit | predict | explain | --explain | export | ONNX | one row, ms | difference"
        )
        for kind in sys.argv[2:] or ("linear", "mlp", "boosted"):
            print(" | ".join(measure(kind, X, y, rows)), flush=True)
