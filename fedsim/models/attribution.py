"""The built-in table models in double precision, and each output split among the inputs.

An effect is measured from a reference that the shared model holds, so it reads no training row.
The effects and the reference's own output add up to the row's output.
"""

import copy
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.dp.floats import Floats
from fedsim.models.boosted import BoostedModel

_VALUES_AT_ONCE, _MOST_ROWS, _TREES_AT_ONCE = 1 << 21, 4096, 64
_LEAST_STEP = 1e-9  # below which a secant is mostly rounding


class _Precise:
    """In single precision the order of a sum shows in the sixth figure, and runtimes differ."""

    def __init__(self, module: nn.Module, width: int) -> None:
        self.module = copy.deepcopy(module).cpu().double().requires_grad_(False)
        self._step = max(16, min(_MOST_ROWS, _VALUES_AT_ONCE // width))

    def outputs(self, features: NDArray[np.float32]) -> Floats:
        """[rows, outputs]."""
        return torch.cat([*map(self.module, self._blocks(features))]).numpy()

    def _blocks(self, rows: NDArray[np.floating]) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(np.array(rows, np.float64)).split(self._step))


class DenseNetwork(_Precise):
    """A linear model or an MLP. Its reference is the row whose features are all zero."""

    def __init__(self, module: nn.Sequential) -> None:
        linear = [layer for layer in module if isinstance(layer, nn.Linear)]
        super().__init__(module, max(max(layer.weight.shape) for layer in linear))
        self.layers = list(self.module.children())
        self.weights: list[tuple[Floats, Floats]] = [
            (layer.weight.numpy().T, layer.bias.numpy())
            for layer in self.layers
            if isinstance(layer, nn.Linear)
        ]

    @property
    def reference(self) -> Floats:
        """The reference's outputs."""
        return self.outputs(np.zeros((1, len(self.weights[0][0])), np.float32)).ravel()

    def effects(self, features: NDArray[np.float32], contrast: Floats) -> Floats:
        """[rows, features], of the outputs weighted by `contrast`: [rows or 1, outputs].

        This is DeepLIFT's rescale rule (Shrikumar et al. 2017): backpropagation with each
        activation's secant from the reference in place of its slope. With one hidden layer it is
        integrated gradients, exactly, and with none each weight times its feature.
        """
        contrasts = self._blocks(np.broadcast_to(contrast, (len(features), contrast.shape[1])))
        return torch.cat([*map(self._rescale, self._blocks(features), contrasts)]).numpy()

    def _rescale(self, features: Tensor, multipliers: Tensor) -> Tensor:
        values, origin, secants = features, torch.zeros(1, features.shape[1]).double(), []
        for layer in self.layers[:-1]:
            step = values - origin
            values, origin = layer(values), layer(origin)
            if not isinstance(layer, nn.Linear):
                slope = 1 - origin**2 if isinstance(layer, nn.Tanh) else (origin > 0).double()
                secants.append(((values - origin) / step).where(step.abs() > _LEAST_STEP, slope))
        for layer in reversed(self.layers):
            if isinstance(layer, nn.Linear):
                multipliers = multipliers @ layer.weight
            else:
                multipliers = multipliers * secants.pop()
        return multipliers * features


class Boosted(_Precise):
    """Tables and trees. Its reference draws each column's bin apart, by their noisy `shares`."""

    def __init__(self, module: BoostedModel, shares: list[Floats]) -> None:
        super().__init__(module, len(module.intercept) * max(len(shares), _TREES_AT_ONCE))
        self.intercept, self.leaves = (
            each.detach().double().numpy() for each in (module.intercept, module.leaves)
        )
        self.tables = [module.table(j).astype(np.float64) for j in range(len(shares))]
        floored = (np.maximum(each, 0) + 1e-12 for each in shares)
        self._shares = [each / each.sum() for each in floored]
        self._columns = module.tree_columns.numpy()
        self._bits = 1 << np.arange(self._columns.shape[1])
        self._cuts, self._orders = module.tree_cuts.numpy(), module.order

    @cached_property
    def answers(self) -> list[NDArray[np.uint8]]:
        """For each column, [bins, trees]: the bits of the leaf's number that the bin decides."""
        passes = (self._orders(j)[:, None, None] > self._cuts for j in range(len(self.tables)))
        return [
            ((each & (self._columns == j)) @ self._bits).astype(np.uint8)
            for j, each in enumerate(passes)
        ]

    @property
    def reference(self) -> Floats:
        """The mean outputs of the reference."""
        means = sum(shares @ table for shares, table in zip(self._shares, self.tables, strict=True))
        first_leaves = self.leaves[:, 0] - self._shapley[:, 0].sum(axis=1)
        return np.asarray(self.intercept + means + first_leaves.sum(axis=0))

    def effects(self, features: NDArray[np.float32], contrast: Floats) -> Floats:
        """[rows, columns], of the outputs weighted by `contrast`: [rows or 1, outputs].

        These are exact Shapley values. For a table that is its entry less its mean.
        """
        bins, effects = features.astype(np.int64), np.zeros(features.shape)
        for j, (shares, table) in enumerate(zip(self._shares, self.tables, strict=True)):
            effects[:, j] = ((table - shares @ table)[bins[:, j]] * contrast).sum(axis=1)
        shapley = self._shapley
        if len(contrast) == 1:
            shapley, contrast = shapley @ contrast.T, np.ones((1, 1))
        contrast = np.broadcast_to(contrast, (len(bins), contrast.shape[1]))
        for trees in self._groups():
            used, places = np.unique(self._columns[trees], return_inverse=True)
            by_column = np.einsum("tlso,tsc->tlco", shapley[trees], np.eye(len(used))[places])
            bags = torch.from_numpy(by_column.reshape(-1, len(used) * contrast.shape[1]))
            answers = {j: np.ascontiguousarray(self.answers[j][:, trees]) for j in used}
            firsts = np.arange(len(trees), dtype=np.int32) * shapley.shape[1]
            for start in range(0, len(bins), self._step):
                rows = slice(start, start + self._step)
                leaves = reduce(np.add, (answers[j].take(bins[rows, j], axis=0) for j in used))
                sums = nn.functional.embedding_bag(
                    torch.from_numpy(leaves + firsts), bags, mode="sum"
                )
                parts = sums.numpy().reshape(len(leaves), len(used), -1)
                effects[rows, used] += np.einsum("rco,ro->rc", parts, contrast[rows])
        return effects

    def _groups(self) -> list[NDArray[np.int64]]:
        trees = np.arange(len(self.leaves))
        return [trees[first : first + _TREES_AT_ONCE] for first in trees[::_TREES_AT_ONCE]]

    @cached_property
    def _shapley(self) -> Floats:
        """[trees, leaves, levels, outputs]. A column's value is at its first level in the tree.

        With M_c the mean over column c, its value is (1 - M_c) times the product over the others
        of (q + (1 - q) M_k), on the leaves, integrated over q from 0 to 1 (Owen 1972). That is a
        polynomial in q, so a few Gauss-Legendre nodes give it exactly.
        """
        (count, leaves, outputs), depth = self.leaves.shape, len(self._bits)
        values = np.zeros((count, leaves, depth, outputs))
        nodes, weights = np.polynomial.legendre.leggauss(depth // 2 + 1)
        for tree in range(count):
            means = self._means(tree)
            for level, own in means.items():
                found = np.broadcast_to(self.leaves[tree], (len(nodes), leaves, outputs))
                for other in (each for each in means.values() if each is not own):
                    mean = other @ found
                    found = mean + (nodes[:, None, None] + 1) / 2 * (found - mean)
                values[tree, :, level] = np.tensordot(weights / 2, found - own @ found, 1)
        return values

    def _means(self, tree: int) -> dict[int, Floats]:
        """By each column's first level, the matrix that averages the leaves over that column."""
        columns, leaves, means = self._columns[tree], np.arange(self.leaves.shape[1]), {}
        for column, level in zip(*np.unique(columns, return_index=True), strict=True):
            own = self._bits[columns == column].sum()
            chances = np.bincount(self.answers[column][:, tree], self._shares[column], len(leaves))
            means[level] = (leaves[:, None] & ~own == leaves & ~own) * chances[leaves & own]
        return means


def table_network(module: nn.Module, shares: list[Floats]) -> DenseNetwork | Boosted | None:
    """None unless it is built as a built-in table model is. `shares` are a boosted model's."""
    if type(module) is BoostedModel:
        return Boosted(module, shares)
    kinds = [type(layer) for layer in module.children()]
    is_dense = (
        len(kinds) % 2 and {*kinds[::2]} == {nn.Linear} and {*kinds[1::2]} <= {nn.ReLU, nn.Tanh}
    )
    return DenseNetwork(module) if type(module) is nn.Sequential and is_dense else None
