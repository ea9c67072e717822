"""Least squares from noisy sufficient statistics (Dwork et al. 2014; Alabi et al. 2022)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.noise import Integers
from fedsim.dp.privacy_filter import shares_of
from fedsim.dp.queries.sums import ONE_ROW, STEPS_PER_UNIT, Sensitivity
from fedsim.dp.statistics.ranges import ColumnBounds, Declared, complete_ranges, declared_ranges
from fedsim.dp.statistics.source import Columns, Data, Source
from fedsim.dp.statistics.survey import Options, Survey
from fedsim.errors import InputError

USUAL_SPLIT = {"count": 1, "x": 2, "y": 2, "xx": 3, "xy": 4}
MOST_FEATURES = 200

# A value is rounded to this many steps, so that a product of two is a whole number of a query's.
_ROOT_STEPS = round(STEPS_PER_UNIT**0.5)
_SIGNED = Sensitivity(2.0, 2.0)


@dataclass(frozen=True, eq=False)
class Line:
    """y = slope * x + intercept. With several features, `slope` is an array in their order."""

    slope: Any
    intercept: float

    def predict(self, x: ArrayLike) -> Floats:
        return np.asarray(np.dot(np.asarray(x, np.float64), self.slope) + self.intercept)

    def __str__(self) -> str:
        slope = np.array2string(np.asarray(self.slope), formatter={"all": "{:.4g}".format})
        return f"(slope {slope}, intercept {self.intercept:.4g})"


def linear_regression(
    data: Data,
    target: str | ArrayLike,
    *,
    epsilon: float,
    features: Columns = None,
    bounds: Declared = None,
    target_bounds: Bounds | None = None,
    split: Mapping[str, float] | None = None,
    **options: Unpack[Options],
) -> Release[Line]:
    """The least-squares line through the complete rows, clamped to their bounds.

    `target` is a column's name or an array. Five kinds of sum are released, and `split` weights
    their shares of the budget: "count", "x", "y", "xx" and "xy". The error is a `Line` too, whose
    bounds hold all at once; it is infinite when the noise could hide a tie between lines.
    """
    source = Source(data)
    source.need_table("linear_regression")
    survey = Survey(source, epsilon=epsilon, options=options)
    label = source.check(source.target(target), numeric=True)
    survey.choose(features, besides=[label])
    if label in survey.columns or len(survey.columns) > MOST_FEATURES:
        raise InputError(f"Give up to {MOST_FEATURES} features, without the target among them.")
    lone = len(survey.columns) == 1 and not survey.many
    declared = declared_ranges(source, survey.columns, bounds)
    if target_bounds is not None:
        declared.append(ColumnBounds(*checked_bounds(target_bounds, "target_bounds")))
    else:
        declared += declared_ranges(
            source, [label], bounds if isinstance(bounds, Mapping) else None
        )
    split = USUAL_SPLIT if split is None else split
    if not isinstance(split, Mapping) or split.keys() != USUAL_SPLIT.keys():
        raise InputError(f"split must weight each kind of sum, as {USUAL_SPLIT} does.")
    shares = dict(zip(split, shares_of("Each weight in split", split.values()), strict=True))
    survey.columns.append(label)
    survey.begin("linear regression", least_share=min(shares.values()) / len(declared))

    ranges = complete_ranges(survey, declared)
    sums, noises = _noisy_products(survey, _products(survey, ranges), shares)
    square, right = sums[:-1, :-1], sums[:-1, -1]
    # Noise can leave the matrix near singular, so no direction may be flatter than the noise.
    floor = max(noises[1, 1].scale * len(square) ** 0.5, 1 / STEPS_PER_UNIT)
    spreads, directions = np.linalg.eigh(square)
    inverse = directions / np.maximum(spreads, floor) @ directions.T
    repair = np.abs(directions * (floor - spreads).clip(0) @ directions.T)
    solution = inverse @ right
    to_units = _to_units(ranges)

    def line(figures: Floats) -> Line:
        figures = figures if all(each.known for each in ranges) else np.full_like(figures, np.nan)
        return Line(float(figures[1]) if lone else figures[1:], float(figures[0]))

    def bound(miss: float) -> Line:
        strays = np.zeros(sums.shape)
        for (row, column), noise in noises.items():
            strays[row, column] = strays[column, row] = noise.bound(miss / len(noises))
        # The error e obeys |e| <= |inverse| (doubt (|solution| + |e|) + the right side's strays).
        doubt = np.abs(inverse) @ (strays[:-1, :-1] + repair)
        if np.abs(np.linalg.eigvals(doubt)).max() >= 1:
            return line(np.full(len(solution), np.inf))
        direct = doubt @ np.abs(solution) + np.abs(inverse) @ strays[:-1, -1]
        return line(np.abs(to_units) @ np.linalg.solve(np.eye(len(doubt)) - doubt, direct))

    figures = to_units @ solution
    figures[0] += ranges[-1].centre
    return survey.cost.release(
        line(figures), mechanism=survey.filter.kind, bound=bound, notes=tuple(survey.notes)
    )


def _products(survey: Survey, ranges: list[ColumnBounds]) -> Integers:
    """Exact sums of the products of each two of 1, the features and the target, all in [-1, 1]."""
    cells = survey.cells()
    scaled = [
        (cells.numbers_of(survey.rows, name).clip(*span.bounds) - span.low) / span.width * 2 - 1
        for name, span in zip(survey.columns, ranges, strict=True)
    ]
    rows = np.rint(np.stack([np.ones_like(scaled[0]), *scaled]) * _ROOT_STEPS)
    steps = np.where(np.isnan(rows).any(axis=0), 0, rows).astype(np.int64)
    return steps @ steps.T


def _noisy_products(
    survey: Survey, exact: Integers, shares: dict[str, float]
) -> tuple[Floats, dict[tuple[int, int], Noise]]:
    last = len(exact) - 1
    xs = range(1, last)
    places = {
        "count": [(0, 0)],
        "x": [(0, x) for x in xs],
        "y": [(0, last)],
        "xx": [(x, other) for x in xs for other in range(x, last)],
        "xy": [(x, last) for x in xs],
    }
    sums, noises, whole = np.zeros(exact.shape), {}, survey.filter.left
    for kind, entries in places.items():
        for row, column in entries:
            noisy = survey.perturb(
                exact[row, column, None],
                share=whole * shares[kind] / len(entries),
                replacement=ONE_ROW if row == column else _SIGNED,
            )
            sums[row, column] = sums[column, row] = noisy.values[0]
            noises[row, column] = noisy.noise
    return sums, noises


def _to_units(ranges: list[ColumnBounds]) -> Floats:
    """The map from a scaled (intercept, slopes) to the columns' units, less the target's centre."""
    *features, target = ranges
    matrix = np.diag([target.width / 2, *(target.width / each.width for each in features)])
    matrix[0, 1:] = -matrix.diagonal()[1:] * [each.centre for each in features]
    return matrix
