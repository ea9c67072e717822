"""One call of the trainer on one thread, for one worker's half of each workload and other shapes.

    python benchmarks/training_loop.py [NAME]...

Times are CPU times, with the making of jobs and streams, sampling and noise included.
"""

import sys
import time

import numpy as np
import torch
from torch import nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Shard, StepPlan, Trainer, cross_entropy, get_weights
from fedsim.models.builtin import cnn, linear, mlp

RNG = np.random.default_rng(0)


def workload(model, shape, sizes, plan, *, sums=False, precision="float32"):
    trainer, weights = Trainer(model, cross_entropy(), precision=precision), get_weights(model)
    shards = [
        Shard(RNG.standard_normal((rows, *shape), np.float32), RNG.integers(0, 2, rows))
        for rows in sizes
    ]
    call = trainer.noisy_sums if sums else lambda *given: list(trainer.each_update(*given))
    return lambda: call(weights, [Job(shard, plan, SecretStream(), 0.05) for shard in shards])


def private(rate, steps):
    return StepPlan(rate, steps, noise_multiplier=1.0, clip_norm=1.0)


def small(sizes, plan):
    return workload(mlp((20,), 2, hidden=[64, 32]), (20,), sizes, plan)


class Residual(nn.Module):
    def __init__(self, *between):
        super().__init__()
        self.first, self.last = nn.Linear(20, 64), nn.Linear(64, 2)
        self.block = nn.Sequential(nn.Linear(64, 32), *between, nn.Linear(32, 64))

    def forward(self, rows):
        hidden = self.first(rows).relu()
        return self.last(hidden + self.block(hidden))


def silos(model):
    return workload(model, (20,), [1000] * 5, private(0.064, 78))


def pictures(precision):
    body = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*body, *mlp((64, 14, 14), 10, hidden=[128]))
    return workload(model, (3, 32, 32), [50] * 25, StepPlan(0.2, 5), precision=precision)


WORKLOADS = {
    "silos": lambda: small([1000] * 5, private(0.064, 78)),
    "silos-residual": lambda: silos(Residual(nn.ReLU())),
    "silos-normed": lambda: silos(Residual(nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1))),
    "pictures": lambda: pictures("float32"),
    "pictures-bf16": lambda: pictures("bfloat16"),
    "small-pictures": lambda: workload(cnn((8, 8), 10), (8, 8), [40] * 50, private(0.25, 4)),
    "crowd": lambda: small([200] * 50, private(0.32, 3)),
    "devices": lambda: small([50] * 200, StepPlan(0.2, 5)),
    "wide": lambda: workload(
        mlp((784,), 10, hidden=[200]), (784,), [6000] * 5, private(256 / 6000, 23)
    ),
    "unequal": lambda: small([500_000, 50_000, 10_000, 50, 50], private(0.01, 100)),
    "sums-466-sites": lambda: workload(
        linear((60,), 2),
        (60,),
        1 + RNG.lognormal(3, 1.1, 466).astype(int),
        private(0.1, 1),
        sums=True,
    ),
    "sums-cnn": lambda: workload(
        cnn((1, 28, 28), 10), (1, 28, 28), [6000] * 5, private(2048 / 60_000, 1), sums=True
    ),
    "800k-rows": lambda: workload(linear((100,), 2), (100,), [800_000], private(0.00128, 781)),
    "10m-weights": lambda: workload(
        mlp((3000,), 2, hidden=[3300]), (3000,), [200] * 4, private(0.32, 2)
    ),
}


def main():
    torch.set_num_threads(1)
    print(f"{'':16}{'best ms':>10}{'median ms':>11}")
    for name in sys.argv[1:] or WORKLOADS:
        call, times = WORKLOADS[name](), []
        call()
        while len(times) < 3 or sum(times) < 1:
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
        print(f"{name:16}{min(times) * 1e3:10.1f}{np.median(times) * 1e3:11.1f}", flush=True)


if __name__ == "__main__":
    main()
