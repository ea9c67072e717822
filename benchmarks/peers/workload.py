"""A bundled speed scenario, read without fedsim, so that a peer runs the same job.

A peer's script takes the path of the scenario, defaults included, and prints one line of JSON.
"""

import json
import statistics
import sys
import time
import tomllib
from itertools import pairwise
from pathlib import Path

import numpy as np

DIGITS = {"rows": 1428, "test_rows": 369, "features": 3072, "classes": 10}


class Workload:
    def __init__(self):
        scenario = tomllib.loads(Path(sys.argv[1]).read_text())
        self.has_digits, training = "dataset" in scenario["data"], scenario["training"]
        table = DIGITS if self.has_digits else scenario["data"]["generate"]
        self.rounds = scenario["rounds"]
        self.sites = scenario["partition"]["sites"]
        self.cohort = round(self.sites * scenario["strategy"]["fraction"])
        self.rows, self.test_rows = table["rows"] // self.sites, table["test_rows"]
        self.widths = [table["features"], *scenario["model"]["hidden"], table["classes"]]
        self.has_images = "factory" in scenario["model"]
        self.batch_size, self.epochs = training["batch_size"], int(training["local_epochs"])
        self.learning_rate = training["learning_rate"]
        self.privacy = scenario["privacy"]
        self.neighbours = scenario["secure_aggregation"].get("neighbours", self.sites - 2)

    def examples(self, site=None):
        """A site's rows, or the test rows: standard normal, and labelled by one linear teacher."""
        if self.has_digits:
            return self._digits(site)
        teacher = np.random.default_rng(0).standard_normal((self.widths[0], self.widths[-1]))
        count, key = (self.test_rows, 1) if site is None else (self.rows, site + 2)
        features = np.random.default_rng(key).standard_normal((count, self.widths[0]), np.float32)
        labels = (features @ teacher).argmax(axis=1)
        return features.reshape(-1, 3, 32, 32) if self.has_images else features, labels

    def _digits(self, site):
        from sklearn.datasets import load_digits

        digits, dealt = load_digits(), self.sites * self.rows
        order = np.random.default_rng(0).permutation(len(digits.target))
        rows = order[dealt:] if site is None else order[site : dealt : self.sites]
        enlarged = np.kron(digits.images[rows, None] / 16, np.ones((3, 4, 4)))
        return enlarged.astype(np.float32), digits.target[rows]

    def torch_layers(self):
        from torch import nn

        if self.has_images:  # as in fedsim.scenarios.networks
            maps = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
            dense = nn.Linear(12544, 128), nn.ReLU(), nn.Linear(128, self.widths[-1])
            return [*maps, nn.Flatten(), *dense]
        pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in pairwise(self.widths)]
        return [layer for pair in pairs for layer in pair][:-1]


class Stopwatch:
    """Call `lap` before the first round and after each."""

    def __init__(self):
        self.laps = []

    def lap(self):
        self.laps.append(time.perf_counter())

    def report(self, accuracy):
        later_rounds = np.diff(self.laps)[1:]
        print(json.dumps({"round": statistics.median(later_rounds), "accuracy": float(accuracy)}))
