"""Copies a user's module, and makes it fit for training in which only parameters travel."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.modules.snapshot import StateSnapshot
from fedsim.errors import InputError

_CHANGE = "changed_by_fedsim"


def replace_layers(module: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Swaps layers in place, keeping their names. A layer used twice is replaced by one layer."""
    replaced = {layer: replacement(layer) for layer in list(module.modules())}
    for parent in replaced:
        for name, child in parent._modules.items():
            if child is not None:
                parent._modules[name] = replaced[child]
    return replaced[module]


def without_batch_statistics(module: nn.Module) -> nn.Module:
    """Makes every normalisation layer independent of its batch, in place.

    A layer that is frozen, or has learnt its statistics, normalises by those from now on. Any
    other BatchNorm becomes GroupNorm, and any other InstanceNorm stops keeping statistics.
    """
    return replace_layers(module, _without_statistics)


class _GroupNormThen(nn.GroupNorm):
    """For a BatchNorm that holds the layers after it, as timm's hold dropout and an activation."""

    def forward(self, input: Tensor) -> Tensor:
        outputs: Tensor = nn.Sequential(*self.children())(super().forward(input))
        return outputs


def _without_statistics(layer: nn.Module) -> nn.Module:
    if _has_fixed_statistics(layer):
        return layer.eval()
    if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
        vars(layer)[_CHANGE] = f"{type(layer).__name__} no longer keeps running statistics"
        layer.track_running_stats = False
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    if not isinstance(layer, _BatchNorm):
        return layer
    channels = layer.num_features
    # Groups hold at least four channels: alone, a channel of a table would normalise to zero.
    whole = isinstance(layer, nn.BatchNorm1d) or channels % 4
    norm = (_GroupNormThen if layer._modules else nn.GroupNorm)(
        1 if whole else math.gcd(32, channels // 4), channels, layer.eps, layer.affine
    )
    norm.weight, norm.bias = layer.weight, layer.bias
    norm._modules.update(layer._modules)
    vars(norm)[_CHANGE] = (
        f"{type(layer).__name__} had no trained statistics, and was replaced by GroupNorm"
    )
    return norm


def layer_changes(module: nn.Module) -> tuple[str, ...]:
    """Sentences that tell the user what `without_batch_statistics` did to their layers."""
    changed: dict[str, list[str]] = {}
    for name, layer in module.named_modules():
        if _CHANGE in vars(layer):
            changed.setdefault(vars(layer)[_CHANGE], []).append(name)
        elif _has_fixed_statistics(layer) and not is_frozen(layer):
            change = f"{type(layer).__name__} keeps the statistics that it came with, frozen"
            changed.setdefault(change, []).append(name)
    return tuple(
        f"{change}, in {', '.join(map(repr, names[:3]))}"
        + (f" and {len(names) - 3} more." if len(names) > 3 else ".")
        for change, names in changed.items()
    )


def is_frozen(layer: nn.Module) -> bool:
    learns = [each.requires_grad for each in layer.parameters()]
    return bool(learns) and not any(learns)


def _has_fixed_statistics(layer: nn.Module) -> bool:
    if not isinstance(layer, _NormBase) or layer.running_mean is None or layer.running_var is None:
        return False
    return is_frozen(layer) or bool(layer.running_mean.any() or (layer.running_var != 1).any())


def set_training_mode(module: nn.Module) -> nn.Module:
    module.train()
    for layer in filter(_has_fixed_statistics, module.modules()):
        layer.eval()
    return module


def refuse_unsafe_layers(module: nn.Module) -> None:
    """Raises InputError for stock options by which one row changes another's gradient."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training:
            raise InputError(
                f"Layer {name!r} ({type(layer).__name__}) mixes the rows of a batch, so it cannot "
                "be trained privately. Replace it with GroupNorm, or freeze it."
            )
        for option in ("max_norm", "scale_grad_by_freq"):
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and getattr(layer, option):
                raise InputError(
                    f"Layer {name!r} sets {option}, which lets one row change the gradients of "
                    "others. Remove that option to train privately."
                )


@torch.enable_grad()  # or the copy of a TorchScript layer would be frozen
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


def give_shapes(module: nn.Module, input_shape: tuple[int, ...] | None) -> None:
    """Runs lazy layers on made-up rows, from which they learn the shapes of their weights."""

    def waiting() -> list[str]:
        tensors = *module.named_parameters(), *module.named_buffers()
        return [name for name, each in tensors if is_lazy(each)]

    if not waiting():
        return
    if input_shape is None:
        raise InputError(
            f"{waiting()[0]!r} is lazy, and a Dataset's shapes are not read for free. Run the "
            "model once on a made-up example first."
        )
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


def takes_tokens(module: nn.Module, input_shape: tuple[int, ...]) -> bool:
    """Whether whole numbers are indices to this model. To any other they are plain numbers."""
    if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in module.modules()):
        return True
    device = next(module.parameters(), torch.empty(0)).device

    def takes(dtype: torch.dtype) -> bool:
        try:
            with torch.no_grad(), same_draws(device), StateSnapshot(module, parameters=False):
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
