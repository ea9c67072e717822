"""A Gaussian copula whose correlations come from coarse, noisy two-way tables.

Each column is a standard normal variable cut into cells. Categories are cut in their listed
order, so the copula sees only the dependence that follows that order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Grouped
from fedsim.dp.synthetic.columns.domain import ColumnModel
from fedsim.dp.synthetic.graphical.bayesian_network import Cells
from fedsim.dp.synthetic.methods.base import FitTask

_TERMS = 200
_CORRELATIONS = np.linspace(-0.995, 0.995, 399)
_POWERS = _CORRELATIONS[:, None] ** np.arange(1, _TERMS + 1)


@dataclass(frozen=True)
class GaussianCopula:
    shares: tuple[Floats, ...]
    factor: Floats  # times its own transpose, the correlation matrix

    def sample(self, rows: int, rng: np.random.Generator) -> Cells:
        normals = self.factor @ rng.standard_normal((len(self.factor), rows))
        cuts = [_cuts(shares) for shares in self.shares]
        return np.stack([np.searchsorted(c, z) for c, z in zip(cuts, normals, strict=True)])

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"factor": self.factor, "shares": np.concatenate(self.shares)}

    @classmethod
    def from_arrays(cls, sizes: Sequence[int], arrays: Mapping[str, NDArray[Any]]) -> Self:
        shares = np.split(arrays["shares"].reshape(sum(sizes)), np.cumsum(sizes)[:-1])
        return cls(tuple(shares), arrays["factor"].reshape(len(sizes), len(sizes)))


def fit_copula(task: FitTask) -> GaussianCopula:
    task.progress("Measuring correlations", 0.3)
    counts, domain, pairs = task.counts, task.domain, task.cliques(2)
    share = counts.filter.left / max(len(pairs), 1)
    # Halves lose some of the signal, but carry the least noise.
    parts = 2 if counts.deviation(share) * 200 > domain.rows else 6
    axes = [_coarser(column, parts) for column in domain.columns]
    shares = [np.bincount(a.groups, c.weights) for a, c in zip(axes, domain.columns, strict=True)]
    scores, expansions = zip(*(_scores(each / each.sum()) for each in shares), strict=True)

    correlations = np.eye(len(axes))
    answers = counts([((axes[a], axes[b]), share) for a, b in pairs])
    for (a, b), answer in zip(pairs, answers, strict=True):
        covariance = scores[a] @ answer.values @ scores[b] / domain.rows
        noise = answer.deviation * np.linalg.norm(scores[a]) * np.linalg.norm(scores[b])
        # Shrunk by its own noise, so that independent columns stay independent.
        covariance *= max(1 - (2 * noise / domain.rows) ** 2 / max(covariance**2, 1e-18), 0)
        # Mehler's formula gives the scores' covariance at each latent correlation.
        curve = np.maximum.accumulate(_POWERS @ (expansions[a] * expansions[b]))
        estimate = np.interp(covariance, curve, _CORRELATIONS) if covariance else 0.0
        correlations[a, b] = correlations[b, a] = estimate
    values, vectors = np.linalg.eigh(correlations)
    factor = vectors * np.sqrt(values.clip(1e-6))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    return GaussianCopula(tuple(column.shares for column in domain.columns), factor)


def _cuts(shares: Floats) -> Floats:
    cuts: Floats = ndtri(shares.cumsum()[:-1].clip(1e-12, 1 - 1e-12))
    return cuts


def _coarser(column: ColumnModel, parts: int) -> Grouped:
    """The column cut as near to equal parts as its cells allow."""
    groups, reached = np.array(column.axis.groups), column.shares.cumsum()[:-1]
    if not len(reached):
        return column.axis
    cuts = np.unique([np.abs(reached - part / parts).argmin() for part in range(1, parts)])
    return Grouped(fine=column.axis.fine, groups=tuple(np.searchsorted(cuts, groups).tolist()))


def _scores(shares: Floats) -> tuple[Floats, Floats]:
    """The latent variable's mean in each cell, and that step function's Hermite coefficients."""
    cuts = _cuts(shares)
    density = np.exp(-(cuts**2) / 2) / np.sqrt(2 * np.pi)
    scores = -np.diff(density, prepend=0, append=0) / shares
    coefficients = np.zeros(_TERMS)
    before, hermite = np.zeros_like(cuts), np.ones_like(cuts)
    for degree in range(_TERMS):
        coefficients[degree] = np.diff(scores) @ (density * hermite) / np.sqrt(degree + 1)
        before, hermite = hermite, (cuts * hermite - np.sqrt(degree) * before) / np.sqrt(degree + 1)
    return scores, coefficients
