"""Quick estimates that tell a calibration where to look. They can be too low: never report one."""

import math

import numpy as np

from fedsim.dp.accounting.dominating_pairs import GaussianPair


def central_limit_log_noise(*, shift: float, rate: float, steps: int) -> float:
    """Log noise at which the steps resemble one Gaussian release of that shift (Bu et al. 2020)."""
    log_ratio = math.log(shift) - math.log(rate) - math.log(steps) / 2
    if rate == 1 or log_ratio < -10:
        return -log_ratio
    return -math.log(2 * log_ratio + math.log1p(math.exp(-2 * log_ratio))) / 2


def saddle_point_epsilon(
    *, noise: float, rate: float, steps: int, other_shift: float, delta: float
) -> float:
    """Epsilon of the steps and one unsampled release, by the method of steepest descent.

    Delta is a contour integral of exp(F), where F(t) = K(t) - epsilon t - log(t + t^2) and K
    generates the loss's cumulants. Each t is the saddle point of one epsilon. Good to about 0.1%
    unless the loss has a heavy tail, as with a small rate and little noise.
    """
    losses, chances = GaussianPair(1 / noise, rate, 0).outcomes(max(delta * 1e-3 / steps, 1e-250))
    powers = losses ** np.arange(5)[:, None] * chances
    below_top, other = losses - losses[-1], other_shift**2

    def at(t: float) -> tuple[float, float, float]:
        """Epsilon, log delta, and roughly the latter's slope against log t."""
        total, *raw = (powers @ np.exp(t * below_top)).tolist()
        mean, second, third, fourth = (each / total for each in raw)
        k2 = max(second - mean**2, 0.0)
        k3 = third - 3 * mean * k2 - mean**3
        k4 = fourth - 4 * mean * k3 - 3 * k2**2 - 6 * mean**2 * k2 - mean**4
        k0 = steps * (math.log(total) + t * float(losses[-1])) + other * t * (1 + t) / 2
        epsilon = steps * mean + other * (t + 0.5) - 1 / t - 1 / (1 + t)
        f2 = steps * k2 + other + t**-2 + (1 + t) ** -2
        f3 = steps * k3 - 2 * (t**-3 + (1 + t) ** -3)
        f4 = steps * k4 + 6 * (t**-4 + (1 + t) ** -4)
        correction = min(max(f4 / (8 * f2**2) - 5 * f3**2 / (24 * f2**3), -0.5), 0.5)
        log_delta = k0 - epsilon * t - math.log(t * (1 + t) * math.sqrt(2 * math.pi * f2))
        return epsilon, log_delta + correction, -t * t * f2

    # Newton's steps, kept inside a bracket, towards the t whose delta is the one asked for.
    low, high = -30.0, 30.0
    log_t = -math.log(steps * float(powers[2].sum()) + other + 1e-20) / 2
    for _ in range(40):
        epsilon, log_delta, slope = at(math.exp(log_t))
        miss = log_delta - math.log(delta)
        if abs(miss) < 0.02:
            break
        low, high = (log_t, high) if miss > 0 else (low, log_t)
        log_t -= max(miss / slope, -1)
        if not low < log_t < high:
            log_t = (low + high) / 2
    return max(epsilon + miss / math.exp(log_t), 0.0)
