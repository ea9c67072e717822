"""Private values as floats. Each is converted on its own, and none can cause an error."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def as_floats(values: NDArray[Any]) -> Floats:
    """The array as floats, NaN where a value is missing or not a real number."""
    if values.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            return values.astype(np.float64)
    return np.fromiter(map(as_float, values.flat), np.float64, values.size).reshape(values.shape)


def as_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, complex | np.ndarray) else float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        return math.nan
