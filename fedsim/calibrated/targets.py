"""Two noisy sums of the target: how many rows have one, and where it lies."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum
from fedsim.data.encoding.columns import Scale
from fedsim.dp.floats import Floats

DECLARED_REACH = 2.5  # deviations, from the middle of declared bounds to either end
NORMAL_REACH, MOST_REACH = 2.6, 8.0
FAR_FROM_ZERO = 3.0  # deviations, past which a narrow target may have been measured too coarsely


@dataclass(frozen=True, eq=False)
class Target:
    """`filled` is the share of the rows that have a target.

    An amount is trained as (encoded value - shift) / stretch. In those units `mean` is its
    distance from zero, and `reach` about the farthest that one row in a hundred lies.
    """

    filled: float
    shares: Floats  # of the classes, or just 1 for an amount
    shift: float = 0.0
    stretch: float = 1.0
    mean: float = 0.0
    reach: float = NORMAL_REACH

    @property
    def constant(self) -> Floats:
        """The scores of the best model that reads no feature."""
        logs: Floats = np.log(self.shares) - np.log(self.shares).mean()
        return logs


def measure_classes(ask: Ask, *, classes: int, rows: int) -> Target:
    answers = [ask(RowSum("classes", (Block(classes, 1.0),))) for _ in range(2)]
    found = [answer[0] for answer in answers if answer]
    if not found:
        return Target(1.0, np.full(classes, 1 / classes))
    shares = np.mean([each.values for each in found], axis=0)
    deviation = found[0].deviation / math.sqrt(len(found))
    filled = _filled(Mean(shares.sum(keepdims=True), deviation * math.sqrt(classes)))
    shares += (filled - shares.sum()) / classes
    shares = np.maximum(shares, max(deviation, 0.5 / rows))
    return Target(filled, shares / shares.sum())


def measure_amount(ask: Ask, scale: Scale) -> Target:
    """Declared bounds may be far wider than the values, so the encoder's `scale` is refined."""
    filled, shift, stretch, skew = 1.0, 0.0, 1.0, 0.25
    centre = scale.centre / scale.deviation
    is_loose = scale.bounds is not None or abs(centre) > FAR_FROM_ZERO
    if found := ask(RowSum("location", (Block(1, 1.0, 0.3), Block(1, DECLARED_REACH, 0.7)))):
        filled, mean = _filled(found[0]), found[1]
        if is_loose and abs(mean.value) > 2 * mean.deviation:
            shift = float(np.clip(mean.value / filled, -DECLARED_REACH, DECLARED_REACH))
    blocks = (Block(1, 1.0, 0.5), Block(1, 1.5, 0.5))
    if found := ask(RowSum("spread", blocks, {"shift": np.array(shift)})):
        side, distance = found
        # Most of a skewed target lies on one side of its mean, and close by.
        skew = min(0.5, abs(side.value) / filled / 2)
        width = (max(distance.value, 0) + 2 * distance.deviation) / filled / (0.75 - 0.9 * skew)
        if is_loose and width < 0.7:
            stretch = max(width, 1e-4)
    reach = min(MOST_REACH, NORMAL_REACH + 20 * skew)
    if scale.bounds:
        reach = min(reach, (DECLARED_REACH + abs(shift)) / stretch)
    return Target(filled, np.ones(1), shift, stretch, abs(centre + shift) / stretch, reach)


def _filled(count: Mean) -> float:
    if count.value > 1 - 2.5 * count.deviation:
        return 1.0
    return max(count.value, 2 * count.deviation, 1e-6)
