"""`fedsim run TABLE --target COLUMN` with no other settings: its score, time and memory.

    FEDSIM_DATA=folder python benchmarks/tables.py [real] [small] [million] [TABLE.csv ...]

real     the four public tables as published, through the command, on Ray: means of five runs
small    samples of 700 to 6,000 of their rows, and scikit-learn's tumours, over several seeds
million  a million rows by 50 columns, from a CSV file
A table of your own, whose last column is a target of classes, is scored like the small ones.
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedsim.data.loading import load_population
from fedsim.data.named import DATA_SETS
from fedsim.data.named.catalogue import STROKE_FEATURES
from fedsim.data.population import Population
from fedsim.data.reading import read_table
from fedsim.data.settings import DataSettings
from fedsim.workflows.preparation import prepare
from fedsim.workflows.run import assemble
from fedsim.workflows.study import execute

# Each table's options, and the AUC of pooled, non-private logistic regression.
REAL = {
    "adult": (["--no-header", "--target", "column_15", "--sites", "5"], 0.907),
    "bank-marketing": (["--target", "y", "--ignore", "duration"], 0.765),
    "credit-default": (["--target", "default_payment_next_month", "--ignore", "ID"], 0.723),
    "stroke-trial": (
        [
            *("--target", "DIED", "--site-column", "COUNTRY"),
            *("--set", f"data.features={json.dumps(STROKE_FEATURES)}"),
        ],
        0.794,
    ),
}
SAMPLE_SIZES = (700, 2000, 6000)
SEEDS = 5


def run_command(name: str, arguments: list[str], pooled: str, runs: int = 1) -> None:
    auc, seconds, busy, *peak = np.mean([measured(arguments) for _ in range(runs)], axis=0)
    costs = f"{seconds:9.1f}{busy:7.1f}{peak[0]:8.2f}{peak[1]:8.2f}"
    print(f"{name:<18}{auc:7.3f}{pooled:>8}{costs}", flush=True)


def measured(arguments: list[str]) -> list[float]:
    """The AUC, the time, the CPU time, and the most memory that all its processes held at once."""
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch) / "run", Path(scratch) / "log"
        command = [sys.executable, "-m", "fedsim", "run", *arguments, "--out", str(out)]
        started, peak, busy = time.perf_counter(), np.zeros(2), {}
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=output)
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    # RSS counts a shared page once for each process; Linux's PSS once in all.
                    held = [each.memory_full_info() for each in family]
                    sizes = [(getattr(each, "pss", each.rss), each.rss) for each in held]
                    peak = np.maximum(peak, np.sum(sizes, axis=0) / 1e9)
                    busy |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
                time.sleep(0.25)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(log.read_text())
        auc = json.loads((out / "result.json").read_text())["metrics"]["auc"]
    return [auc, seconds, sum(busy.values()), *peak]


def real() -> None:
    for name, (options, pooled) in REAL.items():
        if paths := DATA_SETS[name].find():
            run_command(name, [*map(str, paths), *options], str(pooled), SEEDS)


def pooled_auc(population: Population) -> float:
    """Logistic regression with no privacy, on the same training and held-out rows."""
    train, test = population.train, population.test
    table = pd.concat([train.features, test.features], ignore_index=True)
    numbers = table.select_dtypes("number")
    table[list(numbers)] = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    usable = [name for name in table if name in numbers or table[name].nunique() <= 100]
    inputs = pd.get_dummies(table[usable], dummy_na=True).to_numpy(float)
    model = LogisticRegression(max_iter=1000).fit(inputs[: len(train)], train.targets)
    chances = model.predict_proba(inputs[len(train) :])
    scores = chances[:, 1] if chances.shape[1] == 2 else chances
    return roc_auc_score(test.targets, scores, multi_class="ovr")


def compare(name: str, table: pd.DataFrame, rows: int) -> None:
    pairs = []
    for seed in range(SEEDS):
        scenario, sample = assemble(
            table.sample(rows, random_state=seed),
            target=table.columns[-1],
            overrides={"seed": seed, "engine.name": "local"},
        )
        population = load_population(scenario.data, None, seed=seed, supplied=sample)
        result = execute(prepare(scenario, sample), save=False)
        pairs.append((result.metrics["auc"], pooled_auc(population)))
    private, pooled = np.transpose(pairs)
    print(
        f"{name:<18}{rows:7,}{private.mean():7.3f}{pooled.mean():8.3f}"
        f"{(pooled - private).mean():10.3f}{(pooled - private).max():11.3f}",
        flush=True,
    )


def small(own: list[Path]) -> None:
    print(f"{'table':<18}{'rows':>7}{'AUC':>7}{'pooled':>8}{'mean gap':>10}{'worst gap':>11}")
    for path in own:
        table = read_table(path)
        compare(path.stem, table, len(table))
    for name in () if own else ("breast-cancer", *REAL):
        if DATA_SETS[name].find():
            whole = load_population(DataSettings(dataset=name, test_fraction=0), None, seed=0)
            table = whole.train.table(whole.layout)
            for rows in sorted({min(rows, len(table)) for rows in SAMPLE_SIZES}):
                compare(name, table, rows)


def write_million(path: Path, rows: int = 1_000_000) -> None:
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((40, rows))
    columns = {f"measure_{i}": (10.0 ** (i % 5) * (5 + x)).round(3) for i, x in enumerate(numbers)}
    columns |= {f"code_{i}": rng.choice(list("ABCDEFGH"), rows) for i in range(9)}
    columns["id"] = np.char.add("P", np.arange(rows).astype(str))
    columns["outcome"] = numbers[:8].sum(axis=0) / 2 + rng.logistic(size=rows) > 1
    pyarrow.csv.write_csv(pa.table(columns), path)


def million() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_million(path := Path(scratch) / "million.csv")
        run_command("1,000,000 by 50", [str(path), "--target", "outcome"], "")


if __name__ == "__main__":
    asked = sys.argv[1:] or ["real", "million", "small"]
    tables = [Path(word) for word in asked if word not in ("real", "million", "small")]
    if "real" in asked or "million" in asked:
        print("table                 AUC  pooled  seconds    CPU  PSS GB  RSS GB")
    if "real" in asked:
        real()
    if "million" in asked:
        million()
    if "small" in asked or tables:
        small(tables)
