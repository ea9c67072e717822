"""FedAvg in pfl 0.6, with rows in memory and no evaluation.

`dp` adds site-level privacy, `threads` gives torch every core, and `bfloat16` turns on autocast.
"""

import dataclasses
import sys
from contextlib import nullcontext

import numpy as np
import torch
from pfl import algorithm, privacy
from pfl.aggregate.simulate import SimulatedBackend
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from workload import Stopwatch, Workload

options = sys.argv[2:]
if "threads" not in options:  # which only slow a small model
    torch.set_num_threads(1)
job, stopwatch, rng = Workload(), Stopwatch(), np.random.default_rng(0)


class Network(torch.nn.Sequential):
    def loss(self, features, labels):
        with torch.autocast("cpu") if "bfloat16" in options else nullcontext():
            return torch.nn.functional.cross_entropy(self(features), labels)

    def metrics(self, features, labels):
        return {}


class Timed(TrainingProcessCallback):
    def after_central_iteration(self, *arguments, **keywords):
        stopwatch.lap()
        return False, Metrics()


class Unevaluated(algorithm.FederatedAveraging):
    def get_next_central_contexts(self, *arguments, **keywords):
        contexts, *rest = super().get_next_central_contexts(*arguments, **keywords)
        quiet = contexts and tuple(dataclasses.replace(c, do_evaluation=False) for c in contexts)
        return quiet, *rest


sites = [Dataset(tuple(map(torch.from_numpy, job.examples(site)))) for site in range(job.sites)]
drawn = (s for _ in range(job.rounds + 1) for s in rng.choice(job.sites, job.cohort, replace=False))
federation = FederatedDataset(sites.__getitem__, drawn.__next__)
noise = privacy.CentrallyAppliedPrivacyMechanism(privacy.GaussianMechanism(1.0, 1.0))
network = Network(*job.torch_layers())
stopwatch.lap()
Unevaluated().run(
    algorithm.NNAlgorithmParams(job.rounds, job.rounds, job.cohort, None),
    SimulatedBackend(federation, federation, [noise] if "dp" in options else []),
    PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0)),
    NNTrainHyperParams(
        local_num_epochs=job.epochs,
        local_learning_rate=job.learning_rate,
        local_batch_size=job.batch_size,
    ),
    callbacks=[Timed()],
    send_metrics_to_platform=False,
)
features, labels = map(torch.from_numpy, job.examples())
with torch.no_grad():
    outputs = torch.cat([*map(network, features.split(100))])
stopwatch.report((outputs.argmax(1) == labels).float().mean())
