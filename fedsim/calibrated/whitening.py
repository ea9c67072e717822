"""Centres and decorrelates a linear model's features, from noisy second moments.

Each sum is taken in the basis that the ones before it found, so that a direction of little
variance comes out of the noise step by step (as in CoinPress: Biswas et al. 2020).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsim.calibrated.method import MOST_BLUR, UNWHITENED_VARIANCE, Method
from fedsim.calibrated.row_sums import Ask, Block, Mean, RowSum
from fedsim.calibrated.targets import Target
from fedsim.data.encoding import Encoder
from fedsim.data.encoding.columns import CALENDAR, INDICATOR, NumberEncoding
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays

BLUR_FOR_INDICATORS = 0.02  # above it, only numbers are whitened
LEAST_SQUARE = 0.05
# Some sums of indicators never vary, such as one column's. Stretched without end, their weights
# would be mere noise, which then decides the score of a new category. So each indicator is whitened
# as if this share of its variance were its own, and each column as if its sum varied.
OWN_VARIANCE = 0.3
MOST_FEATURES, MOST_EXACT_FEATURES = 200, 1000
ENOUGH_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class Whitening:
    """The `chosen` features become (features - centre) @ matrix, and the rest stay."""

    chosen: NDArray[np.int64]
    centre: Floats
    matrix: Floats

    @classmethod
    def of_nothing(cls, chosen: NDArray[np.int64] | None = None) -> "Whitening":
        chosen = np.zeros(0, np.int64) if chosen is None else chosen
        return cls(chosen, np.zeros(len(chosen)), np.eye(len(chosen)))

    def moments(self, *, square: float, sampling_rate: float = 1.0) -> RowSum:
        """The sum of the whitened rows' outer products, each cut to this `square` length."""
        public: Arrays = {
            "chosen": self.chosen,
            "centre": self.centre.astype(np.float32),
            "matrix": self.matrix.astype(np.float32),
        }
        block = Block(len(self.chosen) + 1, math.sqrt(square))
        return RowSum("moments", (block,), public, sampling_rate)

    def then(self, mean: Floats, vectors: Floats, gains: Floats) -> "Whitening":
        """Goes on to take away `mean`, and to multiply the variance along each vector."""
        centre = self.centre + np.linalg.solve(self.matrix.T, mean)
        return Whitening(self.chosen, centre, self.matrix @ (vectors * np.sqrt(gains)) @ vectors.T)


@dataclass(frozen=True, eq=False)
class Geometry:
    """A whitened row's mean `square` length, with the bias's 1, and the `top` variance."""

    whitening: Whitening
    square: float
    top: float


def whiten(ask: Ask, method: Method, encoder: Encoder, target: Target) -> Geometry:
    squares, is_number = _expected_squares(encoder)
    # A rare outcome's signal is too faint to be found in a direction of little variance. To stretch
    # those would only let in noise, so each column is then centred and scaled by itself.
    separately = len(target.shares) > 1 and method.blur > MOST_BLUR * 2 * target.impurity
    numbers_only = method.blur > BLUR_FOR_INDICATORS
    wanted = is_number if numbers_only else squares > LEAST_SQUARE
    chosen = _largest(squares, wanted, MOST_FEATURES if method.whitening_shares else 0)
    whitening, total, top = Whitening.of_nothing(chosen), squares[chosen].sum(), UNWHITENED_VARIANCE
    novel = np.diag(OWN_VARIANCE * (squares * ~is_number)[chosen]) + _column_sums(encoder, chosen)
    rate = min(1.0, max(ENOUGH_ROWS / method.rows, method.blur / BLUR_FOR_INDICATORS))
    for _ in method.whitening_shares:
        found = ask(whitening.moments(square=total + 1, sampling_rate=rate))
        if found is None or not len(chosen):
            continue
        mean, values, vectors, deviation = _spectrum(found[0], least_mass=0.5)
        if separately:
            values, vectors = vectors**2 @ values, np.eye(len(chosen))
        trace, values = max(values.sum(), 1), np.maximum(values, 1e-9)
        values *= trace / values.sum()
        assumed = values
        if novel.any() and not separately:
            covariance, matrix = vectors * values @ vectors.T, whitening.matrix
            assumed, vectors = np.linalg.eigh(covariance + matrix.T @ novel @ matrix)
            values = np.einsum("ij,ij->j", vectors, covariance @ vectors)
        floor = 0.05 + 0.3 * deviation * math.sqrt(2 * len(chosen))
        gains = (1 + floor) / (assumed + floor)
        whitening, total = whitening.then(mean, vectors, gains), (values * gains).sum()
        top = max(
            (values * gains).max(), UNWHITENED_VARIANCE if numbers_only or separately else 1.0
        )
    return Geometry(whitening, float(total + np.delete(squares, chosen).sum() + 1), float(top))


