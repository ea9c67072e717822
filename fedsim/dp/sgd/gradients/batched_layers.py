"""Layers that run many jobs at once, each with its own weights, and their backward passes.

Tensors are [jobs, rows, ...], and images have their channels last in memory. Every layer treats
each row alone.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.dp.sgd.gradients.book_keeping import ONE, Term, dense_terms, explicit_term
from fedsim.dp.sgd.weights import WeightLayout


class BatchedLayer:
    """`forward` keeps what the next `backward` and `terms` need."""

    parameters: tuple[Tensor, ...] = ()
    extra_floats = 0  # for each row, beyond the output

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        """Takes views of the stacked weights and sums."""

    def forward(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, backprops: Tensor) -> Tensor:
        raise NotImplementedError

    def terms(self, backprops: Tensor, *, units: int, clipped: bool) -> list[Term]:
        return []


class _Weighted(BatchedLayer):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self.parameters = (weight,) if bias is None else (weight, bias)

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        self._weights = layout.values(weights, self._weight)
        self._biases = (
            None if self._bias is None else layout.values(weights, self._bias).unsqueeze(1)
        )
        self._weight_sums = layout.target(sums, self._weight)
        self._bias_sums = layout.target(sums, self._bias)


class Dense(_Weighted):
    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        super().bind(layout, weights, sums)
        self._transposed = self._weights.mT  # in a small step, views cost as much as arithmetic

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        if self._biases is None:
            return torch.bmm(inputs, self._transposed)
        return torch.baddbmm(self._biases, inputs, self._transposed)

    def backward(self, backprops: Tensor) -> Tensor:
        return torch.bmm(backprops, self._weights)

    def terms(self, backprops: Tensor, *, units: int, clipped: bool) -> list[Term]:
        return dense_terms(
            self._inputs,
            backprops,
            units=units,
            weight_sums=self._weight_sums,
            bias_sums=self._bias_sums,
            clipped=clipped,
        )


class ChannelScale(_Weighted):
    """The weight and bias of a normalisation layer, along the axis after the rows."""

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        shape = (len(inputs), 1, -1, *[1] * (inputs.ndim - 3))
        self._scales = self._weights.view(shape)
        outputs = inputs * self._scales
        return outputs if self._biases is None else outputs.add_(self._biases.view(shape))

    def backward(self, backprops: Tensor) -> Tensor:
        return backprops * self._scales

    def terms(self, backprops: Tensor, *, units: int, clipped: bool) -> list[Term]:
        parts = (backprops * self._inputs, self._weight_sums), (backprops, self._bias_sums)
        return [
            explicit_term(part.unsqueeze(3).flatten(3).sum(3), units=units, sums=sums)
            for part, sums in parts
            if sums is not None
        ]


class Activation(BatchedLayer):
    """An elementwise function whose derivative follows from its output."""

    in_place = False  # whether nothing else needs its input, or the gradient at its output
    _derivative: Callable[..., Tensor]

    def _apply_in_place(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        self._outputs = self._apply_in_place(inputs if self.in_place else inputs.clone())
        return self._outputs

    def backward(self, backprops: Tensor) -> Tensor:
        into = backprops if self.in_place else torch.empty_like(self._outputs)
        return self._derivative(backprops, self._outputs, grad_input=into)


class Relu(Activation):
    _derivative = staticmethod(partial(torch.ops.aten.threshold_backward.grad_input, threshold=0))

    def _apply_in_place(self, values: Tensor) -> Tensor:
        return values.relu_()


class Tanh(Activation):
    _derivative = staticmethod(torch.ops.aten.tanh_backward.grad_input)

    def _apply_in_place(self, values: Tensor) -> Tensor:
        # On a CPU the sigmoid is three times as fast as tanh itself.
        return values.add_(values).sigmoid_().add_(values).sub_(ONE)


class Reshape(BatchedLayer):
    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape

    def forward(self, inputs: Tensor) -> Tensor:
        self._input_shape = inputs.shape
        return inputs.reshape(*inputs.shape[:2], *self._shape)

    def backward(self, backprops: Tensor) -> Tensor:
        return backprops.reshape(self._input_shape)


class RowWise(BatchedLayer):
    """A function of each row alone, without parameters, which autograd differentiates."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs.flatten(0, 1).detach().requires_grad_()
        with torch.enable_grad():
            self._outputs = self._function(self._inputs)
        return torch.unflatten(self._outputs.detach(), 0, inputs.shape[:2])

    def backward(self, backprops: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(self._outputs, self._inputs, backprops.flatten(0, 1))
        return torch.unflatten(gradient, 0, backprops.shape[:2])


class Convolution(Dense):
    """A dense layer on the patches of an image."""

    def __init__(self, layer: nn.Conv2d, *, inputs: torch.Size, outputs: torch.Size) -> None:
        super().__init__(layer.weight, layer.bias)
        self._layer, self._input_shape, self._places = layer, inputs, outputs[1:]
        self.extra_floats = self._places.numel() * layer.weight[0].numel()
        self.extra_floats += min(layer.weight.numel(), self._places.numel() ** 2)
        self._images_indexed = 0

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        super().bind(layout, weights, sums)
        self._kernels = self._weights.permute(0, 1, 3, 4, 2)
        if self._weight_sums is not None:
            self._weight_sums = self._weight_sums.permute(0, 1, 3, 4, 2)

    def _patches(self, images: Tensor) -> Tensor:
        """[images, height, width, channels] to [images, down, across, *kernel, channels]."""
        layer = self._layer
        if any(padding := layer._reversed_padding_repeated_twice):
            images = functional.pad(images, (0, 0, *padding))

        def windows(values: Tensor, *, axis: int, side: int) -> Tensor:
            size, gap = layer.kernel_size[side], layer.dilation[side]
            return values.unfold(axis, (size - 1) * gap + 1, layer.stride[side])[..., ::gap]

        columns = windows(images, axis=2, side=1).permute(0, 2, 1, 4, 3)
        if columns.shape[3] * columns.shape[4] < 32:
            columns = columns.contiguous()  # short runs copy slowly, so copy each of them once
        return windows(columns, axis=2, side=0).permute(0, 2, 1, 5, 3, 4).contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        jobs, rows = inputs.shape[:2]
        self._weights = self._kernels.flatten(2)
        self._transposed = self._weights.mT
        patches = self._patches(inputs.flatten(0, 1).permute(0, 2, 3, 1))
        outputs = super().forward(patches.view(jobs, -1, self._weights.shape[2]))
        return outputs.view(jobs, rows, *self._places, -1).permute(0, 1, 4, 2, 3)

    def backward(self, backprops: Tensor) -> Tensor:
        """Each pixel sums its copies in the patches, which a bag of embeddings does fastest."""
        jobs, rows = backprops.shape[:2]
        channels, height, width = self._input_shape
        if jobs * rows > self._images_indexed:
            self._index_copies(jobs * rows * 5 // 4, backprops.device)
        pixels = functional.embedding_bag(
            self._copies[: jobs * rows].flatten(),
            super().backward(_by_place(backprops)).view(-1, channels),
            self._first_copies[: jobs * rows].flatten(),
            mode="sum",
        )
        return pixels.view(jobs, rows, height, width, channels).permute(0, 1, 4, 2, 3)

    def _index_copies(self, images: int, device: torch.device) -> None:
        _, height, width = self._input_shape
        numbered = torch.arange(1, height * width + 1, device=device).view(1, height, width, 1)
        pixels, copies = self._patches(numbered).flatten().sort(stable=True)
        firsts = torch.searchsorted(pixels, numbered.flatten())
        padding = int(firsts[0])  # its copies are numbered 0, and sort first
        image = torch.arange(images, device=device).unsqueeze(1)
        self._copies = (image * len(pixels) + copies[padding:]).int()
        self._first_copies = (image * (len(pixels) - padding) + firsts - padding).int()
        self._images_indexed = images

    def terms(self, backprops: Tensor, *, units: int, clipped: bool) -> list[Term]:
        return super().terms(_by_place(backprops), units=units, clipped=clipped)


def _by_place(images: Tensor) -> Tensor:
    return images.permute(0, 1, 3, 4, 2).reshape(len(images), -1, images.shape[2])


class LargerOfTwo(BatchedLayer):
    """Max pooling of neighbours along one axis. Across and then down, it pools 2 x 2 windows."""

    def __init__(self, *, axis: int, stride: int, count: int) -> None:
        before = (slice(None),) * axis
        self._first = (*before, slice(0, count * stride, stride))
        self._second = (*before, slice(1, count * stride + 1, stride))
        self._rest = (*before, slice(count, None) if stride == 1 else slice(None))

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return torch.maximum(inputs[self._first], inputs[self._second])

    def backward(self, backprops: Tensor) -> Tensor:
        inputs = self._inputs
        lead = inputs[self._second] - inputs[self._first]
        if backprops.stride(2) != lead.stride(2):
            backprops = torch.empty_like(lead).copy_(backprops)
        # A tie goes to the first, as in torch.
        torch.ops.aten.threshold_backward.grad_input(backprops, lead, 0, grad_input=lead)
        spread = torch.empty_like(inputs)
        spread[self._rest].zero_()
        torch.sub(backprops, lead, out=spread[self._first])
        spread[self._second].add_(lead)
        return spread
