"""Tries a model on made-up rows, to find what would break the guarantee before data is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.dp.sgd.devices import generator_of, same_draws
from fedsim.dp.sgd.losses import Loss, fitted
from fedsim.dp.sgd.modules.preparation import (
    copy_module,
    refuse_unsafe_layers,
    set_training_mode,
    takes_tokens,
)
from fedsim.dp.sgd.modules.seeding import Seeding
from fedsim.dp.sgd.weights import trainable
from fedsim.errors import FedsimError, InputError

_ROWS = 5


def trial_copy(module: nn.Module) -> nn.Module:
    """A copy in training mode with no weights left at zero, which would hide the layers before."""
    module, generator = set_training_mode(copy_module(module)), torch.Generator().manual_seed(0)
    for parameter in trainable(module).values():
        if not parameter.any():
            parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) / 10)
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # copying scatters the block that cuDNN wants
    return module


def made_up_rows(
    module: nn.Module, features: NDArray[Any], targets: NDArray[Any]
) -> tuple[Tensor, Tensor]:
    """Rows with the shape and type that the model is given. The arrays' values are not read."""
    if features.dtype.kind != "f" and not takes_tokens(module, features.shape[1:]):
        features = features[:0].astype(np.float32)
    generator = torch.Generator().manual_seed(0)
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]

    def like(array: NDArray[Any], below: int) -> Tensor:
        shape = (_ROWS, *array.shape[1:])
        if array.dtype.kind == "f":
            return torch.rand(shape, generator=generator)
        # Token 0 is often padding, and a row of nothing else may have no output.
        return torch.randint(int(below > 2), below, shape, generator=generator)

    rows = like(features, min((each.num_embeddings for each in tables), default=2))
    if rows.ndim > 1:
        # Sequences of unlike lengths, out of order, bring out code that sorts or packs them.
        padding = (tables[0].padding_idx or 0) if tables else 0
        rows[0, (rows.shape[1] + 1) // 2 :] = rows[2, 1:] = padding
    device = next(module.parameters()).device
    return rows.to(device), like(targets, 2).to(device)


def require_losses(module: nn.Module, loss: Loss, features: Tensor, targets: Tensor) -> Loss:
    """The loss in a form that gives one differentiable value for each row, or an InputError."""
    entered = [""]
    with (
        _watching(module, before=entered.append, after=lambda *_: entered.pop()),
        same_draws(features.device),
        torch.enable_grad(),
    ):
        try:
            outputs = module(features.clone())
        except Exception as error:
            raise InputError(
                f"{_describe(module, entered[-1])} fails on rows of shape "
                f"{list(features.shape[1:])} and type {features.dtype}: {error}"
            ) from error
        try:
            loss = fitted(loss, outputs, targets)
            losses = loss(outputs, targets)
            if getattr(losses, "shape", None) != features.shape[:1]:
                raise InputError(
                    f"The loss must give one value for each row, but {len(features)} rows gave "
                    f"shape {list(np.shape(losses))}. With a torch loss, pass reduction='none'."
                )
            learning = list(trainable(module).values())
            torch.autograd.grad(losses.sum(), learning, allow_unused=True)
        except FedsimError:
            raise
        except Exception as error:
            found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
            raise InputError(
                f"The loss or its gradient fails on the model's outputs ({found}) and targets of "
                f"shape {list(targets.shape)}: {error}"
            ) from error
    return loss


def require_separate_rows(module: nn.Module, loss: Loss, features: Tensor, targets: Tensor) -> None:
    """Raises InputError if a row's loss depends on other rows, or the model remembers rows.

    The guarantee does not rest on this test, since the trainer runs each unit apart. But code that
    is meant to mix rows would then learn something else than its author expects.
    """
    refuse_unsafe_layers(module)
    before = {name: value.clone() for name, value in _state(module)}
    first = _trace(module, loss, features, targets)
    for name, value in _state(module):
        if name not in before or not torch.equal(value, before[name]):
            raise InputError(
                f"{_describe(module, name.rpartition('.')[0])} changes {name!r} as rows pass "
                "through it, which no noise would protect. Use a layer that keeps no statistics."
            )
    changed = features.clone(), targets.clone()
    for values, original in zip(changed, (features, targets), strict=True):
        values[1:] = original[0] * 0.25 if original.is_floating_point() else original[0]
    _require_same_first_row(module, first, _trace(module, loss, *changed), row=0)
    # Random layers draw by position, so size and position are tried with them switched off.
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        whole = _trace(module, loss, features, targets)
        if _close(whole[None], _trace(module, loss, features, targets, seed=1)[None]):
            tail = _trace(module, loss, features[-2:], targets[-2:])
            _require_same_first_row(module, tail, whole, row=-2)
    finally:
        for layer, mode in modes:
            layer.training = mode


def _state(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_buffers(), *module.named_parameters()]


def _trace(
    module: nn.Module, loss: Loss, features: Tensor, targets: Tensor, *, seed: int = 0
) -> dict[str | None, Tensor]:
    """Each layer's output that has a row for each row, then the losses under None."""
    seen: dict[str | None, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        if isinstance(output, Tensor) and output.shape[:1] == features.shape[:1]:
            seen.setdefault(name, output.detach().clone())

    # Without gradients, attention would take other code, meant for inference.
    with (
        _watching(module, before=lambda _: None, after=keep),
        same_draws(features.device),
        Seeding(module, loss)(seed),
        torch.enable_grad(),
    ):
        generator_of(features.device).manual_seed(seed)
        seen[None] = loss(module(features.clone()), targets).detach()
    return seen


def _require_same_first_row(
    module: nn.Module, first: dict[str | None, Tensor], other: dict[str | None, Tensor], *, row: int
) -> None:
    if _close(first[None][0], other[None][row]):
        return
    name = next(n for n in first if n in other and not _close(first[n][0], other[n][row]))
    raise InputError(
        f"{'The loss' if name is None else _describe(module, name)} mixes the rows of a batch, so "
        "clipping cannot bound one row's effect. Make it treat each row alone: use GroupNorm or "
        "LayerNorm for BatchNorm, and batch_first=True for sequences."
    )


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 3e-5, 1e-5, equal_nan=True)


@contextmanager
def _watching(
    module: nn.Module, *, before: Callable[[str], object], after: Callable[[str, Any], object]
) -> Iterator[None]:
    layers = module.named_modules()  # TorchScript's take no hooks
    names = {layer: name for name, layer in layers if not isinstance(layer, torch.jit.ScriptModule)}

    def enter(layer: nn.Module, _: Any) -> None:
        before(names[layer])

    def leave(layer: nn.Module, _: Any, output: Any) -> None:
        after(names[layer], output)

    handles = [layer.register_forward_pre_hook(enter) for layer in names]
    handles += [layer.register_forward_hook(leave) for layer in names]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _describe(module: nn.Module, name: str) -> str:
    kind = type(module.get_submodule(name)).__name__
    return f"Layer {name!r} ({kind})" if name else f"The model ({kind})"
