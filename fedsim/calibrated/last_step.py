"""Three noisy sums after training, which turn the model's scores into level + slope * scores.

Clipping and early stopping leave the scores too flat or too steep, and an amount's mean too low.
Where a sum is lost, its part of the correction is left out.
"""

import math

import numpy as np

from fedsim.calibrated.method import LAST_STEP_SHARES, Method
from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum
from fedsim.calibrated.targets import Target
from fedsim.dp.floats import Floats

LEAST_SLOPE = 0.02  # above zero, to keep the ranking
NOISE_THAT_HIDES_A_SIGNAL = 0.0065  # even a strong one, from these sums
# For classes and for amounts: how far from 1 a slope is expected to lie, and the most it may be.
CLASS_SLOPES, AMOUNT_SLOPES = (0.5, 2.0), (1.5, 4.0)


def last_step(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    """The level of each output, and the slope."""
    return (_for_amount if method.amount else _for_classes)(ask, method, target)


def _for_classes(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    constant, size, flatness = target.constant, 0.7, 0.8
    if found := ask(
        RowSum("scores", (Block(1, 3.0, 0.6), Block(1, 1.0, 0.4)), {"constant": constant})
    ):
        size = found[0].value
        flatness = float(np.clip(found[1].value / (1 - target.shares @ target.shares), 0.4, 1))
    spread = 1.5 * max(size, 0.05)
    blocks = (Block(1, math.sqrt(2), 0.825), Block(1, 1.0, 0.175))
    found = ask(RowSum("slope", blocks, {"constant": constant, "spread": np.array(spread)}))
    slope = _slope(found, method, target, spread=spread, flatness=flatness)

    level = (1 - slope) * constant
    public = {"level": level, "slope": np.array(slope)}
    if found := ask(RowSum("errors", (Block(len(level), math.sqrt(2)),), public)):
        errors, deviation = found[0]
        doubt = 0.01 + 0.1 * abs(slope - 1)
        errors = (errors - errors.mean()) * doubt**2 / (doubt**2 + deviation**2 / 2)
        level = level + np.clip(errors / (target.shares * flatness), -1, 1)
    return level, slope


def _for_amount(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    middle, size = np.zeros(1), 0.5
    if found := ask(
        RowSum("scores", (Block(1, 2.0, 0.3), Block(1, 2.0, 0.7)), {"constant": middle})
    ):
        size, middle = found[0].value, found[1].values
        size = max(math.sqrt(max(size**2 - middle.item() ** 2, 0)), size / 2)
    spread = 1.5 * max(size, 0.05)
    # A long tail is cut as far out as the noise allows, since it holds much of the mean.
    least, farthest = np.clip(1.3 * target.reach, 2, 7), np.clip(target.reach**2, 3, 100)
    noise = method.noise / target.filled / math.sqrt(sum(LAST_STEP_SHARES))
    bound = float(np.clip(0.01 / noise, least / 1.5, min(farthest, 10)))
    blocks = (Block(1, bound, 0.825), Block(1, min(bound, 2 * spread), 0.175))
    found = ask(RowSum("slope", blocks, {"constant": middle, "spread": np.array(spread)}))
    slope = _slope(found, method, target, spread=spread, flatness=1.0)

    level = -slope * middle
    allowed = np.clip(0.04 * target.mean, 0.01, 0.03)
    bound = float(np.clip(allowed * math.sqrt(0.5) / noise, least, farthest))
    if found := ask(
        RowSum("errors", (Block(1, bound),), {"level": level, "slope": np.array(slope)})
    ):
        level = level + found[0].values
    return level, slope


def _slope(
    found: list[Mean] | None, method: Method, target: Target, *, spread: float, flatness: float
) -> float:
    """One Newton step from a slope of 1, trusted as far as it stands out of the noise."""
    if found is None:
        return 1.0
    (left, taken), (doubt, most) = found, AMOUNT_SLOPES if method.amount else CLASS_SLOPES
    # The model was trained on these rows, so it fits them better than it will fit others.
    weights = method.columns * max(1, len(target.shares) - 1)
    remainder = left.value - 0.5 * weights / (method.rows * target.filled * spread)
    signal = max(taken.value, taken.deviation)
    curvature = signal * flatness
    change = remainder * curvature / (curvature**2 + (left.deviation / doubt) ** 2)
    slope = min(most, max(LEAST_SLOPE, 1 + change))
    # A model that has learnt nothing becomes the constant, if the noise lets that be told.
    power = min(1.0, (NOISE_THAT_HIDES_A_SIGNAL * target.filled / method.noise) ** 2)
    return max(LEAST_SLOPE, slope * (1 - power * min(1, left.deviation / (slope * signal)) ** 2))
