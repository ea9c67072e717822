"""Layers that run a traced call for many rows of many jobs at once, and their backward passes.

A symbol of shape [1, ...] is held as [jobs, rows, ...], and any other as [jobs, rows, its shape].
Images have their channels last in memory. Every layer treats each row alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.dp.sgd.devices import generator_of, same_draws
from fedsim.dp.sgd.gradients.book_keeping import (
    ONE,
    Convolved,
    Explicit,
    InParts,
    Lookups,
    OuterProducts,
    Term,
    factors_pay,
    row_sums,
)
from fedsim.dp.sgd.gradients.products import Window, product
from fedsim.dp.sgd.gradients.tracing import Call, Symbol
from fedsim.dp.sgd.weights import WeightLayout

_aten = torch.ops.aten
# With fewer, a dense layer takes longer to round its weights than bfloat16 saves.
_LEAST_ROWS_TO_ROUND, _LEAST_WEIGHTS_TO_ROUND = 64, 1 << 14
_FEW_PLACES, _LITTLE_WORK = 32, 1 << 17
_WORK_A_SHIFT = 256  # in products: what it takes to turn a pair of pixels into a pair of patches
_FLOATS_AT_ONCE = 1 << 20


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
                    gradient = _laid_like(gradient.to_dense(), leaves[symbol])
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


class _Weighted(BatchedLayer):
    """Its weight and bias are each a trainable parameter or a constant."""

    is_fresh = is_fresh_back = True

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias
        self.parameters = [
            each for each in (weight, bias) if each is not None and each.requires_grad
        ]

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        self._weights, self._biases = layout.values(weights, self._weight), None
        if self._bias is not None:
            self._biases = layout.values(weights, self._bias).reshape(len(weights), 1, -1)
        self._weight_sums = layout.target(sums, self._weight)
        self._bias_sums = layout.target(sums, self._bias)

    def _add_bias_term(self, backprops: Tensor, state: Pass) -> None:
        if self._bias_sums is not None:
            state.terms.append(row_sums(backprops, state.units, self._bias_sums))


class Repeated(_Weighted):
    """A constant, or a parameter that no layer here knows, given to each row as its own."""

    is_fresh = False

    def __init__(self, tensor: Tensor, result: Symbol) -> None:
        super().__init__(tensor)
        self.source = self.result = result
        self.sources, self.results = [], [result]

    def run(self, state: Pass) -> None:
        each = self._weights.clone().unsqueeze(1).expand(*state.rows, *self._weight.shape)
        state.values[self.result] = state.held(self.result, each)

    def backward(self, backprops: Tensor, state: Pass) -> None:
        assert self._weight_sums is not None
        state.terms.append(row_sums(backprops, state.units, self._weight_sums))


class Dense(_Weighted):
    """A weight is [outputs, inputs] or, if it is `flipped`, the other way round."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, flipped: bool, coarse: bool) -> None:
        super().__init__(weight, bias)
        self._flipped = flipped
        self.is_coarse = coarse and weight.numel() >= _LEAST_WEIGHTS_TO_ROUND

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        super().bind(layout, weights, sums)
        # In a small step, views cost as much as arithmetic.
        self._forth, self._back = self._weights.mT, self._weights
        if self._flipped:
            self._forth, self._back = self._back, self._forth
        self._is_flat = self.source.shape == (1, self._forth.shape[1])

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        weights, back, biases = self._forth, self._back, self._biases
        if not self._is_flat:
            inputs = inputs.reshape(len(inputs), -1, weights.shape[1])
        if self.is_coarse and inputs.shape[1] >= _LEAST_ROWS_TO_ROUND:
            weights, biases = weights.bfloat16(), None if biases is None else biases.bfloat16()
            back = weights.mT
        inputs = _packed(inputs, weights.dtype)
        self.kept = None if self._weight_sums is None else inputs, back
        outputs = product(inputs, weights, biases)
        return outputs if self._is_flat else state.held(self.result, outputs)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        inputs, weights = self.kept[:2]
        if not self._is_flat:
            backprops = backprops.reshape(len(backprops), -1, weights.shape[1])
        backprops = _packed(backprops, weights.dtype)
        is_joint = not (inputs is None or self.is_shared or self._flipped)
        if self._weight_sums is not None:
            self.kept = inputs, weights, backprops
            left, right = (backprops, inputs) if self._flipped else (inputs, backprops)
            bias_sums = self._bias_sums if is_joint else None
            state.terms.append(
                OuterProducts(left, right, state.units, self._weight_sums, bias_sums)
            )
        if not is_joint:
            self._add_bias_term(backprops, state)
        if not self.source.learns:
            return None
        found = product(backprops, weights)
        return found if self._is_flat else state.held(self.source, found)


