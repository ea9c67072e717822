"""Has Opacus's own rules write out the per-example gradients of the layers that it knows."""

from dataclasses import replace
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, nn
from torch.overrides import handle_torch_function
from torch.utils._pytree import tree_flatten

from fedsim.dp.sgd.gradients.batched_layers import BatchedLayer, Pass, Vmapped
from fedsim.dp.sgd.gradients.book_keeping import row_sums
from fedsim.dp.sgd.gradients.tracing import Call, Symbol
from fedsim.dp.sgd.gradients.weighted_layers import Affine
from fedsim.dp.sgd.weights import WeightLayout, trainable


def hand_over_layers(module: nn.Module) -> None:
    """Makes a trace record each such layer as one call."""
    for layer in module.modules():
        is_known = type(layer) in GradSampleModule.GRAD_SAMPLERS
        if is_known and {"weight", "bias"} >= trainable(layer).keys() > set():
            layer.forward = _WholeLayer(layer).traced


def covers(layers: list[BatchedLayer]) -> bool:
    """Whether Opacus has every weight, but for those of a BatchNorm with fixed statistics."""
    return all(isinstance(each, _ByOpacus | Affine) for each in layers if each.parameters)


class _WholeLayer:
    def __init__(self, layer: nn.Module) -> None:
        self.layer, self._forward = layer, layer.forward

    def traced(self, input: Tensor) -> Any:
        if not torch.overrides.has_torch_function((input,)):
            return self(input)
        return handle_torch_function(self, (input,), input, *trainable(self.layer).values())

    def __call__(self, input: Tensor, *_: Tensor) -> Any:
        return self._forward(input)

    def batched_layer(self, call: Call) -> BatchedLayer:
        return _ByOpacus(call, self.layer)


class _ByOpacus(Vmapped):
    stacks = False

    def __init__(self, call: Call, layer: nn.Module) -> None:
        leaves, spec = tree_flatten((call.leaves[:1], {}))
        super().__init__([replace(call, leaves=leaves, spec=spec)], wanted=set(call.results))
        self._layer, self._input = layer, leaves[0]
        self.parameters = list(trainable(layer).values())

    def floats_a_row(self, *, clipped: bool) -> int:
        return self._floats + sum(each.numel() for each in self.parameters)

    def bind(self, layout: WeightLayout, weights: Tensor, sums: Tensor) -> None:
        self._views = {p: (layout.view(weights, p), layout.view(sums, p)) for p in self.parameters}

    def run(self, state: Pass) -> None:
        for parameter, (values, _) in self._views.items():
            parameter.data = values[0]
        super().run(state)

    def run_back(self, state: Pass) -> None:
        (result,), given = self.results, self._input
        if result in state.gradients:
            rows = state.rows.numel()
            inputs = (
                self.kept[0][given]
                if isinstance(given, Symbol)
                else given.expand(rows, *given.shape)
            )
            backprops = state.flat(result, state.gradients[result])
            if (padding := getattr(self._layer, "padding_idx", None)) is not None:
                backprops = backprops * (inputs != padding).unsqueeze(-1)
            rule = GradSampleModule.GRAD_SAMPLERS[type(self._layer)]
            found = rule(self._layer, [inputs.flatten(0, 1)], backprops.flatten(0, 1))
            for weight, parts in found.items():
                state.terms.append(row_sums(parts[None], state.units, self._views[weight][1]))
        super().run_back(state)
