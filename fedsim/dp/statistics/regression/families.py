"""What each kind of regression makes of one row: its score, and its part of the curvature.

A Mallows weight keeps both within their bounds. It follows from a row's features and not from its
outcome, so the scores still have a mean of zero at the true coefficients.
"""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from pydantic import Field, model_validator
from scipy.sparse import csr_array
from scipy.special import expit, logit

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Categories, CodedTable
from fedsim.dp.queries.axes import Grouped
from fedsim.dp.schema import Value
from fedsim.dp.statistics.regression.design import Number
from fedsim.settings import Settings

NO_AND_YES = ("0", "1", "false", "true", "no", "yes", "n", "y")
UNREADABLE = np.inf  # an outcome that is there, and is none that the family takes
FOLLOW_UP = 1.3  # in a row's own cumulative hazard, where noise is dear
_GRID = np.linspace(0, 1, 257)


class Point(Settings):
    """Where the rows are scored.

    A row's terms x become z = whitening' x. Its weight keeps the length of z, times the family's
    spread, within `reach`, and its curvature within `most_curvature`. Its score is cut to a length
    of `reach` times `clip`. `follow_up` is for hazards. `overdispersion` is the share of a usual
    count's variance that Poisson's does not explain.
    """

    coefficients: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    reach: float = Field(gt=0)
    most_curvature: float = Field(gt=0)
    clip: float = Field(gt=0)
    follow_up: float = Field(gt=0)
    overdispersion: float = Field(default=0.0, ge=0, le=1)

    def weights(self, lengths: Floats, spreads: Floats, slopes: Floats) -> Floats:
        room = self.reach / (spreads * lengths), self.most_curvature / (slopes * lengths**2)
        return np.asarray(np.minimum(1, np.minimum(*room)))


class Scored(NamedTuple):
    """A column for each row. Its curvature is the sum of v v' over its v in the `factors`."""

    scores: Floats
    factors: list[Floats]
    residuals: Floats
    spreads: Floats


class Truths(Categories):
    """A column of events. Its `values` alternate: one that means no, then one that means yes."""

    missing: tuple[Value, ...] = ()

    @property
    def axis(self) -> Grouped:
        """Cells for no, yes, any other value, and missing."""
        groups = (*(place % 2 for place in range(len(self.values))), *(3 for _ in self.missing))
        fine = Categories(column=self.column, values=self.values + self.missing)
        return Grouped(fine=fine, groups=(*groups, 2, 3))

    @property
    def notes(self) -> list[str]:
        """Which value is the event, unless that goes without saying."""
        is_plain = self.values == NO_AND_YES
        return [] if is_plain else [f"The event is that {self.column} is {self.values[1]}."]

    def coded(self, rows: CodedTable) -> Floats:
        return np.array([[0, 1, UNREADABLE, np.nan]])[:, rows.cells((self.axis,))]


class _Family(Settings):
    # Whether no residual can pass its spread. Otherwise their tails decide where to clip them.
    bounded: ClassVar[bool] = True
    least_clip: ClassVar[float] = 0.0
    is_curved: ClassVar[bool] = True  # its link

    @property
    def extra_terms(self) -> int:
        return 0

    def outcomes(self, rows: CodedTable) -> Floats:
        """A column for each row, with NaN where it is missing."""
        raise NotImplementedError

    def link(self, mean: float) -> float:
        return float(np.log(mean))

    def moments(self, predictors: Floats) -> tuple[Floats, Floats, Floats]:
        """The outcome's mean, its slope in the linear predictor, and the residual's spread."""
        raise NotImplementedError

    def score(self, terms: Floats, outcomes: Floats, point: Point) -> Scored:
        predictors, whitened = _projected(terms, point)
        means, slopes, spreads = self.moments(predictors)
        residuals, spreads = outcomes[0] - means, spreads * self._extra_spread(predictors, point)
        weights = point.weights(lengths_of(whitened), spreads, slopes)
        factor = whitened * np.sqrt(weights * slopes)
        return Scored(whitened * (weights * residuals), [factor], residuals, spreads)

    def _extra_spread(self, predictors: Floats, point: Point) -> Floats | float:
        return 1.0


class Logistic(_Family):
    kind: Literal["logistic"] = "logistic"
    outcome: Truths

    def outcomes(self, rows: CodedTable) -> Floats:
        return self.outcome.coded(rows)

    def link(self, mean: float) -> float:
        return float(logit(mean))

    def moments(self, predictors: Floats) -> tuple[Floats, Floats, Floats]:
        means = expit(predictors)
        return means, means * (1 - means), np.maximum(means, 1 - means)


class Linear(_Family):
    bounded = False
    is_curved = False
    kind: Literal["linear"] = "linear"
    outcome: Number

    def outcomes(self, rows: CodedTable) -> Floats:
        return self.outcome.coded(rows)

    def link(self, mean: float) -> float:
        return mean

    def moments(self, predictors: Floats) -> tuple[Floats, Floats, Floats]:
        return predictors, np.ones_like(predictors), np.ones_like(predictors)


class Poisson(_Family):
    """Only the mean is taken to be right, so the counts may be overdispersed."""

    bounded = False
    least_clip = 2.0  # or a rare count of 1 would be cut
    kind: Literal["poisson"] = "poisson"
    outcome: Number

    def outcomes(self, rows: CodedTable) -> Floats:
        counts = self.outcome.coded(rows)
        return np.where(counts < 0, UNREADABLE, counts)

    def moments(self, predictors: Floats) -> tuple[Floats, Floats, Floats]:
        means = np.exp(predictors)
        return means, means, np.sqrt(means + 0.5)

    def _extra_spread(self, predictors: Floats, point: Point) -> Floats:
        """A negative binomial's, over a usual row's. Else high counts would be clipped most."""
        return np.sqrt(1 + point.overdispersion * np.expm1(predictors - point.coefficients[0]))


