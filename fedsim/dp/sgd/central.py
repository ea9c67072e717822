"""Central DP-SGD for a user's own model, in one call."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from fedsim.dp import accounting
from fedsim.dp.events import checked_delta
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.mechanisms.release import Price, checked_epsilon
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.jobs import Job, Shard
from fedsim.dp.sgd.losses import Loss, cross_entropy, squared_error
from fedsim.dp.sgd.modules.preparation import (
    copy_module,
    give_shapes,
    layer_changes,
    takes_tokens,
    without_batch_statistics,
)
from fedsim.dp.sgd.settings import Recipe, StepPlan, learning_rates
from fedsim.dp.sgd.trainer import Trainer
from fedsim.dp.sgd.weights import get_weights, set_weights
from fedsim.errors import InputError, TrainingError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

_DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainedModel(Price):
    """What `train_private` gives. It also has `epsilon`, `delta`, `events` and `guarantee`.

    Attributes:
        model: The trained copy, in evaluation mode.
        plan: The steps that made it.
        notes: Any layer that was replaced, or whose statistics were frozen.
    """

    model: nn.Module
    plan: StepPlan
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        cost = self.guarantee if self.plan.clip_norm else "not private"
        summary = f"{type(self.model).__name__} after {self.plan.steps:,} steps; {cost}"
        return "\n".join([summary, *self.notes])

    __repr__ = __str__


def train_private(
    *,
    model: nn.Module,
    features: ArrayLike,
    targets: ArrayLike,
    epsilon: float,
    delta: float | None = None,
    loss: Loss | None = None,
    recipe: Recipe = _DEFAULT_RECIPE,
    persons: ArrayLike | None = None,
    public_size: int | None = None,
    budget: "Spendable | None" = None,
    device: str = "cpu",
    stream: SecretStream | None = None,
    on_step: Callable[[int, nn.Module], object] | None = None,
) -> TrainedModel:
    """Trains a copy of `model` by DP-SGD (Abadi et al. 2016).

    The model and settings are checked, and the budget charged, before any feature or target is
    used. The number of units sets the sampling rate and is taken as public, so the neighbours are
    "blank" unless `public_size` is given.

    Args:
        model: Any torch module. A BatchNorm keeps trained statistics, frozen, and becomes GroupNorm
            if it has none.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.
        epsilon: The target. `math.inf` trains without clipping or noise.
        delta: By default the smaller of 1e-5 and a tenth of one over the number of units.
        loss: A function from outputs and targets to one loss a row, which is given each row apart.
            By default cross-entropy for whole-number targets, and else squared error.
        recipe: The epochs, batch size, learning rate and clip norm.
        persons: A name for each row, to protect all of a person's rows together. Rows with no name
            are left out.
        public_size: Any fair guess at the number of units, to use in its place. The guarantee is
            then for "add_remove".
        budget: Charged before any private value is read. With None, nothing is charged.
        device: "cpu", "cuda" or "cuda:N".
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.
        on_step: Called with the steps done and the model. Those weights are not rounded to the
            noise's grid, so watch them, and publish only the result.

    Returns:
        The trained model, with its cost.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import sgd
        >>> features = np.random.default_rng(0).normal(size=(500, 4))
        >>> model, labels = nn.Linear(4, 2), (features[:, 0] > 0).astype(int)
        >>> result = sgd.train_private(model=model, features=features, targets=labels, epsilon=3)
        >>> result.plan.steps, result.epsilon <= 3
        (20, True)
    """
    model, stream = own_copy(model, features), checked_stream(stream)
    shard = shard_of(model, features, targets, persons)
    units = shard.unit_count
    if public_size is not None:
        units = checked_whole("public_size", public_size, at_most=2**53)
    delta = min(1e-5, 0.1 / units) if delta is None else checked_delta(delta, positive=True)
    private = epsilon != math.inf
    trainer = Trainer(
        model,
        loss or default_loss(shard),
        optimizer=recipe.optimizer,
        device=device,
        gradients=recipe.gradients,
        precision=recipe.precision,
    )
    trainer.check(shard, private=private)
    plan = recipe.plan(
        units=units, epsilon=checked_epsilon(epsilon) if private else epsilon, delta=delta
    )
    events = (plan.event(),)
    result = TrainedModel(
        model=model.eval(),
        plan=plan,
        notes=layer_changes(model),
        events=events,
        epsilon=accounting.epsilon(events, delta=delta),
        delta=delta,
        neighbours="blank" if public_size is None else "add_remove",
        unit="record" if persons is None else "person",
    )
    # The sampling rate, which the ledger shows, gives the number of units away.
    public = f", taking the number of {result.unit}s as public" if public_size is None else ""
    result.charge(budget, f"DP-SGD on a {type(model).__name__}{public}")

    def show(step: int, weights: Tensor) -> None:
        set_weights(model, weights[0].cpu().numpy())
        if on_step is not None:
            on_step(step, model)

    start = get_weights(model)
    rates = learning_rates(
        peak=recipe.learning_rate, steps=plan.steps, warmup=recipe.warmup, decay=recipe.decay
    )
    job = Job(shard, plan, stream, rates, public_size=units)
    (update,) = trainer.train(start, [job], on_step=show if on_step else None)
    if not np.abs(update).max() < 1e15:
        raise TrainingError("The model diverged. Lower the learning rate, or scale the features.")
    set_weights(model, start + update)
    return result


def own_copy(model: nn.Module, features: ArrayLike) -> nn.Module:
    """A copy that is fit to train on rows of the shape of these `features`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch nn.Module, not {type(model).__name__}.")
    model = copy_module(model)
    give_shapes(model, _array("features", features).shape[1:])
    return without_batch_statistics(model)


def shard_of(
    model: nn.Module, features: ArrayLike, targets: ArrayLike, persons: ArrayLike | None
) -> Shard:
    """Whole numbers are tokens for a model that looks them up, and plain numbers for any other."""
    rows, answers = _array("features", features), _array("targets", targets)
    if rows.dtype.kind in "iub" and not takes_tokens(model, rows.shape[1:]):
        rows = rows.astype(np.float32)
    shard = Shard(rows, answers)
    if persons is None:
        return shard
    import pandas as pd

    names = _array("persons", persons)
    if names.shape != (len(rows),):
        raise InputError(f"persons must name one person for each of the {len(rows)} rows.")
    units = pd.factorize(names)[0]
    # Unnamed rows are left out. They could be anyone's, whom they would give a second gradient.
    order = np.argsort(units, kind="stable")[np.count_nonzero(units < 0) :]
    if not len(order):
        raise InputError("persons is missing in every row.")
    return Shard(shard.features[order], shard.targets[order], units[order])


def default_loss(shard: Shard) -> Loss:
    return squared_error if shard.targets.dtype.kind == "f" else cross_entropy()


def _array(name: str, values: Any) -> NDArray[Any]:
    if isinstance(values, torch.utils.data.DataLoader | torch.utils.data.Dataset):
        raise InputError(
            f"{name} must be an array, a tensor or a table, not a {type(values).__name__}. The "
            "guarantee rests on fedsim's own Poisson sampling, so no other sampler can be used."
        )
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be an array whose rows all have one shape.") from None
    if not array.ndim or not array.size:
        raise InputError(f"{name} must be an array with at least one row.")
    return array
