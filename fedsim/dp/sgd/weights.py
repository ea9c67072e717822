"""A module's trainable parameters as one flat vector. Buffers are never part of it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.errors import InputError


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """By name, in the order of the flat vector. Tied parameters appear once."""
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def get_weights(module: nn.Module) -> NDArray[np.float32]:
    """Copies a model's trainable parameters, and no frozen one or buffer.

    Args:
        module: The model.

    Returns:
        One flat vector, in which tied parameters appear once.

    Example:
        >>> from torch import nn
        >>> from fedsim.dp import sgd
        >>> sgd.get_weights(nn.Linear(3, 2)).shape
        (8,)
    """
    parts = [each.detach().reshape(-1).float().cpu() for each in trainable(module).values()]
    return torch.cat([torch.empty(0), *parts]).numpy()


def set_weights(module: nn.Module, flat: NDArray[np.floating]) -> None:
    """Overwrites a model's trainable parameters.

    Args:
        module: The model.
        flat: A vector in the order of `get_weights`.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import sgd
        >>> model = nn.Linear(1, 1)
        >>> sgd.set_weights(model, np.array([2.0, 0.5]))
        >>> model.bias.item()
        0.5
    """
    layout = WeightLayout(module)
    if flat.shape != (layout.size,):
        raise InputError(f"The model has {layout.size} trainable weights, not {flat.size}.")
    layout.load(torch.tensor(flat))


class WeightLayout:
    """Where each trainable parameter lies in the flat vector."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(trainable(module).values())
        self._starts: dict[int, int] = {}
        self.size = 0
        for parameter in self.parameters:
            self._starts[id(parameter)] = self.size
            self.size += parameter.numel()

    def view(self, stacked: Tensor, parameter: Tensor) -> Tensor:
        """A trainable parameter's part of [jobs, size], as [jobs, *its shape]."""
        part = stacked.narrow(1, self._starts[id(parameter)], parameter.numel())
        return part.view(-1, *parameter.shape)

    def values(self, weights: Tensor, parameter: Tensor) -> Tensor:
        """Each job's value of a parameter, whether trainable or frozen."""
        if parameter.requires_grad:
            return self.view(weights, parameter)
        return parameter.expand(len(weights), *parameter.shape)

    def target(self, sums: Tensor, parameter: Tensor | None) -> Tensor | None:
        """Where a parameter's gradient is summed, if it has one."""
        return (
            self.view(sums, parameter)
            if parameter is not None and parameter.requires_grad
            else None
        )

    def gradient(self, loss: Tensor) -> Tensor:
        """By one backward pass, as a flat vector."""
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def load(self, flat: Tensor) -> None:
        """Copies one flat vector into the module."""
        with torch.no_grad():
            parts = flat.split([each.numel() for each in self.parameters])
            for parameter, part in zip(self.parameters, parts, strict=True):
                parameter.copy_(part.view(parameter.shape))
