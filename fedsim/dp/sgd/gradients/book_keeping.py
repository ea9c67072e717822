"""Norms and weighted sums of per-example gradients, from the form that is cheapest for each layer.

A dense layer's gradient for one row is the outer product of the layer's input and the gradient at
its output. Norms and weighted sums follow from those two factors, with one backward pass and no
gradient per example in memory (book-keeping: Bu, Wang, Zha and Karypis 2023).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsim.dp.sgd.batches import Microbatch

# A sum over pairs of positions can cancel, and rounding could then hide a large gradient. This
# share of the sum without cancellation keeps the squared norm an upper bound.
_CANCELLATION_MARGIN = 1e-6
_ROUNDING_A_TERM = 2.0**-24

# Added to a factor's square, which may have underflowed while the other factor is huge.
_LEAST_SQUARE = torch.tensor(2.0**-126)

# On a CPU `vector_norm` adds in turn, and loses the small terms of a long vector, unlike `sum`.
_NORM_BLOCK = 2048

ONE = torch.ones(())  # torch takes longer to wrap a Python number than to add it to a small tensor


class Term(Protocol):
    """Each unit's gradient for some of the parameters, and where their sum goes."""

    @property
    def tensors(self) -> Sequence[Tensor]: ...

    def squared_norms(self) -> Tensor:
        """[jobs, units]"""

    def add(self, scales: Tensor | None) -> None:
        """Adds the units' gradients, each times its scale [jobs, units, 1], to the sums."""


@dataclass(slots=True)
class PerExampleGradients:
    """The units' gradients in a microbatch, and all that the trainer may ask of them.

    `inflation` [jobs, units], which is at least 1, multiplies the squared norms.
    """

    terms: Sequence[Term]
    inflation: Tensor | None = None

    def squared_norms(self) -> Tensor:
        """[jobs, units], never below the true ones by more than rounding."""
        total = self.terms[0].squared_norms()
        for term in self.terms[1:]:
            total.add_(term.squared_norms())
        return total if self.inflation is None else total.mul_(self.inflation)

    def add_weighted(self, factors: Tensor | None) -> None:
        """Adds each unit's gradient, times its factor or whole, to its job's sum."""
        scales = None if factors is None else factors.unsqueeze(2)
        for term in self.terms:
            term.add(scales)

    def are_finite(self) -> bool:
        return math.isfinite(sum(each.sum().item() for term in self.terms for each in term.tensors))

    def zero_non_finite(self) -> None:
        for term in self.terms:
            for tensor in term.tensors:
                tensor.nan_to_num_(0.0, 0.0, 0.0)


class Backend(Protocol):
    """A way to find a model's per-example gradients."""

    stacks: bool  # whether it takes several jobs at once
    is_random: bool  # whether it may draw from torch's generator
    is_perceptron: bool  # whether it needs neither autograd nor float32
    floats_a_row: int  # about how much memory it needs

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        """A function that reads the current `weights`, and whose gradients add to `sums`."""


@dataclass(slots=True)
class Explicit:
    """Gradients written out: [jobs, units, size]."""

    gradients: Tensor
    sums: Tensor

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.gradients,)

    def squared_norms(self) -> Tensor:
        return _squares(self.gradients)

    def add(self, scales: Tensor | None) -> None:
        each = self.gradients
        total = each.sum(1) if scales is None else torch.bmm(scales.mT, each)
        self.sums.add_(total.view(self.sums.shape))


@dataclass(slots=True)
class FactoredTerm:
    """A unit's gradient is the sum over its positions of backprop times input.

    Both are [jobs, units * positions, width]. Positions are a person's rows, the places of a
    convolution or the tokens of a sequence.
    """

    inputs: Tensor
    backprops: Tensor
    units: int
    weight_sums: Tensor
    bias_sums: Tensor | None

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.inputs, self.backprops

    def squared_norms(self) -> Tensor:
        inputs, backprops = self.tensors
        if inputs.shape[1] == self.units:
            products = _squares(inputs, plus=_LEAST_SQUARE if self.bias_sums is None else ONE)
            return products.mul_(_squares(backprops, plus=_LEAST_SQUARE))
        products = _gram(inputs, self.units)
        if self.bias_sums is not None:
            products.add_(ONE)
        products.mul_(_gram(backprops, self.units))
        return _sum_of_pairs(products, terms=inputs.shape[2] + backprops.shape[2])

    def add(self, scales: Tensor | None) -> None:
        scaled = _scaled(self.backprops, scales)
        _add_product(self.weight_sums, scaled.mT, self.inputs)
        if self.bias_sums is not None:
            self.bias_sums.add_(scaled.sum(1))