class Convolution(_Weighted):
    """Of two dimensions, or of one, which is taken as an image one pixel high."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, window: Window, *, coarse: bool
    ) -> None:
        super().__init__(weight, bias)
        self._window, self.is_coarse = window, coarse

    def floats_a_row(self, *, clipped: bool) -> int:
        outputs = self.result.shape.numel()
        patches = outputs // len(self._weight) * self._weight[0].numel()
        return outputs + bool(clipped and self.parameters) * min(patches, self._weight.numel())

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        dtype = torch.bfloat16 if self.is_coarse else torch.float32
        images = _packed(self._images(self.source, inputs), dtype)
        kernels = _packed(self._kernels(self._weights), dtype)
        self.kept = images, kernels
        biases = None if self._biases is None else self._biases.to(dtype)
        outputs = self._window.convolve(images, kernels, biases)
        return state.held(self.result, outputs.movedim(4, 2))

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        images, kernels = self.kept
        backprops = _packed(self._images(self.result, backprops), images.dtype)
        self._add_bias_term(backprops, state)
        if self._weight_sums is not None:
            state.terms.append(
                term := self._term(images, backprops, state.units, self._weight_sums)
            )
            self.kept = images, kernels, term
        if not self.source.learns:
            return None
        found = self._window.image_gradients(backprops, images, kernels)
        return state.held(self.source, found.movedim(4, 2))

    def _term(self, images: Tensor, backprops: Tensor, units: int | None, sums: Tensor) -> Term:
        """In the form that takes least time."""
        sets, window = len(images) * (units or 1), self._window
        if window.groups > 1:
            return self._written_out(images, backprops, sets, sums, by_patches=False)
        outputs, width = sums[0].flatten(1).shape
        places, size = backprops.numel() // (sets * outputs), outputs * width
        # oneDNN is slow to write out many gradients that each take little work.
        is_light = places <= _FEW_PLACES or places * size <= _LITTLE_WORK or window.size == (1, 1)
        is_light &= sets > 1
        by_patch, by_pixel = width + outputs, images.shape[4] + outputs + _WORK_A_SHIFT
        if not self.is_shared:
            if units and by_pixel < by_patch and window.stride == window.dilation == (1, 1):
                pixels = images.shape[1:4].numel() // units
                if factors_pay(max(places, pixels), size, work_a_pair=by_pixel):
                    return Convolved(images, backprops, units, self._kernels(sums), window)
            elif factors_pay(places, size, work_a_pair=by_patch) if units else is_light:
                by_place = backprops.flatten(1, 3)
                return OuterProducts(
                    window.patches(images), by_place, units, self._kernels(sums), None
                )
        return self._written_out(images, backprops, sets, sums, by_patches=is_light)

    def _written_out(
        self, images: Tensor, backprops: Tensor, sets: int, sums: Tensor, *, by_patches: bool
    ) -> Term:
        """The gradient of each of the `sets` of images, made a few at a time."""
        jobs, size, window = len(images), sums[0].numel(), self._window
        patches = by_patches * backprops.shape[:4].numel() * sums[0, 0].numel()
        floats = backprops.numel() + images.numel() + patches + sets * size
        # In bfloat16, a shorter last part would make a unit's rounding depend on who is before it.
        alike = self.is_coarse and not by_patches
        count = sets if jobs > 1 else _sets_at_once(sets, floats, alike=alike)
        sides = [each.view(sets, -1, *each.shape[2:]) for each in (backprops, images)]
        write = window.gradients_by_patches if by_patches else window.kernel_gradients
        found = []
        for first in range(0, sets, count):
            start = min(first, sets - count) if alike else first
            found.append(write(*(each[start : start + count] for each in sides))[first - start :])
        if self.is_shared:  # in the order in which the others give it
            found = [each.movedim(4, 2) for each in found]
        else:
            sums = self._kernels(sums)
        parts = [Explicit(each.reshape(jobs, -1, size), sums) for each in found]
        return parts[0] if len(parts) == 1 else InParts(parts, sums)

    @staticmethod
    def _images(symbol: Symbol, values: Tensor) -> Tensor:
        _, channels, *sides = symbol.shape
        return values.reshape(len(values), -1, channels, *(1, *sides)[-2:]).movedim(2, 4)

    @staticmethod
    def _kernels(weights: Tensor) -> Tensor:
        return (weights if weights.ndim == 5 else weights.unsqueeze(3)).movedim(2, 4)


class Embedding(_Weighted):
    """An embedding, for one job. A token outside it is taken for the nearest."""

    stacks = False

    def __init__(self, weight: Tensor, padding: int | None) -> None:
        super().__init__(weight)
        self._padding = padding

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        self.kept = inputs.clamp(0, len(self._weight) - 1).long().reshape(1, -1)
        return state.held(self.result, functional.embedding(self.kept, self._weights[0]))

    def backward(self, backprops: Tensor, state: Pass) -> None:
        assert self._weight_sums is not None
        backprops = _packed(backprops.reshape(*self.kept.shape, -1), torch.float32)
        if self._padding is not None:
            backprops = backprops * (self.kept != self._padding % len(self._weight)).unsqueeze(2)
        state.terms.append(Lookups(self.kept, backprops, state.units or 1, self._weight_sums))


class Affine(_Weighted):
    """A normalisation layer's weight and bias: `by_channel`, or else along the last axes."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, by_channel: bool) -> None:
        super().__init__(weight, bias)
        self._by_channel = by_channel

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        super().bind(layout, weights, sums)
        self._weights = self._weights.reshape(len(weights), 1, -1)
        # Counted from the end, since a symbol's first axis may not be held.
        self._axis = 1 - len(self.source.shape) if self._by_channel else -1

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        inputs = inputs.movedim(self._axis, -1)
        flat = inputs.reshape(len(inputs), -1, self._weights.shape[2])
        self.kept = inputs.shape, None if self._weight_sums is None else flat
        if self._biases is None:
            return self._restored(flat * self._weights)
        return self._restored(torch.addcmul(self._biases, flat, self._weights))

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        flat = backprops.movedim(self._axis, -1).reshape(len(backprops), -1, self._weights.shape[2])
        self._add_bias_term(flat, state)
        if self._weight_sums is not None:
            state.terms.append(row_sums(flat * self.kept[1], state.units, self._weight_sums))
        return self._restored(flat * self._weights) if self.source.learns else None

    def _restored(self, flat: Tensor) -> Tensor:
        return flat.view(self.kept[0]).movedim(-1, self._axis)


