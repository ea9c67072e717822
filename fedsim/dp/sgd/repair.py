"""Makes a user's module fit for training in which only parameters travel."""

import math
from collections.abc import Callable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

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
    norm = nn.GroupNorm(
        1 if whole else math.gcd(32, channels // 4), channels, layer.eps, layer.affine
    )
    norm.weight, norm.bias = layer.weight, layer.bias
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
