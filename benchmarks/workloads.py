"""fedsim beside its peers and its limits, as ratios from one run. Use a quiet machine.

    python benchmarks/workloads.py [NAME...] [--pfl PYTHON] [--fedjax PYTHON]

With no name it runs pictures, wide, silos, residual, csv and restart. The others are crowd,
devices and digits. Flower and Opacus are fedsim's own dependencies. pfl (pfl==0.6.0, torch,
scikit-learn) and FedJAX (fedjax==0.0.17, jax==0.5.3) each need an environment, or are skipped.
"""

import argparse
import compileall
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import tomli_w
from commands import write_tables
from measuring import FEDSIM, measure, measure_run

import fedsim
from fedsim.plan.files import load_scenario, parse_overrides, plain_values

PEERS = Path(__file__).parent / "peers"
SITE_LEVEL = [
    "callback=measuring:tick",
    "privacy={unit='site', noise='central', noise_multiplier=1.0, clip_norm=1.0}",
]
# The pixels of `pictures` are noise, so its accuracy is compared on images that can be learnt.
DIGITS = [
    "data={dataset='digits'}",
    "model={factory='scale:enlarged_pictures'}",
    "partition.sites=28",
    "rounds=40",
    "report.evaluate_every=40",
    "training.learning_rate=0.05",
]
NEAR_WIDE = {
    "8 sites of 4,000 rows, MLP 512-256-128-10, batch 200": [
        "partition.sites=8",
        "data.generate={rows=32000, features=512, classes=10, test_rows=2000}",
        "model.hidden=[256, 128]",
        "training.batch_size=200",
    ],
    "16 sites of 2,048 rows, MLP 1000-128-5, batch 128": [
        "partition.sites=16",
        "data.generate={rows=32768, features=1000, classes=5, test_rows=2000}",
        "model.hidden=[128]",
        "training.batch_size=128",
    ],
}
# Flower and Ray report to outside hosts unless told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "PYTHONPATH": str(PEERS),
}
TWO_RUNS = """
import time, fedsim
for _ in range(2):
    began, ends = time.perf_counter(), []
    fedsim.run("silos", engine="ray", overrides={"rounds": 1},
               callback=lambda record: ends.append(time.perf_counter() - record.seconds))
    print(ends[0] - began)
"""


def run_peer(python, script, *arguments, workload, settings=()):
    """The peer's figures, or None if it has no environment."""
    if not python:
        return None
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        scenario = load_scenario(workload, parse_overrides(settings))
        Path(home, "job.toml").write_text(tomli_w.dumps(plain_values(scenario)))
        command = [python, PEERS / script, Path(home, "job.toml"), *arguments]
        measured = measure(command, env=os.environ | QUIET | {"HOME": home})
    return json.loads(measured.output.splitlines()[-1]) | {"process": measured.seconds}


def run_ours(workload, settings=()):
    """The default run, and then the same on the engine that it did not choose."""
    rows, engine = {}, "auto"
    for label in ("fedsim, auto: {}", "fedsim, {}"):
        ours = measure_run(workload, "--engine", engine, settings=settings)
        figures = {"round": ours.round, "process": ours.seconds}
        rows[label.format(ours.engine)] = figures | {"accuracy": ours.result["metrics"]["accuracy"]}
        engine = "ray" if ours.engine == "local" else "local"
    return rows


def show(title, peers, ours):
    peers = {name: row for name, row in peers.items() if row}
    print(f"\n{title}\n{'':28}{'round':>9}{'process':>9}{'accuracy':>10}")
    for name, row in (peers | ours).items():
        ratios = [
            f"{peer['round'] / row['round']:.2f}x a round and "
            f"{peer['process'] / row['process']:.1f}x in all against {other}"
            for other, peer in peers.items()
            if name in ours
        ]
        figures = f"{row['round']:9.4f}{row['process']:9.1f}{row['accuracy']:10.3f}"
        print(f"  {name:26}{figures}  {'; '.join(ratios)}", flush=True)


def against_flower(title, workload, mode, settings=()):
    """`mode` is Opacus's faster one for the model."""
    peer = run_peer(sys.executable, "stock_flower.py", mode, workload=workload, settings=settings)
    show(title, {"Flower": peer}, run_ours(workload, settings))