def whiten_exactly(ask: Ask, method: Method, encoder: Encoder, *, floor: float) -> Geometry:
    """With no privacy one sum is enough. `floor` is added to every direction's variance."""
    squares, _ = _expected_squares(encoder)
    chosen = _largest(squares, squares >= 0, MOST_EXACT_FEATURES if method.whitening_shares else 0)
    whitening = Whitening.of_nothing(chosen)
    for _ in method.whitening_shares:
        # Nothing is cut. This unit only keeps the sum within the masks' fixed point.
        found = ask(whitening.moments(square=math.sqrt(method.rows)))
        if found is None:
            return Geometry(whitening, squares.sum() + 1, squares.sum() + 1)
        mean, values, vectors, _ = _spectrum(found[0], least_mass=1e-9)
        whitening = whitening.then(mean, vectors, 1 / (np.maximum(values, 0) + floor))
    rest = float(np.delete(squares, chosen).sum())
    return Geometry(whitening, len(chosen) + rest + 1, 1 + rest)


def _spectrum(found: Mean, *, least_mass: float) -> tuple[Floats, Floats, Floats, float]:
    """The mean, the covariance's eigenvalues and vectors, and the noise on its entries."""
    width = math.isqrt(found.values.size)
    moments = found.values.reshape(width, width)
    mass = float(np.clip(moments[-1, -1], least_mass, 1))  # below 1, as long rows were cut
    moments, deviation = (moments + moments.T) / (2 * mass), found.deviation / mass
    mean = moments[-1, :-1]
    mean = mean * max(0.0, 1 - len(mean) * deviation**2 / (2 * float(mean @ mean) + 1e-100))
    values, vectors = np.linalg.eigh(moments[:-1, :-1] - np.outer(mean, mean))
    return mean, values, vectors, deviation


def _column_sums(encoder: Encoder, chosen: NDArray[np.int64]) -> Floats:
    """A covariance of the chosen features: 1 along each column's sum of categories, and no more."""
    if encoder.layout.array:
        return np.zeros((len(chosen), len(chosen)))
    texts = [
        n * (not isinstance(each, NumberEncoding)) for n, each in enumerate(encoder.sources, 1)
    ]
    owners = np.repeat(texts, [len(each.names) for each in encoder.sources])[chosen]
    together = (owners[:, None] == owners) & (owners > 0)
    covariance: Floats = together / together.sum(axis=1).clip(1)
    return covariance


def _largest(squares: Floats, wanted: NDArray[np.bool_], most: int) -> NDArray[np.int64]:
    places = np.flatnonzero(wanted)
    return np.sort(places[np.argsort(-squares[places], kind="stable")[:most]])


def _expected_squares(encoder: Encoder) -> tuple[Floats, NDArray[np.bool_]]:
    """Each feature's mean square by what the encoder knows, and whether it is a scaled number."""
    if encoder.layout.array:
        return np.ones(encoder.input_shape), np.ones(encoder.input_shape, bool)

    def flags(*shares: float | None) -> list[float]:
        return [INDICATOR**2 * each * (1 - each) for each in shares if each is not None]

    squares: list[float] = []
    numbers = []
    for column in encoder.sources:
        if isinstance(column, NumberEncoding):
            numbers.append(len(squares))
            squares += [column.nonzero_share or 1.0, *flags(column.nonzero_share)]
            squares += [0.25] * len(CALENDAR) * (column.kind == "date")
            squares += flags(column.missing_share)
        else:
            unnamed = INDICATOR**2 * max(0.0, 1 - sum(column.shares))
            squares += [
                *flags(*column.shares),
                *(unnamed / column.folds for _ in range(column.folds)),
            ]
    return np.array(squares), np.isin(np.arange(len(squares)), numbers)
