"""The batched layers that have weights, and give the terms of their gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.dp.sgd.gradients.batched_layers import BatchedLayer, Pass, packed
from fedsim.dp.sgd.gradients.book_keeping import (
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
from fedsim.dp.sgd.gradients.tracing import Symbol
from fedsim.dp.sgd.weights import WeightLayout

# With fewer, a dense layer takes longer to round its weights than bfloat16 saves.
_LEAST_ROWS_TO_ROUND, _LEAST_WEIGHTS_TO_ROUND = 64, 1 << 14
_FEW_PLACES, _LITTLE_WORK = 32, 1 << 17
_WORK_A_SHIFT = 256  # in products: what it takes to turn a pair of pixels into a pair of patches
_FLOATS_AT_ONCE = 1 << 20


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
        inputs = packed(inputs, weights.dtype)
        self.kept = None if self._weight_sums is None else inputs, back
        outputs = product(inputs, weights, biases)
        return outputs if self._is_flat else state.held(self.result, outputs)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        inputs, weights = self.kept[:2]
        if not self._is_flat:
            backprops = backprops.reshape(len(backprops), -1, weights.shape[1])
        backprops = packed(backprops, weights.dtype)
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
        images = packed(self._images(self.source, inputs), dtype)
        kernels = packed(self._kernels(self._weights), dtype)
        self.kept = images, kernels
        biases = None if self._biases is None else self._biases.to(dtype)
        outputs = self._window.convolve(images, kernels, biases)
        return state.held(self.result, outputs.movedim(4, 2))

    def backward(self, backprops: Tensor, state: Pass) -> Tensor | None:
        images, kernels = self.kept
        backprops = packed(self._images(self.result, backprops), images.dtype)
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
        backprops = packed(backprops.reshape(*self.kept.shape, -1), torch.float32)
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
        return packed(
            values.reshape(len(values), -1, shape[1], shape[2:].numel()).mT, torch.float32
        )


def _sets_at_once(sets: int, floats: int, *, alike: bool) -> int:
    """As many as stay in the cache, and odd, or a channel's pixels would share few of its slots.

    If all the parts are to be `alike`, the last repeats some sets, so the count keeps those few.
    """
    if (parts := math.ceil(floats / _FLOATS_AT_ONCE)) == 1:
        return sets
    most = math.ceil(sets / parts) | 1
    return min(range(most, most // 2, -2), key=lambda count: -sets % count) if alike else most
