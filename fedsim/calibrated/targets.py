"""Noisy sums of the target: how many rows have one, and where it lies."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.calibrated.method import Method
from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum
from fedsim.data.encoding import Encoder
from fedsim.dp.floats import Floats
from fedsim.errors import TrainingError

DECLARED_REACH = 2.5  # deviations, from the middle of declared bounds to either end
NORMAL_REACH, MOST_REACH = 2.6, 8.0
LEAST_ZOOM = 1e-3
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

    @property
    def impurity(self) -> float:
        """The chance that two rows differ in class: a half for two even ones."""
        return float(1 - self.shares @ self.shares)


def measure_classes(ask: Ask, method: Method, *, classes: int) -> Target:
    answers = [ask(RowSum("classes", (Block(classes, 1.0),))) for _ in method.target_shares]
    found = [answer[0] for answer in answers if answer]
    if not found:
        return Target(1.0, np.full(classes, 1 / classes))
    shares = np.mean([each.values for each in found], axis=0)
    deviation = found[0].deviation / math.sqrt(len(found))
    filled = _filled(Mean(shares.sum(keepdims=True), deviation * math.sqrt(classes)))
    shares += (filled - shares.sum()) / classes
    shares = np.maximum(shares, max(deviation, 0.5 / method.rows))
    return Target(filled, shares / shares.sum())


def measure_amount(ask: Ask, method: Method, encoder: Encoder) -> Target:
    """Zooms in where the encoder's scale is far wider than the values, by pairs of sums.

    Raises TrainingError if, within declared bounds, they still look like one value at the end.
    """
    scale, counts = encoder.target, []
    filled, shift, stretch, skew, is_lost = 1.0, 0.0, 1.0, 0.25, False
    centre = scale.centre / scale.deviation
    is_loose = scale.bounds is not None or abs(centre) > FAR_FROM_ZERO
    for _ in method.target_shares[::2]:
        blocks = (Block(1, 1.0, 0.3), Block(1, DECLARED_REACH * stretch, 0.7))
        error = 0.0
        if found := ask(RowSum("location", blocks, {"shift": np.array(shift)})):
            (count, mean), error = found, found[1].deviation
            counts.append(count.values)
            filled = _filled(Mean(np.mean(counts, axis=0), count.deviation / len(counts) ** 0.5))
            if is_loose and abs(mean.value) > error:
                shift = float(np.clip(shift + mean.value / filled, -DECLARED_REACH, DECLARED_REACH))
        blocks = (Block(1, 1.0, 0.3), Block(1, 1.5 * stretch, 0.7))
        if not (found := ask(RowSum("spread", blocks, {"shift": np.array(shift)}))):
            continue
        side, distance = found
        # Most of a skewed target lies on one side of its mean, and close by.
        skew = min(0.5, abs(side.value) / filled / 2)
        width = (max(distance.value, 0) + distance.deviation) / filled / (0.75 - 0.7 * skew)
        is_hidden = distance.value < 2.5 * math.hypot(distance.deviation, error)
        is_lost = scale.bounds is not None and is_hidden and width < 0.7 * stretch and stretch < 1
        if is_loose and width < 0.7 * stretch:
            stretch = max(width, LEAST_ZOOM * stretch)
        is_loose &= is_hidden or skew < 0.2  # a closer look would cut a long tail off
    if is_lost:
        raise TrainingError(
            f"The values of {encoder.layout.target!r} lie too close together to be learnt at this "
            "epsilon, within bounds so wide. Narrow or remove them in [data.columns]. No "
            "training was done, and what was released stays charged."
        )
    reach = min(MOST_REACH, NORMAL_REACH + 20 * skew)
    if scale.bounds:
        reach = min(reach, (DECLARED_REACH + abs(shift)) / stretch)
    return Target(filled, np.ones(1), shift, stretch, abs(centre + shift) / stretch, reach)


def _filled(count: Mean) -> float:
    if count.value > 1 - 2.5 * count.deviation:
        return 1.0
    return max(count.value, 2 * count.deviation, 1e-6)
