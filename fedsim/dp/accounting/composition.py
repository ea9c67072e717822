"""dp-accounting's loss distributions: built for each release, composed, and read off.

The library discretises (Doroshenko et al. 2022, "Connect the Dots"), convolves and truncates, each
time in a way that can only overstate delta. Importing it takes a second, so import this late.
"""

import math
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf, create_pmf_pessimistic_connect_dots
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from scipy.optimize import brentq

from fedsim.dp.accounting.discretization import Choice, LossGrid
from fedsim.dp.accounting.dominating_pairs import Pair, Parts, ResponsePair

# The library prices one dot at a time, in Python. Far from zero, dots a 128th apart are enough.
_OUTWARD = np.append(np.arange(128), 128 * (1 + 1 / 128) ** np.arange(2400)).astype(np.int64)
_DOTS = np.union1d(-_OUTWARD, _OUTWARD)

_MOST_POINTS_TO_SQUARE = 2**13


def composed_epsilon(parts: Parts, choice: Choice) -> float:
    """A unit is either removed from every release or added to every one: the worse of the two."""
    grid, delta = choice.grid, choice.delta
    epsilon = _epsilon(_composed(parts, grid), delta, near=choice.near)
    swapped = tuple((pair.swapped(), count) for pair, count in parts)
    if swapped == parts or math.isinf(epsilon):
        return epsilon
    # Addition nearly always costs less, which a coarser grid is enough to prove.
    for each in (replace(grid, width=3 * grid.width), grid):
        if _composed(swapped, each).get_delta_for_epsilon(epsilon) <= delta:
            return epsilon
    return max(epsilon, _epsilon(_composed(swapped, grid), delta, near=choice.near))


def _epsilon(loss: DensePLDPmf, delta: float, *, near: float) -> float:
    """Inverts the library's delta. Its own inverse is a Python loop, and overflows near 710."""

    @lru_cache
    def excess(epsilon: float) -> float:
        return math.log(max(float(loss.get_delta_for_epsilon(epsilon)) / delta, 1e-9))

    if not excess(math.inf) < 0:
        return math.inf
    low, high = 0.0, near
    while excess(high) > 0:
        low, high = high, 2 * high
    if excess(low) <= 0:
        return low
    root = float(brentq(excess, low, high, xtol=1e-14 * high, rtol=1e-8)) * (1 + 3e-8)
    return root if excess(root) <= 0 else high


@lru_cache(maxsize=8)
def _composed(parts: Parts, grid: LossGrid) -> DensePLDPmf:
    """The last part is the one that a run or a calibration varies, so the rest is kept apart."""
    last = _repeated(*parts[-1], grid)
    return last if len(parts) == 1 else _joined(_settled(parts[:-1], grid), last, grid)


@lru_cache(maxsize=16)
def _settled(parts: Parts, grid: LossGrid) -> DensePLDPmf:
    losses = (_repeated(pair, count, grid) for pair, count in parts)
    return reduce(lambda total, loss: _joined(total, loss, grid), losses)


def _repeated(pair: Pair, count: int, grid: LossGrid) -> DensePLDPmf:
    """By squaring where a release is small: the squares serve every count, and so every round.

    `self_compose` first spends milliseconds on its window, which only a long tail repays.
    """
    release = _power(pair, 1, grid)
    if count > 16 and release.size > _MOST_POINTS_TO_SQUARE:
        return release.self_compose(count, tail_mass_truncation=count * grid.tail)
    return _power(pair, count, grid)


@lru_cache(maxsize=128)
def _power(pair: Pair, count: int, grid: LossGrid) -> DensePLDPmf:
    """Split at the last hexadecimal digit, so that a growing count finds both parts cached."""
    if count == 1:
        return _one_release(pair, grid)
    lowest = count & -count
    digit = count & 15 << (lowest.bit_length() - 1) // 4 * 4
    part = digit if digit < count else lowest if lowest < count else count // 2
    halves = _power(pair, count - part, grid), _power(pair, part, grid)
    return _joined(*halves, grid, releases=count)


def _joined(
    one: DensePLDPmf, other: DensePLDPmf, grid: LossGrid, *, releases: int = 1
) -> DensePLDPmf:
    # Below the level of its own rounding, the library would find no tail to cut.
    return one.compose(other, tail_mass_truncation=max(releases * grid.tail, grid.rounding))


def _one_release(pair: Pair, grid: LossGrid) -> DensePLDPmf:
    """Any choice of dots gives a valid bound: what lies past the last one counts as infinite."""
    losses, chances = pair.outcomes(grid.tail)
    low, high = math.floor(losses[0] / grid.width), math.floor(losses[-1] / grid.width)
    if isinstance(pair, ResponsePair):
        exact = DensePLDPmf(pair.epsilon, -1, np.insert(chances, 1, 0), pair.delta, True)
        dots = np.unique([low, low + 1, high, high + 1])
        deltas = np.minimum([exact.get_delta_for_epsilon(dot * grid.width) for dot in dots], 1)
    else:
        way = "REPLACE" if pair.a and pair.b else "REMOVE" if pair.a else "ADD"
        mechanism = GaussianPrivacyLoss(
            1 / pair.shift, sampling_prob=pair.a or pair.b, adjacency_type=AdjacencyType[way]
        )
        dots = np.union1d(_DOTS[slice(*np.searchsorted(_DOTS, [low, high]))], [low, high, high + 1])
        deltas = mechanism.get_delta_for_epsilon(dots * grid.width)
    loss = create_pmf_pessimistic_connect_dots(grid.width, dots, deltas).to_dense_pmf()
    if grid.precision is np.float64:
        return loss
    # Composing with no loss at all changes only the type of float, which convolutions then keep.
    return DensePLDPmf(grid.width, 0, np.ones(1, grid.precision), 0, True).compose(loss)
