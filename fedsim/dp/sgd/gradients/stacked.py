"""The fast path: a model that is one straight line of known layers, for many jobs at once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients.batched_layers import (
    Activation,
    BatchedLayer,
    ChannelScale,
    Convolution,
    Dense,
    LargerOfTwo,
    Relu,
    Reshape,
    RowWise,
    Tanh,
)
from fedsim.dp.sgd.gradients.book_keeping import PerExampleGradients, Term
from fedsim.dp.sgd.losses import Loss, if_label_free, is_built_in, output_gradient
from fedsim.dp.sgd.weights import WeightLayout

# Layers by exact type, functions by identity, and tensor methods by name.
_RELU = {nn.ReLU, torch.relu, functional.relu, "relu"}
_TANH = {nn.Tanh, torch.tanh, "tanh"}
_RESHAPES = {
    *(nn.Flatten, nn.Unflatten, nn.Identity, torch.flatten, torch.reshape),
    *("flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous"),
}
_DROPOUTS = {nn.Dropout, functional.dropout}
_ELEMENTWISE = {
    *(nn.ELU, nn.GELU, nn.Hardtanh, nn.Hardswish, nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.SELU),
    *(nn.Sigmoid, nn.SiLU, nn.Softplus, functional.elu, functional.gelu, functional.leaky_relu),
    *(functional.selu, functional.silu, functional.softplus, torch.sigmoid, "sigmoid"),
    *(operator.add, operator.sub, operator.mul, operator.truediv, *_DROPOUTS),
}
_ON_IMAGES = {
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Dropout2d),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
}
_SOFTMAXES = {nn.Softmax, nn.LogSoftmax, functional.softmax, functional.log_softmax}


class StackedBackend:
    """Runs every job's copy of the `line` at once, in one backward pass to the layers' outputs."""

    stacks = True

    def __init__(
        self,
        line: Sequence[BatchedLayer],
        layout: WeightLayout,
        loss: Loss,
        *,
        clipped: bool,
        floats: int,
        is_random: bool,
    ) -> None:
        self._line, self._layout, self.loss, self._clipped = line, layout, loss, clipped
        self._label_free = if_label_free(loss) if clipped else None
        self.floats_a_row, self.is_random = floats, is_random or not is_built_in(loss)
        self.is_perceptron = is_built_in(loss) and all(
            type(layer) in (Dense, Relu, Tanh) and all(p.requires_grad for p in layer.parameters)
            for layer in line
        )
        learns = [any(each.requires_grad for each in layer.parameters) for layer in line]
        self._backwards = line[learns.index(True) :][::-1]
        for before, layer, after in zip(line, line[1:], line[2:], strict=False):
            if isinstance(layer, Activation):
                layer.in_place = isinstance(before, Dense) and isinstance(after, Dense)

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        for layer in self._line:
            layer.bind(self._layout, weights, sums)
        self._dtype = weights.dtype
        return self._gradients

    def _gradients(self, piece: Microbatch) -> PerExampleGradients:
        if not is_built_in(self.loss):
            piece = piece.without_broken_rows()  # a user's loss might raise an error on them
        of_records, label_free = piece.shares.shape[1] == piece.units, self._label_free
        if label_free and not of_records:
            piece = self._with_row_weights(piece, label_free.label_free_norm or 1.0)
        outputs = piece.features.to(self._dtype)
        for layer in self._line:
            outputs = layer.forward(outputs)
        backprops = output_gradient(self.loss, outputs, piece.targets, piece.shares).contiguous()
        inflation = None
        if label_free and of_records and outputs.ndim == 3:
            inflation = label_free.worst_label_ratio(outputs, backprops)
        terms: list[Term] = []
        for layer in self._backwards:
            terms += layer.terms(backprops, units=piece.units, clipped=self._clipped)
            if layer is not self._backwards[-1]:
                backprops = layer.backward(backprops)
        return PerExampleGradients(terms, inflation)

    def _with_row_weights(self, piece: Microbatch, norm: float) -> Microbatch:
        """Label-free weights for a person's rows, whose mean is then clipped as any other is."""
        rows = piece._replace(shares=torch.ones_like(piece.shares), units=piece.shares.shape[1])
        weights = self._gradients(rows).squared_norms().rsqrt_().mul_(norm)
        return piece._replace(shares=piece.shares * weights.clamp_max_(1.0).nan_to_num_(0.0))


