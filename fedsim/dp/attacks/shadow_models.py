"""Membership inference by likelihood ratio, with shadow models (Carlini et al. 2022)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from fedsim.dp.attacks.arguments import Flags, Floats, checked_scores, generator
from fedsim.dp.attacks.membership import Membership, evaluate_membership
from fedsim.dp.attacks.signals import confidences
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Loss, Recipe, Shard, StepPlan, Trainer
from fedsim.dp.sgd.central import default_loss, own_copy, shard_of
from fedsim.dp.sgd.settings import learning_rates
from fedsim.dp.sgd.weights import get_weights, set_weights
from fedsim.errors import InputError, TrainingError

LEAST_SHADOWS = 8
MOST_SHADOWS = 4096
_BYTES_AT_ONCE = 1 << 28
# A row's variance is drawn towards that of all rows, which counts as this many models.
_PRIOR_MODELS = 8
_DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True, eq=False)
class Shadows:
    """For each model and row: whether it trained on the row, and its confidence in the row."""

    inside: Flags
    confidences: Floats

    def scores(self, target_confidences: ArrayLike) -> Floats:
        """For each row, the log of how much likelier the target's confidence is if it is in."""
        seen = checked_scores("The confidences", target_confidences)
        if seen.shape != self.inside.shape[1:]:
            raise InputError(f"Give a confidence for each of the {self.inside.shape[1]:,} rows.")
        mean_in, mean_out, variance = self._fit()
        return (mean_in - mean_out) * (seen - (mean_in + mean_out) / 2) / variance

    def attack(self, model: nn.Module, features: Any, targets: Any, members: Any) -> Membership:
        """Attacks `model` on the same rows that the shadows were given, in the same order."""
        return evaluate_membership(self.scores(confidences(model, features, targets)), members)

    def exposure(self) -> Floats:
        """By how many deviations training on each row raises a model's confidence in it."""
        mean_in, mean_out, variance = self._fit()
        return (mean_in - mean_out) / np.sqrt(variance)

    def scores_on_each_other(self) -> Floats:
        """[models, rows]: each shadow as the target, attacked with all the others."""
        scores = []
        for target, seen in enumerate(self.confidences):
            others = np.arange(len(self.inside)) != target
            scores.append(Shadows(self.inside[others], self.confidences[others]).scores(seen))
        return np.array(scores)

    def _fit(self) -> tuple[Floats, Floats, Floats]:
        """One variance serves in and out: with few models, two would mostly fit their luck."""
        mean_in, mean_out = (
            self.confidences.mean(axis=0, where=side) for side in (self.inside, ~self.inside)
        )
        squares = np.square(self.confidences - np.where(self.inside, mean_in, mean_out)).sum(axis=0)
        freedom = len(self.inside) - 2
        prior = _PRIOR_MODELS * np.median(squares) / freedom
        return mean_in, mean_out, (squares + prior) / (freedom + _PRIOR_MODELS) + 1e-30


def train_shadows(
    model: nn.Module,
    features: Any,
    targets: Any,
    *,
    count: int = 64,
    epsilon: float = math.inf,
    delta: float = 1e-5,
    recipe: Recipe = _DEFAULT_RECIPE,
    plan: StepPlan | None = None,
    loss: Loss | None = None,
    known: tuple[Any, Any] | None = None,
    device: str = "cpu",
    stream: SecretStream | None = None,
) -> Shadows:
    """Trains `count` copies of the untrained `model` side by side, each row in half of them.

    Give the settings that the target was trained with, as for `train_private`; `plan` fixes the
    steps and noise outright. `known` are (features, targets) of further rows that every copy gets.
    """
    if checked_whole("count", count, at_most=MOST_SHADOWS) < LEAST_SHADOWS:
        raise InputError(f"count must be at least {LEAST_SHADOWS} shadow models, not {count}.")
    model, stream = own_copy(model, features), checked_stream(stream)
    rows = shard_of(model, features, targets, None)
    pool = rows if known is None else _joined(rows, shard_of(model, *known, None))
    candidates, always = len(rows.targets), len(pool.targets) - len(rows.targets)
    halves = np.tile(np.arange(count)[:, None] < count // 2, candidates)
    inside = generator(stream).permuted(halves, axis=0)
    plan = plan or recipe.plan(units=always + max(1, candidates // 2), epsilon=epsilon, delta=delta)
    rates = learning_rates(
        peak=recipe.learning_rate, steps=plan.steps, warmup=recipe.warmup, decay=recipe.decay
    )
    trainer = Trainer(
        model,
        loss or default_loss(rows),
        optimiser=recipe.optimizer,
        device=device,
        gradients=recipe.gradients,
    )
    start, found = get_weights(model), []
    at_once = max(1, _BYTES_AT_ONCE // (pool.features.nbytes + start.nbytes))
    for first in range(0, count, at_once):
        taken = np.pad(inside[first : first + at_once], ((0, 0), (0, always)), constant_values=True)
        shards = [Shard(pool.features[own], pool.targets[own]) for own in taken]
        jobs = [Job(shard, plan, SecretStream(stream.bytes(32)), rates) for shard in shards]
        for update in trainer.train(start, jobs):
            set_weights(model, start + update)
            found.append(confidences(model, rows.features, rows.targets))
    if not np.isfinite(found).all():
        raise TrainingError("A shadow model diverged. Lower the learning rate.")
    return Shadows(inside, np.array(found))


def _joined(rows: Shard, known: Shard) -> Shard:
    if rows.features.shape[1:] != known.features.shape[1:]:
        raise InputError(f"The known rows must have the others' shape, {rows.features.shape[1:]}.")
    return Shard(np.r_[rows.features, known.features], np.r_[rows.targets, known.targets])
