"""Layers that run many jobs at once, each with its own weights, and their backward passes.

Tensors are [jobs, rows, ...]. Every stage treats each row alone.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedsim.dp.sgd.clipping import ONE, Term, dense_terms, explicit_term
from fedsim.dp.sgd.weights import Slots


class LayerStage:
    """`forward` keeps what the next `backward` and `terms` need."""

    parameters: tuple[Tensor, ...] = ()
    extra_floats = 0  # for each row, beyond the output

    def bind(self, slots: Slots, weights: Tensor, sums: Tensor) -> None:
        """Takes views of the stacked weights and sums."""

    def forward(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, backprops: Tensor) -> Tensor:
        raise NotImplementedError

    def terms(self, backprops: Tensor, *, units: int, clipped: bool) -> list[Term]:
        return []


class _Weighted(LayerStage):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self.parameters = (weight,) if bias is None else (weight, bias)

    def bind(self, slots: Slots, weights: Tensor, sums: Tensor) -> None:
        self._weights = slots.values(weights, self._weight)
        self._biases = (
            None if self._bias is None else slots.values(weights, self._bias).unsqueeze(1)
        )
        self._weight_sums = slots.target(sums, self._weight)
        self._bias_sums = slots.target(sums, self._bias)


class Dense(_Weighted):
    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        if self._biases is None:
            return torch.bmm(inputs, self._weights.mT)
        return torch.baddbmm(self._biases, inputs, self._weights.mT)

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


class Activation(LayerStage):
    """An elementwise function whose derivative follows from its output."""

    _derivative: Callable[..., Tensor]

    def apply_in_place(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def backward_in_place(self, backprops: Tensor, outputs: Tensor) -> Tensor:
        return self._derivative(backprops, outputs, grad_input=backprops)

    def forward(self, inputs: Tensor) -> Tensor:
        self._outputs = self.apply_in_place(inputs.clone())
        return self._outputs

    def backward(self, backprops: Tensor) -> Tensor:
        return self._derivative(
            backprops, self._outputs, grad_input=torch.empty_like(self._outputs)
        )


class Relu(Activation):
    def __init__(self) -> None:
        self._derivative = partial(torch.ops.aten.threshold_backward.grad_input, threshold=0)

    def apply_in_place(self, values: Tensor) -> Tensor:
        return values.relu_()


class Tanh(Activation):
    def __init__(self) -> None:
        self._derivative = torch.ops.aten.tanh_backward.grad_input

    def apply_in_place(self, values: Tensor) -> Tensor:
        # On a CPU the sigmoid is three times as fast as tanh itself.
        return values.add_(values).sigmoid_().add_(values).sub_(ONE)


class Reshape(LayerStage):
    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape

    def forward(self, inputs: Tensor) -> Tensor:
        self._input_shape = inputs.shape
        return inputs.reshape(*inputs.shape[:2], *self._shape)

    def backward(self, backprops: Tensor) -> Tensor:
        return backprops.reshape(self._input_shape)


class RowWise(LayerStage):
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
