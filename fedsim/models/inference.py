"""A model's outputs on many rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.dp.sgd.devices import TORCH_LOCK
from fedsim.dp.sgd.modules.isolation import failing_rows, map_rows, taking_one_row
from fedsim.dp.sgd.modules.preparation import clamp_tokens, takes_tokens
from fedsim.dp.sgd.modules.snapshot import StateSnapshot

_VALUES_AT_ONCE = 1 << 18
_MOST_ACTIVATIONS = 1 << 21  # in one layer's output, which then stays in the processor's cache
_MOST_ROWS = 4096
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clamp")


def outputs_of(
    module: nn.Module, features: NDArray[Any], *, classes: int = 0, apart: bool = False
) -> NDArray[np.float32]:
    """[rows, outputs], in evaluation mode and bounded memory. The module is left as it was.

    As in training, a token outside an embedding's vocabulary counts as the nearest one. With two
    `classes`, a model's one logit or probability becomes a score for each. With `apart`, the model
    is given each row alone, so that a release of the outputs has a bounded sensitivity. Every row
    then gets the same random draws, and one that the model fails on gets NaN.
    """
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    hooks = clamp_tokens(module)
    try:
        with TORCH_LOCK, torch.no_grad():
            return _outputs(module, features, classes=classes, apart=apart)
    finally:
        for hook in hooks:
            hook.remove()
        for layer, mode in modes:
            layer.training = mode


def _outputs(
    module: nn.Module, features: NDArray[Any], *, classes: int, apart: bool
) -> NDArray[np.float32]:
    tokens = features.dtype.kind != "f" and takes_tokens(module, features.shape[1:])
    dtype = torch.int64 if tokens else torch.float32
    # A token becomes a whole vector, so it takes far more memory than a number.
    values = int(np.prod(features.shape[1:])) * (1 if dtype.is_floating_point else 16)
    step = min(_MOST_ROWS, max(16, _VALUES_AT_ONCE // max(values, 1)))
    device = next(module.parameters(), torch.empty(0)).device
    # With no rows, one made-up row gives the outputs' shape.
    rows = features if len(features) else np.zeros((1, *features.shape[1:]), features.dtype)

    def batch(first: int, count: int) -> Tensor:
        part = np.ascontiguousarray(rows[first : first + count])
        return torch.tensor(part, dtype=dtype, device=device)

    # Where rows are kept apart, none may bear on how the others are run.
    trial = batch(0, 1).new_ones(2, *rows.shape[1:]) if apart else batch(0, 2)
    step = min(step, max(1, _MOST_ACTIVATIONS // _widest_layer(module, trial)))
    run = _row_by_row(module, trial) if apart else module
    parts = [torch.atleast_1d(run(batch(first, step))).cpu() for first in range(0, len(rows), step)]
    outputs = torch.cat(parts)[: len(features)].float()
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    if classes == 2 and outputs.shape[1] == 1:
        logits = outputs.logit(1e-7) if _ends_in_sigmoid(module, trial) else outputs
        outputs = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return outputs.numpy()


def _row_by_row(module: nn.Module, trial: Tensor) -> Callable[[Tensor], Tensor]:
    module = taking_one_row(module, trial)
    each = partial(map_rows, lambda row: module(row[None])[0], owner=module, same_seed=0)
    try:
        like, each = each(trial.clone(), loop=False), partial(each, loop=False)
    except Exception:  # vmap cannot follow all code
        like, each = each(trial.clone(), loop=True), partial(each, loop=True)

    def outputs(rows: Tensor) -> Tensor:
        with suppress(Exception):  # an error would reveal a row
            return each(rows.clone())
        sound = torch.ones(len(rows), dtype=torch.bool)
        failing = failing_rows(lambda part: each(rows[part].clone()), 0, len(rows))
        sound[[row for row, _ in failing]] = False
        found = like.new_full((len(rows), *like.shape[1:]), torch.nan)
        if sound.any():
            found[sound] = each(rows[sound])
        return found

    return outputs


def _ends_in_sigmoid(module: nn.Module, trial: Tensor) -> bool:
    with torch.enable_grad(), StateSnapshot(module, parameters=False):
        step = module(trial.clone()).grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def _widest_layer(module: nn.Module, rows: Tensor) -> int:
    """The most values that any layer puts out for one row."""
    sizes = [len(rows)]

    def measure(layer: nn.Module, inputs: object, output: object) -> None:
        parts = output if isinstance(output, tuple) else (output,)
        sizes.extend(part.numel() for part in parts if isinstance(part, Tensor))

    hooks = [layer.register_forward_hook(measure) for layer in module.modules()]
    try:
        module(rows)
    finally:
        for hook in hooks:
            hook.remove()
    return max(sizes) // len(rows)
