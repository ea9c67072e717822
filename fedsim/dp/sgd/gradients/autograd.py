"""Gradients of any module by ordinary backward passes, one job at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.devices import rounding
from fedsim.dp.sgd.gradients.book_keeping import Explicit, PerExampleGradients, Term
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.seeding import Seeding
from fedsim.dp.sgd.modules.snapshot import StateSnapshot
from fedsim.dp.sgd.weights import WeightLayout


class AutogradBackend:
    """A backward pass for each unit if it is to be `clipped`, and else one for the whole batch.

    The module keeps nothing from one unit to the next or, unclipped, from one job to the next.
    Each pass draws by a secret seed of its own, and one that fails gives NaN, which counts as zero.
    If `coarse`, it runs under autocast to bfloat16.
    """

    stacks, is_random, is_perceptron, is_coarse = False, True, False, False
    uses_autograd = True

    def __init__(
        self,
        module: nn.Module,
        layout: WeightLayout,
        loss: Loss,
        example: Tensor,
        *,
        clipped: bool,
        coarse: bool,
    ) -> None:
        self._module, self._loss, self._layout, self._takes = module, loss, layout, example.dtype
        self._coarse, self._seeding = coarse, Seeding(module, loss)
        self.floats_a_row = _activations_a_row(module, example) + clipped * layout.size
        self.least_floats = max(4 * layout.size, 1 << 24)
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
        of = partial(self._gradient_or_nan, piece.note_failure)
        if self._untrained is not None:
            with StateSnapshot(self._loss):
                total = self._total(of, piece.features[0], piece.targets[0], piece.shares[0])
            return [Explicit(total[None, None], sums)]
        gradients, memory = [], StateSnapshot(self._module, self._loss)
        for unit in zip(*piece.by_unit(), strict=True):
            with memory:
                gradients.append(of(*unit))
        return [Explicit(torch.stack(gradients)[None], sums)]

    def _gradient_or_nan(self, note: Callable[[Exception], None], *columns: Tensor) -> Tensor:
        try:
            with self._seeding():
                return self._flat_gradient(*columns)
        except Exception as error:  # a user's code may fail in any way
            note(error)
            return self._layout.parameters[0].new_full([self._layout.size], torch.nan)

    def _flat_gradient(self, features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        with rounding(features.device, coarse=self._coarse):
            outputs = self._module(features.clone())
        if self._coarse and isinstance(outputs, Tensor):
            outputs = outputs.float()
        return self._layout.gradient((self._loss(outputs, targets) * shares).sum())

    def _total(self, of: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        gradient = of(*columns)
        if gradient.sum().isfinite():
            return gradient
        gradient.zero_()
        if len(columns[0]) > 1 and all(each.isfinite().all() for each in self._layout.parameters):
            for half in zip(*(column.chunk(2) for column in columns), strict=True):
                gradient += self._total(of, *half)  # to leave out only the rows at fault
        return gradient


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
