"""The coarsest grid of losses that keeps epsilon within about 0.2%, at a bounded cost.

dp-accounting's default width, 1e-4, is far finer than most runs need, and too coarse for some.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.dp.accounting.dominating_pairs import Parts, ResponsePair

# A grid adds about width^2 / 6 to a release's variance: at this share of its deviation, an 830th.
WIDTH_PER_DEVIATION = 0.085
NEGLIGIBLE = 1e-4  # the share of delta that each truncation may take
ROUNDING_UNITS = 4  # allowed for each convolution; the tests measure less than a quarter of it
USUAL_DELTA = 1e-5  # larger deltas share its grid, and so its cached distribution
MOST_WORK = 600_000  # points, summed over convolutions: about a tenth of a second

# Past these limits floats overflow or cancel, or Rényi DP is tighter than a grid we can afford.
WIDTHS = (1e-10, 16.0)
LARGEST_LOSS = 600.0
MOST_RELEASES = 10**8
MOST_PRECISE_RELEASES = 10**7


@dataclass(frozen=True)
class LossGrid:
    """Losses are multiples of `width`. Each truncation may cut off `tail` for each release."""

    width: float
    tail: float
    precision: type[np.float64] | type[np.longdouble] = np.float64

    @property
    def rounding(self) -> float:
        """The most by which one convolution's rounding is taken to change any delta."""
        return ROUNDING_UNITS * float(np.finfo(self.precision).eps)


@dataclass(frozen=True)
class Choice:
    """A grid, what is left of delta after rounding, and a rough epsilon to search from."""

    grid: LossGrid
    delta: float
    near: float
    tight: bool


def choose_grid(parts: Parts, delta: float) -> Choice | None:
    """The grid for a composition, or None where dp-accounting could not resolve it."""
    releases = sum(count for _, count in parts)
    if releases > MOST_RELEASES:
        return None
    # Tails and widths come from short ladders, so that a growing count meets the same grids.
    tail = 16.0 ** math.floor(math.log(min(delta, USUAL_DELTA) * NEGLIGIBLE / releases, 16))

    spread = variance = widest = work = 0.0
    for pair, count in parts:
        losses, chances = pair.outcomes(tail)
        if max(-losses[0], losses[-1]) > LARGEST_LOSS:
            return None
        # Where losses are large their mean sets epsilon, and the grid's error is judged by that.
        spread += count * float(chances @ (losses**2 / (1 + np.abs(losses))))
        variance += count * float(chances @ (losses - chances @ losses) ** 2)
        span = float(losses[-1] - losses[0])
        widest = max(widest, span)
        work += span * min(1.5 * math.log2(count), 7)  # a long tail stays through convolutions
    bulk = 2 * math.sqrt(-2 * math.log(tail * releases) * variance)
    work += widest * len(parts) + bulk * (len(parts) + 3 * math.sqrt(len(parts)))

    wanted = WIDTH_PER_DEVIATION * math.sqrt(spread / releases)
    if any(isinstance(pair, ResponsePair) for pair, _ in parts):
        # A few point masses do not average out, so their error is of first order.
        wanted = min(wanted, math.sqrt(spread) / 512)
    if wanted < WIDTHS[0]:
        return None
    affordable = work / (MOST_WORK * len(parts) ** 0.25)

    # Extended floats take three times as long, so a grid at its limit first gives up more delta.
    lost_to_doubles = (releases - 1) * LossGrid(wanted, tail).rounding
    precise = lost_to_doubles > delta / (50 if 3 * affordable < wanted else 8)
    if precise:
        if releases > MOST_PRECISE_RELEASES:
            return None
        affordable *= 3
    if len(parts) > 3:  # so that a change in one part leaves the sum of the others cached
        affordable = 2.0 ** (math.ceil(4 * math.log2(affordable)) / 4)
    width = max(2.0 ** (math.floor(2 * math.log2(wanted)) / 2), affordable)
    grid = LossGrid(width, tail, np.longdouble if precise else np.float64)

    # A release's own curve is a difference of two chances, each good to about 14 digits.
    lost = (releases - 1) * grid.rounding + delta * 1e-14 * math.sqrt(releases) / min(width, 1e-4)
    if width > WIDTHS[1] or lost > delta / 3:
        return None
    tight = width <= 1.25 * wanted and lost < delta / 40
    return Choice(
        grid, delta - lost, near=spread / 2 + 4 * math.sqrt(variance) + width, tight=tight
    )
