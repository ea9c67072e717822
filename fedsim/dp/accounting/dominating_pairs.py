"""Each release's worst pair of output distributions, P and Q, and the rough shape of its loss.

The loss is log(P(x) / Q(x)) for x drawn from P. Its shape only chooses a grid and a first guess at
the noise. An error here could make a bound looser or slower, but never too low.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fedsim.dp.floats import Floats

_QUADRATURE = np.linspace(0, 1, 129)


@dataclass(frozen=True)
class GaussianPair:
    """P = (1 - a) N(0, 1) + a N(shift, 1) against Q = (1 - b) N(0, 1) + b N(-shift, 1).

    At sampling rate q, (a, b) is (q, 0) for a removal and (0, q) for an addition (Zhu, Dong and
    Wang 2022, theorem 11). It is (q, q) for a replacement: for any event of a given chance under
    N(0, I), a half-space gives one shifted Gaussian the most mass and the opposite one the least.
    """

    shift: float
    a: float
    b: float

    def swapped(self) -> "GaussianPair":
        """The same release, with the neighbouring tables the other way round."""
        return self if self.a == 1 else GaussianPair(self.shift, self.b, self.a)

    def outcomes(self, tail: float) -> tuple[Floats, Floats]:
        """Ascending losses that leave out a chance of about `tail`, and their chances."""
        top = reach = -float(ndtri(tail / 2))
        if self.a > tail:
            top = max(top, self.shift - float(ndtri(tail / 2 / self.a)))
        scores = _QUADRATURE * (top + reach) - reach
        without, among = np.exp(-(scores**2) / 2), np.exp(-((scores - self.shift) ** 2) / 2)
        chances = (1 - self.a) * without + self.a * among
        losses = self._log_ratio(self.a, scores) - self._log_ratio(self.b, -scores)
        return losses, chances / chances.sum()

    def _log_ratio(self, rate: float, scores: Floats) -> Floats:
        exponent = self.shift * (scores - self.shift / 2)
        return exponent if rate == 1 else np.log1p(rate * np.expm1(np.minimum(exponent, 700)))


@dataclass(frozen=True)
class ResponsePair:
    """Randomised response that tells all with chance delta: the worst (epsilon, delta) release.

    Kairouz, Oh and Viswanath 2015.
    """

    epsilon: float
    delta: float

    def swapped(self) -> "ResponsePair":
        return self

    def outcomes(self, tail: float = 0.0) -> tuple[Floats, Floats]:
        """The two finite losses, and their chances."""
        odds = math.exp(-self.epsilon)
        chances = (1 - self.delta) / (1 + odds) * np.array([odds, 1])
        return np.array([-self.epsilon, self.epsilon]), chances


Pair = GaussianPair | ResponsePair
Parts = tuple[tuple[Pair, int], ...]  # each pair with its count of releases
