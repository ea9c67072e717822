"""Wall time of a secure, private round on Flower's deployment runtime, against stock Flower.

One SuperLink and four `flower-supernode` processes, with TLS and node authentication, serve first
Flower's SecAgg+ workflow with Opacus and then fedsim, on the same rows, model, steps and noise.
The last row has fedsim's resident nodes in their place. It takes about five minutes.

Run: python benchmarks/deployment.py [--rounds N]
"""

import argparse
import logging
import os
import signal
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from fedsim.deploy.flower.environment import QUIET

os.environ.update(QUIET, no_proxy="*")

import numpy as np
import psutil
from flwr.app import Context, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.run import Run
from flwr.superlink.grid import HttpGrid

from fedsim.data.loading import load_population
from fedsim.deploy.flower.bridge import flower_run
from fedsim.plan.files import load_scenario
from fedsim.workflows.deployment import deploy
from fedsim.workflows.deployment_rehearsal import Rehearsal, rehearsal

SITES = 4
SETTINGS = {
    "data": {
        "generate": {"rows": 4000, "features": 20, "test_rows": 0},
        "columns": {"*": {"bounds": [-4, 4]}},
    },
    "partition": {"sites": SITES},
    "model": {"hidden": [64, 32]},
    "training": {"batch_size": 64, "local_epochs": 1, "learning_rate": 0.2},
    "privacy": {"noise_multiplier": 1.5, "clip_norm": 1.0},
}
SHAPES = [(64, 20), (64,), (32, 64), (32,), (2, 32), (2,)]

PEER_APP = b"""
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp


class Hospital(NumPyClient):
    def __init__(self, path):
        self.path = path

    def fit(self, parameters, config):
        # Here, in the peer's favour: three of a round's four processes then start without them.
        import torch
        from opacus import PrivacyEngine
        from torch import nn
        from torch.utils.data import DataLoader, TensorDataset

        rows = np.load(self.path)
        examples = TensorDataset(torch.tensor(rows["features"]), torch.tensor(rows["targets"]))
        model = nn.Sequential(
            nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)
        )
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, parameters))))
        private, optimizer, loader = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.2),
            data_loader=DataLoader(examples, batch_size=64),
            noise_multiplier=1.5,
            max_grad_norm=1.0,
        )
        for features, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(features), targets).backward()
            optimizer.step()
        return [each.numpy() for each in model.state_dict().values()], len(examples), {}


def client_for(context):
    return Hospital(Path(context.node_config["socket"]).with_name("rows.npz")).to_client()


client = ClientApp(client_fn=client_for, mods=[secaggplus_mod])
server = None
"""


class Clock:
    """Notes the wall time, and the CPU time of this process and all below it, at each call."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def __call__(self, *_: object) -> None:
        own, cpu = psutil.Process(), 0.0
        for process in (own, *own.children(recursive=True)):
            try:
                cpu += sum(process.cpu_times()[:4])
            except psutil.Error:
                continue
        self.marks.append((time.perf_counter(), cpu))

    def a_round(self) -> tuple[float, float]:
        """The median wall time, and the mean CPU time, between calls."""
        wall = statistics.median(after[0] - before[0] for before, after in pairwise(self.marks))
        return wall, (self.marks[-1][1] - self.marks[0][1]) / (len(self.marks) - 1)


def time_peer(stage: Rehearsal, rounds: int) -> Clock:
    scenario, coordinator, clock = load_scenario(SETTINGS), stage.cast.coordinator, Clock()
    train = load_population(scenario.data, scenario.partition, seed=scenario.seed).train
    for number, site in enumerate(stage.cast.sites):
        rows = train.of_sites([number])
        np.savez(site.node.path / "rows.npz", features=rows.features, targets=rows.targets)
    rng = np.random.default_rng(0)
    first = [0.1 * rng.standard_normal(shape, np.float32) for shape in SHAPES]
    counted = []
    strategy = FedAvg(
        min_fit_clients=SITES,
        min_available_clients=SITES,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(first),
        evaluate_fn=clock,
        fit_metrics_aggregation_fn=lambda results: counted.append(len(results)) or {},
    )
    own = coordinator.access
    with flower_run(own, app=PEER_APP) as run:
        grid = HttpGrid(own.address, root_certificates=own.authority.encode(), token=run.token)
        grid._runtime_client._client.headers.update(own.headers())
        grid.set_run(Run.create_empty(run.run_id))
        context = LegacyContext(
            Context(run.run_id, 1, {}, RecordDict(), {}), ServerConfig(rounds), strategy
        )
        masking = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=3)
        DefaultWorkflow(fit_workflow=masking)(grid, context)
    assert counted == [SITES] * rounds, f"Flower's rounds summed {counted} sites"
    return clock


def time_fedsim(stage: Rehearsal, rounds: int) -> Clock:
    """After the first round, which also sets itself up: two exchanges more, once a run."""
    clock, scenario = Clock(), load_scenario(stage.cast.scenario, {"rounds": rounds + 1})
    with tempfile.TemporaryDirectory() as out:
        result = deploy(stage.cast.coordinator.path, scenario, out=Path(out), on_round=clock)
    assert {record.participants for record in result.rounds} == {SITES}
    return clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds on Flower's nodes")
    rounds = parser.parse_args().rounds
    logging.getLogger("flwr").setLevel(logging.ERROR)
    scenario = load_scenario({**SETTINGS, "rounds": 5 * rounds + 1})
    print(f"{'':42}{'seconds':>9}{'of peer':>9}{'CPU seconds':>13}", flush=True)
    with rehearsal(scenario, stock=True, runs=2) as stage:
        for site in range(SITES):
            stage.processes.wait_until(lambda s=site: "ID:" in stage.processes.log(f"node{s}"))
        peer = time_peer(stage, rounds).a_round()

        def show(label: str, wall: float, cpu: float) -> None:
            print(f"{label:42}{wall:9.2f}{wall / peer[0]:9.3f}{cpu:13.2f}", flush=True)

        show("SecAgg+ with Opacus, flower-supernode", *peer)
        show("fedsim, flower-supernode", *time_fedsim(stage, rounds).a_round())
        for site in range(SITES):
            stage.processes.stop(f"node{site}", signal.SIGTERM)
            stage.start_node(site)
        show("fedsim, resident node", *time_fedsim(stage, 5 * rounds).a_round())
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
