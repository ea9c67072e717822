"""The batched layers that have no weights, and only pass gradients back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedsim.dp.sgd.gradients.batched_layers import BatchedLayer, Pass, laid_like, packed
from fedsim.dp.sgd.gradients.book_keeping import ONE
from fedsim.dp.sgd.gradients.tracing import Symbol

_aten = torch.ops.aten


class LayerNorm(BatchedLayer):
    """Standardises each run of `width` values, with no weights."""

    def __init__(self, width: int, epsilon: float) -> None:
        self._width, self._epsilon = [width], epsilon

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        rows = packed(inputs, torch.float32).view(-1, *self._width)
        outputs, *moments = torch.native_layer_norm(rows, self._width, None, None, self._epsilon)
        self.kept = rows, self._width, *moments
        return outputs.view(inputs.shape)

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        rows = packed(backprops, torch.float32).view(-1, *self._width)
        found: list[Tensor] = _aten.native_layer_norm_backward.default(
            rows, *self.kept, None, None, [True, False, False]
        )
        return found[0].view(backprops.shape)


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


class ZeroMargins(BatchedLayer):
    """The padding of a convolution that reads nothing else, on which oneDNN would crash."""

    def __init__(self, margins: Sequence[int]) -> None:
        self._margins = margins
        self._inner: Any = (..., *(slice(each, -each or None) for each in margins))

    def padded(self, shape: torch.Size) -> torch.Size:
        count = len(self._margins)
        sides = zip(shape[-count:], self._margins, strict=True)
        return torch.Size([*shape[:-count], *(side + 2 * margin for side, margin in sides)])

    def forward(self, inputs: Tensor, state: Pass) -> Tensor:
        outputs = inputs.new_zeros(self.padded(inputs.shape))
        outputs[self._inner] = inputs
        return outputs

    def backward(self, backprops: Tensor, state: Pass) -> Tensor:
        return backprops[self._inner]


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
        backprops = packed(backprops.permute(order), torch.float32)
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
        return laid_like(state.held(self.source, backprops), self.kept)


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


def _uniform_like(values: Tensor) -> list[Tensor]:
    return [torch.rand_like(values, dtype=torch.float32)]


def _as_images(values: Tensor, dtype: torch.dtype) -> Tensor:
    """[images, channels, height, width], with the channels last in memory."""
    images = values.flatten(0, -4).permute(0, 2, 3, 1)
    return packed(images, dtype).view(-1).view(images.shape).permute(0, 3, 1, 2)
