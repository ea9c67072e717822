"""The commonest chain, dense layers with ReLU or tanh between them, at the least cost a step.

A small model's step is spent on allocating tensors and making views, not on arithmetic. Here every
buffer and view is made once for each shape of batch, which halves the time of such a step.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsim.dp.sgd.batches import Piece
from fedsim.dp.sgd.gradients.batched_layers import Activation, Dense
from fedsim.dp.sgd.gradients.book_keeping import LEAST_SQUARE, Gradients, Term, add_product
from fedsim.dp.sgd.gradients.sequential import Chain
from fedsim.dp.sgd.losses import if_label_free, is_built_in, output_gradient


def streamlined(chain: Chain) -> Gradients:
    """A perceptron if the chain is one, with every weight and bias trainable; else the chain."""
    layers = [stage for stage in chain.line[::2] if type(stage) is Dense]
    activations = [stage for stage in chain.line[1::2] if isinstance(stage, Activation)]
    learning = sum(each.requires_grad for layer in layers for each in layer.parameters)
    if len(chain.line) == 2 * len(layers) - 1 == 2 * len(activations) + 1 == learning - 1:
        return Perceptron(chain, layers, activations)
    return chain


class _Buffers:
    """Each layer's outputs, backprops and norms for one shape of batch, as views of one block."""

    def __init__(self, block: Tensor, widths: Sequence[int], jobs: int, rows: int) -> None:
        ends = accumulate([*widths, *widths, 2 * len(widths), 1], initial=0)
        *parts, norms, scales = (
            block[a * jobs * rows : b * jobs * rows] for a, b in pairwise(ends)
        )
        self.factors = block[: 2 * sum(widths) * jobs * rows]
        views = [part.view(jobs, rows, -1) for part in parts]
        self.outputs, self.backprops = views[: len(widths)], views[len(widths) :]
        self.transposed = [each.mT for each in self.backprops]
        self.norms = norms.view(2, -1, jobs, rows)
        self.least_square = block.new_tensor(LEAST_SQUARE)
        self.input_norms, self.backprop_norms = self.norms
        self.each_norm = self.norms.flatten(0, 1).unbind()
        self.scales = scales.view(jobs, rows)
        self.scale_row, self.scale_column = self.scales.unsqueeze(1), self.scales.unsqueeze(2)


class Perceptron:
    """Finds the gradients, and is their one term: `Factored`, for all layers together."""

    stacks = True

    def __init__(
        self, chain: Chain, layers: Sequence[Dense], activations: Sequence[Activation]
    ) -> None:
        self._chain, self._layers, self._activations = chain, layers, activations
        self.floats_a_row, self.uses_autograd = chain.floats_a_row, not is_built_in(chain.loss)
        self.is_random, self._label_free = chain.is_random, if_label_free(chain.loss)
        self._widths = [len(layer.parameters[0]) for layer in layers]
        self._block = layers[0].parameters[0].new_empty(0)
        self._buffers_for = lru_cache(maxsize=256)(self._make_buffers)

    @torch.inference_mode(False)  # so that they also serve outside that mode
    def _make_buffers(self, jobs: int, rows: int) -> _Buffers:
        size = jobs * rows * (2 * sum(self._widths) + 2 * len(self._widths) + 1)
        if size > len(self._block):
            self._block = self._block.new_empty(size * 3 // 2)
            self._buffers_for.cache_clear()
        return _Buffers(self._block, self._widths, jobs, rows)

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Piece], Sequence[Term]]:
        self._of_persons = self._chain.bind(weights, sums)
        if self._block.dtype != weights.dtype:
            self._block = weights.new_empty(0)
            self._buffers_for.cache_clear()
        slots = self._chain.slots
        self._weights, self._sums = [], []
        for weight, bias in (layer.parameters for layer in self._layers):
            matrices = slots.view(weights, weight)
            self._weights.append((matrices, matrices.mT, slots.view(weights, bias).unsqueeze(1)))
            self._sums.append((slots.view(sums, weight), slots.view(sums, bias).unsqueeze(1)))
        return self._terms

    def _terms(self, piece: Piece) -> Sequence[Term]:
        jobs, rows = piece.shares.shape
        if rows != piece.units:
            return self._of_persons(self._with_row_weights(piece))
        piece = self._chain.prepared(piece)
        self._buffers = buffers = self._buffers_for(jobs, rows)
        outputs, backprops = buffers.outputs, buffers.backprops
        self._inputs = inputs = [piece.features, *outputs[:-1]]
        for depth, (_, transposed, biases) in enumerate(self._weights):
            if depth:
                self._activations[depth - 1].apply_in_place(inputs[depth])
            torch.baddbmm(biases, inputs[depth], transposed, out=outputs[depth])
        backprops[-1].copy_(
            output_gradient(self._chain.loss, outputs[-1], piece.targets, piece.shares)
        )
        if self._label_free:
            self._ratios = self._label_free.worst_label_ratio(outputs[-1], backprops[-1])
        for depth in range(len(inputs) - 1, 0, -1):
            torch.bmm(backprops[depth], self._weights[depth][0], out=backprops[depth - 1])
            self._activations[depth - 1].backward_in_place(backprops[depth - 1], inputs[depth])
        return (self,)

    def _with_row_weights(self, piece: Piece) -> Piece:
        """Label-free weights for a person's rows, whose mean is then clipped as any other is."""
        if not self._label_free:
            return piece
        self._terms(
            Piece(
                piece.features, piece.targets, torch.ones_like(piece.shares), piece.shares.shape[1]
            )
        )
        weights = self.squared_norms().rsqrt().mul_(self._label_free.label_free_norm or 1.0)
        return piece._replace(shares=piece.shares * weights.clamp_max_(1.0).nan_to_num_(0.0))

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self._inputs[0], self._buffers.factors

    def squared_norms(self) -> Tensor:
        buffers = self._buffers
        for values, norms in zip(self._inputs + buffers.backprops, buffers.each_norm, strict=True):
            vector_norm(values, dim=2, out=norms)
        torch.addcmul(buffers.least_square, buffers.norms, buffers.norms, out=buffers.norms)
        # The bias's part, plus the weight's.
        squares = buffers.backprop_norms.addcmul_(buffers.backprop_norms, buffers.input_norms)
        total = torch.sum(squares, 0, out=buffers.scales)
        return total.mul_(self._ratios) if self._label_free else total

    def add(self, scales: Tensor | None) -> None:
        buffers = self._buffers
        if scales is None:
            buffers.scales.fill_(1.0)
        elif scales is not buffers.scales:
            buffers.scales.copy_(scales)
        for depth, (weight_sums, bias_sums) in enumerate(self._sums):
            backprops, transposed = buffers.backprops[depth], buffers.transposed[depth]
            bias_sums.add_(torch.bmm(buffers.scale_row, backprops))
            if scales is not None:
                backprops.mul_(buffers.scale_column)
            add_product(weight_sums, transposed, self._inputs[depth])
