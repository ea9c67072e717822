"""A prior for each column's table: smooth in a number, and independent between categories."""

from typing import NamedTuple

import numpy as np

from fedsim.data.encoding import BinnedEncoding
from fedsim.data.encoding.columns import MOST_DEVIATIONS, NumberEncoding
from fedsim.dp.floats import Floats

# The parts of a number's prior: a line in its value, a curve in its rank, and each bin by itself.
LINE, CURVE, LONE = 0.35, 0.45, 0.05
CURVE_WIDTH = 0.33  # of the range of ranks
UNSEEN = 0.05  # the variance for a bin in which no row was found, so that it stays near zero
LEAST_VARIANCE = 0.2  # so that a rare flag does not become a huge feature
EVEN_SHARE = 0.1  # of the rows, taken as spread evenly, since noise may have hidden a bin's rows


class Shapes(NamedTuple):
    """A column's table is a sum of shapes, whose sizes the prior takes as independent.

    Args:
        values: [bins, shapes], the likeliest first. For a number that is close to a line.
        variances: Of each shape's size. They add up to about 1.
        weights: Of the bins, under which the shapes are orthonormal.
    """

    values: Floats
    variances: Floats
    weights: Floats


def shares_of(column: BinnedEncoding) -> Floats:
    """Each bin's share of the rows. Noise may have hidden some, so none is zero."""
    shares: Floats = np.array(column.shares).clip(0) + 1e-4
    return shares / float(shares.sum())


def shapes_of(column: BinnedEncoding) -> Shapes:
    """The principal components of a number's prior, or contrasts between categories."""
    shares, own = shares_of(column), np.where(column.shares, 1, UNSEEN)
    weights = (1 - EVEN_SHARE) * shares + EVEN_SHARE / column.size
    if isinstance(column.source, NumberEncoding) and column.size > 3:
        prior = np.diag(own)
        prior[:-1, :-1] = _smooth(column, column.source, shares[:-1] / shares[:-1].sum())
        factor = np.linalg.cholesky(prior)
        factor -= shares @ factor
        _, sizes, turn = np.linalg.svd(np.sqrt(weights)[:, None] * factor)
        values, variances = factor @ turn.T / sizes.clip(1e-6), sizes**2
        spread = shares @ (factor**2).sum(axis=1)
    else:
        values, spread = _contrasts(weights), own @ (shares * (1 - shares))
        variances = np.einsum("i,ij->j", own * weights**2, values**2)
        values -= np.einsum("i,ij->j", shares, values)
    return Shapes(values, (variances / max(spread, LEAST_VARIANCE)).clip(1e-12), weights)


def _contrasts(weights: Floats) -> Floats:
    """Helmert's: each bin against all rarer ones. The last has none, so its shape is zero."""
    order = np.argsort(-weights, kind="stable")
    own = weights[order]
    rarer = np.append(np.cumsum(own[::-1])[-2::-1], 0)
    values = np.diag(rarer) - np.tri(len(own), k=-1) * own
    return np.asarray(values / np.sqrt(own * rarer * (own + rarer)).clip(1e-12))[np.argsort(order)]


def _smooth(column: BinnedEncoding, source: NumberEncoding, shares: Floats) -> Floats:
    count, edges = len(shares), np.array(column.edges)
    inner = edges[:-1] / 2 + edges[1:] / 2
    middles = np.r_[edges[0] + (edges[0] - inner[0]), inner, edges[-1] + (edges[-1] - inner[-1])]
    values = source.scale.apply(middles - column.whole / 2, limit=MOST_DEVIATIONS)
    values -= shares @ values
    values /= max(np.sqrt(shares @ values**2), np.abs(values).max() / MOST_DEVIATIONS, 1e-9)
    ranks = (np.cumsum(shares) - shares / 2 + (np.arange(count) + 0.5) / count) / 2
    curve = np.exp(-(((ranks[:, None] - ranks) / CURVE_WIDTH) ** 2))
    lone = np.diag(np.minimum(1 / (count * shares), 10))
    return np.asarray(LINE * np.outer(values, values) + CURVE * curve + LONE * lone)
