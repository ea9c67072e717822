"""The model as sites and coordinator work on it: plain arrays, with one score for two classes."""

from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedsim.data.encoding.binned import MOST_BINS
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays
from fedsim.errors import ProtocolError

Codes = NDArray[np.uint8]  # [columns, rows]
Whole = NDArray[np.int64]
Number = TypeVar("Number", bound=np.number)

DEPTH, MOST_TREES = 6, 1000
_ROWS_A_BLOCK = 1 << 15


def most_weights(columns: int, outputs: int) -> int:
    return (1 + columns * MOST_BINS + (MOST_TREES << DEPTH)) * outputs


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The arrays of a `fedsim.models.BoostedModel`, under the same names."""

    bins: Whole
    intercept: Floats
    tables: Floats
    orders: Whole
    tree_columns: Whole
    tree_cuts: Whole
    leaves: Floats

    @classmethod
    def constant(cls, bins: Whole, intercept: Floats) -> Self:
        width, none = len(intercept), np.zeros((0, DEPTH), np.int64)
        orders = np.concatenate([np.arange(size) for size in bins])
        tables, leaves = np.zeros((len(orders), width)), np.zeros((0, 2**DEPTH, width))
        return cls(bins, intercept, tables, orders, none, none, leaves)

    @classmethod
    def sent_in(cls, public: Arrays, *, bins: Whole, width: int) -> Self:
        """Raises ProtocolError unless the request holds a model of these columns and outputs."""
        like, trees = cls.constant(bins, np.zeros(width)).arrays(), len(public.get("leaves", ()))
        for name, own in like.items():
            shape = own.shape if len(own) else (min(trees, MOST_TREES), *own.shape[1:])
            if name not in public or public[name].shape != shape:
                raise ProtocolError("The request's model does not fit its columns.")
        found = {name: public[name].astype(own.dtype) for name, own in like.items()}
        found["tree_columns"] %= len(bins)
        return replace(cls(**found), bins=bins)

    def arrays(self) -> dict[str, NDArray[np.number]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def sent(self) -> Arrays:
        """Each request brings the whole model, so the leaves travel in half precision."""
        trees = {"tree_columns": "u2", "tree_cuts": "u1", "orders": "u1", "leaves": "f2"}
        return {name: each.astype(trees.get(name, "f8")) for name, each in self.arrays().items()}

    def by_column(self, array: NDArray[Number]) -> list[NDArray[Number]]:
        """Views of each column's part of the tables, or of the orders."""
        return np.split(array, np.cumsum(self.bins)[:-1])

    def rescaled(self, level: Floats, slope: float) -> Self:
        """The model whose scores are level + slope * these."""
        intercept, leaves = level + slope * self.intercept, slope * self.leaves
        return replace(self, intercept=intercept, tables=slope * self.tables, leaves=leaves)

    def with_trees(self, columns: Whole, cuts: Whole) -> Self:
        """With further trees, whose leaves are zero."""
        leaves = np.zeros((len(columns), *self.leaves.shape[1:]))
        return replace(
            self,
            tree_columns=np.vstack([self.tree_columns, columns]),
            tree_cuts=np.vstack([self.tree_cuts, cuts]),
            leaves=np.vstack([self.leaves, leaves]),
        )


class Scorer:
    """Scores fixed rows. It carries on from the last model, to the same bits as from nothing."""

    def __init__(self, codes: Codes) -> None:
        self.codes, self._scores = codes, np.zeros(0)
        self._last: tuple[Ensemble, int] | None = None
        self._orders, self._ranks = np.zeros(0, np.int64), list(codes)

    def scores(self, model: Ensemble, *, trees: int | None = None) -> Floats:
        """[outputs, rows], from the tables and the first `trees`. The caller must not change it."""
        trees, done = len(model.leaves) if trees is None else trees, self._trees_done(model)
        if done is None or done > trees:
            self._scores, done = self._additive(model), 0
        for tree in range(done, trees):
            places = self.leaves(model, tree).astype(np.intp)
            for own, values in zip(self._scores, model.leaves[tree].T, strict=True):
                own += values.take(places)
        self._last = (model, trees)
        return self._scores

    def leaves(self, model: Ensemble, tree: int) -> NDArray[np.uint8]:
        """The leaf that each row reaches."""
        if not np.array_equal(self._orders, model.orders):
            pairs = zip(model.by_column(model.orders.astype(np.uint8)), self.codes, strict=True)
            self._orders, self._ranks = model.orders, [own.take(each) for own, each in pairs]
        leaves = np.zeros(self.codes.shape[1], np.uint8)
        levels = zip(model.tree_columns[tree], model.tree_cuts[tree].tolist(), strict=True)
        for column, cut in reversed(list(levels)):
            leaves += leaves
            leaves += (self._ranks[column] > cut).view(np.uint8)
        return leaves

    def _trees_done(self, model: Ensemble) -> int | None:
        if self._last is None:
            return None
        last, trees = self._last
        for name, own in model.arrays().items():
            part = slice(trees if name.startswith(("tree_", "leaves")) else None)
            if not np.array_equal(own[part], getattr(last, name)[part]):
                return None
        return trees

    def _additive(self, model: Ensemble) -> Floats:
        scores = np.repeat(model.intercept[:, None], self.codes.shape[1], axis=1)
        tables = [each.T.copy() for each in model.by_column(model.tables)]
        for start in range(0, scores.shape[1], _ROWS_A_BLOCK):
            block = slice(start, start + _ROWS_A_BLOCK)
            for table, codes in zip(tables, self.codes[:, block], strict=True):
                scores[:, block] += table.take(codes, axis=1)
        return scores