def as_stacked(
    module: nn.Module, loss: Loss, features: Tensor, *, clipped: bool
) -> StackedBackend | None:
    """The backend, if the traced code is a line of layers known to keep rows apart."""
    if not features.is_floating_point() or any(map(_has_hooks, module.modules())):
        return None
    root = nn.Sequential(module)
    try:
        graph = fx.Tracer().trace(root)
        run = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
        run.run(features.clone())
    except Exception:  # code that cannot be traced takes another backend
        return None
    last, *inner, output = graph.nodes
    line: list[BatchedLayer] = []
    floats, is_random = features[0].numel(), False
    for node in inner:
        before, after = run.env[last], run.env[node]
        if isinstance(after, int | torch.Size):
            continue  # as in x.view(x.size(0), -1)
        target = root.get_submodule(node.target) if node.op == "call_module" else node.target
        kind = type(target) if node.op == "call_module" else target
        others = [each for each in node.all_input_nodes if each is not last]
        follows = node.args[:1] == (last,) and last not in node.args[1:] + tuple(
            node.kwargs.values()
        )
        if not (follows and isinstance(after, Tensor) and after.shape[:1] == features.shape[:1]):
            return None
        if others and kind not in _RESHAPES:
            return None
        added = _batched(node, kind, target, before.shape[1:], after.shape[1:])
        if added is None:
            return None
        line += added
        floats += after[0].numel() + sum(layer.extra_floats for layer in added)
        is_random |= kind in {*_DROPOUTS, nn.Dropout2d}
        last = node
    used = [id(each) for layer in line for each in layer.parameters if each.requires_grad]
    if output.args != (last,) or not used or len(set(used)) != len(used):
        return None
    return StackedBackend(
        line, WeightLayout(module), loss, clipped=clipped, floats=floats, is_random=is_random
    )


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _pools_pairs(layer: nn.MaxPool2d) -> bool:
    options = [_pair(each) for each in (layer.kernel_size, layer.padding, layer.dilation)]
    return options == [(2, 2), (0, 0), (1, 1)] and not layer.ceil_mode


def _batched(
    node: fx.Node, kind: Any, layer: Any, before: torch.Size, after: torch.Size
) -> list[BatchedLayer] | None:
    """What stands for one traced call, given one row's shape before and after it."""
    if kind is nn.Linear and len(before) == 1:
        return [Dense(layer.weight, layer.bias)]
    if (
        kind is nn.Conv2d
        and len(before) == 3
        and (layer.groups, layer.padding_mode) == (1, "zeros")
    ):
        return [Convolution(layer, inputs=before, outputs=after)]
    if kind is nn.GroupNorm or (kind is nn.LayerNorm and len(before) == 1):
        groups = getattr(layer, "num_groups", 1)
        norm = RowWise(lambda rows: torch.group_norm(rows.contiguous(), groups, eps=layer.eps))
        return [norm] if layer.weight is None else [norm, ChannelScale(layer.weight, layer.bias)]
    if kind is nn.MaxPool2d and len(before) == 3 and _pools_pairs(layer):
        down, across = _pair(layer.stride)
        return [
            LargerOfTwo(axis=4, stride=across, count=after[2]),
            LargerOfTwo(axis=3, stride=down, count=after[1]),
        ]
    if kind in _RELU:
        return [Relu()]
    if kind in _TANH:
        return [Tanh()]
    if kind in _RESHAPES:
        return [] if before == after else [Reshape(after)]
    if (
        kind in _ELEMENTWISE
        or (kind in _ON_IMAGES and len(before) == 3)
        or (
            kind in _SOFTMAXES
            and getattr(layer, "dim", node.kwargs.get("dim")) in (1, -1)
            and before
        )
    ):
        call = getattr(Tensor, layer) if isinstance(layer, str) else layer
        in_place = getattr(layer, "inplace", node.kwargs.get("inplace"))
        args, kwargs = node.args[1:], node.kwargs
        return [RowWise(lambda rows: call(rows.clone() if in_place else rows, *args, **kwargs))]
    return None
