"""Tries a model before any worker starts, so that its faults are reported once and clearly."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from fedsim.dp.sgd.devices import TORCH_LOCK
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import row_by_row, taking_one_row
from fedsim.dp.sgd.modules.model_validation import (
    made_up_rows,
    require_losses,
    require_separate_rows,
    trial_copy,
)
from fedsim.errors import InputError


def check_model(
    module: nn.Module,
    loss: Loss,
    *,
    example_features: NDArray[Any],
    example_targets: NDArray[Any],
    private: bool,
    outputs: int | None = None,
) -> None:
    """Raises InputError, naming the layer, if the model cannot be trained as asked.

    Only the examples' shapes and types are read, so they may be empty. Given `outputs`, the model
    must give that many for each row, or one logit for two classes. Unused layers and in-place
    operations are no fault.
    """
    module = trial_copy(module)
    features, targets = made_up_rows(module, example_features, example_targets)
    loss = require_losses(module, loss, features, targets)
    if private:
        require_separate_rows(module, loss, features, targets)
        row_by_row(loss, taking_one_row(module, features), features, targets)
    if outputs is None:
        return
    with TORCH_LOCK, torch.no_grad():
        result = module.eval()(features)
    found = list(result.shape[1:]) if isinstance(result, torch.Tensor) else type(result).__name__
    if found != [outputs] and not (found in ([], [1]) and outputs <= 2):
        raise InputError(
            f"The model must give a tensor of {outputs} for each row (one output a class, or one "
            f"for regression), but it gives {found}. Change its last layer."
        )
