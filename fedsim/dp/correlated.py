"""Correlated noise for running sums: buffered linear Toeplitz mechanisms (McMahan et al. 2024).

Rounds' sums x are released as x + inverse(C) z, for independent Gaussian z. That is a function of
Cx + z, one Gaussian release, even where each sum depends on the earlier ones (Denisov et al. 2022).
C is lower triangular, and has c[0] = 1 and c[k] = sum(scales * decays^(k - 1)) down each column.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats

MOST_BUFFERS = 5
_SEARCHES = 4
_VALUES_A_BLOCK = 1 << 22
_ROUNDING = 1 + 1e-9

Pattern = tuple[int, ...]  # the rounds that one unit is in, from 0


@dataclass(frozen=True)
class Blt:
    """With no buffers, the noise is independent."""

    decays: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()

    def coefficients(self, rounds: int) -> Floats:
        """The first column of C."""
        powers = np.power.outer(np.array(self.decays), np.arange(rounds - 1))
        return np.concatenate([[1.0], np.array(self.scales) @ powers])

    def sensitivity(self, patterns: Collection[Pattern], rounds: int) -> float:
        """The most that a unit moves Cx, if it adds a length of at most 1 to each of its rounds.

        No entry of C is negative, so the worst is one vector in every round, and missing a round
        never costs more (Choquette-Choo et al. 2023).
        """
        return float(_lengths(self.coefficients(rounds), list(patterns)).max()) * _ROUNDING

    def correlate(self, fresh: NDArray[np.floating], buffers: NDArray[np.floating]) -> Floats:
        """The next round's noise, from its z. `buffers` [decays, size] start at 0, and change."""
        noise: Floats = fresh - np.array(self.scales) @ buffers
        buffers *= np.array(self.decays)[:, None]
        buffers += noise
        return noise


def best_blt(patterns: Collection[Pattern], rounds: int) -> Blt:
    """The one that leaves the least noise in the last running sum, for these participations."""
    from scipy.optimize import minimize

    listed, found = sorted(patterns), [(Blt(), math.sqrt(rounds))]
    count = min(MOST_BUFFERS, max(1, round(math.log(rounds) / 1.2)))
    gaps, worst = np.r_[-math.log(2 * rounds), np.zeros(2 * count - 1)], list[Pattern]()

    def loss(gaps: Floats, spectra: NDArray[np.complexfloating]) -> float:
        blt, error = _of_gaps(gaps, rounds)
        return math.log(error * _lengths_of(blt.coefficients(rounds), spectra).max())

    for _ in range(_SEARCHES):  # each against the patterns that were worst for those before it
        lengths = _lengths(_of_gaps(gaps, rounds)[0].coefficients(rounds), listed)
        if (pattern := listed[int(lengths.argmax())]) in worst:
            break
        worst.append(pattern)
        bounds = [(-25.0, 3.0)] + [(-8.0, 2.0)] * (2 * count - 1)
        gaps = minimize(loss, gaps, (_spectra(worst, rounds),), "L-BFGS-B", bounds=bounds).x
        found.append(_of_gaps(gaps, rounds))
    return min(found, key=lambda each: each[1] * each[0].sensitivity(listed, rounds))[0]


def _of_gaps(gaps: Floats, rounds: int) -> tuple[Blt, float]:
    """A mechanism, and the deviation of its last running sum when z is standard.

    C's decays and its inverse's alternate, falling from 1, which makes every scale positive.
    """
    roots = 1 / (1 + np.exp(np.cumsum(np.r_[gaps[0], np.exp(gaps[1:])]).clip(max=30)))
    if any(later >= root for root, later in pairwise(roots)):  # rounding has merged two
        return Blt(), math.sqrt(rounds)
    own, other = roots[::2], roots[1::2]
    inverse = Blt(tuple(other), _residues(other, own)).coefficients(rounds)
    return Blt(tuple(own.tolist()), _residues(own, other)), float(np.linalg.norm(inverse.cumsum()))


def _residues(poles: Floats, zeros: Floats) -> tuple[float, ...]:
    between = np.subtract.outer(poles, poles) + np.eye(len(poles))
    return tuple((np.subtract.outer(poles, zeros) / between).prod(axis=1).tolist())


def _lengths(coefficients: Floats, patterns: Sequence[Pattern]) -> Floats:
    rounds = len(coefficients)
    step = max(1, _VALUES_A_BLOCK // rounds)
    blocks = (patterns[first : first + step] for first in range(0, len(patterns), step))
    return np.concatenate([_lengths_of(coefficients, _spectra(each, rounds)) for each in blocks])


def _spectra(patterns: Sequence[Pattern], rounds: int) -> NDArray[np.complexfloating]:
    present = np.zeros((len(patterns), rounds))
    for row, pattern in zip(present, patterns, strict=True):
        row[list(pattern)] = 1
    return np.fft.rfft(present, 2 * rounds)


def _lengths_of(coefficients: Floats, spectra: NDArray[np.complexfloating]) -> Floats:
    rounds = len(coefficients)
    moved = np.fft.irfft(spectra * np.fft.rfft(coefficients, 2 * rounds))[:, :rounds]
    lengths: Floats = np.linalg.norm(moved, axis=1)
    return lengths
