"""BatchNorm against GroupNorm: why private training swaps one for the other, and the price."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    Job,
    Recipe,
    Shard,
    Trainer,
    cross_entropy,
    get_weights,
    set_weights,
    train_private,
)
from fedsim.dp.sgd.modules.preparation import without_batch_statistics
from fedsim.report.page import BarChart, Heading, LineChart, Series, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._digits import SOURCE, Digits, load_digits

EPSILON, BATCH, CLIP_NORM = 3.0, 64, 1.0


def run(out: Path, *, quick: bool = False) -> StudyResult:
    train, test = load_digits()
    seeds, epochs = (range(1), 2) if quick else (range(5), 20)
    brightnesses = [1.0, 10.0] if quick else [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0]
    models = {"BatchNorm": _network(0), "GroupNorm": without_batch_statistics(_network(0))}
    influence = [
        Series(name, brightnesses, [_influence(model, train, each) for each in brightnesses])
        for name, model in models.items()
    ]

    def group_norm(seed: int, epsilon: float) -> nn.Module:
        stream, recipe = SecretStream.from_seed(seed), Recipe(epochs=epochs)
        return train_private(
            model=_network(seed), **vars(train), epsilon=epsilon, recipe=recipe, stream=stream
        ).model

    scores = {
        "BatchNorm, not private": [
            test.accuracy(_with_batch_norm(seed, train, epochs)) for seed in seeds
        ],
        "GroupNorm, not private": [test.accuracy(group_norm(seed, math.inf)) for seed in seeds],
        f"GroupNorm, epsilon {EPSILON:g}": [
            test.accuracy(group_norm(seed, EPSILON)) for seed in seeds
        ],
    }
    bound = Series(
        "What the noise is sized for", brightnesses, [1.0] * len(brightnesses), style="reference"
    )
    most = {each.name: float(np.max(each.y)) for each in influence}
    accuracy = {name: float(np.mean(each)) for name, each in scores.items()}
    page = write_page(
        out / "normalisation.html",
        title="BatchNorm against GroupNorm",
        lead="Under BatchNorm one record changes every other record's gradient. Here one moves the "
        f"clipped sum by up to {most['BatchNorm']:.1f} clip norms, and by {most['GroupNorm']:.1f} "
        "under GroupNorm. The noise is sized for 1.",
        blocks=[
            LineChart(
                "How far one record moves the clipped sum",
                "Its brightness, times the original",
                "Clip norms",
                [*influence, bound],
                log_x=True,
                note=f"One record joins a batch of {BATCH}, and every gradient is clipped.",
            ),
            BarChart(
                "Held-out accuracy",
                list(scores),
                {"Accuracy": list(accuracy.values())},
            ),
            Heading("Accuracy over the seeds"),
            Table(
                ["", "Mean", "Lowest", "Highest"],
                [[name, np.mean(each), min(each), max(each)] for name, each in scores.items()],
            ),
            Text(
                f"The model is 64-64-10, normalised before its ReLU, trained by Adam for "
                f"{epochs} epochs. {SOURCE}"
            ),
        ],
    )
    return StudyResult(page, {"most_influence": most, "accuracy": accuracy})


def _network(seed: int) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Linear(64, 64), nn.BatchNorm1d(64, momentum=1.0), nn.ReLU(), nn.Linear(64, 10)
        )


def _with_batch_norm(seed: int, train: Digits, epochs: int) -> nn.Module:
    model, recipe = _network(seed), Recipe(epochs=epochs)
    plan = recipe.plan(units=len(train.targets), epsilon=math.inf, delta=0)
    job = Job(
        Shard(train.features, train.targets),
        plan,
        SecretStream.from_seed(seed),
        recipe.learning_rate,
    )
    start, trainer = get_weights(model), Trainer(model, cross_entropy(), optimizer=recipe.optimizer)
    set_weights(model, start + trainer.train(start, [job])[0])
    model(torch.from_numpy(train.features))  # the trainer returns no statistics, so gather them
    return model


def _influence(model: nn.Module, train: Digits, brightness: float) -> float:
    """The change in the clipped sum when the last record joins the batch, in clip norms."""
    features = torch.tensor(train.features[: BATCH + 1])
    targets = torch.tensor(train.targets[: BATCH + 1])
    features[-1] *= brightness
    without = _clipped_sum(model, features[:-1], targets[:-1])
    return float((_clipped_sum(model, features, targets) - without).norm()) / CLIP_NORM


def _clipped_sum(model: nn.Module, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """By autograd, since the trainer refuses to clip a model that mixes its rows."""
    losses = cross_entropy()(model(features), targets)
    parts = torch.autograd.grad(
        losses, list(model.parameters()), torch.eye(len(losses)), is_grads_batched=True
    )
    return torch.cat([part.flatten(1) for part in parts], dim=1).renorm(2, 0, CLIP_NORM).sum(0)
