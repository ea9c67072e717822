"""Per-example losses. Any function from outputs and targets to one loss a row will serve."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedsim.dp.sgd.survival_loss import SurvivalLoss
from fedsim.errors import InputError

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _CrossEntropy:
    class_weights: tuple[float, ...] | None
    scale: float = 1.0
    label_free_norm: float | None = None  # see `rescaled`

    # A label that names no class counts as zero, since an error would reveal it.

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes = outputs.shape[1] if outputs.ndim > 1 else 1
        if classes < 2:
            raise InputError(
                "Cross-entropy needs one output for each class, so two for a yes-or-no target, but "
                "the model has one. For one logit, give the loss BCEWithLogitsLoss(reduction="
                "'none'). For regression, give the targets as floats."
            )
        labels = targets.long().clamp(0, classes - 1)
        chosen = outputs.log_softmax(1).gather(1, labels.unsqueeze(1)).squeeze(1)
        losses = -self.scale * chosen * (labels == targets)
        if self.class_weights is not None:
            if len(self.class_weights) != classes:
                raise InputError(
                    f"There are {len(self.class_weights)} class weights for {classes} classes."
                )
            losses = losses * outputs.new_tensor(self.class_weights)[labels]
        return losses if losses.ndim == 1 else losses.flatten(1).mean(1)

    def gradient(self, outputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        # With few classes, arithmetic is many times faster along the rows than across them.
        labels, weights = _class_table(self.class_weights, outputs.shape[2], outputs.device)
        chances = outputs.mT.softmax(1)
        hits = torch.eq(targets.unsqueeze(1), labels, out=torch.empty_like(chances))
        hits.mul_((shares if self.scale == 1 else shares * self.scale).unsqueeze(1))
        if self.class_weights is not None:
            hits.mul_(weights)
        return chances.mul_(hits.sum(1, keepdim=True)).sub_(hits).mT

    def worst_label_ratio(self, outputs: Tensor, gradient: Tensor) -> Tensor:
        """The squared length that the worst label would give each row's gradient, over its own."""
        chances = outputs.mT.softmax(1)
        squares = chances.square().sum(1, keepdim=True).add_(1).sub(chances, alpha=2)
        if self.class_weights is not None:
            squares.mul_(_class_table(self.class_weights, outputs.shape[2], outputs.device)[1] ** 2)
        own = gradient.mT.square().sum(1).add_(1e-24)
        return squares.amax(1).mul_(self.scale**2).div_(own).clamp_min_(1.0)


@lru_cache(maxsize=16)
def _class_table(
    weights: tuple[float, ...] | None, classes: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Columns of each class's label and weight."""
    column = torch.tensor(weights or (1.0,) * classes, device=device).unsqueeze(1)
    return torch.arange(classes, device=device).unsqueeze(1), column


@dataclass(frozen=True)
class _SquaredError:
    """The loss for regression: each row's squared error, summed over its outputs."""

    scale: float = 1.0

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        squares = self.scale * (outputs - targets.reshape(outputs.shape)).square()
        return squares if squares.ndim == 1 else squares.flatten(1).sum(1)

    def gradient(self, outputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return (outputs - targets.view(outputs.shape)).mul_(2 * self.scale * shares.unsqueeze(2))


def cross_entropy(class_weights: ArrayLike | None = None) -> Loss:
    """The loss for a classifier with one output a class. An unknown label counts as zero.

    Args:
        class_weights: A weight for each class. They must be public, or released privately.

    Returns:
        A function from outputs and labels to one loss a row.

    Example:
        >>> from fedsim.dp import sgd
        >>> import torch
        >>> sgd.cross_entropy([1, 2])(torch.zeros(2, 2), torch.tensor([0, 1]))
        tensor([0.6931, 1.3863])
    """
    if class_weights is None:
        return _CrossEntropy(None)
    weights = np.asarray(class_weights, float)
    if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("class_weights must be a finite number, at least 0, for each class.")
    return _CrossEntropy(tuple(weights.tolist()))


squared_error: Loss = _SquaredError()


def rescaled(loss: Loss, *, scale: float, label_free_norm: float | None) -> Loss:
    """A built-in loss times `scale`.

    Clipping shortens the gradients of surprising labels most, and so understates a rare outcome.
    With a `label_free_norm`, which is the clip norm, the traced backend shortens each row's
    gradient as much as its worst label would need. That weight depends on the features alone, so
    the estimate stays consistent, and it is never above clipping's own, so the sensitivity stands.
    """
    if isinstance(loss, _CrossEntropy):
        return replace(loss, scale=scale, label_free_norm=label_free_norm)
    assert isinstance(loss, _SquaredError | SurvivalLoss)
    return replace(loss, scale=scale)


def if_label_free(loss: Loss) -> _CrossEntropy | None:
    return loss if isinstance(loss, _CrossEntropy) and loss.label_free_norm else None


def is_built_in(loss: Loss) -> bool:
    return isinstance(loss, _CrossEntropy | _SquaredError | SurvivalLoss)


@dataclass(frozen=True)
class _OneOutput:
    """Gives a loss float targets, as a column if asked, and takes its values in either shape."""

    loss: Loss
    column: bool

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.to(outputs.dtype)
        losses = self.loss(outputs, targets.reshape(outputs.shape) if self.column else targets)
        return losses.squeeze(1) if losses.ndim == 2 else losses


def fitted(loss: Loss, outputs: Any, targets: Tensor) -> Loss:
    """The loss, adapted if it wants targets like the model's one output, as BCE losses do."""
    if is_built_in(loss) or not isinstance(outputs, Tensor) or outputs.numel() != len(targets):
        return loss
    running = []
    for form in (loss, _OneOutput(loss, column=False), _OneOutput(loss, column=True)):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            if form(outputs.clone(), targets).shape == targets.shape[:1]:
                return form
            running.append(form)
    return running[0] if running else loss  # whose fault the caller then finds


def output_gradient(loss: Loss, outputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """The gradient of the losses, weighted by `shares`, at outputs [jobs, rows, ...]."""
    if outputs.ndim == 3 and isinstance(loss, _CrossEntropy | _SquaredError | SurvivalLoss):
        return loss.gradient(outputs, targets, shares)
    with torch.enable_grad():
        leaf = outputs.detach().requires_grad_()
        losses = loss(leaf.flatten(0, 1).clone(), targets.flatten(0, 1))
        return torch.autograd.grad(losses @ shares.flatten().to(losses.dtype), leaf)[0]
