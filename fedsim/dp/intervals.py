"""An estimate with its confidence limits, and exact limits for a share (Clopper-Pearson)."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from fedsim.dp.floats import Floats


@dataclass(frozen=True)
class Interval:
    """An estimate with its confidence limits.

    Args:
        estimate: The best single value.
        lower: The lower limit.
        upper: The upper limit.

    Example:
        >>> from fedsim.dp.attacks import Interval
        >>> print(Interval(0.8, 0.75, 0.84))
        0.800 (0.750 to 0.840)
    """

    estimate: float
    lower: float
    upper: float

    # Their names in version 0.1.0.
    value, low, high = (property(attrgetter(name)) for name in ("estimate", "lower", "upper"))

    def __str__(self) -> str:
        return f"{self.estimate:.3f} ({self.lower:.3f} to {self.upper:.3f})"


def lower_limit(successes: ArrayLike, trials: int, *, risk: float) -> Floats:
    """The true share is below this with probability at most `risk`."""
    hits = np.asarray(successes, np.float64)
    return np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), trials - hits + 1, risk), 0.0)


def upper_limit(successes: ArrayLike, trials: int, *, risk: float) -> Floats:
    return 1 - lower_limit(trials - np.asarray(successes, np.float64), trials, risk=risk)


def share_interval(successes: float, trials: int, *, confidence: float) -> Interval:
    risk = (1 - confidence) / 2
    low, high = (float(limit(successes, trials, risk=risk)) for limit in (lower_limit, upper_limit))
    return Interval(successes / trials, low, high)
