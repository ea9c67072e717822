"""Gradient inversion: a curious server rebuilds training examples from one site's update."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsim.dp.attacks.arguments import checked_scores, generator
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds, checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.losses import Loss, cross_entropy, squared_error
from fedsim.dp.sgd.modules.preparation import copy_module
from fedsim.dp.sgd.weights import WeightLayout
from fedsim.errors import InputError
from fedsim.reprs import abridged

Method = Literal["closed form", "gradient matching"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Inversion:
    """What `invert_update` rebuilds.

    Attributes:
        features: The examples, [batch, *input_shape], in no particular order.
        method: "closed form" or "gradient matching".
    """

    features: NDArray[np.float32]
    method: Method

    __repr__ = abridged


def invert_update(
    model: nn.Module,
    update: ArrayLike,
    *,
    input_shape: tuple[int, ...],
    targets: ArrayLike | None = None,
    loss: Loss | None = None,
    bounds: Bounds | None = None,
    steps: int = 300,
    stream: SecretStream | None = None,
) -> Inversion:
    """Rebuilds the examples of a batch from the update that they caused.

    One example through a first linear layer with a bias comes back exactly (Phong et al. 2017).
    Otherwise inputs are fitted until their gradient points the update's way (Geiping et al. 2020),
    with the model in evaluation mode.

    Args:
        model: The model before the update.
        update: The flat change in its weights. Its scale does not matter, so neither the learning
            rate nor clipping is any defence.
        input_shape: The shape of one example.
        targets: The batch's own. Without them it is one example, whose class is read from the last
            bias (Zhao et al. 2020).
        loss: A function from outputs and targets to one loss a row. By default cross-entropy for
            whole-number targets, and else squared error.
        bounds: The least and greatest value of a feature, if known.
        steps: How long gradient matching runs.
        stream: The experiment's randomness. Give a seeded one to repeat it.

    Returns:
        The rebuilt examples.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim import dp
        >>> from fedsim.dp import attacks, sgd
        >>> model, shard = nn.Linear(3, 2), sgd.Shard(np.array([[0.5, 1.5, 2.5]]), np.array([1]))
        >>> job = sgd.Job(shard, sgd.StepPlan(1.0, steps=1), dp.SecretStream())
        >>> (update,) = sgd.Trainer(model, sgd.cross_entropy()).train(sgd.get_weights(model), [job])
        >>> attacks.invert_update(model, update, input_shape=(3,)).features.round(2).tolist()
        [[0.5, 1.5, 2.5]]
    """
    model = copy_module(model).double().cpu().eval()
    layout, change = WeightLayout(model), checked_scores("update", update)
    if len(change) != layout.size or not np.isfinite(change).all():
        raise InputError(f"The update must be {layout.size:,} finite numbers, one for each weight.")
    gradient = -torch.tensor(change / (np.abs(change).max() or 1.0)).unsqueeze(0)
    limits = (-math.inf, math.inf) if bounds is None else checked_bounds(bounds)
    labels = None if targets is None else torch.tensor(np.atleast_1d(targets))
    rng = generator(stream)
    layer, outputs = _trace(model, torch.tensor(rng.normal(size=(1, *input_shape))))
    method: Method = "closed form"
    if layer is not None and (labels is None or len(labels) == 1):
        rows, biases = (layout.view(gradient, each)[0] for each in (layer.weight, layer.bias))
        # Each unit's row is the input times that unit's bias gradient.
        features = (biases @ rows / (biases @ biases + 1e-300)).view(1, *input_shape)
    else:
        labels = _label(layout, gradient, outputs) if labels is None else labels
        loss = loss or (squared_error if labels.is_floating_point() else cross_entropy())
        centre, width = (0.0, 4.0) if bounds is None else (sum(limits) / 2, limits[1] - limits[0])
        start = centre + width / 20 * rng.normal(size=(len(labels), *input_shape))
        match = _Match(model.float(), gradient[0].float(), labels, loss)
        steps = checked_whole("steps", steps, at_most=10**6)
        features = match.fit(torch.tensor(start).float(), limits, rate=width / 10, steps=steps)
        method = "gradient matching"
    return Inversion(features=features.clamp(*limits).float().numpy(), method=method)


def inversion_error(rebuilt: ArrayLike, true: ArrayLike, *, average: ArrayLike = 0.0) -> float:
    """The distance from the true examples to the nearest rebuilt ones, over that to `average`.

    Args:
        rebuilt: A batch of rebuilt examples.
        true: The batch of true ones.
        average: The example that one would guess without any attack.

    Returns:
        0 if they are exact, and 1 or more if they are no better than that guess.

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.inversion_error([[3.0, 3.0]], [[3.0, 4.0]])
        0.2
    """
    guesses, truths = np.asarray(rebuilt, np.float64), np.asarray(true, np.float64)
    if guesses.ndim < 2 or guesses.shape[1:] != truths.shape[1:]:
        raise InputError(f"Give batches of like examples, not {guesses.shape} and {truths.shape}.")
    missed = sum(
        np.square(guesses - each).reshape(len(guesses), -1).sum(1).min() for each in truths
    )
    blind = np.square(truths - np.asarray(average)).sum()
    return math.sqrt(missed / blind) if blind else math.inf if missed else 0.0


def _trace(model: nn.Module, example: Tensor) -> tuple[nn.Linear | None, int]:
    """The trainable linear layer that reads the input as it is, if any; and the outputs' number."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    handles = [
        layer.register_forward_pre_hook(lambda own, given: calls.append((own, given[0].clone())))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        with torch.no_grad():
            outputs = model(example.clone()).numel()
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"The model must take real numbers of shape {tuple(example.shape[1:])}, and tokens "
            f"cannot be inverted: {error}"
        ) from None
    finally:
        for handle in handles:
            handle.remove()
    for layer, given in calls:
        learns = layer.bias is not None and layer.bias.requires_grad and layer.weight.requires_grad
        whole = layer.in_features == example.numel() and sum(own is layer for own, _ in calls) == 1
        if learns and whole and torch.equal(given.flatten(), example.flatten()):
            return layer, outputs
    return None, outputs


