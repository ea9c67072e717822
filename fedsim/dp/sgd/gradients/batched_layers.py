"""Layers that run a traced call for many rows of many jobs at once, and their backward passes.

A symbol of shape [1, ...] is held as [jobs, rows, ...], and any other as [jobs, rows, its shape].
Images have their channels last in memory. Every layer treats each row alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedsim.dp.sgd.devices import generator_of, same_draws
from fedsim.dp.sgd.gradients.book_keeping import Term
from fedsim.dp.sgd.gradients.tracing import Call, Symbol
from fedsim.dp.sgd.weights import WeightLayout


@dataclass(slots=True)
class Pass:
    """One microbatch's way through the layers and back.

    Terms are for each of the `units` of a job or, with None, only for the job's total.
    """

    shares: Tensor  # [jobs, rows]
    units: int | None
    values: dict[Symbol, Tensor]
    seeds: Sequence[int]
    gradients: dict[Symbol, Tensor] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    owned: set[Symbol] = field(default_factory=set)  # those whose gradient nothing else holds

    @property
    def rows(self) -> torch.Size:
        return self.shares.shape

    def drawing(self, function: Callable[..., list[Tensor]], *flat: Tensor) -> list[Tensor]:
        """A random function of the rows. A row that has a seed of its own draws from that alone."""
        if not self.seeds:
            return function(*flat)
        self.seeds, found = [seed + 1 for seed in self.seeds], []
        with same_draws(device := self.shares.device):
            for seed, *row in zip(self.seeds, *(each.split(1) for each in flat), strict=True):
                generator_of(device).manual_seed(seed)
                found.append(function(*row))
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def send(self, symbol: Symbol, gradient: Tensor, *, is_fresh: bool = False) -> None:
        """Adds to the gradient at a symbol. One that `is_fresh` may be overwritten."""
        if (known := self.gradients.get(symbol)) is not None:
            in_place = is_fresh and gradient.dtype == known.dtype
            gradient, is_fresh = gradient.add_(known) if in_place else gradient + known, True
        self.gradients[symbol] = gradient
        if is_fresh:
            self.owned.add(symbol)

    def held(self, symbol: Symbol, values: Tensor) -> Tensor:
        """Any tensor of the symbol's values, in order, in the shape in which they are held."""
        return values.reshape(*self.rows, *symbol.shape[symbol.shape[:1] == (1,) :])

    def flat(self, symbol: Symbol, values: Tensor) -> Tensor:
        """As [jobs * rows, the symbol's shape], in the type that was traced."""
        return values.reshape(self.rows.numel(), *symbol.shape).to(symbol.dtype)

    def leaf(self, symbol: Symbol) -> Tensor:
        """The symbol's values, flat, for autograd to start from."""
        return self.flat(symbol, self.values[symbol]).detach().requires_grad_(symbol.learns)

    def send_by_autograd(
        self, ends: list[Tensor], backprops: list[Tensor] | None, leaves: dict[Symbol, Tensor]
    ) -> None:
        if ends and (learning := [each for each in leaves if each.learns]):
            starts = [leaves[each] for each in learning]
            found = torch.autograd.grad(ends, starts, backprops, allow_unused=True)
            for symbol, gradient in zip(learning, found, strict=True):
                if gradient is not None:
                    gradient = laid_like(gradient.to_dense(), leaves[symbol])
                    self.send(symbol, self.held(symbol, gradient))


class BatchedLayer:
    """From one symbol to another, unless `run` and `run_back` are replaced.

    What `forward` has `kept` for the backward pass stays until the next microbatch replaces it. So
    memory is handed on layer by layer, and is not given back to the system to be faulted in again.
    """

    sources: Sequence[Symbol]
    results: Sequence[Symbol]
    parameters: Sequence[Tensor] = ()  # those that it trains
    kept: Any = None
    is_fresh = False  # whether its output is a new tensor, of which it has no further need
    is_fresh_back = False  # the same, of the gradient at its input
    in_place = False  # whether it may overwrite its first input, which nothing else needs
    is_coarse = False  # whether it may work in bfloat16
    is_shared = False  # whether another layer trains one of its parameters too
    stacks = True  # whether it takes several jobs at once

    def between(self, source: Symbol, result: Symbol) -> "BatchedLayer":
        self.source, self.result, self.sources, self.results = source, result, [source], [result]
        return self

    def floats_a_row(self, *, clipped: bool) -> int:
        return sum(each.shape.numel() for each in self.results)

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        """Takes views of the stacked weights and sums."""

    def run(self, state: Pass) -> None:
        state.values[self.result] = self.forward(state.values[self.source], state)

    def run_back(self, state: Pass) -> None:
        if (backprops := state.gradients.pop(self.result, None)) is not None:
            found = self.backward(backprops, state)
            if found is not None and self.source.learns:
                state.send(self.source, found, is_fresh=self.is_fresh_back)

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        raise NotImplementedError

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        """Adds the terms of its parameters, and gives the gradient at its input if that learns."""
        raise NotImplementedError


class Vmapped(BatchedLayer):
    """Any run of calls. `torch.func.vmap` keeps the rows apart, and autograd differentiates."""

    def __init__(self, calls: Sequence[Call], *, wanted: set[Symbol]) -> None:
        made = [each for call in calls for each in call.results]
        taken = dict.fromkeys(each for call in calls for each in call.sources)
        self.sources = [each for each in taken if each not in made]
        self.results = [each for each in made if each in wanted]
        self._draws = any(call.is_random for call in calls)
        self._each_row = torch.func.vmap(self._of_row, randomness="different")
        self._calls, self._floats = calls, sum(each.shape.numel() for each in made)

    def floats_a_row(self, *, clipped: bool) -> int:
        return self._floats

    def run(self, state: Pass) -> None:
        inputs = {each: state.leaf(each) for each in self.sources}
        with torch.enable_grad():
            rows = state.shares.flatten(), *inputs.values()
            outputs = state.drawing(self._each_row, *rows) if self._draws else self._each_row(*rows)
        self.kept = inputs, dict(zip(self.results, outputs, strict=True))
        for symbol, output in self.kept[1].items():
            state.values[symbol] = state.held(symbol, output.detach())

    def _of_row(self, _: Tensor, *inputs: Tensor) -> list[Tensor]:
        known = dict(zip(self.sources, inputs, strict=True))
        for call in self._calls:
            call.run(known)
        return [known[each] for each in self.results]

    def run_back(self, state: Pass) -> None:
        inputs, outputs = self.kept
        reached = [each for each in self.results if each in state.gradients]
        backprops = [state.flat(each, state.gradients.pop(each)) for each in reached]
        state.send_by_autograd([outputs[each] for each in reached], backprops, inputs)


def laid_like(values: Tensor, like: Tensor | None) -> Tensor:
    """Tensors that lie differently in memory are slow to combine."""
    if like is None or like.is_contiguous():
        return values
    laid = torch.empty_like(like, dtype=values.dtype)
    return values if values.stride() == laid.stride() else laid.copy_(values)


def packed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values.contiguous()
    return values.to(dtype, memory_format=torch.contiguous_format)
