"""The mean of a public number of rows by two other methods. `mean` is more accurate than both."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedsim.dp.events import Neighbours, checked_neighbours
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds, checked_stream, checked_whole
from fedsim.dp.mechanisms.exponential_sampler import race
from fedsim.dp.mechanisms.release import Price, Release, checked_epsilon
from fedsim.dp.mechanisms.selection import rate_for
from fedsim.dp.noise import uniform_integers
from fedsim.dp.queries import ClippedSum
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics.ranges import ColumnBounds
from fedsim.dp.statistics.source import Data, Source
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

PIECES = 2**16
MOST_ROWS = 2**28  # Distances in steps are then exact as floats.


@dataclass(frozen=True)
class _Total:
    """The mean's place in its bounds, as a whole number of steps from 0 to `steps`."""

    source: Source
    column: str
    span: ColumnBounds
    steps: int
    sensitivity: int

    @classmethod
    def of(
        cls, data: Data, column: str | None, bounds: Bounds, rows: int, neighbours: Neighbours
    ) -> "_Total":
        source = Source(data)
        source.need_table("This mean")
        columns = source.columns(column, numeric=True)
        if len(columns) > 1:
            raise InputError("This statistic is of one column. Name it.")
        steps = 2 * STEPS_PER_UNIT * checked_whole("rows", rows, at_most=MOST_ROWS)
        moved = source.rows_per_unit * (2 if checked_neighbours(neighbours) == "replace" else 1)
        return cls(
            source, columns[0], ColumnBounds(*checked_bounds(bounds)), steps, moved * STEPS_PER_UNIT
        )

    def read(self) -> int:
        query = ClippedSum(column=self.column, bounds=self.span.bounds, centre=self.span.centre)
        total = query.steps(self.source.rows()) + self.steps // 2
        return int(total.clip(0, self.steps).item())


def bernoulli_mean(
    data: Data,
    column: str | None = None,
    *,
    bounds: Bounds,
    rows: int,
    neighbours: Neighbours = "add_remove",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float]:
    """One bit: the low bound or the high one, with the mean as its expected value.

    Epsilon is 0. Delta is 1 / rows under replacement, and half that for adding or removing. A delta
    that large would allow one whole row to be published, so it is a weak guarantee.

    Args:
        data: A list, array, Series or DataFrame, or `People`.
        column: The column's name. A lone column needs none.
        bounds: The public (low, high) that values are clamped to.
        rows: The public number of rows.
        neighbours: "add_remove" or "replace".
        budget: Charged the whole cost, before any row is read.
        stream: The source of noise, for tests.

    Returns:
        One of the two bounds.

    Example:
        >>> from fedsim import dp
        >>> dp.bernoulli_mean([1] * 100, bounds=(0, 1), rows=100).value
        1.0
    """
    total, stream = _Total.of(data, column, bounds, rows, neighbours), checked_stream(stream)
    if total.sensitivity >= total.steps:
        raise InputError(f"With rows={rows} this bit has no privacy.")
    delta = total.sensitivity / total.steps
    cost = Price.of(0.0, delta, neighbours=neighbours, unit=total.source.unit)
    cost.charge(budget, f"Bernoulli mean of {total.column}")
    span = total.span
    high = uniform_integers(stream, below=total.steps, size=1)[0] < total.read()
    return cost.release(
        span.high if high else span.low,
        mechanism="bernoulli",
        bound=lambda miss: span.width * max(1 - miss, 0.5),
    )


def interval_mean(
    data: Data,
    column: str | None = None,
    *,
    bounds: Bounds,
    rows: int,
    epsilon: float,
    neighbours: Neighbours = "add_remove",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float]:
    """The exponential mechanism over the bounds, scored by minus the distance to the mean.

    On [0, 1] under replacement, y has density proportional to exp(-epsilon rows |y - mean| / 2). It
    is drawn from 2^16 + 1 evenly spaced points.

    Args:
        data: A list, array, Series or DataFrame, or `People`.
        column: The column's name. A lone column needs none.
        bounds: The public (low, high) that values are clamped to.
        rows: The public number of rows.
        epsilon: The whole cost.
        neighbours: "add_remove" or "replace".
        budget: Charged the whole cost, before any row is read.
        stream: The source of noise, for tests.

    Returns:
        The mean.

    Example:
        >>> from fedsim import dp
        >>> round(dp.interval_mean([30, 50] * 5000, bounds=(18, 90), rows=10_000, epsilon=1).value)
        40
    """
    total, stream = _Total.of(data, column, bounds, rows, neighbours), checked_stream(stream)
    cost = Price.of(checked_epsilon(epsilon), neighbours=neighbours, unit=total.source.unit)
    rate = rate_for(cost.epsilon, total.sensitivity)
    cost.charge(budget, f"mean of {total.column} by the exponential mechanism")
    distances = np.abs(np.arange(PIECES + 1) * (total.steps // PIECES) - total.read())
    (point,) = race(stream, -distances.astype(np.float64), rate=rate)
    span, scale = total.span, 1 / (rate * total.steps)
    return cost.release(
        min(span.low + int(point) / PIECES * span.width, span.high),
        mechanism="exponential",
        bound=lambda miss: span.width * min(2 / PIECES - scale * math.log(miss), 1),
        sensitivity=span.width * total.sensitivity / total.steps,
    )
