"""Selects a gradient backend for a model. Only made-up rows take part in the choice.

traced    book-keeping, for any code that does the same for every example
autograd  ordinary backward passes, for the rest
"""

import logging

import torch
from torch import Tensor, nn

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.gradients.autograd import AutogradBackend
from fedsim.dp.sgd.gradients.book_keeping import Backend
from fedsim.dp.sgd.gradients.layer_replacements import with_replacements
from fedsim.dp.sgd.gradients.traced import FEW_BARE_WEIGHTS, TracedBackend
from fedsim.dp.sgd.gradients.tracing import trace
from fedsim.dp.sgd.jobs import Shard
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import row_by_row, taking_one_row
from fedsim.dp.sgd.modules.model_validation import (
    made_up_rows,
    require_losses,
    require_separate_rows,
    trial_copy,
)
from fedsim.dp.sgd.modules.preparation import clamp_tokens
from fedsim.dp.sgd.modules.seeding import Seeding
from fedsim.dp.sgd.modules.snapshot import StateSnapshot
from fedsim.dp.sgd.settings import GradientMode
from fedsim.dp.sgd.weights import WeightLayout
from fedsim.errors import InputError

logger = logging.getLogger(__name__)


def select_backend(
    module: nn.Module, loss: Loss, like: Shard, *, clipped: bool, mode: GradientMode, coarse: bool
) -> Backend:
    """Selects the fastest backend that is right for `module`, or Opacus. Does not modify `module`.

    Every backend that clips finds a unit's gradient from that unit's rows alone, whatever the
    model and loss do. Only plain training lets them mix the rows of one job.
    """
    module = trial_copy(module)
    features, targets = made_up_rows(module, like.features, like.targets)
    loss = require_losses(module, loss, features, targets)
    try:
        require_separate_rows(module, loss, features, targets)
    except InputError:
        if clipped:
            raise
        traces = False
    else:
        module = taking_one_row(module, features)
        loss = row_by_row(loss, module, features, targets)
        traces = clipped or _suits_plain_tracing(module, features)
    clamp_tokens(module)

    def by_autograd() -> Backend:
        layout = WeightLayout(module)
        return AutogradBackend(module, layout, loss, features, clipped=clipped, coarse=coarse)

    by_opacus, found = clipped and mode == "opacus", None
    if traces:
        shares = torch.ones(1, len(features), dtype=torch.float32, device=features.device)
        trial = Microbatch(features[None], targets[None], shares, len(features))
        try:
            with same_draws(features.device):
                found = _traced(
                    module, loss, trial, clipped=clipped, coarse=coarse, by_opacus=by_opacus
                )
        except Exception as error:  # a user's code may fail in any way
            logger.info("The model cannot be traced, so it trains more slowly. %s", error)
    if by_opacus and found is None:
        raise InputError(
            "Opacus has no rule for some of this model's weights, such as attention's or a bare "
            'parameter. Set gradients to "fastest".'
        )
    if found is None:
        return by_autograd()
    if found.bare_floats > FEW_BARE_WEIGHTS:
        found.spare = by_autograd()
    return found


def _traced(
    module: nn.Module,
    loss: Loss,
    trial: Microbatch,
    *,
    clipped: bool,
    coarse: bool,
    by_opacus: bool,
) -> TracedBackend | None:
    module, layout = with_replacements(module)
    if by_opacus:
        from fedsim.dp.sgd.gradients import opacus_rules  # Opacus is slow to import

        opacus_rules.hand_over_layers(module)
    row, seeding = [trial.features[0, :1]], Seeding(module)
    record = trace(module, row, weights=layout.parameters, owners=module, seeding=seeding)
    backend = TracedBackend(record, layout, loss, clipped=clipped, coarse=coarse)
    if by_opacus and not opacus_rules.covers(backend.layers):
        return None
    if not clipped and backend.bare_floats > FEW_BARE_WEIGHTS:
        return None  # autograd does not write their gradient out for each row
    backend.try_on(trial)
    return backend


def _suits_plain_tracing(module: nn.Module, features: Tensor) -> bool:
    """Autograd is quicker for fused layers, and lets a model count its steps, as a trace cannot."""

    def numbers() -> list[object]:
        values = (each for layer in module.modules() for each in vars(layer).values())
        return [each for each in values if isinstance(each, int | float)]

    if any(isinstance(each, nn.RNNBase | nn.EmbeddingBag) for each in module.modules()):
        return False
    with StateSnapshot(module, parameters=False), same_draws(features.device), torch.enable_grad():
        before = numbers()
        module(features.clone())
        return before == numbers()
