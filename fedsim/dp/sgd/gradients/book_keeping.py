"""Norms and weighted sums of per-example gradients, from the form that is cheapest for each layer.

A dense layer's gradient for one row is the outer product of the layer's input and the gradient at
its output. Norms and weighted sums follow from those two factors, with one backward pass and no
gradient per example in memory (book-keeping: Bu, Wang, Zha and Karypis 2023).

A term that is given bfloat16 widens it at once, which is exact. So the vector whose norm is taken
is the very one that is scaled and summed, and all of that is done in float32.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedsim.dp.sgd.batches import Microbatch
from fedsim.dp.sgd.gradients.products import Window, add_product, product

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

    sums: Tensor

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
    _finite: bool | None = None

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
        if self._finite is None:
            sums = [each.sum() for term in self.terms for each in term.tensors]
            self._finite = math.isfinite(torch.stack(sums).sum().item())
        return self._finite

    def zero_non_finite(self) -> None:
        for term in self.terms:
            for tensor in term.tensors:
                tensor.nan_to_num_(0.0, 0.0, 0.0)


class Backend(Protocol):
    """A way to find a model's per-example gradients."""

    stacks: bool  # whether it takes several jobs at once
    is_random: bool  # whether it may draw from torch's generator
    uses_autograd: bool
    is_perceptron: bool  # whether it can work in double precision
    is_coarse: bool  # whether it rounds a batch's products to bfloat16
    floats_a_row: int  # about how much memory it needs
    least_floats: int  # in a microbatch that is worth its fixed cost

    def bind(self, weights: Tensor, sums: Tensor) -> Callable[[Microbatch], PerExampleGradients]:
        """A function that reads the current `weights`, and whose gradients add to `sums`."""


@dataclass(slots=True)
class Explicit:
    """Gradients written out: [jobs, units, size]."""

    gradients: Tensor
    sums: Tensor

    def __post_init__(self) -> None:
        if self.gradients.dtype == torch.bfloat16:
            self.gradients = self.gradients.float()

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.gradients,)

    def squared_norms(self) -> Tensor:
        return _squares(self.gradients)

    def add(self, scales: Tensor | None) -> None:
        each = self.gradients
        if each.shape[1] > 1:
            total = each.sum(1) if scales is None else torch.bmm(scales.mT, each)
        else:
            total = each if scales is None else each * scales
        self.sums.add_(total.view(self.sums.shape))

    def written_out(self) -> Tensor:
        """[jobs, units, size]"""
        return self.gradients


@dataclass(slots=True)
class InParts:
    """Gradients written out a few units at a time, and left where they were made."""

    parts: Sequence[Explicit]
    sums: Tensor

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [each.gradients for each in self.parts]

    def squared_norms(self) -> Tensor:
        return torch.cat([each.squared_norms() for each in self.parts], dim=1)

    def add(self, scales: Tensor | None) -> None:
        if scales is not None:  # there may be one for all the units
            scales = scales.expand(-1, sum(each.shape[1] for each in self.tensors), -1)
        first = 0
        for part in self.parts:
            count = part.gradients.shape[1]
            part.add(None if scales is None else scales.narrow(1, first, count))
            first += count

    def written_out(self) -> Tensor:
        return torch.cat(list(self.tensors), dim=1)


@dataclass(slots=True)
class OuterProducts:
    """A unit's gradient is the sum over its positions of backprop times input.

    Both are [jobs, units * positions, width]. Positions are a person's rows, the places of a
    convolution or the tokens of a sequence. With no `units`, only each job's total is wanted.
    """

    inputs: Tensor
    backprops: Tensor
    units: int | None
    sums: Tensor
    bias_sums: Tensor | None

    def __post_init__(self) -> None:
        if self.inputs.dtype == torch.bfloat16:
            self.inputs, self.backprops = self.inputs.float(), self.backprops.float()

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.inputs, self.backprops

    def squared_norms(self) -> Tensor:
        inputs, backprops = self.inputs, self.backprops
        if inputs.shape[1] == self.units:
            products = _squares(inputs, plus=_LEAST_SQUARE if self.bias_sums is None else ONE)
            return products.mul_(_squares(backprops, plus=_LEAST_SQUARE))
        products = _gram(inputs, self.units or 1)
        if self.bias_sums is not None:
            products.add_(ONE)
        products.mul_(_gram(backprops, self.units or 1))
        return _sum_of_pairs(products, terms=inputs.shape[2] + backprops.shape[2])

    def add(self, scales: Tensor | None) -> None:
        scaled = _scaled(self.backprops, scales)
        add_product(self.sums, scaled.mT, self.inputs)
        if self.bias_sums is not None:
            self.bias_sums.add_(scaled.sum(1))

    def by_unit(self) -> list[Tensor]:
        """The two factors, as [jobs, units, positions, width]."""
        return [each.unflatten(1, (self.units or 1, -1)) for each in self.tensors]

    def written_out(self) -> Tensor:
        """The weight's part alone."""
        inputs, backprops = (each.flatten(0, 1) for each in self.by_unit())
        return product(backprops.mT, inputs).view(len(self.inputs), self.units or 1, -1)


