"""Calls a user's code on one row, or one site, at a time, so that it has nothing to mix.

Under `torch.func.vmap` that costs little more than one call on the batch. Code that `vmap` cannot
follow is called in a loop.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map, tree_map_only

from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.losses import Loss, is_built_in
from fedsim.errors import InputError


@contextmanager
def under_vmap(*owners: object) -> Iterator[None]:
    """For a block that vectorises the code of `owners`, which keep nothing of it."""
    # Fused attention has no batching rule, and torch warns of each kernel that lacks one.
    with (
        StateSnapshot(*owners, parameters=False),
        sdpa_kernel(SDPBackend.MATH),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def map_rows(function: Callable[..., Tensor], *columns: Any, owner: object, loop: bool) -> Tensor:
    """Stacks `function` of each row of the columns. `owner` holds the user's code that it calls."""
    if not loop:
        with under_vmap(owner):
            stacked: Tensor = torch.func.vmap(function, randomness="different")(*columns)
        return stacked
    results, memory = [], StateSnapshot(owner)
    for index, last in enumerate(columns[-1]):
        others = tree_map_only(Tensor, partial(_row, index=index), columns[:-1])
        with memory:
            results.append(function(*others, last.clone()))
    return torch.stack(results)


@dataclass(frozen=True)
class RowLoss:
    """A user's loss, given each row as a batch of its own.

    For a loss that cannot take a batch of one, as after `squeeze()`, the row is `doubled`.
    """

    loss: Loss
    loop: bool
    doubled: bool

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        if len(targets) == 1:
            with StateSnapshot(self.loss):
                return self._of_one(outputs, targets[0])[None]
        if not isinstance(outputs, Tensor) or len(outputs) != len(targets):
            # Only one person's rows, or rows that are not clipped, come in such a form.
            return self.loss(outputs, targets)
        return self.of_batches(outputs.unsqueeze(1), targets)

    def of_batches(self, outputs: Any, targets: Tensor) -> Tensor:
        """`outputs` are stacked from the model's outputs on batches of one row."""
        return map_rows(self._of_one, outputs, targets, owner=self.loss, loop=self.loop)

    def _of_one(self, outputs: Any, target: Tensor) -> Tensor:
        batch = outputs, target[None]
        if self.doubled:
            batch = tree_map_only(Tensor, _twice, batch)
        return self.loss(*batch).reshape(1 + self.doubled)[0]


def row_by_row(loss: Loss, module: nn.Module, features: Tensor, targets: Tensor) -> Loss:
    """The fastest `RowLoss` that agrees with `loss` on these made-up rows."""
    if is_built_in(loss):
        return loss
    working, failure = [], None
    with same_draws(features.device), torch.enable_grad():
        expected = loss(module(features.clone()), targets)
    for loop, doubled in ((False, False), (False, True), (True, False), (True, True)):
        way = RowLoss(loss, loop, doubled)
        try:
            with same_draws(features.device), torch.enable_grad():
                outputs = [module(row[None].clone()) for row in features]
                found = way.of_batches(tree_map(_stack, *outputs), targets)
                learning = [each for each in module.parameters() if each.requires_grad]
                torch.autograd.grad(found.sum(), learning, allow_unused=True)
        except Exception as error:  # a user's code may fail in any way
            failure = error
            continue
        if torch.allclose(found, expected, 1e-4, 1e-5, equal_nan=True):
            return way
        working.append(way)  # dropout, for one, keeps them from agreeing
    if not working:
        raise InputError(f"The loss is applied to each row apart, but fails on one row: {failure}")
    return working[0]


def _row(rows: Tensor, *, index: int) -> Tensor:
    return rows[index].clone()


def _stack(*parts: Any) -> Any:
    return torch.stack(parts) if isinstance(parts[0], Tensor) else parts[0]


def _twice(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows])


