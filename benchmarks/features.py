"""Each feature's CPU time and memory, by its command and by its Python call, beside a floor.

    python benchmarks/features.py [FEATURE ...] [--shape ROWS SITES]... [--profile] [--only WAY]

A command starts afresh, and its memory is its peak. A call starts after the imports, and its memory
is what it adds. Both read the file and write their outputs, on one thread and the local engine.
The floor reads the same file and does the like with no sites, no privacy and no report.
"""

import argparse
import cProfile
import logging
import multiprocessing
import os
import pstats
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import numpy as np
import pandas as pd
from measuring import FEDSIM

import fedsim

IMPORTS = """__main__ fedsim.workflows.run fedsim.workflows.study fedsim.workflows.computation
fedsim.workflows.estimators fedsim.report.run.page fedsim.report.charts.drawing fedsim.engines.local
matplotlib.figure sklearn.ensemble sklearn.linear_model statsmodels.formula.api"""

TABLE = """engine.name = "local"
data.files = ["rows.csv"]
data.site_column = "site"
"""
TRAIN = TABLE + 'data.target = "died"\ndata.ignore = ["id", "days"]\n'
DECLARED = """privacy.noise = "shared"
data.columns.arm.categories = ["placebo", "drug"]
data.columns.died.categories = [0, 1]
data.columns.ward.categories = ["A", "B", "C", "D", "E"]
"""
TERMS = 'features = ["arm", "ward", "age", "x0", "x1", "x2"]'
TIMES = 'time = "days", event = "died", horizon = 720'
FORMULA = "arm + ward + age + x0 + x1 + x2"
DEVICES = """engine.name = "local"
data.generate = {{ rows = {rows}, features = 10 }}
data.classes = [0, 1]
partition.sites = {devices}
"""
DATASET = """engine.name = "local"
data = {{ factory = "features:%s", classes = [0, 1] }}
model.factory = "features:%s"
partition.sites = {sites}
rounds = 5
training.local_epochs = 0.2
"""


def analysis(keys):
    return TABLE + DECLARED + 'analysis = [{{ name = "it", ' + keys + " }}]"


SCENARIOS = {
    "linear": TRAIN,
    "describe": analysis('kind = "describe", by = "arm", columns = ["age", "x0", "x1", "ward"]'),
    "compare": analysis('kind = "compare", by = "arm", column = "died"'),
    "kaplan_meier": analysis(f'kind = "kaplan_meier", by = "arm", {TIMES}'),
    "glm": analysis(f'kind = "glm", family = "logistic", outcome = "died", {TERMS}'),
    "hazards": analysis(f'kind = "proportional_hazards", {TIMES}, {TERMS}'),
    "synthesis": TABLE + 'data.ignore = ["id"]\nprivacy.noise = "shared"\nsynthesis.method = "aim"',
    "survival": TABLE + 'data.target = "days"\ndata.event = "died"\ndata.ignore = ["id"]',
    "boosted": TRAIN + 'model.kind = "boosted"\nprivacy.noise = "shared"',
    "test_after": TRAIN + 'data.test_after = {{ column = "seen", value = "2023-03-01" }}',
    "groups": TRAIN + 'data.group_column = "job"',
    "stopping": TRAIN + "stopping.patience = 3",
    "fednova": TRAIN + 'strategy.name = "fednova"',
    "feddyn": TRAIN + 'strategy.name = "feddyn"',
    "fedbuff": TRAIN + 'strategy.name = "fedbuff"',
    "correlated": DEVICES
    + """privacy = {{ unit = "site", noise = "central", correlation = "blt" }}
strategy.fraction = {fraction}
rounds = {rounds}""",
    "local_layers": DEVICES
    + """model.factory = "personal_heads:network"
strategy.client = "personal_heads:OwnHead"
secure_aggregation.enabled = false
rounds = 3""",
    "images": DATASET % ("Pictures", "picture_network"),
    "ragged": DATASET % ("Recordings", "recording_network"),
}
# Left out at many sites. They have no sites, or their own number, or a whole run for each.
ONCE = {"personalise", "explain", "export", "correlated", "local_layers", "flower", "vertical"}
ONCE |= {"leave_sites_out"}
APP = """project = { name = "average", version = "1.0" }
[tool.flwr.app]
publisher = "me"
components = { serverapp = "average:server", clientapp = "average:client" }
"""
APP_CODE = """import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 9})}
    return Message(RecordDict(content), reply_to=message)

@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.ones(100_000, "float32")]), 10)
"""


