"""A model's weights on disk, as safetensors under the plain module's own keys."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedsim.errors import InputError
from fedsim.models.boosted import BoostedModel

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def save_weights(module: nn.Module, path: Path | str) -> None:
    """Tied weights are written under each of their names, so `load_state_dict` takes the file."""
    tensors = {
        name: value.cpu().clone(memory_format=torch.contiguous_format)
        for name, value in module.state_dict().items()
    }
    Path(path).write_bytes(save(tensors, metadata={"format": "pt"}))


def read_tensors(path: Path | str) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read weights from {path}: {error}. Write them with safetensors' save_model."
        ) from None


def load_boosted(path: Path | str) -> BoostedModel:
    """A boosted model's shape follows from what it learnt, so it is built from its weights."""
    return BoostedModel.from_arrays(
        {name: each.numpy() for name, each in read_tensors(path).items()}
    )


def load_statistics(module: nn.Module, path: Path | str) -> None:
    """Gives each normalisation layer the file's running statistics, or none if it has none.

    They decide whether the layer stays, so a model opens with the layers that it was saved with.
    """
    norms = {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, _NormBase)
    }
    stored = read_tensors(path) if norms else {}
    for layer in norms.values():
        layer.reset_running_stats()
    for name, layer in norms.items():
        for key, buffer in layer.named_buffers(prefix=name):
            if key in stored and stored[key].shape == buffer.shape:
                buffer.copy_(stored[key])


def load_weights(module: nn.Module, path: Path | str, *, only: Collection[str] = ()) -> None:
    """Loads a whole model, or `only` those keys. Or raises InputError, and changes nothing.

    The statistics of a BatchNorm that has become a GroupNorm are passed over.
    """
    stored = read_tensors(path)
    own = {n: v for n, v in module.state_dict(keep_vars=True).items() if n in only or not only}
    covered = {id(own[name]) for name in own.keys() & stored.keys()}
    faults = [f"it lacks {name!r}" for name, value in own.items() if id(value) not in covered]
    for name, value in stored.items():
        if name not in own:
            if not name.endswith(_STATISTICS):
                faults.append(f"the model has no {name!r}")
        elif value.shape != own[name].shape:
            faults.append(f"{name!r} has shape {list(value.shape)}, not {list(own[name].shape)}")
        elif isinstance(own[name], nn.Parameter) and not value.isfinite().all():
            faults.append(f"{name!r} is not finite")
    if faults:
        raise InputError(f"The weights in {path} do not fit the model: {'; '.join(faults[:3])}.")
    module.load_state_dict(
        {name: stored[name] for name in own.keys() & stored.keys()}, strict=False
    )