class _TakingOneRow(nn.Module):
    def __init__(self, inner: nn.Module, *, doubled: bool) -> None:
        super().__init__()
        self.inner, self._doubled = inner, doubled

    def forward(self, rows: Tensor) -> Any:
        if len(rows) > 1:
            return self.inner(rows)
        if not self._doubled:
            return self.inner(rows).unsqueeze(0)
        return tree_map_only(Tensor, lambda each: each[:1], self.inner(_twice(rows)))


def taking_one_row(module: nn.Module, features: Tensor) -> nn.Module:
    """The module, made to take a lone row if it cannot, as after `squeeze()`."""
    doubled = True
    with suppress(Exception), StateSnapshot(module, parameters=False), torch.enable_grad():
        with same_draws(features.device):
            one = module(features[:1].clone())
        with same_draws(features.device):
            two = module(features[:2].clone())
        if not isinstance(two, Tensor) or one.ndim == two.ndim:
            return module
        doubled = one.shape != two.shape[1:] or not torch.allclose(one, two[0], 1e-4, 1e-5)
    return _TakingOneRow(module, doubled=doubled)


def site_by_site(correction: Any, *, forgetful: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """A correction that is shown one site at a time and, if `forgetful`, can keep nothing."""

    def terms(weights: Tensor, start: Tensor) -> Tensor:
        found, memory = torch.empty_like(weights), StateSnapshot(correction if forgetful else None)
        for site in range(len(weights)):
            own = slice(site, site + 1)
            begun = start if start.ndim == 1 else start[own]
            with memory:
                found[own] = correction(weights[own].clone(), begun.clone())
        return found

    return terms


_LARGE = 1 << 16
_PLAIN = frozenset({type(None), bool, int, float, str})


class StateSnapshot:
    """The state of some code as it is now, which `restore` or leaving the block puts back.

    That is its attributes, buffers and closures, and the containers, arrays and tensors in them.
    Global variables and files are beyond it. Without `parameters`, their values are not copied:
    under `vmap` no row can be written to them. The values in `leaving` are the caller's to reset.
    """

    def __init__(
        self, *owners: object, parameters: bool = True, leaving: Iterable[object] = ()
    ) -> None:
        self._parameters = parameters
        self._seen: dict[int, object] = {id(each): each for each in leaving}
        self._containers: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], None]] = []
        for owner in owners:
            self._note(owner)

    def restore(self) -> None:
        for container, before in self._containers:
            if before or container:
                _refill(container, before)
        for undo in self._undo:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def _note(self, value: Any) -> None:
        if type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._parts(value):
            self._note(part)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, dict):
            self._containers.append((value, dict(value)))
            return value.values()
        if isinstance(value, list | deque | set):
            self._containers.append((value, list(value)))
            return value
        if isinstance(value, tuple):
            return value
        if isinstance(value, Tensor):
            wanted = self._parameters or not isinstance(value, nn.Parameter)
            if wanted and value.layout == torch.strided:
                self._undo.append(_kept(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, CellType):
            with suppress(ValueError):  # the variable is not yet set
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return (value.cell_contents,)
        elif isinstance(value, FunctionType):
            return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        elif isinstance(value, MethodType):
            return value.__func__, getattr(value.__self__, "__dict__", None)
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif not isinstance(value, type) and (
            callable(value) or is_dataclass(value) or isinstance(value, SimpleNamespace)
        ):
            return (getattr(value, "__dict__", None),)
        return ()


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _kept(tensor: Tensor) -> Callable[[], None]:
    """The call that puts it back. Large frozen weights are copied only if they are written to."""
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.numel() > _LARGE:
        with suppress(RuntimeError):  # memory that torch does not own
            return partial(_reset_lazily, tensor, torch._lazy_clone(tensor.detach()))
    return partial(_reset_tensor, tensor, tensor.detach().clone())


def _reset_lazily(tensor: Tensor, before: Tensor) -> None:
    address = torch._C._data_address  # type: ignore[attr-defined]
    if address(tensor) != address(before) or tensor.shape != before.shape:
        tensor.data = torch._lazy_clone(before)


def _reset_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.dtype != before.dtype or not torch.equal(tensor, before):
        tensor.data = before.clone()
