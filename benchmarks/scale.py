"""Start-up, large federations, and shapes that nothing was tuned for. Use a quiet machine.

    python benchmarks/scale.py [NAME...]

The rows on real tables need `fedsim data`.
"""

import sys

import torch
from measuring import FEDSIM, measure, measure_run

from fedsim.scenarios.networks import pictures

ONE_STEP = ["training={learning_rate=0.5, sampling_rate=0.2}", "privacy={noise='shared'}"]
RUNS = {
    "hospitals": (["hospitals"], []),
    "hospitals-local": (["hospitals", "--engine=local"], []),
    "100000-sites": (
        ["devices"],
        [
            "partition.sites=100000",
            "data.generate.rows=2000000",
            "strategy.fraction=0.01",
            "rounds=20",
            "privacy={epsilon=3}",
        ],
    ),
    "1000-masked": (
        ["crowd"],
        [
            "partition.sites=1000",
            "data.generate.rows=200000",
            "secure_aggregation={}",
            "faults.dropout=0.1",
            "rounds=3",
        ],
    ),
    "10-million-weights": (
        ["wide"],
        [
            "partition.sites=20",
            "data.generate.rows=2000",
            "model.hidden=[2900, 2700]",
            "training.batch_size=50",
            "rounds=2",
        ],
    ),
    "silos": (["silos"], ["rounds=20"]),
    "silos-unequal": (["silos"], ["rounds=20", "partition.kind=sizes"]),
    "silos-scaffold": (["silos"], ["rounds=20", "strategy.name=scaffold"]),
    "silos-dropouts": (["silos"], ["rounds=20", "faults.dropout=0.3"]),
    "silos-own-sequential": (["silos"], ["rounds=20", "model={factory='scale:sequential'}"]),
    "silos-own-residual": (["silos"], ["rounds=20", "model={factory='scale:Residual'}"]),
    "silos-shared-noise": (["silos"], ["rounds=100", *ONE_STEP]),
}
COMMANDS = {
    "help": ["--help"],
    "plan-466-sites": [
        "run",
        "stroke-hospitals",
        "--dry-run",
        "--set=privacy.noise=local",
        "--set=training.batch_size=4",
    ],
}


def sequential(inputs, outputs):
    layers = torch.nn.Linear(inputs, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)
    return torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(32, outputs))


def enlarged_pictures(outputs):
    """The network of `pictures`, for grey images of 8 by 8."""
    enlarged = torch.nn.Upsample((32, 32)), torch.nn.CircularPad3d((0, 0, 0, 0, 1, 1))
    return torch.nn.Sequential(*enlarged, *pictures(outputs)[1:])


class Residual(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.block = torch.nn.Linear(inputs, 48), torch.nn.Linear(48, 48)
        self.last = torch.nn.Linear(48, outputs)

    def forward(self, rows):
        hidden = self.first(rows).relu()
        return self.last(hidden + self.block(hidden).relu())


def main():
    print(f"{'':24}{'process s':>10}{'round s':>10}{'peak GB':>9}  engine")
    for name in sys.argv[1:] or [*COMMANDS, *RUNS]:
        if name in COMMANDS:
            print(f"{name:24}{measure([*FEDSIM, *COMMANDS[name]]).seconds:10.2f}", flush=True)
            continue
        arguments, settings = RUNS[name]
        run = measure_run(*arguments, settings=settings, memory=name[0].isdigit())
        memory = f"{run.gigabytes:9.2f}" if run.gigabytes else ""
        print(f"{name:24}{run.seconds:10.2f}{run.round:10.3f}{memory:9}  {run.engine}", flush=True)


if __name__ == "__main__":
    main()
