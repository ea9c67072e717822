"""Chooses the batched layer for each traced call. A call that is not known here goes to `vmap`.

Each rule takes the arguments of the torch function that it is for, with symbols for tensors, and
gives the layers that stand for it in turn, or None.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.utils._pytree import tree_unflatten

from fedsim.dp.sgd.gradients import weighted_layers as weighted
from fedsim.dp.sgd.gradients import weightless_layers as weightless
from fedsim.dp.sgd.gradients.batched_layers import BatchedLayer, Vmapped
from fedsim.dp.sgd.gradients.products import Window
from fedsim.dp.sgd.gradients.tracing import Call, Symbol, Trace

Line = list[BatchedLayer] | None
_aten = torch.ops.aten
_LIGHT = (
    weightless.Elementwise,
    weightless.Relu,
    weightless.Tanh,
    weightless.Reshape,
    weightless.Sum,
    weightless.Average,
)


def batched_layers(trace: Trace, *, coarse: bool) -> list[BatchedLayer]:
    """The layers that run a trace, in order. If `coarse`, large products are in bfloat16."""
    lines = {call: _line_for(call, coarse) for call in trace.calls}
    runs = [list(run) for _, run in groupby(trace.calls, lambda call: lines[call] is None)]
    for run in runs[1:-1]:  # it takes longer to leave vmap and come back than these layers save
        if all(isinstance(layer, _LIGHT) for call in run for layer in lines[call] or ()):
            lines.update(dict.fromkeys(run))
    wanted, backwards = set(trace.outputs), []
    for is_known, group in groupby(reversed(trace.calls), lambda call: lines[call] is not None):
        calls = list(group)[::-1]
        found = [layer for call in calls for layer in lines[call] or ()]
        found = found if is_known else [Vmapped(calls, wanted=wanted)]
        wanted.update(each for layer in found for each in layer.sources)
        backwards += found[::-1]
    taken = dict.fromkeys([*trace.outputs, *(s for layer in backwards for s in layer.sources)])
    bare = [weighted.Repeated(each.weight, each) for each in taken if each.weight is not None]
    return _pooling_first([*bare, *backwards[::-1]], trace)


def _pooling_first(line: list[BatchedLayer], trace: Trace) -> list[BatchedLayer]:
    """A ReLU and max pooling give the same in either order, and pooling leaves less to do."""
    read = [*trace.outputs, *(each for layer in line for each in layer.sources)]
    for place, (relu, pool) in enumerate(pairwise(line.copy())):
        is_pair = isinstance(relu, weightless.Relu) and isinstance(pool, weightless.MaxPool)
        if is_pair and pool.source is relu.result and read.count(relu.result) == 1:
            source, pooled, result = relu.source, replace(pool.result), pool.result
            line[place : place + 2] = pool.between(source, pooled), relu.between(pooled, result)
    return line


def _line_for(call: Call, coarse: bool) -> Line:
    function, result = call.function, call.results[0]
    if own := getattr(function, "batched_layer", None):
        return [own(call)]
    rule = _RULES.get(function)
    if rule is None or result.dtype != torch.float32 or not result.shape.numel():
        return None
    arguments, keywords = tree_unflatten(call.leaves, call.spec)
    if rule is _sum:
        return None if keywords else _sum(result, *arguments)
    if function is torch.addmm:
        arguments = *arguments[1:], *arguments[:1]
    if rule in (_linear, _matmul, _convolution):
        keywords["coarse"] = coarse
    try:
        line = rule(*arguments, **keywords)
    except TypeError:  # an argument of a name or kind that the rule does not know
        return None
    source, start = arguments[0] if arguments else None, []
    if not line or not isinstance(source, Symbol | Tensor):
        return None
    if source.dtype != result.dtype and rule is not _embedding:
        return None
    if isinstance(source, Tensor):
        constant, source = source, Symbol(source.shape, source.dtype, source.device, learns=False)
        start = [weighted.Repeated(constant, source)]
    for layer in line[:-1]:
        shape = source.shape
        if isinstance(layer, weightless.Subsample):
            shape = shape[:2] + result.shape[2:]
        elif isinstance(layer, weightless.ZeroMargins):
            shape = layer.padded(shape)
        source = layer.between(source, replace(source, shape=shape, weight=None)).result
    line[-1].between(source, result)
    return [*start, *line]


def _fixed(argument: Any) -> Any:
    """The parameter or constant that an argument is. One that is computed suits no rule."""
    if isinstance(argument, Symbol) and argument.weight is None:
        raise TypeError
    return argument.weight if isinstance(argument, Symbol) else argument


def _linear(
    input: Any, weight: Any, bias: Any = None, *, coarse: bool, flipped: bool = False
) -> Line:
    if len(weight.shape) != 2 or (bias is not None and bias.shape != (weight.shape[flipped],)):
        return None
    return [weighted.Dense(_fixed(weight), _fixed(bias), flipped=flipped, coarse=coarse)]


def _matmul(input: Any, other: Any, bias: Any = None, *, coarse: bool) -> Line:
    return _linear(input, other, bias, coarse=coarse, flipped=True)


def _convolution(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    coarse: bool,
) -> Line:
    def sides(value: Any, flat: int) -> tuple[int, ...]:
        given = tuple(value) if isinstance(value, Sequence) else (value,)
        return (flat, *given) if len(weight.shape) == 3 else (given * 2)[:2]

    size, gaps = sides(weight.shape[2:], 1), sides(dilation, 1)
    reach = [gap * (side - 1) * (padding == "same") for side, gap in zip(size, gaps, strict=True)]
    if len(input.shape) != len(weight.shape) or any(each % 2 for each in reach):
        return None
    margins = tuple(each // 2 for each in reach) if isinstance(padding, str) else sides(padding, 0)
    window, line = Window(size, sides(stride, 1), margins, gaps, groups), list[BatchedLayer]()
    if not window.meets((1, *input.shape[2:])[-2:]):
        line.append(weightless.ZeroMargins(margins[4 - len(weight.shape) :]))
        window = window._replace(padding=(0, 0))
    elif size == (1, 1) != window.stride and not any(margins):
        line.append(weightless.Subsample(window.stride[4 - len(weight.shape) :]))
        window = window._replace(stride=(1, 1))
    return [*line, weighted.Convolution(_fixed(weight), _fixed(bias), window, coarse=coarse)]


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Line:
    is_plain = isinstance(weight, Symbol) and max_norm is None and not scale_grad_by_freq
    return [weighted.Embedding(_fixed(weight), padding_idx)] if is_plain else None


def _scaled(first: BatchedLayer, weight: Any, bias: Any, *, by_channel: bool) -> Line:
    if weight is None:
        return [first] if bias is None else None
    return [first, weighted.Affine(_fixed(weight), _fixed(bias), by_channel=by_channel)]


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Line:
    norm = weightless.LayerNorm(math.prod(normalized_shape), eps)
    return _scaled(norm, weight, bias, by_channel=False)


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Line:
    if len(input.shape) == 2:
        norm = weightless.LayerNorm(input.shape[1] // num_groups, eps)
        return _scaled(norm, weight, bias, by_channel=True)
    ones = torch.ones(input.shape[1], dtype=input.dtype, device=input.device)
    gains = ones if weight is None else _fixed(weight)
    return [weighted.GroupNorm(gains, _fixed(bias), num_groups, eps)]


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Line:
    if training or not (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor)):
        return None
    gain = (running_var + eps).rsqrt()
    norm = weighted.Affine(gain, -running_mean * gain, by_channel=True)
    return _scaled(norm, weight, bias, by_channel=True)


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Line:
    options = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
    return [weightless.MaxPool(*options, ceil_mode)] if len(input.shape) == 4 else None


def _mean(input: Any, dim: Any, keepdim: bool = False) -> Line:
    count = len(input.shape) or 1
    axes = [each % count - count for each in (dim if isinstance(dim, Sequence) else [dim])]
    return [weightless.Average(axes)] if axes and -count not in axes else None


def _average_pool(input: Any, output_size: Any, *, sides: int) -> Line:
    is_global = output_size in (1, (1,) * sides, [1] * sides)
    return _mean(input, range(-sides, 0)) if is_global else None


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Line:
    return [weightless.Dropout(p)] if training and p < 1 else None


def _gelu(input: Any, approximate: str = "none") -> Line:
    pair = (
        partial(each, approximate=approximate) for each in (functional.gelu, _aten.gelu_backward)
    )
    return [weightless.Elementwise(*pair)]


def _leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Line:
    slope = negative_slope
    forward = partial(functional.leaky_relu, negative_slope=slope)
    return [
        weightless.Elementwise(forward, lambda g, x: _aten.leaky_relu_backward(g, x, slope, False))
    ]


def _silu(input: Any, inplace: bool = False) -> Line:
    return [weightless.Elementwise(functional.silu, _aten.silu_backward)]


def _sigmoid(input: Any) -> Line:
    return [
        weightless.Elementwise(torch.sigmoid, lambda g, x: _aten.sigmoid_backward(g, x.sigmoid()))
    ]


def _times(input: Any, other: Any) -> Line:
    if not isinstance(other, int | float):
        return None
    return [weightless.Elementwise(lambda x: x * other, lambda backprops, _: backprops * other)]


def _sum(result: Symbol, *parts: Any) -> Line:
    form = result.shape, result.dtype
    alike = all(isinstance(each, Symbol) and (each.shape, each.dtype) == form for each in parts)
    return [weightless.Sum(parts, result)] if alike else None


def _named(*names: str) -> list[Any]:
    """The functions and tensor methods of these names."""
    homes = torch, Tensor, functional
    return [getattr(home, name) for name in names for home in homes if hasattr(home, name)]


_BY_NAME: dict[tuple[str, ...], Callable[..., Line]] = {
    ("linear",): _linear,
    ("matmul", "__matmul__", "mm"): _matmul,
    ("conv1d", "conv2d"): _convolution,
    ("add", "add_", "__add__", "__radd__", "__iadd__"): _sum,
    ("mul", "mul_", "__mul__", "__rmul__"): _times,
    ("relu", "relu_"): lambda input, inplace=False: [weightless.Relu()],
    ("tanh", "tanh_"): lambda input: [weightless.Tanh()],
    ("sigmoid",): _sigmoid,
    ("mean",): _mean,
    ("adaptive_avg_pool1d",): partial(_average_pool, sides=1),
    ("adaptive_avg_pool2d",): partial(_average_pool, sides=2),
    ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze"): lambda *_, **__: [
        weightless.Reshape()
    ],
}
_RULES: dict[Any, Callable[..., Line]] = {
    **{function: rule for names, rule in _BY_NAME.items() for function in _named(*names)},
    torch.addmm: _matmul,
    functional.embedding: _embedding,
    functional.layer_norm: _layer_norm,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.max_pool2d: _max_pool,
    functional.dropout: _dropout,
    functional.gelu: _gelu,
    functional.silu: _silu,
    functional.leaky_relu: _leaky_relu,
}