class LayerNorm(BatchedLayer):
    """Standardises each run of `width` values, with no weights."""

    def __init__(self, width: int, epsilon: float) -> None:
        self._width, self._epsilon = [width], epsilon

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        rows = _packed(inputs, torch.float32).view(-1, *self._width)
        outputs, *moments = torch.native_layer_norm(rows, self._width, None, None, self._epsilon)
        self.kept = rows, self._width, *moments
        return outputs.view(inputs.shape)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        rows = _packed(backprops, torch.float32).view(-1, *self._width)
        found: list[Tensor] = _aten.native_layer_norm_backward.default(
            rows, *self.kept, None, None, [True, False, False]
        )
        return found[0].view(backprops.shape)


class GroupNorm(_Weighted):
    """Of images. Its backward pass follows from the same two sums as its weights' gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, groups: int, epsilon: float) -> None:
        super().__init__(weight, bias)
        self._groups, self._epsilon = groups, epsilon

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        # Torch's kernel for channels-last images loses the variance beside a large mean.
        pixels = self._pixels(inputs)
        means = self._group_means(pixels.sum(2, keepdim=True))
        centred = pixels.sub_(means) if self.in_place else pixels - means
        squares = centred * centred
        gains = self._group_means(squares.sum(2, keepdim=True)).add_(self._epsilon).rsqrt_()
        self.kept = centred, gains, (scales := gains * self._weights[:, None, None])
        if self._biases is None:
            return state.held(self.result, torch.mul(centred, scales, out=squares).mT)
        outputs = torch.addcmul(self._biases[:, None], centred, scales, out=squares)
        return state.held(self.result, outputs.mT)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        (centred, gains, scales), backprops = self.kept, self._pixels(backprops)
        found = backprops * centred
        of_bias, of_weight = backprops.sum(2, keepdim=True), found.sum(2, keepdim=True).mul_(gains)
        self._add_bias_term(of_bias, state)
        if self._weight_sums is not None:
            state.terms.append(row_sums(of_weight, state.units, self._weight_sums))
        if not self.source.learns:
            return None
        shift, slope = self._group_means(of_bias * scales), self._group_means(of_weight * scales)
        torch.addcmul(shift.neg_(), centred, slope.mul_(gains), value=-1, out=found)
        return state.held(self.source, found.addcmul_(backprops, scales).mT)

    def _group_means(self, sums: Tensor) -> Tensor:
        """From each channel's sum over the places, its group's mean."""
        groups = sums.view(-1, self.source.shape[1] // self._groups)
        means = groups.sum(1, keepdim=True) / (self.source.shape[1:].numel() // self._groups)
        return means.expand_as(groups).contiguous().view(sums.shape)

    def _pixels(self, values: Tensor) -> Tensor:
        """[jobs, images, places, channels]"""
        shape = self.source.shape
        return _packed(
            values.reshape(len(values), -1, shape[1], shape[2:].numel()).mT, torch.float32
        )


class MaxPool(BatchedLayer):
    is_fresh = is_fresh_back = True

    def __init__(self, *options: Any) -> None:
        self._options, (size, stride, _, dilation, _) = options, options
        self._is_apart = size == stride and dilation == (1, 1)  # so no pixel is chosen twice

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        images = _as_images(inputs, inputs.dtype)
        outputs, places = _aten.max_pool2d_with_indices.default(images, *self._options)
        self.kept = images, *self._options, places
        return state.held(self.result, outputs)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        backprops = _as_images(backprops, self.kept[0].dtype)
        if self._is_apart and not torch.are_deterministic_algorithms_enabled():
            found = _aten.max_unpool2d.default(backprops, self.kept[-1], self.source.shape[2:])
        else:
            found = _aten.max_pool2d_with_indices_backward.default(backprops, *self.kept)
        return state.held(self.source, found)


class Subsample(BatchedLayer):
    """The pixels that a strided convolution of size one reads. oneDNN is slow to skip the rest."""

    is_fresh_back = True

    def __init__(self, stride: Sequence[int]) -> None:
        self._taken: Any = (..., *(slice(None, None, each) for each in stride))

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        self.kept = inputs
        return inputs[self._taken]

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        found = torch.zeros_like(self.kept, dtype=backprops.dtype)
        found[self._taken] = backprops
        return found


class Average(BatchedLayer):
    """Over some `axes`, counted from the end."""

    is_fresh = True

    def __init__(self, axes: Sequence[int]) -> None:
        self._axes = tuple(axes)

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        means = inputs.mean(self._axes, keepdim=True, dtype=torch.float32)
        self.kept = inputs.shape, means.shape
        return state.held(self.result, means)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        whole, reduced = self.kept
        each: Tensor = backprops.reshape(reduced) * (reduced.numel() / whole.numel())
        return each.expand(whole)


class Elementwise(BatchedLayer):
    """A `function` of each value, whose `derivative` takes the backprops and the inputs."""

    def __init__(self, function: Callable[..., Tensor], derivative: Callable[..., Tensor]) -> None:
        self._function, self._derivative = function, derivative

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        # In the order of their memory, without which torch takes slower kernels.
        order = sorted(range(inputs.ndim), key=inputs.stride, reverse=True)
        back = [order.index(axis) for axis in range(inputs.ndim)]
        values = inputs.permute(order).float()
        self.kept = order, back, values
        return self._function(values).permute(back)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        order, back, values = self.kept
        backprops = _packed(backprops.permute(order), torch.float32)
        return self._derivative(backprops, values).permute(back)


class Relu(BatchedLayer):
    is_fresh_back = True
    _derivative = staticmethod(_aten.threshold_backward.grad_input)

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        self.kept = outputs = inputs.relu_() if self.in_place else inputs.relu()
        return outputs

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        into = backprops if self.result in state.owned else torch.empty_like(self.kept)
        found: Tensor = self._derivative(backprops, self.kept, 0, grad_input=into)
        return found


class Tanh(BatchedLayer):
    _derivative = staticmethod(_aten.tanh_backward.default)

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        # On a CPU the sigmoid is three times as fast as tanh itself.
        inputs = inputs.float() if inputs.dtype == torch.bfloat16 else inputs
        self.kept = outputs = (inputs + inputs).sigmoid_()
        return outputs.add_(outputs).sub_(ONE)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        found: Tensor = self._derivative(backprops, self.kept)
        return found


class Dropout(BatchedLayer):
    is_fresh = True

    def __init__(self, chance: float) -> None:
        self._chance = chance

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        (draws,) = state.drawing(_uniform_like, inputs.flatten(0, 1))
        self.kept = mask = draws.ge_(self._chance).div_(1 - self._chance).view(inputs.shape)
        return inputs * mask

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        return backprops.mul(self.kept)


class Reshape(BatchedLayer):
    def floats_a_row(self, *, clipped: bool) -> int:
        return 0

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        self.kept = None if inputs.is_contiguous() else inputs
        return state.held(self.result, inputs)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        return _laid_like(state.held(self.source, backprops), self.kept)


class Sum(BatchedLayer):
    """Of two symbols of one shape, as in a skip connection."""

    is_fresh = True

    def __init__(self, sources: Sequence[Symbol], result: Symbol) -> None:
        self.sources, self.results, self.result = sources, [result], result

    def run(self, state: Pass) -> None:
        first, second = (state.values[each] for each in self.sources)
        in_place = self.in_place and first.dtype == second.dtype
        state.values[self.result] = first.add_(second) if in_place else first + second

    def run_back(self, state: Pass) -> None:
        if (backprops := state.gradients.pop(self.result, None)) is not None:
            for source in self.sources:
                if source.learns:
                    state.send(source, backprops)


def _sets_at_once(sets: int, floats: int, *, alike: bool) -> int:
    """As many as stay in the cache, and odd, or a channel's pixels would share few of its slots.

    If all the parts are to be `alike`, the last repeats some sets, so the count keeps those few.
    """
    if (parts := math.ceil(floats / _FLOATS_AT_ONCE)) == 1:
        return sets
    most = math.ceil(sets / parts) | 1
    return min(range(most, most // 2, -2), key=lambda count: -sets % count) if alike else most


def _laid_like(values: Tensor, like: Tensor | None) -> Tensor:
    """Tensors that lie differently in memory are slow to combine."""
    if like is None or like.is_contiguous():
        return values
    laid = torch.empty_like(like, dtype=values.dtype)
    return values if values.stride() == laid.stride() else laid.copy_(values)


def _uniform_like(values: Tensor) -> list[Tensor]:
    return [torch.rand_like(values, dtype=torch.float32)]


def _packed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype:
        return values.contiguous()
    return values.to(dtype, memory_format=torch.contiguous_format)


def _as_images(values: Tensor, dtype: torch.dtype) -> Tensor:
    """[images, channels, height, width], with the channels last in memory."""
    images = values.flatten(0, -4).permute(0, 2, 3, 1)
    return _packed(images, dtype).view(-1).view(images.shape).permute(0, 3, 1, 2)