class Pictures:
    """A tenth as many items as the table has rows. The folder is named for its shape."""

    def __init__(self, site):
        rows, sites = map(int, Path.cwd().name.split("x"))
        self.labels = np.random.default_rng(list(site.encode())).integers(
            2, size=rows // sites // 10
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return np.full((3, 32, 32), self.labels[index], "float32"), self.labels[index]


class Recordings(Pictures):
    def __getitem__(self, index):
        return np.full((3, 20 + index % 90), self.labels[index], "float32"), self.labels[index]


def picture_network(axes=2):
    from torch import nn

    convolution, pool = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "AdaptiveAvgPool"))
    layers = [convolution(3, 16, 3, 2), nn.ReLU(), convolution(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(32, 2))


def recording_network():
    return picture_network(axes=1)


def write_inputs(rows, sites):
    """Numbers, text and dates, with a twentieth of their cells missing, at sites of many sizes."""
    rng = np.random.default_rng(rows)
    table = pd.DataFrame(rng.normal(50, 10, (rows, 5)).round(1)).add_prefix("x")
    table["age"], table["cost"] = rng.integers(18, 95, rows), rng.lognormal(7, 1, rows).round(2)
    table["ward"], table["job"] = rng.choice([*"ABCDE"], rows), rng.zipf(1.5, rows) % 60
    table["job"] = "métier " + table["job"].astype(str)
    table["seen"] = np.datetime64("2020-01-01") + rng.integers(1460, size=rows)
    arm = rng.choice(["placebo", "drug"], rows)
    risk = 0.03 * (table.age - 60) + 0.04 * (table.x0 - 50) - 0.3 * (arm == "drug")
    days = rng.exponential(1500 * np.exp(-risk)).round()
    table = table.mask(rng.random(table.shape) < 0.05)
    table = table.assign(arm=arm, days=days.clip(max=720), died=(days < 720) * 1, id=range(rows))
    shares = np.geomspace(1, 10, sites)
    table["site"] = [f"site {each}" for each in rng.choice(sites, rows, p=shares / shares.sum())]
    table.to_csv("rows.csv", index=False)
    table[: rows // 10][["id", "died", "x1", "ward"]].to_csv("left.csv", index=False)
    table[: rows // 10][["id", "age", "x0", "job"]].to_csv("right.csv", index=False)
    sizes = {"devices": rows // 100, "fraction": 1000 / rows, "rounds": rows // 200}
    for name, text in SCENARIOS.items():
        Path(f"{name}.toml").write_text(text.format(rows=rows, sites=sites, **sizes))
    Path("app").mkdir()
    Path("app/pyproject.toml").write_text(APP)
    Path("app/average.py").write_text(APP_CODE)


def read():
    return pd.read_csv("rows.csv", engine="pyarrow")


def statsmodels_fit(kind):
    import statsmodels.formula.api as smf

    rows = read().dropna(subset=FORMULA.split(" + "))
    if kind == "logistic":
        return smf.logit(f"died ~ {FORMULA}", rows).fit(disp=False)
    return smf.phreg(f"days ~ {FORMULA}", rows, status=rows["died"]).fit()


def sklearn_fit(kind):
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    rows = read()
    inputs = pd.get_dummies(rows.drop(columns=["id", "days", "died", "site", "seen"]), dtype=float)
    model = LogisticRegression() if kind == "linear" else HistGradientBoostingClassifier()
    model.fit(((inputs - inputs.mean()) / inputs.std()).fillna(0), rows["died"])


def estimator():
    rows = read()
    inputs = rows.drop(columns=["id", "days", "died", "site"])
    fedsim.FederatedClassifier().fit(inputs, rows["died"], sites=rows["site"]).predict_proba(inputs)


def explain():
    fedsim.load_model("shared").explain("rows.csv", 3).to_csv("out.csv")


def call(name, *arguments, **options):
    getattr(fedsim, name)(*arguments, **options)


def features(rows):
    """Each one's command, call and floor."""
    nodes, parties = rows // 2000, {"left": "left.csv", "right": "right.csv"}
    floors = dict.fromkeys(["describe", "compare", "kaplan_meier"], read) | {
        "linear": partial(sklearn_fit, "linear"),
        "boosted": partial(sklearn_fit, "boosted"),
        "glm": partial(statsmodels_fit, "logistic"),
        "hazards": partial(statsmodels_fit, "hazards"),
    }
    writing = partial(partial, call, out="out")
    return {
        name: (f"run {name}.toml --out out", writing("run", f"{name}.toml"), floors.get(name))
        for name in SCENARIOS
    } | {
        "estimator": (None, estimator, floors["linear"]),
        "personalise": (
            "personalise shared rows.csv --out out",
            writing("personalise", "shared", "rows.csv"),
            floors["boosted"],
        ),
        "explain": ("predict shared rows.csv --explain 3 --out out.csv", explain, read),
        "export": (
            "export shared --out out.onnx",
            writing("export", "shared", out="out.onnx"),
            None,
        ),
        "leave_sites_out": (
            "sweep linear.toml --leave-sites-out --out out",
            writing("sweep", "linear.toml", leave_sites_out=True),
            None,
        ),
        "flower": (
            f"flower app --sites {nodes} --masked --engine local",
            partial(call, "run_flower", "app", sites=nodes, masked=True, engine="local"),
            None,
        ),
        "vertical": (
            "vertical train left.csv right.csv --key id --target died --out out",
            writing("train_vertical", parties, key="id", target="died"),
            None,
        ),
        "audit": ("audit linear.toml --out out", writing("audit", "linear.toml"), None),
    }


def in_child(work, profile):
    logging.disable()  # Flower's log would come between the rows
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if profile:
        (profiler := cProfile.Profile()).runcall(work)
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(80)
    else:
        work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, (peak - before) / 1024


def measure(work, profile=False):
    """CPU seconds and megabytes, of a command line or a function."""
    for path in Path().glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if callable(work):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(in_child, (work, profile))
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*FEDSIM, *shlex.split(work)], stdout=log, stderr=log)
        _, process.returncode, used = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"fedsim {work} failed:\n{log.read()[-3000:]}")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def main():
    ways = ["command", "call", "floor"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FEATURE", help=", ".join(features(0)))
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("ROWS", "SITES"))
    parser.add_argument("--only", choices=ways, action="append")
    parser.add_argument("--profile", action="store_true", help="Show where each call's time goes.")
    options, here = parser.parse_args(), Path(__file__).absolute().parent
    sys.path.append(str(here.parent / "examples"))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(IMPORTS.split())
    for rows, sites in options.shape or [(20_000, 5), (200_000, 5), (200_000, 50)]:
        print(f"{f'{rows:,} rows, {sites} sites':24}" + "".join(f"{way:>20}" for way in ways))
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, f"{rows}x{sites}")).mkdir()
            with chdir(folder):
                measure(partial(write_inputs, rows, sites))
                names = options.names or [n for n in features(rows) if sites <= 5 or n not in ONCE]
                if {"personalise", "explain", "export"} & set(names):
                    measure(partial(call, "run", "boosted.toml", out="shared"))
                for name in names:
                    cells = [
                        "{:9.1f} s{:6.0f} MB".format(*measure(work, options.profile))
                        if work and way in (options.only or ways)
                        else " " * 20
                        for way, work in zip(ways, features(rows)[name], strict=True)
                    ]
                    print(f"{name:24}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