class Hazards(_Family):
    """Proportional hazards, whose baseline is a life table's times a smooth correction.

    The life table's hazard is constant between its `times`, the last of which ends the follow-up,
    and adds up to `cumulative`. The correction's logarithm is a polynomial of this `degree` in the
    share of the life table's events that have passed. It costs a few terms, where a term for each
    interval would spread the budget thin.
    """

    kind: Literal["hazards"] = "hazards"
    outcome: Truths
    time: Number
    times: tuple[float, ...] = Field(min_length=2, max_length=200)
    cumulative: tuple[float, ...] = (0.0, 1.0)
    degree: int = Field(default=1, ge=1, le=8)

    @model_validator(mode="after")
    def _check(self) -> Self:
        lines = self.times, self.cumulative
        if len(lines[0]) != len(lines[1]) or lines[1][0] or (np.diff(lines) <= 0).any():
            raise ValueError("times and cumulative must rise together, from no hazard.")
        return self

    @property
    def extra_terms(self) -> int:
        return self.degree

    def link(self, mean: float) -> float:
        return 0.0  # the life table holds it

    def outcomes(self, rows: CodedTable) -> Floats:
        """Whether there was an event within the follow-up, and the share passed when it ended."""
        (times,), (events,) = self.time.coded(rows), self.outcome.coded(rows)
        events = np.where((events == 1) & (times > self.times[-1]), 0, events)
        hazards = np.interp(times, self.times, self.cumulative)
        hazards[times == 0] = self.cumulative[1] / 2  # a time that was rounded down
        passed = np.expm1(-hazards) / np.expm1(-self.cumulative[-1])
        return np.array([np.where(times < 0, UNREADABLE, events), passed])

    def moments(self, predictors: Floats) -> tuple[Floats, Floats, Floats]:
        """Of a row that is followed to the end."""
        hazards = np.minimum(np.exp(predictors) * self.cumulative[-1], FOLLOW_UP)
        return hazards, hazards, np.maximum(hazards, 1.15)

    def score(self, terms: Floats, outcomes: Floats, point: Point) -> Scored:
        """A row is censored once its own hazard adds up to `follow_up`, which biases nothing."""
        predictors, whitened = _projected(terms, point)
        risks, drifts = np.exp(predictors), np.array(point.whitening[-self.degree :])
        # The baseline must rise and be finite, or one row's search of it could sway the next's.
        logs = np.nan_to_num(self._polynomials(_GRID).T @ point.coefficients[-self.degree :])
        rates = np.exp(logs.clip(-50, 50))
        steps = np.diff(-np.log1p(_GRID * np.expm1(-min(self.cumulative[-1], 20))))
        baseline = np.append(0, np.cumsum(steps * (rates[1:] + rates[:-1]) / 2))

        def terms_at(hazards: Floats) -> Floats:
            passed = np.interp(hazards, baseline, _GRID)
            return whitened + _times(drifts, self._polynomials(passed))

        most = np.minimum(baseline[-1], point.follow_up / risks)
        first, middle, last = (lengths_of(terms_at(most * part)) for part in (0, 0.5, 1))
        lengths = np.sqrt((first**2 + 4 * middle**2 + last**2) / 6)
        # An event's score is longest at either end, and a survivor's when it is followed longest.
        spreads = np.max([first, last * (1 - risks * most / 2), risks * most * lengths], axis=0)
        weights = point.weights(lengths, spreads / lengths, np.minimum(risks * most, 1))
        events, followed = outcomes[0], np.interp(outcomes[1], _GRID, baseline)
        events, followed = events * (followed <= most), np.minimum(followed, most)
        at_event = terms_at(followed) * np.sqrt(weights * events)
        # At high risk the event gives the curvature: it has the hazard's mean, and is at most 1.
        by_event = (risks * most > 1) * 1.0
        scores, factors = at_event * np.sqrt(weights), [at_event * by_event]
        for node, share in zip(*leggauss(self.degree + 1), strict=True):
            roots = np.sqrt(weights * risks * followed * share / 2)
            factors.append(terms_at(followed * (node + 1) / 2) * roots)
            scores -= factors[-1] * roots
            factors[-1] *= 1 - by_event
        return Scored(scores, factors, events - risks * followed, spreads)

    def _polynomials(self, passed: Floats) -> Floats:
        return np.asarray(legvander(2 * passed - 1, self.degree).T[1:])


Family = Annotated[Logistic | Linear | Poisson | Hazards, Field(discriminator="kind")]


def lengths_of(columns: Floats) -> Floats:
    return np.asarray(np.sqrt(sum(line * line for line in columns)))


def _projected(terms: Floats, point: Point) -> tuple[Floats, Floats]:
    both = _times(np.column_stack([point.coefficients, point.whitening])[: len(terms)], terms)
    # A sparse product skips zeros, which would give a row that is not complete a predictor.
    return both[0] + 0 * terms[0], both[1:]


def _times(matrix: Floats, columns: Floats) -> Floats:
    """matrix' columns. BLAS rounds a column by its place, and so by which other rows are there."""
    return np.asarray(csr_array(matrix.T) @ columns)
