"""Where to clip residuals, so that the fit is still of the mean.

Clipping a long tail moves the fit away from it, and a wide clip costs noise. The rows that matter
are too few to count under that noise, so the tails are inferred from the histogram's shape, among
Tukey's g-and-h distributions. Any far cell that noise cannot explain counts too.
"""

from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np
from scipy.special import ndtr, softmax

from fedsim.dp.floats import Floats

TOLERATED_BIAS = 0.3  # in standard errors, which costs a 95% interval one point of coverage
LEAST_CLIP = 2.2  # in scales
_OUTWARDS = np.array([0.02, 0.1, 0.5, 1.1, 1.8, 2.7, 4.2, 7, 12, 20, 40, 100])
_EDGES = np.concatenate([-_OUTWARDS[::-1], [0], _OUTWARDS])
_SCALES = 2 ** np.arange(-8, 5, 1 / 8)
_CLIPS = LEAST_CLIP * 2 ** np.arange(0, 8, 1 / 16)
_SKEWS = (-1.3, -1, -0.75, -0.5, -0.3, -0.15, 1e-3, 0.15, 0.3, 0.5, 0.75, 1, 1.3)
_WEIGHTS_OF_TAILS = {-1.0: 1.0, 0.0: 0.5, 0.1: 0.2, 0.25: 0.05}
_CLEAR = 3.7  # deviations of a count
_FURTHEST_GUESS = 4.0  # over the furthest cell that is clear
_OPPOSED = 0.15  # the share of clipping that may fail to cancel, in some group of rows


@dataclass
class Tails:
    """What is known of the residuals of so many `rows`. `scale` is that of their middle."""

    rows: float
    is_pure: bool  # whether the noise is Laplace's, whose own tails are long
    scale: float = 1.0
    _shapes: Floats = field(default_factory=lambda: np.zeros(1))  # log weights over the prior
    _clear: tuple[Floats, Floats] = field(default_factory=lambda: (np.zeros(0), np.zeros(0)))

    @property
    def edges(self) -> tuple[float, ...]:
        return tuple((self._unit * _EDGES).tolist())

    @property
    def _furthest(self) -> float:
        return float(np.abs(self._clear[0]).max(initial=0))

    @property
    def _unit(self) -> float:
        """The scale, unless most residuals are alike and others lie far beyond it."""
        return max(self.scale, self._furthest / 10)

    def learn(self, counts: Floats, deviation: float, *, memory: float) -> None:
        """From counts between the `edges`. What was known of the shape fades by `memory`."""
        (prior, cells, _, _), unit = _tables(), self._unit
        expected = self.rows * cells
        # No real residuals have exactly one of these shapes, however small the noise.
        variances = deviation**2 + (0.05 * counts.clip(0) + 0.002 * self.rows) ** 2
        known = prior + memory * self._shapes
        logs = known[:, None, None] - np.log(_SCALES) ** 2 / 2
        logs = logs - (expected * (expected - 2 * counts)) @ (0.5 / variances)
        weights = np.exp(logs - logs.max()) + 1e-30
        ends = unit * np.concatenate([[-400], _EDGES, [400]])
        least = _CLEAR * (1 + self.is_pure) * deviation + 0.5
        pairs = (counts[1:] + counts[:-1] > 2**0.5 * least) & (
            np.maximum(counts[1:], counts[:-1]) < least
        )
        clear = (counts > least) | np.append(pairs, False) | np.append(False, pairs)
        self._clear = ((ends[:-1] + ends[1:])[clear] / 2, counts[clear])
        self._shapes = np.log(weights.sum(axis=(1, 2))) - prior
        growth = np.exp(weights.sum(axis=(0, 1)) @ np.log(_SCALES) / weights.sum())
        self.scale = max(unit * growth, 1e-9)

    def clip(self, noise: float, *, spare: float) -> float:
        """The least that biases little, if a clip of 1 would put this noise on their sum.

        A usual row is cut only at `spare` times the clip.
        """
        prior, _, biases, deviations = _tables()
        weights = softmax(prior + self._shapes)
        middles, counts = self._clear
        beyond = counts * (np.abs(middles) / self.scale - _CLIPS[:, None]).clip(0)
        seen = np.abs(beyond @ np.sign(middles)) + _OPPOSED * beyond.sum(axis=1)
        errors = np.hypot(deviations[:, None] * self.rows**0.5, noise * _CLIPS / spare)
        is_enough = np.maximum(self.rows * biases, seen) <= TOLERATED_BIAS * errors
        needed = weights @ np.where(is_enough, _CLIPS, _CLIPS[-1]).min(axis=1)
        # A spike among the residuals suits only the wildest shapes, which then say little.
        needed = min(needed * self.scale, _FURTHEST_GUESS * max(self._furthest, 2 * self.scale))
        return float(max(needed / spare, LEAST_CLIP * self.scale))


@cache
def _tables() -> tuple[Floats, Floats, Floats, Floats]:
    """For each shape: its log prior, its cells by centre and scale, its biases, its deviation."""
    normal = np.linspace(-6, 6, 601)
    masses = np.exp(-(normal**2) / 2) / np.exp(-(normal**2) / 2).sum()
    found = []
    for skew, (tail, weight) in product(_SKEWS, _WEIGHTS_OF_TAILS.items()):
        values = np.expm1(skew * normal) / skew * np.exp(max(tail, 0) * normal**2 / 2)
        if tail < 0:  # near a gamma distribution, after Wilson and Hilferty
            values = ((1 + skew * normal / 2).clip(0) ** 3 - 1) / (1.5 * skew) + 1e-6 * normal
        mean = masses @ values
        # A clipped fit lies between the median and the mean, and a noisy one to either side.
        places = (
            _EDGES / _SCALES[:, None] + np.array([mean / 2, mean - 0.1, mean + 0.1])[:, None, None]
        )
        cells = np.diff(ndtr(np.interp(places, values, normal)), prepend=0, append=1)
        beyond = masses * (np.abs(values - mean) - _CLIPS[:, None]).clip(0)
        biases = np.abs(beyond @ np.sign(values - mean)) + _OPPOSED * beyond.sum(axis=1)
        deviation = np.sqrt(masses @ (values - mean).clip(-10, 10) ** 2)
        found.append((np.log(weight * (4 if abs(skew) < 0.1 else 1)), cells, biases, deviation))
    prior, cells, biases, deviations = map(np.array, zip(*found, strict=True))
    return prior, cells, biases, deviations
