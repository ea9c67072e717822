"""Three noisy sums after training, which turn the model's scores into level + slope * scores.

Clipping and early stopping leave the scores too flat or too steep, and an amount's mean too low.
Where a sum is lost, its part of the correction is left out.
"""

import math

import numpy as np

from fedsim.calibrated.method import LAST_STEP_SHARES, Method
from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum, softmax
from fedsim.calibrated.targets import Target
from fedsim.dp.floats import Floats

LEAST_SLOPE = 0.02  # above zero, to keep the ranking
NOISE_THAT_HIDES_A_SIGNAL = 0.0065  # even a strong one, from an amount's sums
AMOUNT_DOUBT, MOST_AMOUNT_SLOPE = 1.5, 4.0  # how far from 1 its slope may lie, as a rule and ever

# The prior for classes. Flatness is the impurity of the model's chances, over the constant's.
SLOPES = np.append(LEAST_SLOPE, np.geomspace(0.1, 6, 60))
CLASS_DOUBT = 0.25  # the deviation of the slope's logarithm
USUAL_FLATNESS, FLATNESS_DOUBT = 0.8, 0.3
SEPARABLE = 0.63  # the flatness below which training stops well short of the best slope
SEPARABLE_SLOPE = 2.0  # the most that is expected then, since overconfidence costs more
FAINT_SPREAD = 0.45  # of scores that are as likely as not to be noise alone


def last_step(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    """The level of each output, and the slope."""
    return (_for_amount if method.amount else _for_classes)(ask, method, target)


def _for_classes(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    constant, size, flatness, slope = target.constant, 0.7, USUAL_FLATNESS, 1.0
    blocks = (Block(1, 3.0, 0.5), Block(1, 1 - 1 / len(constant), 0.5))
    if found := ask(RowSum("scores", blocks, {"constant": constant})):
        size, impurity = max(found[0].value, found[0].deviation), found[1]
        trust = 1 / (1 + (impurity.deviation / target.impurity / FLATNESS_DOUBT) ** 2)
        flatness += trust * (impurity.value / target.impurity - flatness)
        flatness = float(np.clip(flatness, 0.2, 1))
    spread = 1.5 * max(size, 0.05)
    # A rare outcome's chances move little, so what they take needs only a short bound.
    blocks = (Block(1, math.sqrt(2), 0.825), Block(1, min(1, 6 * target.impurity * spread), 0.175))
    if found := ask(RowSum("slope", blocks, {"constant": constant, "spread": np.array(spread)})):
        slope = _class_slope(*_for_new_rows(found, method, target, spread), spread, flatness)

    level = (1 - slope) * constant
    public = {"level": level, "slope": np.array(slope)}
    if found := ask(RowSum("errors", (Block(len(level), math.sqrt(2)),), public)):
        errors, deviation = found[0]
        doubt = 0.01 + 0.1 * abs(slope - 1)
        errors = (errors - errors.mean()) * doubt**2 / (doubt**2 + deviation**2 / 2)
        flatness /= math.sqrt(flatness + (1 - flatness) * max(slope, 1) ** 2)  # once sharpened
        level = level + np.clip(errors / (target.shares * max(flatness, 0.2)), -1, 1)
    return level, slope


def _for_amount(ask: Ask, method: Method, target: Target) -> tuple[Floats, float]:
    middle, size, slope = np.zeros(1), 0.5, 1.0
    blocks = (Block(1, 2.0, 0.3), Block(1, 2.0, 0.7))
    if found := ask(RowSum("scores", blocks, {"constant": middle})):
        size, middle = found[0].value, found[1].values
        size = max(math.sqrt(max(size**2 - middle.item() ** 2, 0)), size / 2)
    spread = 1.5 * max(size, 0.05)
    # A long tail is cut as far out as the noise allows, since it holds much of the mean.
    least, farthest = np.clip(1.3 * target.reach, 2, 7), np.clip(target.reach**2, 3, 100)
    noise = method.noise / target.filled / math.sqrt(sum(LAST_STEP_SHARES))
    bound = float(np.clip(0.01 / noise, least / 1.5, min(farthest, 10)))
    blocks = (Block(1, bound, 0.825), Block(1, min(bound, 2 * spread), 0.175))
    if found := ask(RowSum("slope", blocks, {"constant": middle, "spread": np.array(spread)})):
        left, taken = _for_new_rows(found, method, target, spread)
        slope = _amount_slope(left, taken, noise=method.noise / target.filled)

    level = -slope * middle
    allowed = np.clip(0.04 * target.mean, 0.01, 0.03)
    bound = float(np.clip(allowed * math.sqrt(0.5) / noise, least, farthest))
    public = {"level": level, "slope": np.array(slope)}
    if found := ask(RowSum("errors", (Block(1, bound),), public)):
        level = level + found[0].values
    return level, slope


def _for_new_rows(
    found: list[Mean], method: Method, target: Target, spread: float
) -> tuple[Mean, Mean]:
    """What the model would leave and take of new rows, which it fits less well than its own."""
    (left, taken), weights = found, method.columns * max(1, len(target.shares) - 1)
    optimism = 0.5 * weights / (method.rows * target.filled * spread)
    return (
        Mean(left.values - optimism, left.deviation),
        Mean(np.maximum(taken.values, taken.deviation), taken.deviation),
    )


def _class_slope(left: Mean, taken: Mean, spread: float, flatness: float) -> float:
    """The slope of least expected log loss, given a prior and the two noisy means."""
    # Log-normal with wide tails, and the first slope stands for a model that has learnt nothing.
    offsets = np.log(SLOPES / np.clip((SEPARABLE / flatness) ** 1.5, 1, SEPARABLE_SLOPE))
    prior = np.exp(-((offsets / CLASS_DOUBT) ** 2) / 2) + 0.03 * np.exp(-(offsets**2) / 2)
    nothing = min(0.8, 1 / (1 + (spread / FAINT_SPREAD) ** 8))
    prior = np.append(nothing, (1 - nothing) * prior[1:] / prior[1:].sum())
    # How much more each slope would take. Chances that are near 0 or 1 already can take little.
    gains = SLOPES / np.sqrt(flatness + (1 - flatness) * SLOPES**2) - 1
    variances = left.deviation**2 + (gains * taken.deviation) ** 2
    misfits = (left.value - gains * taken.value) ** 2 / variances + np.log(variances)
    return float(np.interp(softmax(np.log(prior) - misfits / 2) @ gains, gains, SLOPES))


def _amount_slope(left: Mean, taken: Mean, *, noise: float) -> float:
    """One Newton step from a slope of 1, trusted as far as it stands out of the noise."""
    change = left.value * taken.value / (taken.value**2 + (left.deviation / AMOUNT_DOUBT) ** 2)
    slope = min(MOST_AMOUNT_SLOPE, max(LEAST_SLOPE, 1 + change))
    # A model that has learnt nothing becomes the constant, if the noise lets that be told.
    power = min(1.0, (NOISE_THAT_HIDES_A_SIGNAL / noise) ** 2)
    hidden = min(1, left.deviation / (slope * taken.value))
    return max(LEAST_SLOPE, slope * (1 - power * hidden**2))
