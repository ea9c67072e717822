"""The residuals that boosting drives to zero, and what the target's noisy sums say of them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fedsim.calibrated.method import Method
from fedsim.calibrated.targets import NORMAL_REACH, Target
from fedsim.dp.floats import Floats

CLASS_EFFECT, AMOUNT_EFFECT = 1.0, 0.3  # in log odds, and in deviations of the target


class ScaledResiduals(NamedTuple):
    """[outputs, rows], each of length at most 1; and how fast each falls, from 0 to 1 / 2."""

    values: Floats
    slopes: Floats


def as_scores(outputs: Floats) -> Floats:
    """Two classes have one score, the difference of their outputs."""
    return np.diff(outputs) if len(outputs) == 2 else outputs


def residuals(targets: Floats, scores: Floats, *, farthest: float) -> ScaledResiduals:
    """An amount's are cut at `farthest`. A class's are divided by the most that any label gives.

    That keeps their mean at zero, where cutting just the long ones would understate a rare outcome.
    """
    if len(targets) == 1:
        errors = (targets - scores) / farthest
        return ScaledResiduals(errors.clip(-1, 1), 0.5 * (np.abs(errors[0]) < 1))
    if len(targets) == 2:
        chances = 1 / (1 + np.exp(-scores[0]))
        worst = np.maximum(chances, 1 - chances)
        return ScaledResiduals((targets[1:] - chances) / worst, 1 - worst)
    chances = np.exp(scores - scores.max(axis=0))
    chances /= chances.sum(axis=0)
    purity = (chances**2).sum(axis=0)
    worst = np.sqrt(1 + purity - 2 * chances.min(axis=0))
    return ScaledResiduals((targets - chances) / worst, (1 - purity) / worst / 2)


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What steps are sized by.

    Args:
        rows: About how many have a target.
        curvature: How fast the constant model's mean residual falls as a score rises.
        slope_unit: The curvature that a residual's slope of 1 stands for.
        variance: Of the score that one row by itself points to.
        effect: The size of a useful change in the scores.
        farthest: Where an amount's residuals are cut, in deviations.
    """

    rows: float
    curvature: float
    slope_unit: float
    variance: float
    effect: float
    farthest: float = 1.0

    @classmethod
    def of(cls, target: Target, method: Method) -> Self:
        rows, shares = method.rows * target.filled, target.shares
        if len(shares) == 1:
            # Farther for a long tail, and as the noise falls. The last step restores the mean.
            clarity = target.filled / max(method.noise, 1e-7)
            farthest = max(1.0, 0.3 * clarity**0.15) * target.reach / NORMAL_REACH
            return cls(
                rows=rows,
                curvature=1 / farthest,
                slope_unit=2 / farthest,
                variance=1.0,
                effect=AMOUNT_EFFECT,
                farthest=farthest,
            )
        unit = 1.0 if len(shares) == 2 else 2 / (len(shares) - 1)
        constant = as_scores(target.constant)
        curvature = unit * residuals(shares[:, None], constant[:, None], farthest=1).slopes.item()
        return cls(
            rows=rows,
            curvature=curvature,
            slope_unit=unit,
            variance=1 / curvature,
            effect=CLASS_EFFECT,
        )
