"""The boosted model: a lookup table for each column, and then oblivious trees, over bin numbers."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from fedsim.errors import InputError

_MOST_DEPTH = 8
_TREES_AT_ONCE = 32


class BoostedModel(nn.Module):
    """Its outputs are the intercept, plus an entry of each table, plus a leaf of each tree.

    It has an output for each class, or one for an amount. With two classes the first is zero, so
    the second is the log odds. Level l of tree t asks whether `order(j)[bin] > tree_cuts[t, l]`,
    for the row's bin in column j = `tree_columns[t, l]`. A yes adds 2 ** l to the leaf's number.

    Args:
        bins: How many bins each column has.
        intercept: [outputs].
        tables: [all bins, outputs]: the columns' tables, one after another.
        orders: [all bins]: each bin's place within its column, as the trees see it.
        tree_columns: [trees, depth]. There may be no trees.
        tree_cuts: [trees, depth].
        leaves: [trees, 2 ** depth, outputs].

    Example:
        >>> import torch
        >>> from fedsim.models import BoostedModel
        >>> model = BoostedModel.additive([10.0], [[[0.0], [1.0]], [[2.0], [4.0], [8.0]]])
        >>> model(torch.tensor([[1.0, 2.0]])).item(), model.table(1).tolist()
        (19.0, [[2.0], [4.0], [8.0]])
    """

    bins: Tensor
    orders: Tensor
    tree_columns: Tensor
    tree_cuts: Tensor

    def __init__(
        self,
        *,
        bins: ArrayLike,
        intercept: ArrayLike,
        tables: ArrayLike,
        orders: ArrayLike,
        tree_columns: ArrayLike,
        tree_cuts: ArrayLike,
        leaves: ArrayLike,
    ) -> None:
        super().__init__()
        self.intercept, self.tables, self.leaves = (
            nn.Parameter(torch.from_numpy(np.array(each, np.float32, order="C")))
            for each in (intercept, tables, leaves)
        )
        whole = {
            "bins": bins,
            "orders": orders,
            "tree_columns": tree_columns,
            "tree_cuts": tree_cuts,
        }
        for name, each in whole.items():
            self.register_buffer(name, torch.from_numpy(np.array(each, np.int64, order="C")))
        if not self._is_whole():
            raise InputError("The boosted model's tables and trees do not fit together.")

    @classmethod
    def additive(cls, intercept: ArrayLike, tables: Sequence[ArrayLike]) -> Self:
        """Makes a model with no trees.

        Args:
            intercept: [outputs].
            tables: For each column, [bins, outputs].

        Returns:
            The model.
        """
        bins, none = [len(np.asarray(each)) for each in tables], np.zeros((0, 0))
        return cls(
            bins=bins,
            intercept=intercept,
            tables=np.concatenate(list(map(np.asarray, tables))),
            orders=np.concatenate([np.arange(size) for size in bins]),
            tree_columns=none,
            tree_cuts=none,
            leaves=np.zeros((0, 1, np.size(intercept))),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike]) -> Self:
        """Makes the model again from what was stored or sent.

        Args:
            arrays: Its `state_dict`, as arrays.

        Returns:
            The model.
        """
        try:
            return cls(**arrays)
        except TypeError:
            raise InputError("These are not the weights of a boosted model.") from None

    @property
    def trees(self) -> int:
        """How many trees it has. With none, it is additive."""
        return len(self.leaves)

    def table(self, column: int) -> NDArray[np.float32]:
        """What a column adds to the outputs.

        Args:
            column: Its place among the encoder's `columns`.

        Returns:
            [bins, outputs].
        """
        return np.split(self.tables.detach().numpy(), np.cumsum(self.bins.numpy()))[column]

    def order(self, column: int) -> NDArray[np.int64]:
        """How the trees rank a column's bins.

        Args:
            column: Its place among the encoder's `columns`.

        Returns:
            Each bin's place.
        """
        return np.split(self.orders.numpy(), np.cumsum(self.bins.numpy()))[column]

    def forward(self, features: Tensor) -> Tensor:
        """Scores rows.

        Args:
            features: [rows, columns] of bin numbers.

        Returns:
            [rows, outputs].
        """
        places = features.long().clamp(min=0).minimum(self.bins - 1)
        places += self.bins.cumsum(0) - self.bins
        outputs = self.intercept + self.tables[places].sum(1)
        ranks, cuts = self.orders[places].T.short().contiguous(), self.tree_cuts.short()
        for trees in torch.arange(self.trees).split(_TREES_AT_ONCE) if self.trees else ():
            leaf = torch.zeros(len(trees), len(features), dtype=torch.uint8)
            for level, columns in enumerate(self.tree_columns[trees].T):
                leaf.add_(ranks[columns] > cuts[trees, level, None], alpha=1 << level)
            flat = leaf + trees[:, None] * self.leaves.shape[1]
            outputs = outputs + nn.functional.embedding(flat, self.leaves.flatten(0, 1)).sum(0)
        return outputs

    def _is_whole(self) -> bool:
        columns = self.tree_columns
        if (self.bins.ndim, self.intercept.ndim, columns.ndim) != (1, 1, 2):
            return False
        (trees, depth), bins, outputs = columns.shape, int(self.bins.sum()), len(self.intercept)
        shapes = [each.shape for each in (self.tables, self.orders, self.tree_cuts, self.leaves)]
        return (
            depth <= _MOST_DEPTH
            and shapes == [(bins, outputs), (bins,), (trees, depth), (trees, 1 << depth, outputs)]
            and bool((self.bins > 0).all() and ((columns >= 0) & (columns < len(self.bins))).all())
            and all(each.isfinite().all() for each in self.parameters())
        )