@dataclass(slots=True)
class Convolved:
    """`OuterProducts` for a convolution that moves pixel by pixel, with quicker norms.

    The product of two patches is a sum of products of pixels, each of which serves many pairs.
    Both tensors are [jobs, units * images, height, width, channels].
    """

    images: Tensor
    backprops: Tensor
    units: int
    sums: Tensor
    window: Window

    def __post_init__(self) -> None:
        self.images, self.backprops = self.images.float(), self.backprops.float()

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.images, self.backprops

    def squared_norms(self) -> Tensor:
        pixels, places = (_gram(each.flatten(1, 3), self.units) for each in self.tensors)
        products = places.mul_(self.window.patch_grams(pixels, self.images.shape[2:4]))
        terms = self.images.shape[4] + sum(self.window.size) + self.backprops.shape[4]
        return _sum_of_pairs(products, terms=terms)

    def add(self, scales: Tensor | None) -> None:
        scaled = _scaled(self.backprops.flatten(1, 3), scales)
        _, places, outputs = scaled.shape
        if places <= 4 * outputs:  # oneDNN would take longer to reorder the sum than patches take
            add_product(self.sums, scaled.mT, self.window.patches(self.images))
        else:
            scaled = scaled.view_as(self.backprops)
            self.sums.add_(self.window.kernel_gradients(scaled, self.images))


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
        distinct, places = self._keys().unique(return_inverse=True)
        rows = self.backprops.new_zeros(len(distinct), width).index_add_(
            0, places, self.backprops[0]
        )
        # The margin covers rounding when a token's backprops cancel, as in _sum_of_pairs.
        squares = _CANCELLATION_MARGIN * _squares(self.backprops.reshape(self.units, -1))
        return squares.index_add_(0, distinct // vocabulary, _squares(rows)).unsqueeze(0)

    def add(self, scales: Tensor | None) -> None:
        self.sums[0].index_add_(0, self.tokens[0], _scaled(self.backprops, scales)[0])

    def written_out(self) -> Tensor:
        vocabulary, width = self.sums.shape[1:]
        tables = self.backprops.new_zeros(self.units * vocabulary, width)
        return tables.index_add_(0, self._keys(), self.backprops[0]).view(1, self.units, -1)

    def _keys(self) -> Tensor:
        """Each position's place in a table of every unit's every token."""
        owners = torch.arange(self.units, device=self.tokens.device).unsqueeze(1)
        return (self.tokens.view(self.units, -1) + owners * self.sums.shape[1]).flatten()


def factors_pay(positions: int, size: int, *, work_a_pair: int) -> bool:
    """Whether a unit's norm is quicker from pairs of positions than from its gradient of `size`."""
    reading = min(2 + size / 2048, 48)  # a large gradient leaves the cache
    return positions**2 * work_a_pair <= size * (positions / 2 + reading)


def row_sums(parts: Tensor, units: int | None, sums: Tensor) -> Term:
    """The term of gradients [jobs, ...] that come whole, one or more for each unit in turn."""
    parts = parts.reshape(len(sums), units or 1, -1, sums[0].numel())
    return Explicit(parts[:, :, 0].contiguous() if parts.shape[2] == 1 else parts.sum(2), sums)


def merged(terms: Iterable[Term], shared: Collection[int]) -> list[Term]:
    """Makes one term of those whose sums are at each `shared` address.

    The norm of a weight that is used twice is that of the sum of its uses.
    """
    groups: dict[object, list[Term]] = {}
    for place, term in enumerate(terms):
        address = term.sums.data_ptr()
        groups.setdefault(address if address in shared else (place,), []).append(term)
    return [group[0] if len(group) == 1 else _sum_of_uses(group) for group in groups.values()]


def _sum_of_uses(uses: list[Term]) -> Term:
    dense = [each for each in uses if isinstance(each, OuterProducts)]
    if len(dense) == len(uses):  # each use is then only more positions
        sides = zip(*(each.by_unit() for each in dense), strict=True)
        inputs, backprops = (torch.cat(side, dim=2).flatten(1, 2) for side in sides)
        return OuterProducts(inputs, backprops, dense[0].units, dense[0].sums, None)
    first, second, *others = cast("list[Explicit | InParts | OuterProducts | Lookups]", uses)
    total = first.written_out() + second.written_out()
    for each in others:
        total += each.written_out()
    return Explicit(total, uses[0].sums)


def cheapest(terms: Iterable[Term]) -> list[Term]:
    """Writes out the factored terms that have too many positions to pay."""
    found: list[Term] = []
    for term in terms:
        if isinstance(term, OuterProducts) and term.units:
            (_, rows, width), outputs = term.inputs.shape, term.sums.shape[1]
            pays = factors_pay(rows // term.units, width * outputs, work_a_pair=width + outputs)
            if rows > term.units and not pays:
                if term.bias_sums is not None:
                    found.append(row_sums(term.backprops, term.units, term.bias_sums))
                term = Explicit(term.written_out(), term.sums)
        found.append(term)
    return found


def _squares(values: Tensor, *, plus: Tensor | None = None) -> Tensor:
    if (length := values.shape[-1]) > 4 * _NORM_BLOCK:
        whole, rest = values.split([length - length % _NORM_BLOCK, length % _NORM_BLOCK], dim=-1)
        blocks: Tensor = vector_norm(whole.unflatten(-1, (-1, _NORM_BLOCK)), dim=-1)
        return blocks.square_().sum(-1).add_(_squares(rest, plus=plus))
    norms: Tensor = vector_norm(values, dim=-1)
    return norms.mul_(norms) if plus is None else torch.addcmul(plus, norms, norms, out=norms)


def _gram(values: Tensor, units: int) -> Tensor:
    by_unit = values.reshape(len(values) * units, -1, values.shape[2])
    gram: Tensor = product(by_unit, by_unit.mT).unflatten(0, (-1, units))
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
    if scales.shape[1] not in (1, backprops.shape[1]):
        scales = scales.repeat_interleave(backprops.shape[1] // scales.shape[1], dim=1)
    return backprops * scales
