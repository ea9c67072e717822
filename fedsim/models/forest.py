"""A sum of ordinary decision trees, as plain arrays that are stored without pickle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MOST_NODES = 255  # in a tree, so that a row's node fits a byte
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Forest:
    """Each array has an entry for each node, tree after tree.

    `left` and `right` count from the tree's root, and lie after their parent. A leaf has 0 for
    both. A row goes right if its `feature` is above the `cut`, and its leaf's `value` is added to
    the tree's output. `sizes` and `outputs` have an entry for each tree.
    """

    sizes: NDArray[np.int64]
    outputs: NDArray[np.int64]
    feature: NDArray[np.int64]
    cut: NDArray[np.float32]
    left: NDArray[np.int64]
    right: NDArray[np.int64]
    value: NDArray[np.float64]

    @classmethod
    def of(cls, trees: Sequence[tuple[int, NDArray[Any]]]) -> Self:
        """From each tree's output, and its nodes as scikit-learn's histogram boosting has them."""

        def joined(field: str, kind: type[np.generic]) -> NDArray[Any]:
            return np.concatenate([np.zeros(0), *(nodes[field] for _, nodes in trees)]).astype(kind)

        exact = joined("num_threshold", np.float64)
        cut = exact.astype(np.float32)
        return cls(
            sizes=np.array([len(nodes) for _, nodes in trees], np.int64),
            outputs=np.array([output for output, _ in trees], np.int64),
            feature=joined("feature_idx", np.int64),
            # Rounded down, a cut parts single-precision features as the exact one does.
            cut=np.where(cut > exact, np.nextafter(cut, -np.inf), cut),
            left=joined("left", np.int64),
            right=joined("right", np.int64),
            value=joined("value", np.float64),
        )

    def fits(self, *, features: int, outputs: int) -> bool:
        """Whether the arrays make trees over so many features and outputs."""
        whole = (self.sizes, self.outputs, self.feature, self.left, self.right)
        nodes = (self.feature, self.cut, self.left, self.right, self.value)
        if (
            any(each.dtype != np.int64 or each.ndim != 1 for each in whole)
            or self.outputs.shape != self.sizes.shape
            or not ((self.sizes > 0) & (self.sizes <= MOST_NODES)).all()
            or any(each.shape != (self.sizes.sum(),) for each in nodes)
        ):
            return False
        size = np.repeat(self.sizes, self.sizes)
        place = np.arange(len(size)) - np.repeat(self.sizes.cumsum() - self.sizes, self.sizes)
        children = np.stack([self.left, self.right])
        return bool(
            (
                (children == 0).all(axis=0) | ((children > place) & (children < size)).all(axis=0)
            ).all()
            and np.isin(self.feature, np.arange(features)).all()
            and np.isin(self.outputs, np.arange(outputs)).all()
            and np.isfinite(self.value).all()
        )

    def add_to(self, scores: NDArray[np.float64], features: NDArray[np.float32]) -> None:
        """Adds the trees' values to `scores`, which are [rows, outputs]."""
        splits = list(
            zip(*(a.tolist() for a in (self.feature, self.left, self.right)), strict=True)
        )
        ends = self.sizes.cumsum().tolist()
        for start in range(0, len(features) if ends else 0, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            columns = np.ascontiguousarray(features[rows].T)
            totals = np.zeros((scores.shape[1], columns.shape[1]))
            for root, end, output in zip([0, *ends], ends, self.outputs.tolist(), strict=False):
                # From the leaves up, the leaf that each row would reach from each node. This is
                # arithmetic on bytes, which is far quicker than following rows down.
                reached: list[Any] = list(np.arange(end - root, dtype=np.uint8)[:, None])
                for node in reversed(range(root, end)):
                    feature, left, right = splits[node]
                    if left:
                        above = (columns[feature] > self.cut[node]).view(np.uint8)
                        low, high = reached[left], reached[right]
                        reached[node - root] = low + above * (high - low)
                totals[output] += self.value[root:end].take(reached[0])
            scores[rows] += totals.T
