"""Membership inference by likelihood ratio, with shadow models (Carlini et al. 2022)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from fedsim.dp.attacks.arguments import Flags, checked_scores, generator
from fedsim.dp.attacks.membership import Membership, evaluate_membership
from fedsim.dp.attacks.signals import confidences
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Loss, Recipe, Shard, StepPlan, Trainer
from fedsim.dp.sgd.central import default_loss, own_copy, shard_of
from fedsim.dp.sgd.settings import learning_rates
from fedsim.dp.sgd.weights import get_weights, set_weights
from fedsim.errors import InputError, TrainingError
from fedsim.reprs import abridged

LEAST_SHADOWS = 8
MOST_SHADOWS = 4096
_BYTES_AT_ONCE = 1 << 28
# A row's variance is drawn towards that of all rows, which counts as this many models.
_PRIOR_MODELS = 8
_DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True, eq=False)
class Shadows:
    """Shadow models' confidences in some rows, from which a likelihood-ratio attack follows.

    Attributes:
        inside: [models, rows], whether each model trained on each row.
        confidences: [models, rows], each model's confidence in each row.
    """

    inside: Flags
    confidences: Floats

    __repr__ = abridged

    def scores(self, target_confidences: ArrayLike) -> Floats:
        """Compares a target model with the shadows.

        Args:
            target_confidences: The target's `confidences` in the shadows' rows.

        Returns:
            For each row, the log of how much likelier that confidence is if the row is a member.
        """
        seen = checked_scores("The confidences", target_confidences)
        if seen.shape != self.inside.shape[1:]:
            raise InputError(f"Give a confidence for each of the {self.inside.shape[1]:,} rows.")
        mean_in, mean_out, variance = self._fit()
        return (mean_in - mean_out) * (seen - (mean_in + mean_out) / 2) / variance

    def attack(
        self, model: nn.Module, features: ArrayLike, targets: ArrayLike, members: ArrayLike
    ) -> Membership:
        """Attacks a model on the same rows that the shadows were given, in the same order.

        Args:
            model: The trained model.
            features: The rows, as an array, a tensor or a numeric table.
            targets: One for each row: whole numbers for classes, or floats.
            members: Whether the model was trained on each row.

        Returns:
            How well the attack did.
        """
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
    features: ArrayLike,
    targets: ArrayLike,
    *,
    count: int = 64,
    epsilon: float = math.inf,
    delta: float = 1e-5,
    recipe: Recipe = _DEFAULT_RECIPE,
    plan: StepPlan | None = None,
    loss: Loss | None = None,
    known: tuple[ArrayLike, ArrayLike] | None = None,
    device: str = "cpu",
    stream: SecretStream | None = None,
) -> Shadows:
    """Trains copies of a model side by side, each row in half of them.

    Give the settings that the target was trained with, as for `train_private`.

    Args:
        model: The untrained model.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.
        count: How many copies, at least 8.
        epsilon: Each copy's target. By default they train without DP.
        delta: The delta that goes with it.
        recipe: How each copy trains.
        plan: Fixes the steps and noise outright, in place of those that the recipe gives.
        loss: A function from outputs and targets to one loss a row. By default cross-entropy for
            whole-number targets, and else squared error.
        known: The (features, targets) of further rows that every copy gets.
        device: "cpu", "cuda" or "cuda:N".
        stream: The experiment's randomness. Give a seeded one to repeat it.

    Returns:
        Each copy's confidence in each row.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import attacks
        >>> features, labels = np.eye(40), np.arange(40) % 2
        >>> attacks.train_shadows(nn.Linear(40, 2), features, labels, count=8).inside.shape
        (8, 40)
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
        optimizer=recipe.optimizer,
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
        del shards, jobs  # or the next copies of the rows are made beside these
    if not np.isfinite(found).all():
        raise TrainingError("A shadow model diverged. Lower the learning rate.")
    return Shadows(inside, np.array(found))


def _joined(rows: Shard, known: Shard) -> Shard:
    if rows.features.shape[1:] != known.features.shape[1:]:
        raise InputError(f"The known rows must have the others' shape, {rows.features.shape[1:]}.")
    return Shard(np.r_[rows.features, known.features], np.r_[rows.targets, known.targets])
