"""The sums that a regression asks for. A row that lacks a cell of the model adds nothing."""

import math
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.linalg import block_diag

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays, Categories, Cells, CodedTable, Query
from fedsim.dp.queries.query import Beside, Outer, Sensitivity, cut
from fedsim.dp.queries.sums import CountingQuery
from fedsim.dp.statistics.regression.design import Design
from fedsim.dp.statistics.regression.families import UNREADABLE, Family, Point, Scored, lengths_of
from fedsim.settings import Settings

Part = Annotated[float, Field(gt=0, le=1)]


class Specification(Settings):
    """What is fitted, and to which rows."""

    design: Design
    family: Family
    where: tuple[Categories, ...] = ()

    @property
    def width(self) -> int:
        return self.design.width + self.family.extra_terms

    @property
    def jumps(self) -> Floats:
        return np.pad(self.design.jumps, (0, self.family.extra_terms))

    def covariance(self, padding: float = 0.0) -> Floats:
        """As the design's, and then that of a baseline's Legendre polynomials."""
        extra = 1 / (2 * np.arange(self.family.extra_terms) + 3) + 0.25 * padding * self.width
        return np.asarray(block_diag(self.design.covariance(padding), np.diag(extra)))

    def read(self, rows: CodedTable) -> tuple[Floats, Floats]:
        """The terms and the outcomes. The terms of a row that is not complete are all NaN."""
        terms, outcomes = self.design.matrix(rows), self.family.outcomes(rows)
        terms[:, ~(np.isfinite(terms).all(axis=0) & np.isfinite(outcomes).all(axis=0))] = np.nan
        return terms, outcomes


class _OfModel(Query):
    model: Specification
    _in_parts: ClassVar[bool] = True

    @property
    def filters(self) -> tuple[Categories, ...]:
        return self.model.where


class OutcomeCounts(_OfModel, CountingQuery):
    """Complete rows with an outcome up to 0, and above; incomplete rows; unreadable outcomes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (4,)

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        terms, outcomes = self.model.read(rows)
        cases = [outcomes[0] == UNREADABLE, np.isnan(terms[0]), outcomes[0] > 0]
        return Cells(np.select(cases, [3, 2, 1]))


class _AtPoint(_OfModel):
    point: Point

    @model_validator(mode="after")
    def _check(self) -> Self:
        lines = [self.point.coefficients, self.point.whitening, *self.point.whitening]
        if {len(line) for line in lines} != {self.model.width}:
            raise ValueError("the point must have a place for each term.")
        return self

    def scored(self, rows: CodedTable) -> Scored:
        """A round's sums share this, and all rounds share the reading."""
        model, point = self.model, self.point
        read = rows.derived(model, model.read)
        return rows.derived((model, point), lambda _: model.family.score(*read, point))

    def scores(self, rows: CodedTable) -> Floats:
        return self.scored(rows).scores.T / (self.point.reach * self.point.clip)

    def factors(self, rows: CodedTable, *, exact: bool, part: float = 1.0) -> list[Floats]:
        """Those of `Curvature`, or of a `part` of it."""
        kept = np.ones(len(rows))
        if not self.model.family.bounded:
            kept = np.minimum(1, 1 / lengths_of(self.scores(rows).T))
        roots = np.sqrt((np.floor(kept) if exact else kept) * part / self.point.most_curvature)
        return [(each * roots).T for each in self.scored(rows).factors]


class Score(_AtPoint):
    """The weighted scores, in units of their bound."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.model.width,)

    def per_row(self, rows: CodedTable, public: Arrays) -> Floats:
        return self.scores(rows)


class _Square(_AtPoint):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.model.width, self.model.width


class Curvature(_Square):
    """How fast the scores fall as the coefficients rise, in units of `most_curvature`.

    A clipped score does not fall at all. Far from the solution that would leave too little to steer
    by, so unless `exact` it counts by the share of it that is kept.
    """

    exact: bool

    @property
    def replacement_sensitivity(self) -> Sensitivity:
        # For A and B positive semidefinite, |A - B|^2 is at most |A|^2 + |B|^2.
        return Sensitivity(2 * self.sensitivity.l1, math.sqrt(2))

    def per_row(self, rows: CodedTable, public: Arrays) -> Outer:
        return Outer(self.factors(rows, exact=self.exact))


class ScoreAndCurvature(_AtPoint):
    """`Score` above `Curvature`, each times its one of the `parts`, under a single bound.

    Most scores are far shorter than their bound, so the curvature fits in what they leave. The few
    rows with no such room lose some curvature, and none of their score.
    """

    exact: bool
    parts: tuple[Part, Part]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.model.width + 1, self.model.width

    def per_row(self, rows: CodedTable, public: Arrays) -> Beside:
        factors = self.factors(rows, exact=self.exact, part=self.parts[1])
        return Beside(cut(self.scores(rows), 1) * self.parts[0], factors)


class ScoreProducts(_Square):
    """The products of each person's scores with themselves: the middle of the sandwich."""

    def per_row(self, rows: CodedTable, public: Arrays) -> Outer:
        return Outer([self.scores(rows)], by_person=True)


class ResidualCounts(_AtPoint, CountingQuery):
    """The number of residuals below each of the `edges` in turn, and then above them all."""

    edges: tuple[float, ...] = Field(max_length=200)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.edges) + 1,)

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        _, _, residuals, spreads = self.scored(rows)
        # A count is shared out over the unit around it, so that few counts look like a curve.
        blur = np.array([-1, 0, 1]) / 3 if self.model.family.kind == "poisson" else np.zeros(1)
        residuals = (residuals[:, None] + blur) / spreads[:, None]
        # A search's answer may depend on the search before it, unless the edges are in order.
        cells = np.searchsorted(np.sort(self.edges), residuals)
        return Cells(np.where(np.isnan(residuals), -1, cells), np.full(cells.shape, 1 / len(blur)))


REGRESSION_QUERIES = (
    OutcomeCounts,
    Score,
    Curvature,
    ScoreAndCurvature,
    ScoreProducts,
    ResidualCounts,
)
