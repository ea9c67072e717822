"""fedsim beside its peers on four workloads, as ratios from one run. Use a quiet machine.

    python benchmarks/workloads.py [silos crowd wide devices] [--pfl PYTHON] [--fedjax PYTHON]

Flower and Opacus are fedsim's own dependencies. pfl (pfl==0.6.0, torch) and FedJAX
(fedjax==0.0.17, jax==0.5.3) each need an environment of their own, and are skipped without one.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from measuring import measure, measure_run

from fedsim.plan.files import BUNDLED

PEERS = Path(__file__).parent / "peers"
ROUNDS = {"silos": 50, "crowd": 16, "wide": 8, "devices": 30}
SITE_LEVEL = [
    "callback=measuring:tick",
    "privacy={unit='site', noise='central', noise_multiplier=1.0, clip_norm=1.0}",
]
# Flower and Ray report to outside hosts unless told not to.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "PYTHONPATH": str(PEERS),
}


def run_peer(python, script, workload, *arguments):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        command = [python, PEERS / script, BUNDLED / f"{workload}.toml", ROUNDS[workload]]
        measured = measure([*command, *arguments], env=os.environ | QUIET | {"HOME": home})
    return json.loads(measured.output.splitlines()[-1]) | {"process": measured.seconds}


def compare(title, workload, peers, settings=()):
    rows = {
        name: run_peer(python, script, workload, *rest)
        for name, (python, script, *rest) in peers.items()
        if python
    }
    baselines = dict(rows)
    for engine in ("ray", "local"):
        ours = measure_run(
            workload, "--engine", engine, settings=[f"rounds={ROUNDS[workload]}", *settings]
        )
        accuracy = ours.result["metrics"]["accuracy"]
        rows[f"fedsim, {engine}"] = {
            "round": ours.round,
            "process": ours.seconds,
            "accuracy": accuracy,
        }
    print(f"\n{title:28}{'round':>9}{'process':>9}{'accuracy':>10}")
    for name, row in rows.items():
        ratios = [
            f"{peer['round'] / row['round']:.1f}x a round and "
            f"{peer['process'] / row['process']:.1f}x in all against {other}"
            for other, peer in baselines.items()
            if name not in baselines
        ]
        figures = f"{row['round']:9.4f}{row['process']:9.1f}{row['accuracy']:10.3f}"
        print(f"  {name:26}{figures}  {'; '.join(ratios)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(ROUNDS))
    parser.add_argument("--pfl", metavar="PYTHON")
    parser.add_argument("--fedjax", metavar="PYTHON")
    options = parser.parse_args()
    for workload in options.workloads:
        if workload == "devices":
            peers = {
                "pfl": (options.pfl, "apple_pfl.py"),
                "FedJAX": (options.fedjax, "google_fedjax.py"),
            }
            compare("devices", workload, peers)
            compare(
                "devices, site-level DP",
                workload,
                {"pfl": (options.pfl, "apple_pfl.py", "dp")},
                SITE_LEVEL,
            )
        else:
            mode = "ghost" if workload == "wide" else "hooks"  # Opacus's faster one for each
            compare(workload, workload, {"Flower": (sys.executable, "stock_flower.py", mode)})


if __name__ == "__main__":
    main()
