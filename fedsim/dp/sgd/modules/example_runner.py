"""Runs a user's model, loss and metrics on one example of a Dataset, and lets them keep nothing."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.dp.sgd.datasets import Example
from fedsim.dp.sgd.losses import Loss, cross_entropy, fitted, squared_error
from fedsim.dp.sgd.modules.isolation import Isolation
from fedsim.dp.sgd.modules.preparation import clamp_tokens
from fedsim.dp.sgd.weights import trainable
from fedsim.errors import InputError

IGNORED = -100  # the label by which torch and transformers leave a position out


def usual_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error for floats, and else cross-entropy, averaged over the labelled positions.

    A model that takes `labels` and gives a `loss`, as transformers' do, uses its own instead.
    """
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise InputError(
            f"No usual loss suits outputs of type {type(outputs).__name__} and a target of type "
            f"{type(targets).__name__}. Give a loss, or name a dict's target 'labels'."
        )
    if targets.is_floating_point():
        return squared_error(outputs, targets)
    if outputs.numel() == targets.numel():  # one logit for each yes or no
        losses = functional.binary_cross_entropy_with_logits(
            outputs.reshape(targets.shape), targets.to(outputs.dtype), reduction="none"
        )
        return losses.reshape(len(targets), -1).mean(1)
    outputs, targets = _classes_second(outputs, targets)
    labelled = (targets != IGNORED).reshape(len(targets), -1).float().mean(1)
    return cross_entropy()(outputs, targets) / labelled.clamp_min(1e-12)


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Whether the likeliest class is right. It is NaN unless an example has one whole label."""
    if targets.is_floating_point() or targets.numel() != len(targets):
        return torch.full(targets.shape[:1], torch.nan)
    scores = outputs.reshape(len(targets), -1)
    chosen = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > 0
    return chosen == targets.flatten()


def _classes_second(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Images have their classes before the positions, and sequences after."""
    if targets.ndim == outputs.ndim > 1 and targets.shape[1] == 1:
        targets = targets[:, 0]
    fits = outputs.shape[2:] == targets.shape[1:] and outputs.ndim == targets.ndim + 1
    if outputs.shape[:-1] == targets.shape and (outputs.ndim == 3 or not fits):
        return outputs.movedim(-1, 1), targets
    if not fits:
        raise InputError(
            f"Outputs of shape {list(outputs.shape)} do not fit labels of shape "
            f"{list(targets.shape)}. Give a loss."
        )
    return outputs, targets


class ExampleRunner:
    """Works on the `module` itself, whose trainable weights the caller sets before each example.

    All the work on one example goes in a block of `alone`.
    """

    def __init__(self, module: nn.Module, loss: Loss, *others: object) -> None:
        self._module, self._loss = module, loss
        clamp_tokens(module)
        inner = getattr(module, "get_base_model", lambda: module)()  # as peft wraps one
        parameters = inspect.signature(inner.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._named, self._takes_any = frozenset(parameters), takes_any
        self.alone = Isolation(module, loss, others, leaving=trainable(module).values())

    def taken(self, example: Example) -> Example:
        """Without the other columns that a dict may have, such as the text behind its tokens."""
        keywords = {
            name: value
            for name, value in example.keywords.items()
            if name in self._named or (self._takes_any and isinstance(value, Tensor))
        }
        arguments = example.arguments
        if not (arguments or keywords):
            arguments = tuple(v for v in example.keywords.values() if isinstance(v, Tensor))
        return Example(arguments, keywords, example.target)

    def run(self, example: Example) -> tuple[Any, Tensor]:
        """The model's outputs, and the example's loss, which is finite. Raises what fails."""
        outputs, loss = self.outputs_and_loss(example)
        if not loss.isfinite():
            raise FloatingPointError("The loss is not finite.")
        return outputs, loss

    def outputs_and_loss(self, example: Example) -> tuple[Any, Tensor]:
        arguments, keywords, _ = self.taken(example)
        wants_own = self._loss is usual_loss
        if wants_own and "labels" in self._named and example.target is not None:
            keywords["labels"] = example.target
        outputs = self._module(*arguments, **keywords)
        if isinstance(outputs, Tensor) and outputs.shape[:1] != (1,):  # as after `squeeze()`
            outputs = outputs[None]
        own = outputs.get("loss") if wants_own and isinstance(outputs, Mapping) else None
        return outputs, value_of(self._loss, outputs, example.target) if own is None else own.mean()


def value_of(function: Loss, outputs: Any, target: Any) -> Tensor:
    """A loss or metric of one example. It gets the outputs as they come, or else their logits."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    if logits is not None:
        with suppress(Exception):  # a user's code may fail in any way
            return torch.as_tensor(function(outputs, target)).float().mean()
        outputs = logits
    if isinstance(target, Tensor) and function not in (usual_loss, accuracy):
        function = fitted(function, outputs, target)
    return torch.as_tensor(function(outputs, target)).float().mean()
