"""Exact sums of one vector a row, which one unit moves by a length of at most 1."""

import math

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import JUST_UNDER_ONE, STEPS_PER_UNIT


def cut(vectors: Floats, bound: float) -> Floats:
    """Each row shortened to at most `bound`. One whose length is not finite becomes zero."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        shortened: Floats = vectors * (bound / np.maximum(lengths, bound))[:, None]
    shortened[~np.isfinite(lengths)] = 0
    return shortened


def bounded_steps(vectors: Floats, shares: Floats, *, outer: bool) -> NDArray[np.int64]:
    """The sum, in steps, of the vectors or of their `outer` products, whatever they hold.

    Each is cut to a length of 1, weighted by its share and rounded towards zero, so the sum is
    exact. The `shares` of one unit's rows must add up to at most 1.
    """
    vectors, scales = cut(vectors, JUST_UNDER_ONE), shares[:, None] * STEPS_PER_UNIT
    if outer:
        factors = np.trunc(vectors * np.sqrt(scales))
        total = (factors.T @ factors).ravel()
    else:
        total = np.trunc(vectors * scales).sum(axis=0)
    assert len(vectors) * STEPS_PER_UNIT < math.ldexp(1, 53)  # or floats would not add exactly
    steps: NDArray[np.int64] = total.astype(np.int64)
    return steps
