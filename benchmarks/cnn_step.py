"""One DP-SGD step of the built-in CNN on one thread, against every mode of stock Opacus.

    python benchmarks/cnn_step.py [--batch-size 512] [--device cpu]

fedsim's time includes Poisson sampling, gathering the batch and cryptographic noise. Opacus is
handed a ready batch. The contenders take turns, and each one's best time counts.
"""

import argparse
import copy
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Shard, StepPlan, Trainer, cross_entropy, get_weights
from fedsim.models.builtin import cnn

STEPS, TURNS, BATCHES_IN_DATA = 4, 5, 10


def fedsim_steps(model, shard, device):
    trainer, weights = Trainer(model, cross_entropy(), device=device), get_weights(model)
    plan = StepPlan(1 / BATCHES_IN_DATA, STEPS, noise_multiplier=1.0, clip_norm=0.1)
    return lambda: trainer.train(weights, [Job(shard, plan, SecretStream(), 0.1)])


def opacus_steps(model, shard, device, *, mode, layout):
    size = len(shard.features) // BATCHES_IN_DATA
    data = TensorDataset(torch.from_numpy(shard.features), torch.from_numpy(shard.targets))
    images, labels = (each.to(device) for each in data[:size])
    images = images.to(memory_format=layout)
    model = copy.deepcopy(model).to(device, memory_format=layout)
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=criterion,
        data_loader=DataLoader(data, batch_size=size),
        noise_multiplier=1.0,
        max_grad_norm=0.1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def steps():
        for _ in range(STEPS):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        return next(model.parameters()).cpu()  # waits for a GPU

    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rng, rows = np.random.default_rng(0), options.batch_size * BATCHES_IN_DATA
    shard = Shard(rng.random((rows, 1, 28, 28)), rng.integers(0, 10, rows))
    model = cnn((1, 28, 28), 10)
    contenders = {"fedsim": fedsim_steps(model, shard, options.device)}
    for mode in ("hooks", "functorch", "ew", "ghost"):
        contenders[f"Opacus {mode}"] = opacus_steps(
            model, shard, options.device, mode=mode, layout=torch.contiguous_format
        )
    contenders["Opacus ghost, channels last"] = opacus_steps(
        model, shard, options.device, mode="ghost", layout=torch.channels_last
    )
    clock = time.process_time if options.device == "cpu" else time.perf_counter
    best = dict.fromkeys(contenders, np.inf)
    for _ in range(TURNS):
        for name, steps in contenders.items():
            start = clock()
            steps()
            best[name] = min(best[name], (clock() - start) / STEPS)
    print(f"{'':28}{'ms a step':>10}{'examples/s':>12}{'times fedsim':>14}")
    for name, seconds in best.items():
        rate, ratio = options.batch_size / seconds, seconds / best["fedsim"]
        print(f"{name:28}{seconds * 1e3:10.1f}{rate:12,.0f}{ratio:14.2f}")


if __name__ == "__main__":
    main()
