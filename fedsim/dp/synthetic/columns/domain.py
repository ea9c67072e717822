"""What a generator knows of each column. All of it is declared or was released with noise.

A column has two resolutions. Its fine cells, with their weights, give its own distribution in
detail. They are grouped into a few coarse cells, and only those enter the joint model.
"""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Grouped, Spiked
from fedsim.dp.synthetic.columns.dtypes import Kind, typed
from fedsim.dp.synthetic.graphical.bayesian_network import Cells, draw, sums_by
from fedsim.settings import Settings

RARE = "(rare)"
"""Stands in for every text that too few rows hold for it to be named."""

_REDRAWS = 30


class NumberLimits(Settings):
    """The outer limits of a number's fine cells, and the decimal places that it is written to."""

    low: float
    high: float
    decimals: int | None = Field(default=None, ge=0)
    bounds: tuple[float, float] | None = None


class ColumnModel(Settings):
    """One column: its cells, the noisy weight of each fine cell, and how to write its values.

    Dates in a zone were measured by that zone's clock if `local_time`, and otherwise in UTC.
    """

    kind: Kind
    dtype: str | None = None
    local_time: bool = False
    axis: Grouped
    weights: tuple[float, ...]
    range: NumberLimits | None = None
    lists_every_value: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.weights) != self.axis.fine.size or min(self.weights) < 0:
            raise ValueError("weights must give a count for each fine cell.")
        if isinstance(self.axis.fine, Spiked) != (self.range is not None):
            raise ValueError("a binned column, and no other, has a range.")
        return self

    @property
    def name(self) -> str:
        return self.axis.column

    @property
    def shares(self) -> Floats:
        """The share of rows in each coarse cell."""
        totals = sums_by(self.axis.groups, self.weights)
        shares: Floats = totals / totals.sum()
        return shares

    def values(self, cells: NDArray[np.integer[Any]], rng: np.random.Generator) -> "pd.Series[Any]":
        """A value from within each coarse cell."""
        fine_axis, weights = self.axis.fine, np.array(self.weights)
        within = weights * (np.arange(self.axis.size)[:, None] == self.axis.groups)
        fine = draw(within, cells.astype(np.int64), rng)
        if isinstance(fine_axis, Spiked):
            assert self.range is not None
            numbers = pd.Series(self._numbers(fine_axis, self.range, fine, rng))
            whole = self.range.decimals == 0
            return typed(numbers, self.kind, dtype=self.dtype, whole=whole, local=self.local_time)
        unlisted = fine == len(fine_axis.values)
        if self.lists_every_value and unlisted.any():
            fine[unlisted] = draw(weights[None, :-2] + 1e-9, 0 * fine[unlisted], rng)
        values = pd.Series(np.array([*fine_axis.values, RARE, None], object)[fine], dtype=object)
        whole = all(isinstance(value, int) for value in fine_axis.values)
        return typed(values, self.kind, dtype=self.dtype, whole=whole)

    def _numbers(
        self, axis: Spiked, limits: NumberLimits, fine: NDArray[np.int64], rng: np.random.Generator
    ) -> Floats:
        edges = np.array([limits.low, *axis.bins.edges, limits.high])
        values = np.array([*edges[1:], *axis.spikes, np.nan])[fine]
        todo = np.flatnonzero(fine < len(edges) - 1)
        homes = np.searchsorted(axis.bins.edges, axis.spikes, side="right")
        masses = sums_by([*range(len(edges) - 1), *homes], self.weights[:-1])
        slopes = _slopes(edges, masses)
        for _ in range(_REDRAWS):
            bins = fine[todo]
            rate = np.abs(slopes[bins]).clip(1e-6)
            along = -np.log1p(rng.random(len(todo)) * np.expm1(-rate)) / rate
            drawn = edges[bins] + np.diff(edges)[bins] * np.where(
                slopes[bins] < 0, 1 - along, along
            )
            values[todo] = drawn if limits.decimals is None else drawn.round(limits.decimals)
            todo = todo[np.isin(values[todo], axis.spikes)]  # spikes have their own weights
        numbers: Floats = (values.clip(*limits.bounds) if limits.bounds else values) + 0.0
        return numbers


class Domain(Settings):
    """Every column in the table's order, and the noisy or declared number of rows."""

    columns: tuple[ColumnModel, ...] = Field(min_length=1)
    rows: float = Field(ge=1)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def axes(self) -> tuple[Grouped, ...]:
        return tuple(column.axis for column in self.columns)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(column.axis.size for column in self.columns)

    def encode(self, table: pd.DataFrame) -> Cells:
        return np.stack([axis.codes(table) for axis in self.axes])

    def decode(self, cells: NDArray[np.integer[Any]], rng: np.random.Generator) -> pd.DataFrame:
        values = {c.name: c.values(own, rng) for c, own in zip(self.columns, cells, strict=True)}
        return pd.DataFrame(values, copy=False)


def _slopes(edges: Floats, weights: Floats) -> Floats:
    """How fast the density falls across each bin, in e-folds; negative where it rises.

    A bin between a denser neighbour and a thinner one starts at the density that they share.
    This keeps a wide tail from spreading its few rows evenly out to the limit.
    """
    widths = np.pad(np.diff(edges).clip(1e-300), 1, mode="edge")
    logs = np.log(np.pad(weights, 1).clip(1e-9)) - np.log(widths)
    left, own, right = logs[:-2], logs[1:-1], logs[2:]
    falls, rises = (left > own) & (own > right), (left < own) & (own < right)
    neighbour = np.where(falls, widths[:-2], widths[2:])
    lift = (np.maximum(left, right) - own) * widths[1:-1] / (widths[1:-1] + neighbour)
    slopes: Floats = 2 * np.sinh(lift.clip(0, 6)) * (1.0 * falls - rises)
    if len(inner := np.flatnonzero(weights[1:-1]) + 1):
        # A light end bin is a tail even beside an empty one: it follows the nearest with rows.
        for end, nearest, sign in ((0, inner[0], -1), (-1, inner[-1], 1)):
            if weights[end] < 0.1 * weights.sum():
                excess = np.expm1((own[nearest] - own[end]).clip(0, 6))
                slopes[end] = sign * max(abs(slopes[end]), excess)
    return slopes
