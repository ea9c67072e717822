"""Whether columns, and pairs of columns, are distributed alike."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import chdtrc, kolmogorov

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.evaluation.views import REAL, SYNTHETIC, AlignedColumn
from fedsim.settings import Settings

Matrix = list[list[float]]


class ColumnFit(Settings):
    """Two-sample tests, whose p-values are asymptotic. KS needs an order, so text has none."""

    name: str
    tvd: float
    chi_squared: float
    chi_squared_p: float
    ks: float | None
    ks_p: float | None
    labels: tuple[str, ...]
    real_shares: list[float]
    synthetic_shares: list[float]


class PairFit(Settings):
    """Correlation is Pearson's between numbers, and Cramer's V where either column is text."""

    tvd: Matrix
    real_correlations: Matrix
    synthetic_correlations: Matrix


def column_fit(view: AlignedColumn) -> ColumnFit:
    counts = np.stack([view.counts(REAL), view.counts(SYNTHETIC)])
    shares = counts / counts.sum(axis=1, keepdims=True)
    statistic, _, cells = _chi_squared(counts)
    ks, ks_p = _kolmogorov_smirnov(view.numbers[:2]) if view.numbers else (None, None)
    return ColumnFit(
        name=view.name,
        tvd=np.abs(shares[REAL] - shares[SYNTHETIC]).sum() / 2,
        chi_squared=statistic,
        chi_squared_p=float(chdtrc(cells - 1, statistic)) if cells > 1 else 1.0,
        ks=ks,
        ks_p=ks_p,
        labels=view.labels,
        real_shares=shares[REAL].tolist(),
        synthetic_shares=shares[SYNTHETIC].tolist(),
    )


def pair_fit(views: Sequence[AlignedColumn]) -> PairFit:
    distances = np.zeros((len(views), len(views)))
    correlations = np.stack([np.eye(len(views))] * 2)
    for (i, one), (j, other) in combinations(enumerate(views), 2):
        tables = [_crossed(one, other, table) for table in (REAL, SYNTHETIC)]
        real, synthetic = (table / table.sum() for table in tables)
        distances[i, j] = distances[j, i] = np.abs(real - synthetic).sum() / 2
        if not (one.numbers and other.numbers):
            correlations[:, i, j] = correlations[:, j, i] = [_cramers_v(each) for each in tables]
    numeric = {place: view.numbers for place, view in enumerate(views) if view.numbers}
    for table in (REAL, SYNTHETIC):
        pearson = pd.DataFrame({place: each[table] for place, each in numeric.items()}).corr()
        correlations[table][np.ix_(list(numeric), list(numeric))] = pearson.fillna(0).to_numpy()
        np.fill_diagonal(correlations[table], 1)
    return PairFit(
        tvd=distances.tolist(),
        real_correlations=correlations[REAL].tolist(),
        synthetic_correlations=correlations[SYNTHETIC].tolist(),
    )


def _crossed(one: AlignedColumn, other: AlignedColumn, table: int) -> NDArray[np.int64]:
    shape = len(one.labels), len(other.labels)
    cells = one.cells[table].astype(np.int64) * shape[1] + other.cells[table]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def _chi_squared(counts: NDArray[np.int64]) -> tuple[float, int, int]:
    """Pearson's statistic for independence, and the numbers of rows and columns that are used."""
    used = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    expected = np.outer(used.sum(axis=1), used.sum(axis=0) / used.sum())
    return float((np.square(used - expected) / expected).sum()), used.shape[0], used.shape[1]


def _cramers_v(counts: NDArray[np.int64]) -> float:
    """Less what chance alone gives, or a column of many values would seem to go with any other."""
    statistic, rows, columns = _chi_squared(counts)
    excess = max(statistic - (rows - 1) * (columns - 1), 0.0)
    return float(np.sqrt(excess / counts.sum() / max(min(rows, columns) - 1, 1)))


def _kolmogorov_smirnov(samples: Sequence[Floats]) -> tuple[float | None, float | None]:
    one, other = (np.sort(sample[~np.isnan(sample)]) for sample in samples)
    if not (len(one) and len(other)):
        return None, None
    points = np.concatenate([one, other])
    below = [np.searchsorted(each, points, side="right") / len(each) for each in (one, other)]
    distance = float(np.abs(below[0] - below[1]).max())
    root = np.sqrt(len(one) * len(other) / len(points))
    return distance, float(kolmogorov(distance * (root + 0.12 + 0.11 / root)))  # Stephens 1970