@dataclass(slots=True)
class Lookups:
    """An embedding's gradient for one job: each token [1, positions] gets its backprop."""

    tokens: Tensor
    backprops: Tensor
    units: int
    sums: Tensor

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.backprops,)

    def squared_norms(self) -> Tensor:
        vocabulary, width = self.sums.shape[1:]
        owners = torch.arange(self.units, device=self.tokens.device).unsqueeze(1)
        keys = self.tokens.view(self.units, -1) + owners * vocabulary
        distinct, places = keys.flatten().unique(return_inverse=True)
        rows = self.backprops.new_zeros(len(distinct), width).index_add_(
            0, places, self.backprops[0]
        )
        # The margin covers rounding when a token's backprops cancel, as in _sum_of_pairs.
        squares = _CANCELLATION_MARGIN * _squares(self.backprops.reshape(self.units, -1))
        return squares.index_add_(0, distinct // vocabulary, _squares(rows)).unsqueeze(0)

    def add(self, scales: Tensor | None) -> None:
        self.sums[0].index_add_(0, self.tokens[0], _scaled(self.backprops, scales)[0])


def dense_terms(
    inputs: Tensor,
    backprops: Tensor,
    *,
    units: int,
    weight_sums: Tensor | None,
    bias_sums: Tensor | None,
    clipped: bool,
) -> list[Term]:
    """The terms of a matrix product with a bias, in the form that takes the least arithmetic."""
    jobs, rows, width = inputs.shape
    positions, outputs = rows // units, backprops.shape[2]
    cheaper = not clipped or positions == 1 or 2 * positions * (width + outputs) < width * outputs
    if weight_sums is not None and cheaper:
        return [FactoredTerm(inputs, backprops, units, weight_sums, bias_sums)]
    terms: list[Term] = []
    by_unit = backprops.reshape(jobs * units, positions, outputs)
    if weight_sums is not None:
        products = torch.bmm(by_unit.mT, inputs.reshape(jobs * units, positions, width))
        terms.append(Explicit(products.view(jobs, units, -1), weight_sums))
    if bias_sums is not None:
        terms.append(Explicit(by_unit.sum(1).view(jobs, units, -1), bias_sums))
    return terms


def explicit_term(gradients: Tensor, *, units: int, sums: Tensor) -> Term:
    """The term of one gradient a row, [jobs, rows, ...]."""
    jobs, rows = gradients.shape[:2]
    if rows == units:
        return Explicit(gradients.reshape(jobs, units, -1).contiguous(), sums)
    return Explicit(gradients.reshape(jobs, units, rows // units, -1).sum(2), sums)


def _add_product(sums: Tensor, left: Tensor, right: Tensor) -> None:
    if sums.ndim != 3:
        sums.add_(torch.bmm(left, right).view(sums.shape))
    elif sums.is_contiguous():
        sums.baddbmm_(left, right)
    else:
        sums.add_(torch.bmm(left, right))  # into a strided view, torch multiplies job by job


def _squares(values: Tensor, *, plus: Tensor | None = None) -> Tensor:
    if (length := values.shape[-1]) > 4 * _NORM_BLOCK:
        whole, rest = values.split([length - length % _NORM_BLOCK, length % _NORM_BLOCK], dim=-1)
        blocks: Tensor = vector_norm(whole.unflatten(-1, (-1, _NORM_BLOCK)), dim=-1)
        return blocks.square_().sum(-1).add_(_squares(rest, plus=plus))
    norms: Tensor = vector_norm(values, dim=-1)
    return norms.mul_(norms) if plus is None else torch.addcmul(plus, norms, norms, out=norms)


def _gram(values: Tensor, units: int) -> Tensor:
    by_unit: Tensor = values.unflatten(1, (units, -1))
    gram = by_unit @ by_unit.mT
    gram.diagonal(dim1=2, dim2=3).add_(_LEAST_SQUARE)
    return gram


def _sum_of_pairs(products: Tensor, *, terms: int) -> Tensor:
    """Each product took `terms` additions, so it is less exact the wider the layer.

    The sum is off by at most their rounding, times the positions, times the diagonal's sum. That
    is added in full as the sum cancels, and is a small relative error where it does not.
    """
    diagonal, total = products.diagonal(dim1=2, dim2=3), products.sum((2, 3)).clamp_(min=0)
    cancelled = diagonal.sum(2).sub_(total, alpha=2).clamp_(min=0)
    total.add_(cancelled, alpha=terms * _ROUNDING_A_TERM * products.shape[2])
    return total.add_(diagonal.sqrt().sum(2).square_(), alpha=_CANCELLATION_MARGIN)


def _scaled(backprops: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return backprops
    if scales.shape[1] != backprops.shape[1]:
        scales = scales.repeat_interleave(backprops.shape[1] // scales.shape[1], dim=1)
    return backprops * scales
