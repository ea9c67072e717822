"""The built-in queries, in which one row adds a vector whose entries' sizes total at most 1."""

import math
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from fedsim.dp.queries.axes import Axis, Categories
from fedsim.dp.queries.query import MAX_CELLS as MAX_CELLS
from fedsim.dp.queries.query import STEPS_PER_UNIT as STEPS_PER_UNIT
from fedsim.dp.queries.query import Arrays, Cells, Query
from fedsim.dp.queries.query import Sensitivity as Sensitivity
from fedsim.dp.queries.rows import CodedTable as CodedTable

ONE_ROW = Sensitivity(1.0, 1.0)
BETWEEN_CELLS = Sensitivity(2.0, math.sqrt(2))


def _check_size(size: int) -> None:
    if size > MAX_CELLS:
        raise ValueError(f"a query may have {MAX_CELLS:,} cells, not {size:,}.")


class CountingQuery(Query):
    """A sum in which a row splits at most one unit among the cells."""

    @property
    def sensitivity(self) -> Sensitivity:
        return ONE_ROW

    @property
    def replacement_sensitivity(self) -> Sensitivity:
        return BETWEEN_CELLS


class Counts(CountingQuery):
    """The number of rows in each cell of a table of axes. With no axes, the number of rows.

    Only rows with a listed value in each column of `where` count.
    """

    axes: tuple[Axis, ...] = ()
    where: tuple[Categories, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_size(self.size)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(axis.column for axis in (*self.axes, *self.where))

    @property
    def replacement_sensitivity(self) -> Sensitivity:
        """How far replacing a row moves the answer. It is never less than removing one does."""
        return BETWEEN_CELLS if self.axes else ONE_ROW

    @property
    def filters(self) -> tuple[Categories, ...]:
        return self.where

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        return Cells(rows.cells(self.axes))


class _OfColumn(CountingQuery):
    column: str
    bounds: tuple[float, float]
    cells: Counts = Counts()

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not 0 < self.bounds[1] - self.bounds[0] < math.inf:
            raise ValueError(f"bounds must be [low, high] with low < high, not {self.bounds}.")
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column, *self.cells.columns)

    @property
    def filters(self) -> tuple[Categories, ...]:
        return self.cells.where

    def clamped(self, rows: CodedTable) -> NDArray[np.float64]:
        return rows.numbers(self.column).clip(*self.bounds)


class ClippedSum(_OfColumn):
    """In each cell, the sum of ((clamped value - centre) / reach) ** power. Missing adds 0.

    `reach` is the furthest that a value within the bounds lies from the centre.
    """

    centre: float = 0.0
    power: Literal[1, 2] = 1

    @model_validator(mode="after")
    def _check_centre(self) -> Self:
        if not math.isfinite(self.reach):
            raise ValueError(f"the centre {self.centre} is too far from the bounds.")
        return self

    @property
    def reach(self) -> float:
        return max(abs(bound - self.centre) for bound in self.bounds)

    @property
    def replacement_sensitivity(self) -> Sensitivity:
        ends = self._steps_of(np.array([*self.bounds, self.centre]))
        span = float(np.ptp(ends)) / STEPS_PER_UNIT
        if self.cells.axes:
            return Sensitivity(BETWEEN_CELLS.l1, max(span, BETWEEN_CELLS.l2))
        return Sensitivity(span, span)

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        amounts = self._steps_of(self.clamped(rows)) / STEPS_PER_UNIT
        return Cells(rows.cells(self.cells.axes), amounts)

    def _steps_of(self, clamped: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.rint(((clamped - self.centre) / self.reach) ** self.power * STEPS_PER_UNIT)


class Moments(_OfColumn):
    """A count, a sum and (at degree 2) a sum of squares, all for the price of one.

    With t the clamped value's place from 0 to 1 between the bounds, a row splits its one unit
    along a last axis as (1 - t, t), or as ((1 - t)^2, 2t(1 - t), t^2). Missing adds nothing.
    """

    degree: Literal[1, 2] = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_size(self.size)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.cells.shape, self.degree + 1)

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        low, high = self.bounds
        place = (self.clamped(rows) - low) / (high - low)
        last = np.rint(place**self.degree * STEPS_PER_UNIT)
        rest = STEPS_PER_UNIT - last
        first = np.minimum(np.rint((1 - place) ** 2 * STEPS_PER_UNIT), rest)
        parts = (rest, last) if self.degree == 1 else (first, rest - first, last)
        places = rows.cells(self.cells.axes)[:, None] * len(parts) + np.arange(len(parts))
        return Cells(places, np.stack(parts, axis=1) / STEPS_PER_UNIT)


TABLE_QUERIES = (Counts, ClippedSum, Moments)
TableQuery = Counts | ClippedSum | Moments
