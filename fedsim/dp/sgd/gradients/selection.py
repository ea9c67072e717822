"""Chooses how a model's gradients are found. Only made-up rows take part in the choice."""

from typing import Any

import torch
from torch import Tensor, nn

from fedsim.dp.sgd.gradients.book_keeping import Gradients
from fedsim.dp.sgd.gradients.perceptron import streamlined
from fedsim.dp.sgd.gradients.sequential import as_chain
from fedsim.dp.sgd.jobs import Shard
from fedsim.dp.sgd.losses import Loss, is_built_in
from fedsim.dp.sgd.modules.isolation import Memory, row_by_row, taking_one_row
from fedsim.dp.sgd.modules.model_validation import (
    made_up_rows,
    require_losses,
    require_separate_rows,
    trial_copy,
)
from fedsim.dp.sgd.modules.preparation import clamp_tokens, copy_module, replace_layers
from fedsim.dp.sgd.settings import Way
from fedsim.dp.sgd.weights import Slots
from fedsim.errors import InputError


def choose_gradients(
    module: nn.Module, loss: Loss, like: Shard, *, clipped: bool, way: Way = "fastest"
) -> Gradients:
    """Selects the fastest backend that is right for `module`, or Opacus. Does not modify `module`.

    Every backend that clips finds a unit's gradient from that unit's rows alone, whatever the
    model and loss do. Only plain training lets them mix the rows of one job.
    """
    module = trial_copy(module)
    features, targets = made_up_rows(module, like.features, like.targets)
    loss = require_losses(module, loss, features, targets)
    with Memory(module, parameters=False):  # tracing leaves its stand-ins in what a layer keeps
        by_opacus = clipped and way == "opacus"
        chain = None if by_opacus else as_chain(module, loss, features, clipped=clipped)
    if chain is None or not is_built_in(loss):
        try:
            require_separate_rows(module, loss, features, targets)
        except InputError:
            if clipped:
                raise
            chain = None  # stacked, one site's rows would mix with another's
        else:
            module = taking_one_row(module, features)
            loss = row_by_row(loss, module, features, targets)
            if chain is not None:
                chain.loss = loss
    if chain is not None:
        return streamlined(chain)
    # Only these ways need Opacus, which is slow to import.
    from fedsim.dp.sgd.gradients import general
    from fedsim.dp.sgd.gradients.layer_replacements import twin_of

    options: dict[str, Any] = {
        "activations": _activations_a_row(module, features),
        "takes": features.dtype,
    }
    clamp_tokens(module)
    if not clipped:
        return general.WholeBatch(module, Slots(module), loss, **options)
    unrolled = copy_module(module)
    slots = Slots(unrolled)  # first, since twins list their parameters in another order
    unrolled = replace_layers(unrolled, twin_of)
    for kind in (general.ByOpacus,) if by_opacus else (general.LayerByLayer, general.Vectorised):
        found = kind(unrolled, slots, loss, **options)
        if found.suits(features, targets):
            return found
    if by_opacus:
        raise InputError(
            "Opacus has no rule for some of this model's weights, such as attention's or a bare "
            'parameter. Set gradients to "fastest".'
        )
    return general.OneAtATime(module, Slots(module), loss, **options)


def _activations_a_row(module: nn.Module, features: Tensor) -> int:
    """How many values autograd keeps for the backward pass."""
    sizes = [features.numel()]
    parameters = {each.untyped_storage().data_ptr() for each in module.parameters()}

    def count(saved: Tensor) -> Tensor:
        if saved.is_sparse or saved.untyped_storage().data_ptr() not in parameters:
            sizes.append(saved.numel())
        return saved.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        module(features.clone())
    return sum(sizes) // len(features)
