"""What the two neural methods share. Their rows are the domain's cells, one-hot.

The papers fit a Gaussian mixture to each number, which reads the data for free. Here the privately
learned cells take the place of its modes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.dp.floats import Floats
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.settings import StepPlan
from fedsim.dp.synthetic.columns.domain import Domain
from fedsim.dp.synthetic.graphical.bayesian_network import Cells
from fedsim.dp.synthetic.methods.base import FitTask
from fedsim.dp.synthetic.methods.decoder import Decoder


@dataclass(frozen=True)
class TrainingRows:
    """The private rows, which only the trainer may read, and the booked plan for doing so."""

    cells: Cells
    plan: StepPlan
    learning_rate: float
    stream: SecretStream


class CellLayout(nn.Module):
    """Where each column's cells lie in one long vector."""

    starts: Tensor
    sizes: Tensor
    membership: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        counts = torch.tensor(sizes)
        self.width = sum(sizes)
        membership = torch.eye(len(sizes)).repeat_interleave(counts, dim=0)
        self.register_buffer("sizes", counts, persistent=False)
        self.register_buffer("starts", counts.cumsum(0) - counts, persistent=False)
        self.register_buffer("membership", membership, persistent=False)

    def places(self, cells: Tensor) -> Tensor:
        return torch.minimum(cells.long().clamp(min=0), self.sizes - 1) + self.starts

    def one_hot(self, places: Tensor) -> Tensor:
        return self.membership.new_zeros(len(places), self.width).scatter(1, places, 1.0)

    def log_chances(self, scores: Tensor) -> Tensor:
        """A log-softmax within each column."""
        scores = scores.clamp(-40, 40)
        return scores - (scores.exp() @ self.membership).log() @ self.membership.T


def dense(widths: Sequence[int], activation: nn.Module) -> nn.Sequential:
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), activation)]
    return nn.Sequential(*layers[:-1])


def cell_shares(domain: Domain) -> Floats:
    return np.concatenate([column.shares for column in domain.columns])


def decoder_network(inputs: int, hidden: Sequence[int], shares: Sequence[float]) -> nn.Sequential:
    """It starts near the columns' noisy histograms, which are already paid for."""
    network = dense([inputs, *hidden, len(shares)], nn.ReLU())
    with torch.no_grad():
        network.get_parameter(f"{len(network) - 1}.bias").copy_(torch.tensor(shares).log())
    return network


def export(network: nn.Sequential, task: FitTask, conditions: Floats | None = None) -> Decoder:
    layers = tuple(
        (layer.weight.detach().numpy().copy(), layer.bias.detach().numpy().copy())
        for layer in network
        if isinstance(layer, nn.Linear)
    )
    decoder = Decoder(task.domain.sizes, layers, np.zeros(0) if conditions is None else conditions)
    return decoder.matched_to(cell_shares(task.domain), task.rng)


def own_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The per-example loss of a module that works out its own."""
    return outputs[:, 0]


@contextmanager
def seeded(rng: np.random.Generator) -> Iterator[None]:
    """Public draws for torch, which leave its global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**63)))
        yield
