"""Real numbers as words of the ring of integers modulo 2^64."""

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError

FRACTIONAL_BITS = 26

_SCALE = 2.0**FRACTIONAL_BITS
_CHUNK = 1 << 15


def encode(values: NDArray[np.number], *, cohort_size: int) -> NDArray[np.uint64]:
    """Rounds numbers to multiples of 2^-26. No sum of `cohort_size` accepted arrays can wrap.

    Args:
        values: A site's input. A magnitude of 2^37 / cohort_size or more is refused, never clipped.
            The error leaves the value out, since it is private.
        cohort_size: How many sites take part in the round.

    Returns:
        Words of the same shape, to mask.

    Example:
        >>> import numpy as np
        >>> from fedsim import secagg
        >>> secagg.encode(np.array([1.0]), cohort_size=3).tolist() == [2**26]
        True
    """
    if cohort_size < 1:
        raise InputError(f"cohort_size must be at least 1, not {cohort_size}.")
    limit = 2.0**63 / cohort_size
    flat = values.reshape(-1)
    words = np.empty(flat.size, np.int64)
    for start in range(0, flat.size, _CHUNK):
        with np.errstate(over="ignore"):
            scaled = np.multiply(flat[start : start + _CHUNK], _SCALE, dtype=np.float64)
        np.rint(scaled, out=scaled)
        if not (-limit < scaled.min() and scaled.max() < limit):
            raise InputError(
                f"A value to be masked is NaN or beyond ±{limit / _SCALE:.4g}, the most that "
                f"{cohort_size} sites can sum. Scale the values down."
            )
        words[start : start + _CHUNK] = scaled
    return words.view(np.uint64).reshape(values.shape)


def decode(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Undoes `encode`.

    Args:
        words: Encoded words, or their sum.

    Returns:
        The numbers that they stand for.

    Example:
        >>> import numpy as np
        >>> from fedsim import secagg
        >>> secagg.decode(2 * secagg.encode(np.array([1.5, -2.0]), cohort_size=2)).tolist()
        [3.0, -4.0]
    """
    return np.multiply(words.view(np.int64), 1 / _SCALE, dtype=np.float64)
