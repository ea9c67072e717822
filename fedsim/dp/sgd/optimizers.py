"""The one update rule, for sites' stacked weights and for a server's flat vector."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.dp.sgd.settings import OptimizerSettings

Correction = Callable[[Tensor, Tensor], Tensor]

_ADAM_BETA1, _ADAM_BETA2, _ADAM_EPSILON = 0.9, 0.999, 1e-8


@dataclass
class Descent:
    """Everything that follows clipping and noise, for stacked weights [jobs, size].

    The FedProx term (Li et al. 2020) and SCAFFOLD's offset (Karimireddy et al. 2020) read only
    released values, so they cost no privacy here. In the loss they would be clipped or dropped.
    """

    weights: Tensor
    start: Tensor
    settings: OptimizerSettings
    offsets: Tensor | None
    proximal_mu: float
    correction: Correction | None
    state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """Whether a step is only the gradient times minus the learning rate."""
        terms = self.offsets is not None or self.proximal_mu or self.correction is not None
        return not terms and self.settings == OptimizerSettings()

    def step(self, gradient: Tensor, learning_rates: Tensor) -> None:
        """Moves as many of the first jobs as `gradient` has rows. The others have finished."""
        if (jobs := gradient.shape[0]) < self.weights.shape[0]:
            self.weights = self.weights[:jobs]
            self.start = self.start if self.start.ndim == 1 else self.start[:jobs]
            self.state = {
                key: each[:jobs] if each.ndim else each for key, each in self.state.items()
            }
        weights = self.weights
        if self.offsets is not None:
            gradient += self.offsets[:jobs]
        if self.proximal_mu:
            gradient.add_(weights - self.start, alpha=self.proximal_mu)
        if self.correction is not None:
            gradient += self.correction(weights, self.start)
        descend(weights, gradient, self.state, settings=self.settings, learning_rate=learning_rates)


def descend(
    weights: Tensor,
    gradient: Tensor,
    state: dict[str, Tensor],
    *,
    settings: OptimizerSettings,
    learning_rate: float | Tensor,
) -> None:
    """Takes one step, changing `weights` and `state` in place. `state` starts empty."""
    direction = gradient
    if settings.kind == "adam":
        direction = _adam(gradient, state, beta1=settings.momentum or _ADAM_BETA1)
    if settings.weight_decay:
        direction = direction.add(weights, alpha=settings.weight_decay)
    if settings.kind == "sgd" and settings.momentum:
        direction = _entry(state, "velocity", gradient).mul_(settings.momentum).add_(direction)
    if not isinstance(learning_rate, Tensor):
        learning_rate = weights.new_tensor(learning_rate)
    weights.addcmul_(direction, learning_rate, value=-1)


def _adam(gradient: Tensor, state: dict[str, Tensor], *, beta1: float) -> Tensor:
    step = int(state.setdefault("step", torch.zeros((), dtype=torch.int64)).add_(1))
    mean = _entry(state, "mean", gradient).lerp_(gradient, 1 - beta1)
    square = _entry(state, "square", gradient).mul_(_ADAM_BETA2)
    square.addcmul_(gradient, gradient, value=1 - _ADAM_BETA2)
    spread = (square / (1 - _ADAM_BETA2**step)).sqrt_().add_(_ADAM_EPSILON)
    return torch.div(mean, spread.mul_(1 - beta1**step), out=spread)


def _entry(state: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def update_deviation(
    rates: NDArray[np.float64], gradient_deviation: NDArray[np.float64], settings: OptimizerSettings
) -> NDArray[np.float64]:
    """About how far noise alone moves a weight, for each job's column of rates [steps, jobs]."""
    if settings.kind == "adam":
        gain = (gradient_deviation > 0) * 1.0  # its steps have about unit size, whatever the noise
    else:
        steps = np.count_nonzero(rates, axis=0)
        gain = gradient_deviation * np.minimum(1 / (1 - settings.momentum), (steps + 1) / 2)
    deviation: NDArray[np.float64] = gain * np.hypot.reduce(rates, axis=0)
    return deviation