def _label(layout: WeightLayout, gradient: Tensor, outputs: int) -> Tensor:
    """Under cross-entropy, only the true class's bias has a negative gradient."""
    if outputs < 2 or layout.parameters[-1].shape != (outputs,):
        raise InputError("The target cannot be read from this model's update. Give targets.")
    return gradient[0, -outputs:].argmin().unsqueeze(0)


@dataclass(frozen=True)
class _Match:
    model: nn.Module
    gradient: Tensor
    labels: Tensor
    loss: Loss

    def fit(self, features: Tensor, limits: Bounds, *, rate: float, steps: int) -> Tensor:
        best, least = features.clone(), math.inf
        optimizer = torch.optim.Adam([features.requires_grad_()], eps=1e-12)
        # Fused attention has no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            for step in range(steps):
                mismatch = self._mismatch(features)
                if mismatch.item() < least:
                    best, least = features.detach().clone(), mismatch.item()
                (features.grad,) = torch.autograd.grad(mismatch, features, materialize_grads=True)
                optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
                optimizer.step()
                features.detach().clamp_(*limits)
        return best

    def _mismatch(self, features: Tensor) -> Tensor:
        labels: Any = self.labels.float() if self.labels.is_floating_point() else self.labels
        total = self.loss(self.model(features.clone()), labels).sum()
        parts = torch.autograd.grad(
            total, WeightLayout(self.model).parameters, create_graph=True, materialize_grads=True
        )
        own = torch.cat([part.flatten() for part in parts])
        agreement = torch.cosine_similarity(own, self.gradient, dim=0, eps=1e-30)
        # In regression the gradient's sign turns on whether the guess is above or below the target.
        return 1 - (agreement.abs() if labels.is_floating_point() else agreement)
