"""Turns a user's model and arrays into what the trainer takes, from their shapes and types."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedsim.dp.sgd.copying import copy_module, give_shapes
from fedsim.dp.sgd.jobs import Shard
from fedsim.dp.sgd.losses import Loss, cross_entropy, squared_error
from fedsim.dp.sgd.repair import without_batch_statistics
from fedsim.dp.sgd.tokens import takes_tokens
from fedsim.errors import InputError


def own_copy(model: nn.Module, features: Any) -> nn.Module:
    """A copy that is fit to train on rows of the shape of these `features`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch nn.Module, not {type(model).__name__}.")
    model = copy_module(model)
    give_shapes(model, _array("features", features).shape[1:])
    return without_batch_statistics(model)


def shard_of(model: nn.Module, features: Any, targets: Any, persons: Any) -> Shard:
    """Whole numbers are tokens for a model that looks them up, and plain numbers for any other."""
    rows, answers = _array("features", features), _array("targets", targets)
    if rows.dtype.kind in "iub" and not takes_tokens(model, rows.shape[1:]):
        rows = rows.astype(np.float32)
    shard = Shard(rows, answers)
    if persons is None:
        return shard
    import pandas as pd

    names = _array("persons", persons)
    if names.shape != (len(rows),):
        raise InputError(f"persons must name one person for each of the {len(rows)} rows.")
    units = pd.factorize(names)[0]
    # Unnamed rows are left out. They could be anyone's, whom they would give a second gradient.
    order = np.argsort(units, kind="stable")[np.count_nonzero(units < 0) :]
    if not len(order):
        raise InputError("persons is missing in every row.")
    return Shard(shard.features[order], shard.targets[order], units[order])


def default_loss(shard: Shard) -> Loss:
    return squared_error if shard.targets.dtype.kind == "f" else cross_entropy()


def _array(name: str, values: Any) -> NDArray[Any]:
    if isinstance(values, torch.utils.data.DataLoader | torch.utils.data.Dataset):
        raise InputError(
            f"{name} must be an array, a tensor or a table, not a {type(values).__name__}. The "
            "guarantee rests on fedsim's own Poisson sampling, so no other sampler can be used."
        )
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be an array whose rows all have one shape.") from None
    if not array.ndim or not array.size:
        raise InputError(f"{name} must be an array with at least one row.")
    return array
