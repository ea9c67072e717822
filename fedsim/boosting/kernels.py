"""A prior for each column's table: smooth in a number, and independent between categories."""

import numpy as np

from fedsim.data.encoding import BinnedEncoding
from fedsim.data.encoding.columns import MOST_DEVIATIONS, NumberEncoding
from fedsim.dp.floats import Floats

# The parts of a number's prior: a line in its value, a curve in its rank, and each bin by itself.
LINE, CURVE, LONE = 0.2, 0.55, 0.08
CURVE_WIDTH = 0.33  # of the range of ranks
UNSEEN = 0.05  # the variance for a bin in which no row was found, so that it stays near zero
LEAST_VARIANCE = 0.2  # so that a rare flag does not become a huge feature


def shares_of(column: BinnedEncoding) -> Floats:
    """Each bin's share of the rows. Noise may have hidden some, so none is zero."""
    shares: Floats = np.array(column.shares).clip(0) + 1e-4
    return shares / float(shares.sum())


def factor_of(column: BinnedEncoding) -> Floats:
    """A square L such that LL' is the prior. L[bin] has a mean of 0, and a length of about 1."""
    shares, prior = shares_of(column), np.diag(np.where(column.shares, 1, UNSEEN))
    if isinstance(column.source, NumberEncoding) and column.size > 3:
        prior[:-1, :-1] = _smooth(column, column.source, shares[:-1] / shares[:-1].sum())
    factor = np.linalg.cholesky(prior)
    factor -= shares @ factor
    return np.asarray(factor / np.sqrt(max(shares @ (factor**2).sum(axis=1), LEAST_VARIANCE)))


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
