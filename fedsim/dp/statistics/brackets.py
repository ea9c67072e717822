"""Quantiles with limits, from histograms that close in on them.

Each round cuts up the range in which the last left each quantile. The estimates and their limits
come from the last histogram alone, so the earlier ones bear on their width and not on their truth.
A limit is always one of its edges, which keeps it true of ties and heaped values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import model_validator

from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries import Arrays, Cells, CodedTable
from fedsim.dp.queries.sums import CountingQuery
from fedsim.dp.statistics.groups import Groups
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.summaries.estimates import z_for
from fedsim.dp.statistics.summaries.sums import ByGroup
from fedsim.dp.statistics.survey import Survey

SHARES = (0.12, 0.18, 0.7)  # of each round
_FIRST_PARTS, _HALVINGS, _PARTS = 16, 8, 8
# In deviations: how far each quantile's range reaches, and how far two spare edges lie.
_REACH, _SPARE = 2.0, 5.0


class Ranks(ByGroup, CountingQuery):
    """A histogram in which each group has `edges` of its own. Missing adds nothing."""

    number: Number
    edges: tuple[tuple[float, ...], ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.edges) != len(Groups(self.groups)) or len({*map(len, self.edges)}) > 1:
            raise ValueError("give as many edges for each group.")
        return self

    @property
    def width(self) -> int:
        return max(map(len, self.edges), default=0) + 1

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        (values,), groups = self.number.coded(rows), self.group_of(rows)
        # Ranked among all the groups' edges, a value and its group make one key to search for.
        marks, ranks = np.unique(np.ravel(self.edges), return_inverse=True)
        span = len(marks) + 1
        keys = np.arange(len(self.edges)).repeat(self.width - 1) * span + ranks
        passed = np.sort(keys).searchsorted(groups * span + marks.searchsorted(values, "right"))
        return Cells(np.where(np.isnan(values), -1, passed + groups))


@dataclass(frozen=True)
class Brackets:
    """The search for one column's quantiles at the `targets`.

    `marks` has a row for each group: the lower bound, the edges, and the upper bound. `sampling`
    multiplies the sampling variance. With 0, limits are for these very rows' quantiles.
    """

    number: Number
    targets: Floats
    marks: Floats
    sampling: float

    @classmethod
    def across(cls, number: Number, targets: Floats, *, groups: int, sampling: float) -> Self:
        """The first round's, between the bounds. They crowd at the lower, as costs and stays do."""
        assert number.bounds is not None
        halved = 0.5 ** np.arange(_HALVINGS, 0, -1)
        places = np.concatenate([[0], halved, np.arange(1, _FIRST_PARTS + 1)])
        marks = np.interp(places, (0, _FIRST_PARTS), number.bounds)
        plain = number.model_copy(update={"centre": 0.0, "scale": 1.0})
        return cls(plain, targets, np.tile(marks, (groups, 1)), sampling)

    def query(self, survey: Survey) -> Ranks:
        edges = tuple(map(tuple, self.marks[:, 1:-1].tolist()))
        return Ranks(groups=survey.groups.axes, where=survey.where, number=self.number, edges=edges)

    def narrowed(self, noisy: Noisy) -> Self:
        """The next round's, given this round's histogram."""
        lower, upper = self._limits(noisy, _REACH)
        far_lower, far_upper = self._limits(noisy, _SPARE)
        most = max(3 * _PARTS + 5, 4 * len(self.targets))
        marks = np.repeat(self.marks[:, -1:], most + 2, axis=1)
        for group, row in enumerate(marks):
            ranges = np.column_stack([lower[group], upper[group]])
            pairs = zip(*np.unique(ranges, axis=0, return_counts=True), strict=True)
            cuts = [np.linspace(ends[0], ends[1], _PARTS * count + 1) for ends, count in pairs]
            spares = [far_lower[group].min(), far_upper[group].max()]
            edges = np.unique(np.concatenate([*cuts, spares]))
            edges = edges[np.unique(np.linspace(0, len(edges) - 1, most).round().astype(int))]
            row[: len(edges) + 1] = [self.marks[group, 0], *edges]
        return replace(self, marks=marks)

    def estimates(self, noisy: Noisy) -> Floats:
        """By group and target."""
        cells = (self._gaps(noisy)[0] < 0).sum(axis=-1)
        lower, upper = (np.take_along_axis(self.marks, cells + end, axis=1) for end in (0, 1))
        return simplest(lower, upper)

    def interval(self, noisy: Noisy, miss: float) -> tuple[Floats, Floats]:
        """By group and target, rounded outwards to a hundredth of its width or finer."""
        lower, upper = self._limits(noisy, z_for(miss))
        steps = 10 ** (2 - np.floor(np.log10(np.where(upper > lower, upper - lower, 1))))
        ends = self.marks[:, :1], self.marks[:, -1:]
        lower, upper = np.floor(lower * steps) / steps, np.ceil(upper * steps) / steps
        return lower.clip(*ends), upper.clip(*ends)

    def _limits(self, noisy: Noisy, z: float) -> tuple[Floats, Floats]:
        """The last edges, coming from each end, whose rank is `z` deviations off the target's."""
        gaps, deviations = self._gaps(noisy)
        below = np.cumprod(gaps < -z * deviations, axis=-1).sum(axis=-1)
        above = np.cumprod((gaps > z * deviations)[..., ::-1], axis=-1).sum(axis=-1)
        lower = np.take_along_axis(self.marks, below, axis=1)
        return lower, np.take_along_axis(self.marks, self.marks.shape[1] - 1 - above, axis=1)

    def _gaps(self, noisy: Noisy) -> tuple[Floats, Floats]:
        """By group, target and edge: the rows below it less the target's, and the deviation."""
        is_cell = (np.diff(self.marks) > 0).astype(np.float64)
        is_cell[:, -1] = 1  # it holds the upper bound itself
        rows, cells = (
            np.cumsum(each, axis=1)[:, None] for each in (noisy.values * is_cell, is_cell)
        )
        q, total = self.targets[:, None], rows[..., -1:]
        terms = (1 - q) ** 2 * cells + q**2 * (cells[..., -1:] - cells)
        variances = terms * noisy.noise.deviation**2 + self.sampling * total.clip(0) * q * (1 - q)
        return (rows - q * total)[..., :-1], np.sqrt(variances)[..., :-1]


def close_in(
    survey: Survey, numbers: Sequence[Number], targets: Floats, *, share: float, sampling: float
) -> list[Brackets]:
    """All the rounds but the last, which the caller asks. `share` is for all of one column's."""
    searches = [
        Brackets.across(each, targets, groups=len(survey.groups), sampling=sampling)
        for each in numbers
    ]
    for part in SHARES[:-1] if searches else ():
        answers = survey.ask([(each.query(survey), share * part) for each in searches])
        searches = [each.narrowed(noisy) for each, noisy in zip(searches, answers, strict=True)]
    return searches


def simplest(lower: Floats, upper: Floats) -> Floats:
    """The shortest decimal in each range, so that a median age of 37 reads 37."""
    middles, halves = (lower + upper) / 2, (upper - lower) / 2
    finest = math.ceil(-math.log10(2 * halves.min(where=halves > 0, initial=1e15)))
    found = middles
    for places in range(finest, finest - 20, -1):
        rounded = middles.round(places)
        found = np.where(np.abs(rounded - middles) <= halves * (1 + 1e-6), rounded, found)
    return found + 0.0  # adding zero turns -0.0 into 0.0
