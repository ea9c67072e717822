"""TVAE (Xu, Skoularidou, Cuesta-Infante and Veeramachaneni 2019), trained by DP-SGD."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.dp.sgd import Job, Shard, Trainer
from fedsim.dp.sgd.optimizers import descend
from fedsim.dp.sgd.settings import OptimizerSettings, learning_rates
from fedsim.dp.sgd.weights import get_weights, set_weights
from fedsim.dp.synthetic.methods.base import FitTask
from fedsim.dp.synthetic.methods.decoder import Decoder
from fedsim.dp.synthetic.methods.neural import (
    CellLayout,
    TrainingRows,
    cell_shares,
    decoder_network,
    dense,
    export,
    own_loss,
    seeded,
)
from fedsim.dp.synthetic.settings import Neural

# Below 1, as in the paper, so that the decoder does not learn to ignore its input.
_DIVERGENCE_WEIGHT = 0.75


class Autoencoder(nn.Module):
    """Maps rows of cells to their losses: the evidence lower bound, negated."""

    def __init__(
        self, sizes: Sequence[int], shares: Sequence[float], *, hidden: Sequence[int], latent: int
    ) -> None:
        super().__init__()
        self.layout = CellLayout(sizes)
        self.encoder = dense([sum(sizes), *hidden, 2 * latent], nn.ReLU())
        self.decoder = decoder_network(latent, hidden, shares)

    def forward(self, cells: Tensor) -> Tensor:
        places = self.layout.places(cells)
        mean, log_variance = self.encoder(self.layout.one_hot(places)).chunk(2, dim=1)
        log_variance = log_variance.clamp(-10, 10)
        latent = mean + self.training * torch.randn_like(mean) * (log_variance / 2).exp()
        fit = self.layout.log_chances(self.decoder(latent)).gather(1, places).sum(1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        losses: Tensor = (_DIVERGENCE_WEIGHT * divergence - fit).unsqueeze(1)
        return losses


def fit_tvae(task: FitTask, settings: Neural, training: TrainingRows) -> Decoder:
    sizes, shares = task.domain.sizes, cell_shares(task.domain).tolist()
    with seeded(task.rng):
        module = Autoencoder(sizes, shares, hidden=settings.hidden, latent=settings.latent)
    rows = np.ascontiguousarray(training.cells.T)
    job = Job(Shard(rows, np.zeros(len(rows))), training.plan, training.stream)
    trainer, plan = Trainer(module, own_loss), training.plan
    weights, state = torch.from_numpy(get_weights(module)), dict[str, Tensor]()
    # The trainer's own loop divides by the exact number of rows, which is private here.
    batch = plan.sampling_rate * task.domain.rows
    rates = learning_rates(peak=training.learning_rate, steps=plan.steps, decay="linear")
    for step, rate in enumerate(rates.tolist()):
        task.progress("Training the autoencoder", 0.05 + 0.95 * step / plan.steps)
        gradient = torch.from_numpy(trainer.noisy_sums(weights.numpy(), [job])[0]) / batch
        descend(weights, gradient, state, settings=OptimizerSettings("adam"), learning_rate=rate)
    set_weights(module, weights.numpy())
    return export(module.decoder, task)
