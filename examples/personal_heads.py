"""Sites share a network's body, and each keeps a head of its own (FedPer, Arivazhagan et al. 2019).

Here the wards read the same signs, but half of them record the outcome the other way round. A head
is clipped and noised with the body, so what the body learns from it is private too.
"""

from collections import OrderedDict

import numpy as np
from torch import nn

import fedsim
from fedsim.strategies import ClientAlgorithm


class OwnHead(ClientAlgorithm):
    local_layers = ("head",)


def network(inputs, outputs):
    body = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(16, outputs)))


def ward(number, rows):
    signs = np.random.default_rng(number).normal(size=(rows, 8)).astype(np.float32)
    return signs, (signs[:, :4].sum(axis=1) > 0).astype(int) ^ number % 2


def study(rows=2000):
    return {
        "data": {f"ward-{number}": ward(number, rows) for number in range(4)},
        "model": network,
        "overrides": {"strategy.client": OwnHead, "data.classes": [0, 1]},
    }


if __name__ == "__main__":
    result = fedsim.run(**study())
    print(result.metrics["accuracy"])
    fedsim.load_model(result.folder, factory=network, site="ward-1").save(result.folder / "ward-1")
