"""Calls a user's code on one row, or one site, at a time, so that it has nothing to mix.

Under `torch.func.vmap` that costs little more than one call on the batch. Code that `vmap` cannot
follow is called in a loop.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map, tree_map_only

from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.losses import Loss, is_built_in
from fedsim.dp.sgd.modules.seeding import Seeding
from fedsim.dp.sgd.modules.snapshot import StateSnapshot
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


class Isolation:
    """For a block in which the code of `owners` keeps nothing, and draws by a seed of its own.

    The values in `leaving` are the caller's to reset.
    """

    def __init__(self, *owners: object, leaving: Iterable[object] = ()) -> None:
        self.owners, self.seeding = owners, Seeding(owners)
        self._memory = StateSnapshot(owners, leaving=leaving)

    @contextmanager
    def __call__(self, seed: int | None = None) -> Iterator[None]:
        with self._memory, self.seeding(seed):
            yield


def map_rows(
    function: Callable[..., Tensor],
    *columns: Any,
    owner: object,
    loop: bool,
    same_seed: int | None = None,
) -> Tensor:
    """Stacks `function` of each row of the columns. `owner` holds the user's code that it calls.

    Each row draws by itself from torch's state, which must be secret, or else by the `same_seed`.
    """
    if loop:
        results, alone = [], Isolation(owner)
        for index, last in enumerate(columns[-1]):
            others = tree_map_only(Tensor, partial(_row, index=index), columns[:-1])
            with alone(same_seed):
                results.append(function(*others, last.clone()))
        return torch.stack(results)
    draws = nullcontext() if same_seed is None else Seeding(owner)(same_seed)
    with under_vmap(owner), draws:
        randomness = "different" if same_seed is None else "same"
        stacked: Tensor = torch.func.vmap(function, randomness=randomness)(*columns)
    return stacked


def failing_rows(
    run: Callable[[slice], object], start: int, stop: int
) -> list[tuple[int, Exception]]:
    """The rows on which `run` raises an error, and their errors. They are found by halving."""
    try:
        run(slice(start, stop))
        return []
    except Exception as error:  # a user's code may fail in any way
        if stop - start == 1:
            return [(start, error.with_traceback(None))]
    middle = (start + stop) // 2
    return failing_rows(run, start, middle) + failing_rows(run, middle, stop)


@dataclass(frozen=True)
class RowLoss:
    """A user's loss, given each row as a batch of its own.

    For a loss that cannot take a batch of one, as after `squeeze()`, the row is `doubled`.
    """

    loss: Loss
    loop: bool
    doubled: bool

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        """For one unit's rows, or rows that are not clipped, which the caller isolates."""
        if len(targets) == 1:
            return self._of_one(outputs, targets[0])[None]
        if not isinstance(outputs, Tensor) or len(outputs) != len(targets):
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
        outputs = module(features.clone())
        states = (seeding := Seeding(loss)).other_states()
        expected = loss(outputs, targets)
    # Under `vmap`, all the rows would share one draw from any generator but torch's own.
    loops = (False, True) if states == seeding.other_states() else (True,)
    for loop, doubled in product(loops, (False, True)):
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
