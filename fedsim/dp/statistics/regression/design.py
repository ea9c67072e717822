"""A regression's terms: the intercept, numbers, categories, and products of two of them."""

import math
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.linalg import block_diag

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Categories, CodedTable
from fedsim.settings import Settings

INTERCEPT = "Intercept"
MOST_TERMS = 201


class Number(Settings):
    """A numeric column, clamped to any `bounds`, less its `centre` and over its `scale`.

    `missing` lists codes for no value. `jump` is how many scales from the median those rows lie
    that bear on its coefficient. It is large in a column that is nearly always zero.
    """

    column: str
    bounds: tuple[float, float] | None = None
    missing: tuple[float, ...] = ()
    centre: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    jump: float = 1.0

    @property
    def names(self) -> list[str]:
        return [self.column]

    @property
    def centres(self) -> Floats:
        return np.array([self.centre])

    @property
    def jumps(self) -> Floats:
        return np.array([max(self.jump / 1.25, 1)])  # 1 for a bell curve

    def coded(self, rows: CodedTable) -> Floats:
        numbers = rows.numbers(self.column)
        numbers = np.where(np.isin(numbers, self.missing), np.nan, numbers)
        numbers = numbers.clip(*self.bounds) if self.bounds else numbers
        return ((numbers - self.centre) / self.scale)[None]

    def covariance(self, padding: float) -> Floats:
        return np.array([[1 + padding * max(self.jump**2 - 2.5, 0)]])


class Levels(Categories):
    """A 0 or 1 for each listed value but the first, less the share of the rows that hold it."""

    shares: tuple[float, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 2 <= len(self.values) == len(self.shares):
            raise ValueError("give two values or more, and a share for each.")
        return self

    @property
    def names(self) -> list[str]:
        return [f"{self.column}[{value}]" for value in self.values[1:]]

    @property
    def centres(self) -> Floats:
        return np.array(self.shares[1:])

    @property
    def scale(self) -> float:
        return 1.0

    @property
    def jumps(self) -> Floats:
        """How far a unit of each coefficient moves the rarer of its two levels."""
        return np.asarray(
            np.maximum(self.centres, self.shares[0]) / (self.centres + self.shares[0])
        )

    @property
    def _coding(self) -> Floats:
        return np.eye(len(self.values))[1:] - self.centres[:, None]

    def coded(self, rows: CodedTable) -> Floats:
        coding = np.pad(self._coding, ((0, 0), (0, 2)), constant_values=np.nan)
        return coding[:, rows.cells((Categories(column=self.column, values=self.values),))]

    def covariance(self, padding: float) -> Floats:
        return self._coding * np.add(self.shares, padding) @ self._coding.T


Feature = Number | Levels


def _products(parts: list[Floats]) -> Floats:
    """Of none, one or two."""
    one, other, *_ = *parts, np.ones(1), np.ones(1)
    return np.asarray(np.kron(one, other), np.float64)


class Design(Settings):
    """The features, and the `pairs` of their places that interact.

    Fitting sees the terms centred and scaled, and `to_units` undoes that.
    """

    features: tuple[Feature, ...]
    pairs: tuple[tuple[int, int], ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(0 <= place < len(self.features) for pair in self.pairs for place in pair):
            raise ValueError("a pair names a feature that is not there.")
        if self.width > MOST_TERMS:
            raise ValueError(f"there may be {MOST_TERMS} terms, not {self.width:,}.")
        return self

    @property
    def _blocks(self) -> list[list[Feature]]:
        """The features that multiply to make each run of terms."""
        pairs = ([self.features[place] for place in pair] for pair in self.pairs)
        return [[], *([each] for each in self.features), *pairs]

    @property
    def width(self) -> int:
        return sum(math.prod(len(each.names) for each in block) for block in self._blocks)

    @property
    def names(self) -> list[str]:
        terms = (term for block in self._blocks for term in product(*(f.names for f in block)))
        return [":".join(term) or INTERCEPT for term in terms]

    def matrix(self, rows: CodedTable) -> Floats:
        """A line for each term and a column for each row, with NaN where a cell is missing."""
        mains = [each.coded(rows) for each in self.features]
        products = (line * mains[other] for one, other in self.pairs for line in mains[one])
        return np.vstack([np.ones((1, len(rows))), *mains, *products])

    def covariance(self, padding: float = 0.0) -> Floats:
        """The terms' second moments if the features were independent.

        `padding` is a share of imagined rows at each level of a category, and at a number's jump.
        """
        parts = ([each.covariance(padding) for each in block] for block in self._blocks)
        return np.asarray(block_diag(*(_products(part) for part in parts)))

    @property
    def jumps(self) -> Floats:
        """How far a unit of each fitted coefficient moves the rows that bear on it."""
        parts = ([each.jumps for each in block] for block in self._blocks)
        return np.concatenate([_products(part).ravel() for part in parts])

    @property
    def are_numbers(self) -> NDArray[np.bool_]:
        """Which terms are a numeric column as it is."""
        return np.isin(self.names, [f.column for f in self.features if isinstance(f, Number)])

    def to_units(self) -> Floats:
        """The map from fitted coefficients to those of the columns as they are."""
        ends = np.cumsum([1, *(len(each.names) for each in self.features)])
        mains = []  # each fitted term as a sum of the plain ones
        for each, start, stop in zip(self.features, ends, ends[1:], strict=False):
            mains.append(np.eye(self.width)[:, start:stop] / each.scale)
            mains[-1][0] = -each.centres / each.scale
        matrix = np.eye(self.width)
        matrix[:, 1 : ends[-1]] = np.hstack(mains)
        terms = (
            term for one, other in self.pairs for term in product(mains[one].T, mains[other].T)
        )
        for place, (one, other) in enumerate(terms, ends[-1]):
            matrix[:, place] = one * other[0] + other * one[0]
            matrix[[0, place], place] = one[0] * other[0], one[1:].sum() * other[1:].sum()
        return matrix
