"""Tokens, which training and scoring treat alike: who takes them, and those out of range."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.memory import Memory


def takes_tokens(module: nn.Module, input_shape: tuple[int, ...]) -> bool:
    """Whether whole numbers are indices to this model. To any other they are plain numbers."""
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in module.modules()):
        return True
    device = next(module.parameters(), torch.empty(0)).device

    def takes(dtype: torch.dtype) -> bool:
        try:
            with torch.no_grad(), same_draws(device), Memory(module, parameters=False):
                module(torch.ones(2, *input_shape, dtype=dtype, device=device))
        except Exception:  # a user's code may fail in any way
            return False
        return True

    return not takes(torch.float32) and takes(torch.int64)


def clamp_tokens(module: nn.Module) -> list[RemovableHandle]:
    """Makes every embedding take such a token for the nearest, since an error would reveal it."""
    return [
        layer.register_forward_pre_hook(_known_tokens)
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    ]


def _known_tokens(
    layer: nn.Embedding | nn.EmbeddingBag, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    return *(tokens.clamp(0, layer.num_embeddings - 1) for tokens in inputs[:1]), *inputs[1:]
