"""The exact privacy curve of Gaussian noise without sampling (Balle and Wang 2018, theorem 8).

Such releases compose to one whose `shift`, the sensitivity over the deviation, is the root of the
sum of their squared shifts (Dong, Roth and Su 2022, corollary 3.3).
"""

import math
from functools import lru_cache

from scipy.special import erfcx

from fedsim.dp.accounting.search import boundary
from fedsim.dp.events import checked_delta, checked_number


def gaussian_epsilon(*, shift: float, delta: float) -> float:
    if delta <= 0 or math.isinf(shift):
        return math.inf

    def holds(score: float) -> bool:
        """Whether delta suffices at epsilon = shift * (score + shift / 2)."""
        # Scaled tails neither underflow nor overflow; the factor covers their cancellation.
        gap = erfcx(score / math.sqrt(2)) * (1 + 1e-14) - erfcx((score + shift) / math.sqrt(2))
        return math.log(gap / 2) - score * score / 2 <= math.log(delta)

    if shift < 20 and holds(-shift / 2):
        return 0.0
    score = boundary(holds, true_at=40.0, false_at=max(-shift / 2, -10.0))
    return shift * (score + shift / 2) * (1 + 1e-12)


@lru_cache(maxsize=1024, typed=True)
def gaussian_noise_for(*, epsilon: float, delta: float) -> float:
    """The least noise multiplier that makes one Gaussian release (epsilon, delta)-DP.

    Args:
        epsilon: The target, which may be above 1.
        delta: The chance that the bound by epsilon fails, such as 1e-5.

    Returns:
        The standard deviation over the L2 sensitivity.

    Example:
        >>> from fedsim import dp
        >>> round(dp.gaussian_noise_for(epsilon=1, delta=1e-5), 2)
        3.73
    """
    epsilon = checked_number("epsilon", epsilon, positive=True)
    delta = checked_delta(delta, positive=True)

    def holds(log_noise: float) -> bool:
        return gaussian_epsilon(shift=math.exp(-log_noise), delta=delta) <= epsilon

    # The factor keeps the target met when the caller's own arithmetic rounds the other way.
    return math.exp(boundary(holds, true_at=230.0, false_at=-230.0)) * (1 + 1e-12)
