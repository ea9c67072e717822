"""Means and shares from noisy sums, with limits that cover sampling and noise together.

`sampling` multiplies the sampling variance. It is the most rows that count of one person, which
allows for any likeness among them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri, stdtrit

from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.summaries.sums import TO_POWERS

Limits = tuple[Floats, Floats]

CLEAR = 3.0  # in deviations of its noise: the least count of rows to divide by
CERTAIN = 4.0  # and the least count that is taken to be more than noise


def z_for(miss: float) -> float:
    return -float(ndtri(miss / 2))


def if_clear(rows: Floats, deviation: Floats | float, *, least: float = 0.5) -> Floats:
    """NaN in place of any count of rows that is too small to divide by."""
    return np.where(rows > np.maximum(CLEAR * deviation, least), rows, np.nan)


def score_limits(estimate: Floats, a: Floats, b: Floats, c: Floats, *, z: float) -> Limits:
    """The values x within `z` deviations of the estimate, where the variance is a x^2 + b x + c."""
    square, half, rest = 1 - z**2 * a, estimate + z**2 * b / 2, estimate**2 - z**2 * c
    reach = np.sqrt((half**2 - square * rest).clip(0))
    reach, square = np.where(square > 0, reach, np.inf), np.where(square <= 0, 1, square)
    return (half - reach) / square, (half + reach) / square


@dataclass(frozen=True)
class Shares:
    """The shares of a group's rows in each of its cells. Arrays are by group, then by cell."""

    counts: Floats
    deviation: float
    sampling: float

    @property
    def rows(self) -> Floats:
        noise = self.deviation * np.sqrt(self.counts.shape[1])
        return if_clear(self.counts.sum(axis=1, keepdims=True), noise)

    @property
    def estimates(self) -> Floats:
        return (self.counts / self.rows).clip(0, 1)

    def variances(self, share: Floats | float) -> Floats:
        """Of an estimate, were this the true share."""
        a, b, c = self._terms
        return a * share**2 + b * share + c

    def limits(self, miss: float) -> Limits:
        """Wilson's, with the noise in the variance."""
        lower, upper = score_limits(self.estimates, *self._terms, z=z_for(miss))
        return lower.clip(0), upper.clip(max=1)

    @property
    def _terms(self) -> tuple[Floats, Floats, Floats]:
        sampling, noise = self.sampling / self.rows, (self.deviation / self.rows) ** 2
        return self.counts.shape[1] * noise - sampling, sampling - 2 * noise, noise


@dataclass(frozen=True)
class Means:
    """Each group's mean and spread, as places from -1 to 1 between the bounds of its `number`."""

    number: Number
    rows: Floats
    places: Floats
    spreads: Floats  # variances, which noise may take below zero
    deviation: float
    sampling: float

    @classmethod
    def of(cls, number: Number, noisy: Noisy, *, sampling: float) -> Self:
        """From the answer to a `Spread`."""
        rows, plain, squares = TO_POWERS @ noisy.values.T
        deviation = noisy.noise.deviation
        rows = if_clear(rows, deviation * np.linalg.norm(TO_POWERS[0]), least=1.5)
        places = (plain / rows).clip(-1, 1)
        spreads = (squares - places * plain) / (rows - 1)
        return cls(number, rows, places, spreads, deviation, sampling)

    @property
    def estimates(self) -> Floats:
        return self.number.centre + self.number.scale * self.places

    @property
    def variances(self) -> Floats:
        """Of the estimates."""
        return (self._sampling_variances + self._noise(-self.places, 1, 0)) * self.number.scale**2

    @property
    def doubts(self) -> Floats:
        """Half the variance of `variances` itself, by which Satterthwaite finds the freedom."""
        noise = self._noise_in_spreads * (self.sampling / self.rows) ** 2
        return (self._sampling_variances**2 / (self.rows - 1) + noise / 2) * self.number.scale**4

    def limits(self, miss: float) -> Limits:
        reach = t_for(miss, self.variances, self.doubts) * np.sqrt(self.variances)
        assert self.number.bounds is not None
        lower, upper = np.clip(
            [self.estimates - reach, self.estimates + reach], *self.number.bounds
        )
        return lower, upper

    @property
    def standard_deviations(self) -> Floats:
        return np.asarray(np.sqrt(self.spreads.clip(0, 1)) * self.number.scale)

    def limits_of_deviations(self, miss: float) -> Limits:
        """They allow for the heaviest tails that the bounds leave room for."""
        each = self.sampling / self.rows
        terms = -each, each * (1 + np.abs(self.places)) ** 2, self._noise_in_spreads
        limits = score_limits(self.spreads.clip(0, 1), *terms, z=z_for(miss))
        lower, upper = np.sqrt(np.clip(limits, 0, 1)) * self.number.scale
        return lower, upper

    @property
    def _sampling_variances(self) -> Floats:
        return np.asarray(self.sampling * self.spreads.clip(0, 1) / self.rows)

    @property
    def _noise_in_spreads(self) -> Floats:
        return self._noise(self.places**2 - self.spreads.clip(0, 1), -2 * self.places, 1)

    def _noise(self, *weights: Floats | float) -> Floats:
        """The variance that noise gives this mix of the rows, the sum and the squares, a row."""
        mix = np.column_stack(np.broadcast_arrays(*weights)) @ TO_POWERS
        return np.asarray((mix**2).sum(axis=1) * (self.deviation / self.rows) ** 2)


def freedom_of(variances: Floats, doubts: Floats) -> Floats:
    return np.maximum(variances**2 / doubts, 1)


def t_for(miss: float, variances: Floats, doubts: Floats) -> Floats:
    return np.asarray(-stdtrit(freedom_of(variances, doubts), miss / 2))
