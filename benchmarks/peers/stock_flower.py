"""Flower's simulation with Opacus and SecAgg+, as their documentation shows them.

It is given every cheap advantage: one thread a worker, rows cached in each worker and fetched a
batch at a time, and code shipped by reference.
"""

import functools
import os
import sys
import warnings

import torch
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, strategy, workflow
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from opacus import PrivacyEngine
from workload import Stopwatch, Workload

torch.set_num_threads(1)
warnings.simplefilter("ignore")
ROWS_BY_SITE = {}


class Batched(torch.utils.data.TensorDataset):
    def __getitems__(self, indices):
        return self[torch.as_tensor(indices, dtype=torch.int64)]


def network(job, arrays=()):
    module = torch.nn.Sequential(*job.torch_layers())
    for parameter, array in zip(module.parameters(), arrays, strict=False):
        parameter.data = torch.tensor(array, dtype=torch.float32)
    return module


def arrays_of(module):
    return [parameter.numpy(force=True) for parameter in module.parameters()]


class Site(NumPyClient):
    def __init__(self, job, mode, number):
        self.job, self.mode, self.number = job, mode, number

    def fit(self, parameters, config):
        job, module = self.job, network(self.job, parameters)
        if self.number not in ROWS_BY_SITE:
            ROWS_BY_SITE[self.number] = Batched(*map(torch.from_numpy, job.examples(self.number)))
        loss = torch.nn.CrossEntropyLoss()
        private = PrivacyEngine().make_private(
            module=module,
            optimizer=torch.optim.SGD(module.parameters(), job.learning_rate),
            criterion=loss,
            data_loader=torch.utils.data.DataLoader(
                ROWS_BY_SITE[self.number], job.batch_size, collate_fn=tuple
            ),
            noise_multiplier=job.privacy["noise_multiplier"],
            max_grad_norm=job.privacy["clip_norm"],
            grad_sample_mode=self.mode,
        )
        wrapped, optimizer, batches = private[0], private[1], private[-1]
        loss = private[2] if self.mode == "ghost" else loss
        for _ in range(job.epochs):
            for features, labels in batches:
                optimizer.zero_grad()
                loss(wrapped(features), labels).backward()
                optimizer.step()
        return arrays_of(module), job.rows, {}


def make_site(job, mode, context):
    return Site(job, mode, int(context.node_config["partition-id"])).to_client()


def main():
    job, stopwatch, accuracies, server = Workload(), Stopwatch(), [], ServerApp()
    features, labels = map(torch.from_numpy, job.examples())

    def evaluate(number, arrays, config):
        accuracies.append((network(job, arrays)(features).argmax(1) == labels).float().mean())
        stopwatch.lap()

    @server.main()
    def serve(grid, context):
        fedavg = strategy.FedAvg(
            fraction_evaluate=0,
            min_fit_clients=job.sites,
            min_available_clients=job.sites,
            initial_parameters=ndarrays_to_parameters(arrays_of(network(job))),
            evaluate_fn=evaluate,
        )
        shares = job.neighbours + 1
        masking = workflow.SecAggPlusWorkflow(shares, shares // 2 + 1, max_weight=job.rows)
        legacy = LegacyContext(context, ServerConfig(job.rounds), fedavg)
        workflow.DefaultWorkflow(fit_workflow=masking)(grid, legacy)

    run_simulation(
        server,
        ClientApp(functools.partial(make_site, job, sys.argv[2]), mods=[secaggplus_mod]),
        job.sites,
        backend_config={
            "init_args": {"num_cpus": len(os.sched_getaffinity(0))},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
    )
    stopwatch.report(accuracies[-1])


if __name__ == "__main__":
    import stock_flower  # by name, so that Ray sends references to this code and not copies

    stock_flower.main()
