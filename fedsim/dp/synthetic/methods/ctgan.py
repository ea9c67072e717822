"""CTGAN (Xu, Skoularidou, Cuesta-Infante and Veeramachaneni 2019), trained by DP-SGD.

Only the discriminator sees real rows, so only its steps on them are charged. The parts of the
paper that would break per-row clipping are replaced:

- Real rows come by Poisson sampling, never by condition. Each is paired with its own value in a
  column drawn at random, and the generator's conditions follow the noisy histograms.
- The discriminator sees one row at a time, with the logistic loss: packing rows together, and a
  gradient penalty between real and made-up rows, both mix examples.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.dp.sgd import Job, Shard, Trainer
from fedsim.dp.sgd.optimizers import descend
from fedsim.dp.sgd.settings import OptimizerSettings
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
    seeded,
)
from fedsim.dp.synthetic.settings import Neural

_MOST_MADE_UP = 500
_AVERAGING = 0.995
_ADAM = OptimizerSettings("adam", momentum=0.5)


class Discriminator(nn.Module):
    """Scores a row of cells that ends with the number of the column it is conditioned on."""

    def __init__(self, layout: CellLayout, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.layout = layout
        self.layers = dense([2 * layout.width, *hidden, 1], nn.LeakyReLU(0.2))

    def forward(self, rows: Tensor) -> Tensor:
        places = self.layout.places(rows[:, :-1])
        condition = places.gather(1, rows[:, -1:].clamp(0, places.shape[1] - 1))
        return self.score(self.layout.one_hot(places), self.layout.one_hot(condition))

    def score(self, one_hot: Tensor, condition: Tensor) -> Tensor:
        scores: Tensor = self.layers(torch.cat([one_hot, condition], dim=1))
        return scores


def _logistic(scores: Tensor, real: Tensor) -> Tensor:
    return functional.softplus(scores[:, 0] * (1 - 2 * real))


def fit_ctgan(task: FitTask, settings: Neural, training: TrainingRows) -> Decoder:
    with seeded(task.rng):
        return _train(task, settings, training)


def _train(task: FitTask, settings: Neural, training: TrainingRows) -> Decoder:
    domain, plan, stream = task.domain, training.plan, training.stream
    layout, columns = CellLayout(domain.sizes), len(domain.sizes)
    shares = cell_shares(domain)
    histograms = torch.tensor(shares, dtype=torch.float32)
    generator = decoder_network(settings.latent + layout.width, settings.hidden, shares.tolist())
    discriminator = Discriminator(layout, settings.hidden)
    trainer, rate = Trainer(discriminator, _logistic), training.learning_rate
    critic, state = torch.from_numpy(get_weights(discriminator)), dict[str, Tensor]()
    optimizer = torch.optim.Adam(generator.parameters(), rate, (0.5, 0.9))
    average = torch.from_numpy(get_weights(generator))

    conditioned_on = (stream.words(training.cells.shape[1]) % columns).astype(np.int64)
    rows = np.column_stack([training.cells.T, conditioned_on])
    real = Job(Shard(rows, np.ones(len(rows))), plan, stream)
    batch = plan.sampling_rate * domain.rows
    count = int(np.clip(batch, 64, _MOST_MADE_UP))
    # Made-up rows are clipped as the real ones are, or the two pulls would not balance.
    free = replace(plan, sampling_rate=1.0, noise_multiplier=0.0)

    for step in range(plan.steps):
        task.progress("Training the adversaries", 0.05 + 0.95 * step / plan.steps)
        wanted = torch.multinomial(histograms, count, replacement=True).unsqueeze(1)
        condition = layout.one_hot(wanted)
        noise = torch.randn(count, settings.latent)
        log_chances = layout.log_chances(generator(torch.cat([noise, condition], dim=1)))
        chances = log_chances.exp()
        # Each column's chances add up to 1, so column j's outcomes span (j, j + 1] of the total.
        points = torch.arange(columns) + torch.rand(count, columns)
        drawn = torch.searchsorted(chances.detach().cumsum(1), points) - layout.starts
        column = torch.bucketize(wanted, layout.starts, right=True) - 1
        made_up = Shard(torch.cat([drawn, column], dim=1).numpy(), np.zeros(count))

        sums = trainer.noisy_sums(critic.numpy(), [real, Job(made_up, free, stream)])
        gradient = torch.from_numpy(sums[0] / batch + sums[1] / count)
        descend(critic, gradient, state, settings=_ADAM, learning_rate=rate)
        set_weights(discriminator, critic.numpy())

        # The discriminator sees whole draws, as real rows are; gradients flow through the chances.
        one_hot = layout.one_hot(layout.places(drawn)) + chances - chances.detach()
        fooling = functional.softplus(-discriminator.score(one_hot, condition)).mean()
        obeying = -log_chances.gather(1, wanted).mean()
        matching = -(histograms * (chances.mean(0) + 1e-9).log()).sum()
        optimizer.zero_grad()
        (fooling + obeying + matching).backward(inputs=list(generator.parameters()))
        optimizer.step()
        kept = min(_AVERAGING, step / (step + 10))
        average.lerp_(torch.from_numpy(get_weights(generator)), 1 - kept)
    set_weights(generator, average.numpy())
    return export(generator, task, shares / shares.sum())
