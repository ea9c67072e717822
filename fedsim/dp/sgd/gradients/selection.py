"""Selects one of three gradient backends for a model. Only made-up rows take part in the choice.

stacked   a straight line of known layers, for many jobs at once
vmapped   any other code that `torch.func.vmap` can follow
autograd  the rest, and plain training
"""

from torch import nn

from fedsim.dp.sgd.gradients.autograd import AutogradBackend
from fedsim.dp.sgd.gradients.book_keeping import Backend
from fedsim.dp.sgd.gradients.stacked import as_stacked
from fedsim.dp.sgd.jobs import Shard
from fedsim.dp.sgd.losses import Loss, is_built_in
from fedsim.dp.sgd.modules.isolation import StateSnapshot, row_by_row, taking_one_row
from fedsim.dp.sgd.modules.model_validation import (
    made_up_rows,
    require_losses,
    require_separate_rows,
    trial_copy,
)
from fedsim.dp.sgd.modules.preparation import clamp_tokens
from fedsim.dp.sgd.settings import GradientMode
from fedsim.dp.sgd.weights import WeightLayout
from fedsim.errors import InputError


def select_backend(
    module: nn.Module, loss: Loss, like: Shard, *, clipped: bool, mode: GradientMode = "fastest"
) -> Backend:
    """Selects the fastest backend that is right for `module`, or Opacus. Does not modify `module`.

    Every backend that clips finds a unit's gradient from that unit's rows alone, whatever the
    model and loss do. Only plain training lets them mix the rows of one job.
    """
    module = trial_copy(module)
    features, targets = made_up_rows(module, like.features, like.targets)
    loss = require_losses(module, loss, features, targets)
    with StateSnapshot(
        module, parameters=False
    ):  # tracing leaves its stand-ins in what a layer keeps
        by_opacus = clipped and mode == "opacus"
        stacked = None if by_opacus else as_stacked(module, loss, features, clipped=clipped)
    if stacked is None or not is_built_in(loss):
        try:
            require_separate_rows(module, loss, features, targets)
        except InputError:
            if clipped:
                raise
            stacked = None  # stacked, one site's rows would mix with another's
        else:
            module = taking_one_row(module, features)
            loss = row_by_row(loss, module, features, targets)
            if stacked is not None:
                stacked.loss = loss
    if stacked is not None:
        return stacked
    clamp_tokens(module)
    if clipped:
        from fedsim.dp.sgd.gradients.vmapped import as_vmapped  # Opacus is slow to import

        if vmapped := as_vmapped(module, loss, features, targets, by_opacus=by_opacus):
            return vmapped
    return AutogradBackend(module, WeightLayout(module), loss, features, clipped=clipped)
