"""What a row adds to a group's spread and to its life table."""

import math
from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays, Categories, Cells, CodedTable, Query
from fedsim.dp.queries.axes import Codes
from fedsim.dp.queries.sums import CountingQuery, Sensitivity
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.regression.families import UNREADABLE, Truths

_SQUARE, _PLAIN = math.sqrt(1 / 3), math.sqrt(2 / 3)
# From a `Spread` to the number of rows, and the sums of u and of its square.
TO_POWERS = np.array([[1 / _SQUARE, 0, 1], [0, 1 / _PLAIN, 0], [1 / _SQUARE, 0, 0]])


class ByGroup(Query):
    """A sum with a row of `width` cells for each listed group, over the rows `where` allows."""

    groups: tuple[Categories, ...] = ()
    where: tuple[Categories, ...] = ()

    @property
    def width(self) -> int:
        return 1

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(len(axis.values) for axis in self.groups), self.width

    @property
    def filters(self) -> tuple[Categories, ...]:
        return (*self.where, *self.groups)

    def group_of(self, rows: CodedTable) -> Codes:
        """Each row's group. That of a row in none means nothing, as the filters leave it out."""
        groups = np.zeros(len(rows), np.int64)
        for axis in self.groups:
            groups = groups * len(axis.values) + rows.cells((axis,))
        return groups


class Spread(ByGroup):
    """With u a value's place from -1 to 1, a row adds (a u^2, b u, 1 - u^2), where a^2 + b^2 = 1.

    Its squared length is convex in u^2 and is 1 at both ends. A mean in the middle of the bounds
    gets 13% less Gaussian noise from it than from `Moments`. Missing adds nothing.
    """

    number: Number

    @property
    def width(self) -> int:
        return 3

    @property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(1 + _PLAIN**2 / (4 * (1 - _SQUARE)), 1.0)

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        u = self.number.coded(rows)[0].clip(-1, 1)
        amounts = np.column_stack([_SQUARE * u**2, _PLAIN * u, 1 - u**2])
        return Cells(3 * self.group_of(rows)[:, None] + np.arange(3), amounts)


class LifeTable(ByGroup, CountingQuery):
    """How each row's follow-up ends, over the intervals from 0 up to each of the `times`.

    An event adds 1 to its interval, which includes its end. A row that is censored a fraction f of
    the way through one adds f as having stayed, and 1 - f as having left at the start. After those
    three runs of cells come the rows that outlast the last time, those with a missing cell or a
    negative time, and those whose `event` is neither yes nor no.

    With `merged`, a run has one cell for so many intervals, and all the censored count as stayed.
    """

    time: Number
    event: Truths
    times: tuple[float, ...] = Field(min_length=1)
    merged: int = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(early < late for early, late in pairwise((0, *self.times))):
            raise ValueError("times must increase from above 0.")
        return self

    @property
    def cells(self) -> Codes:
        """The cell that each cell of the table with nothing merged belongs to."""
        blocks = np.arange(len(self.times)) // self.merged
        runs = (0, 1, 1 if self.merged > 1 else 2)
        merged = np.concatenate([run * (blocks[-1] + 1) + blocks for run in runs])
        return np.append(merged, merged.max() + np.arange(1, 4))

    @property
    def width(self) -> int:
        return int(self.cells[-1]) + 1

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        (time,), (event,) = self.time.coded(rows), self.event.coded(rows)
        ends, count = np.array(self.times), len(self.times)
        interval = np.where(event == 1, ends.searchsorted(time), ends.searchsorted(time, "right"))
        odd = [event == UNREADABLE, np.isnan(event) | ~(time >= 0), interval == count, event == 1]
        stayed = np.select(
            odd, [3 * count + 2, 3 * count + 1, 3 * count, interval], count + interval
        )
        is_censored = ~np.any(odd, axis=0)
        fraction: Floats = np.interp(time, [0, *ends], np.arange(count + 1)) - interval
        fraction = np.where(is_censored, np.rint(fraction * 2**16) / 2**16, 1)
        places = self.cells[np.column_stack([stayed, stayed + count * is_censored])]
        amounts = np.column_stack([fraction, 1 - fraction])
        return Cells(self.width * self.group_of(rows)[:, None] + places, amounts)
