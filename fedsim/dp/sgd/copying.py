"""Copies of a user's module, which `copy.deepcopy` alone cannot always make."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsim.errors import InputError


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy. What has no copy, such as a lock or an open file, is shared."""
    ready: dict[int, Any] = {}
    for layer in module.modules():
        for value in (*vars(layer).values(), *layer._buffers.values()):
            if isinstance(value, nn.UninitializedBuffer):
                ready[id(value)] = nn.UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves one
                ready[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(module, dict(ready))
    except Exception:  # a user's objects may fail in any way
        layers = {id(layer): layer for layer in module.modules()}
    for layer in layers.values():
        for name, value in vars(layer).items():
            try:
                copy.deepcopy(value, layers | ready)
            except Exception:
                if name not in ("_parameters", "_buffers"):
                    ready[id(value)] = value
    try:
        return copy.deepcopy(module, ready)
    except Exception as error:
        raise InputError(
            f"fedsim trains a copy of the model, but it cannot be copied: {error}. Keep that part "
            "outside the model."
        ) from error


def give_shapes(module: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Runs lazy layers on made-up rows, from which they learn the shapes of their weights."""

    def waiting() -> list[str]:
        tensors = *module.named_parameters(), *module.named_buffers()
        return [name for name, each in tensors if is_lazy(each)]

    if not waiting():
        return
    looks_up = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in module.modules())
    like = next(module.parameters(), torch.empty(0))
    rows = torch.zeros(2, *input_shape, dtype=torch.int64 if looks_up else like.dtype)
    try:
        with torch.no_grad():
            module.eval()(rows.to(like.device))
    except Exception as error:
        raise InputError(
            f"The model fails on rows of shape {list(input_shape)}, from which its lazy layers "
            f"must learn their shapes: {error}"
        ) from error
    if unused := waiting():
        raise InputError(f"{unused[0]!r} has no shape, since its lazy layer is unused. Remove it.")
