"""Gradients of any module by ordinary backward passes, one job at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients.book_keeping import Explicit, PerExampleGradients, Term
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import StateSnapshot
from fedsim.dp.sgd.weights import WeightLayout


class AutogradBackend:
    """A backward pass for each unit if it is to be `clipped`, and else one for the whole batch.

    The module keeps nothing from one unit to the next or, unclipped, from one job to the next.
    """

    stacks, is_random, is_perceptron = False, True, False

    def __init__(
        self,
        module: nn.Module,
        layout: WeightLayout,
        loss: Loss,
        example: Tensor,
        *,
        clipped: bool = True,
    ) -> None:
        self._module, self._loss, self._layout, self._takes = module, loss, layout, example.dtype
        self._activations = _activations_a_row(module, example)
        self.floats_a_row = self._activations + clipped * layout.size
        self._untrained = None if clipped else StateSnapshot(module)

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        if self._untrained is not None:
            self._untrained.restore()

        def gradients(piece: Microbatch) -> PerExampleGradients:
            self._layout.load(weights[0])
            piece = piece._replace(features=piece.features.to(self._takes))
            with torch.enable_grad():
                return PerExampleGradients(self._terms(piece.without_broken_rows(), sums))

        return gradients

    def _terms(self, piece: Microbatch, sums: Tensor) -> Sequence[Term]:
        if self._untrained is not None:
            with StateSnapshot(self._loss):
                self._add_whole(piece.features[0], piece.targets[0], piece.shares[0], sums=sums[0])
            return []
        gradients, memory = [], StateSnapshot(self._module, self._loss)
        for unit in zip(*piece.by_unit(), strict=True):
            with memory:
                gradients.append(self._flat_gradient(*unit))
        return [Explicit(torch.stack(gradients)[None], sums)]

    def _flat_gradient(self, features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        total = (self._loss(self._module(features.clone()), targets) * shares).sum()
        parts = torch.autograd.grad(total, self._layout.parameters, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])

    def _add_whole(self, *columns: Tensor, sums: Tensor) -> None:
        gradient = self._flat_gradient(*columns)
        if gradient.sum().isfinite():
            sums.add_(gradient)
        elif len(columns[0]) > 1 and all(each.isfinite().all() for each in self._layout.parameters):
            for half in zip(*(column.chunk(2) for column in columns), strict=True):
                self._add_whole(*half, sums=sums)  # to leave out only the rows at fault


def _activations_a_row(module: nn.Module, features: Tensor) -> int:
    """How many values autograd keeps for the backward pass."""
    sizes = [features.numel()]
    parameters = {each.untyped_storage().data_ptr() for each in module.parameters()}

    def count(saved: Tensor) -> Tensor:
        if saved.is_sparse or saved.untyped_storage().data_ptr() not in parameters:
            sizes.append(saved.numel())
        return saved.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        module(features.clone())
    return sum(sizes) // len(features)