def silos(_):
    against_flower("silos", "silos", "hooks")


def crowd(_):
    against_flower("crowd", "crowd", "hooks", ["rounds=16"])


def wide(_):
    against_flower("wide", "wide", "ghost", ["rounds=8"])
    for title, settings in NEAR_WIDE.items():
        against_flower(title, "wide", "ghost", ["rounds=8", *settings])


def pictures(options):
    def pfl(*arguments):
        return run_peer(options.pfl, "apple_pfl.py", "threads", *arguments, workload="pictures")

    plain = {"pfl": pfl()}
    show("pictures", plain, run_ours("pictures"))
    show("pictures, site-level DP", {"pfl": pfl("dp")}, run_ours("pictures", SITE_LEVEL))
    both = plain | {"pfl in bfloat16": pfl("bfloat16")}
    show("pictures in bfloat16", both, run_ours("pictures", ["training.precision=bfloat16"]))


def digits(options):
    pfl = run_peer(options.pfl, "apple_pfl.py", "threads", workload="pictures", settings=DIGITS)
    for precision in ("float32", "bfloat16"):
        ours = run_ours("pictures", [*DIGITS, f"training.precision={precision}"])
        show(f"The network of pictures on digits, in {precision}", {"pfl": pfl}, ours)


def devices(options):
    peers = {
        "pfl": run_peer(options.pfl, "apple_pfl.py", workload="devices"),
        "FedJAX": run_peer(options.fedjax, "google_fedjax.py", workload="devices"),
    }
    show("devices", peers, run_ours("devices"))
    private = run_peer(options.pfl, "apple_pfl.py", "dp", workload="devices")
    show("devices, site-level DP", {"pfl": private}, run_ours("devices", SITE_LEVEL))


def residual(_):
    print(f"\nsilos with a user's residual network\n{'':28}{'round':>9}{'MLP':>9}{'accuracy':>16}")
    for engine in ("local", "ray"):
        own, built_in = (
            measure_run("silos", "--engine", engine, settings=["rounds=30", *model])
            for model in (["model={factory='scale:Residual'}"], [])
        )
        accuracies = "".join(f"{e.result['metrics']['accuracy']:8.3f}" for e in (own, built_in))
        print(
            f"  {f'fedsim, {engine}':26}{own.round:9.4f}{built_in.round:9.4f}{accuracies}  "
            f"{own.round / built_in.round:.2f} of the MLP's time",
            flush=True,
        )


def csv(_):
    imports = [sys.executable, "-c", "import torch, pandas"]
    command = [*FEDSIM, "run", "rows.csv", "--target", "outcome", "--ignore", "id"]
    with tempfile.TemporaryDirectory() as folder:
        write_tables(Path(folder), 2000)
        times = [[measure(c, cwd=folder).seconds for c in (imports, command)] for _ in range(5)]
    least, ours = map(statistics.median, zip(*times, strict=True))
    print(
        f"\nA 2,000-row CSV, from command to report: {ours:.2f} s, which is {ours / least:.2f} of "
        f"the {least:.2f} s to import torch and pandas",
        flush=True,
    )


def restart(_):
    with tempfile.TemporaryDirectory() as folder:
        first, second = measure([sys.executable, "-c", TWO_RUNS], cwd=folder).output.split()
    print(
        f"\nFrom the call to the first round on Ray: {float(first):.2f} s, and "
        f"{float(second):.2f} s for a second run in that process",
        flush=True,
    )


def main():
    usual = {each.__name__: each for each in (pictures, wide, silos, residual, csv, restart)}
    known = usual | {"crowd": crowd, "devices": devices, "digits": digits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*usual], metavar="NAME")
    parser.add_argument("--pfl", metavar="PYTHON")
    parser.add_argument("--fedjax", metavar="PYTHON")
    options = parser.parse_args()
    if unknown := {*options.names} - {*known}:
        parser.error(f"there is no {min(unknown)!r}. Choose from {', '.join(known)}.")
    package = Path(fedsim.__file__).parent
    for part in ("", "clients", "strategies", "scenarios"):  # as pip has done for the peers
        compileall.compile_dir((package / part).resolve(), quiet=1)
    for name in options.names:
        known[name](options)


if __name__ == "__main__":
    main()
