"""Distance to the nearest real record, against real rows that the generator never saw.

Rows that sit nearer to the training rows than fresh real ones do have been copied. The converse
proves nothing: only the guarantee does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.evaluation.views import HOLDOUT, REAL, SYNTHETIC, AlignedColumn
from fedsim.settings import Settings

_MOST_QUERIES = 1000
_REFERENCES_A_PASS = 4096


class Distances(Settings):
    """Euclidean, with numbers scaled to the real range and each unlike category counting 1."""

    percentiles: list[float]  # the 0th to the 100th
    copies: float  # the share that match a real row in every column

    @property
    def median(self) -> float:
        return self.percentiles[50]


class Nearest(Settings):
    synthetic: Distances
    holdout: Distances | None


def nearest(views: Sequence[AlignedColumn], rng: np.random.Generator) -> Nearest:
    tables = range(SYNTHETIC, len(views[0].cells))
    real = _identities(views, REAL)
    found = {}
    for table in tables:
        rows = rng.permutation(len(views[0].cells[table]))[:_MOST_QUERIES]
        found[table] = Distances(
            percentiles=np.percentile(_distances(views, table, rows), range(101)).tolist(),
            copies=np.isin(_identities(views, table), real).mean(),
        )
    return Nearest(synthetic=found[SYNTHETIC], holdout=found.get(HOLDOUT))


def _identities(views: Sequence[AlignedColumn], table: int) -> NDArray[np.integer[Any]]:
    columns = {view.name: (view.numbers or view.cells)[table] + 0.0 for view in views}
    return pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy(np.uint64)


def _distances(views: Sequence[AlignedColumn], table: int, rows: NDArray[np.int64]) -> Floats:
    spaces = [_Space(view) for view in views]

    def points(table: int, rows: NDArray[np.int64] | slice) -> NDArray[np.float32]:
        return np.hstack([space.points(table, rows) for space in spaces], dtype=np.float32)

    queries = points(table, rows)
    least, closest = np.full(len(rows), np.inf), np.zeros(len(rows), np.int64)
    for start in range(0, len(views[0].cells[REAL]), _REFERENCES_A_PASS):
        references = points(REAL, slice(start, start + _REFERENCES_A_PASS))
        squares = np.square(references).sum(axis=1) - 2 * queries @ references.T
        best = squares.argmin(axis=1)
        lowest = squares[np.arange(len(rows)), best]
        closest, least = np.where(lowest < least, start + best, closest), np.minimum(least, lowest)
    # Measured again directly, since the quick form cannot tell a tiny distance from zero.
    distances: Floats = np.linalg.norm(queries - points(REAL, closest), axis=1).astype(float)
    return distances


class _Space:
    def __init__(self, view: AlignedColumn) -> None:
        self._view = view
        self._low, self._span = 0.0, 1.0
        if view.numbers and len(present := view.numbers[REAL][~np.isnan(view.numbers[REAL])]):
            self._low, self._span = float(present.min()), float(np.ptp(present)) or 1.0

    def points(self, table: int, rows: NDArray[np.int64] | slice) -> Floats:
        view = self._view
        if view.numbers is None:
            one_hot: Floats = np.eye(len(view.labels))[view.cells[table][rows]] * np.sqrt(0.5)
            return one_hot
        scaled = ((view.numbers[table][rows] - self._low) / self._span).clip(-10, 10)
        return np.column_stack([np.nan_to_num(scaled, nan=0.5), np.isnan(scaled)])
