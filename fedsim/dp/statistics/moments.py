"""Sums, means and variances of values clamped to bounds. Missing values are left out.

Each takes one column or a list of them, which then share the epsilon. `bounds` is one pair, or a
pair for each column by name; any not given are found privately. Each row is rounded to 2^-24 of
the bounds' reach and added as an integer, so neither order nor overflow can raise the sensitivity.
"""

from collections.abc import Callable
from typing import Literal, Unpack

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_whole
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries import ClippedSum, Moments
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.statistics.groups import By
from fedsim.dp.statistics.ranges import ColumnBounds, Declared, complete_ranges, declared_ranges
from fedsim.dp.statistics.source import MOST_ROWS, Columns, Data, Source
from fedsim.dp.statistics.survey import Options, Statistic, Survey, over
from fedsim.errors import InputError

Estimate = tuple[Floats, Callable[[float], Floats]]

_ROUNDING = 1 / STEPS_PER_UNIT


def sum(
    data: Data,
    column: Columns = None,
    *,
    epsilon: float,
    bounds: Declared = None,
    power: Literal[1, 2] = 1,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The sum of the values, or of their squares.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        power: 1, or 2 for the squares.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The sum. A Series by group and column, where there are several.

    Example:
        >>> from fedsim import dp
        >>> round(dp.sum([2, 4] * 5000, bounds=(0, 5), epsilon=1).value, -3)
        30000.0
    """
    if power not in (1, 2) or not isinstance(power, int):
        raise InputError(f"power must be 1 or 2, not {power!r}.")
    name = "sum" if power == 1 else "sum of squares"
    survey, ranges = _begin(name, data, column, epsilon, bounds, by, options)
    queries = [
        ClippedSum(column=name, bounds=span.bounds, power=power, cells=survey.cells())
        for name, span in ranges.items()
    ]
    scaled = list(zip(survey.measure(queries), [q.reach**power for q in queries], strict=True))
    return survey.release(
        [
            span.vouch(noisy.values * factor)
            for span, (noisy, factor) in zip(ranges.values(), scaled, strict=True)
        ],
        lambda miss: [noisy.noise.bound(miss) * factor for noisy, factor in scaled],
        linear=scaled,
    )


def mean(
    data: Data,
    column: Columns = None,
    *,
    epsilon: float,
    bounds: Declared = None,
    rows: int | None = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The mean, which stays within the bounds.

    The number of rows is private, and is measured along with the sum (Kulesza, Suresh and Wang
    2024). The error is of the noise alone: `describe` and `compare` give confidence intervals.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        rows: The number of rows, if it is public. The noise then falls by up to half, and a missing
            value counts as the middle of the bounds. A wrong one harms accuracy but not privacy.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The mean. A Series by group and column, where there are several.

    Example:
        >>> from fedsim import dp
        >>> round(dp.mean([30, 50] * 5000, bounds=(18, 90), epsilon=1).value)
        40
    """
    if rows is None:
        survey, ranges = _begin("mean", data, column, epsilon, bounds, by, options)
        return _from_moments(survey, ranges, _mean, degree=1)
    rows = checked_whole("rows", rows, at_most=MOST_ROWS)
    if by is not None:
        raise InputError("rows is the size of one table, not of each group. Leave out rows or by.")
    survey, ranges = _begin("mean", data, column, epsilon, bounds, by, options)
    queries = [
        ClippedSum(column=name, bounds=span.bounds, centre=span.centre, cells=survey.cells())
        for name, span in ranges.items()
    ]
    scaled = list(zip(survey.measure(queries), [q.reach / rows for q in queries], strict=True))
    parts = list(zip(ranges.values(), scaled, strict=True))
    return survey.release(
        [
            span.vouch((span.centre + noisy.values * factor).clip(*span.bounds))
            for span, (noisy, factor) in parts
        ],
        lambda miss: [
            min(noisy.noise.bound(miss) * factor + span.width * _ROUNDING, span.width)
            for span, (noisy, factor) in parts
        ],
        linear=scaled,
    )


def variance(
    data: Data,
    column: Columns = None,
    *,
    epsilon: float,
    bounds: Declared = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The mean squared distance from the mean (the population variance).

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The variance. A Series by group and column, where there are several.

    Example:
        >>> from fedsim import dp
        >>> round(dp.variance([0, 4] * 5000, bounds=(0, 4), epsilon=1).value)
        4
    """
    survey, ranges = _begin("variance", data, column, epsilon, bounds, by, options)
    return _from_moments(survey, ranges, _variance, degree=2)


def standard_deviation(
    data: Data,
    column: Columns = None,
    *,
    epsilon: float,
    bounds: Declared = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The root of `variance`.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The deviation. A Series by group and column, where there are several.

    Example:
        >>> from fedsim import dp
        >>> round(dp.standard_deviation([30, 50] * 5000, bounds=(18, 90), epsilon=3).value)
        10
    """
    survey, ranges = _begin("standard deviation", data, column, epsilon, bounds, by, options)
    return _from_moments(survey, ranges, _standard_deviation, degree=2)


def _begin(
    name: str,
    data: Data,
    column: Columns,
    epsilon: float,
    bounds: Declared,
    by: By,
    options: Options,
) -> tuple[Survey, dict[str, ColumnBounds]]:
    survey = Survey(Source(data), epsilon=epsilon, options=options, by=by)
    survey.choose(column)
    declared = declared_ranges(survey.source, survey.columns, bounds)
    survey.begin(name, cells=3)
    return survey, dict(zip(survey.columns, complete_ranges(survey, declared), strict=True))


def _from_moments(
    survey: Survey,
    ranges: dict[str, ColumnBounds],
    estimate: Callable[[Noisy, ColumnBounds], Estimate],
    *,
    degree: Literal[1, 2],
) -> Release[Statistic]:
    queries = [
        Moments(column=name, bounds=span.bounds, degree=degree, cells=survey.cells())
        for name, span in ranges.items()
    ]
    parts = [
        (span, *estimate(noisy, span))
        for span, noisy in zip(ranges.values(), survey.measure(queries), strict=True)
    ]
    return survey.release(
        [span.vouch(values) for span, values, _ in parts],
        lambda miss: [errors(miss) for _, _, errors in parts],
    )


def _mean(noisy: Noisy, span: ColumnBounds) -> Estimate:
    """With a true mean of t, the estimate is off by ((1 - t) e_1 - t e_0) / the noisy count.

    A mix of noises whose weights' sizes total at most 1 strays no more than one of them does
    (Proschan 1965).
    """
    rows = noisy.values.sum(axis=-1)
    place = np.where(rows >= 1, noisy.values[:, 1] / np.maximum(rows, 1), 0.5)

    def errors(miss: float) -> Floats:
        return np.minimum(over(noisy.noise.bound(miss), rows) + _ROUNDING, 1) * span.width

    return (span.low + place * span.width).clip(*span.bounds), errors


def _variance(noisy: Noisy, span: ColumnBounds) -> Estimate:
    """The estimate is a mean square about the true mean, less the square of the mean's error.

    In the first the three noises have weights whose sizes total at most 1, and in the second 1.5.
    """
    rows = noisy.values.sum(axis=-1)
    _, middle, last = noisy.values.T / np.maximum(rows, 1)
    spread = (last - (last + middle / 2) ** 2).clip(0, 1 / 4)

    def errors(miss: float) -> Floats:
        first = over(noisy.noise.bound(0.9 * miss), rows)
        second = over(1.5 * noisy.noise.bound(0.1 * miss), rows) ** 2
        return np.minimum(first + second + 3 * _ROUNDING, 1 / 4) * span.width**2

    return spread * span.width**2, errors


def _standard_deviation(noisy: Noisy, span: ColumnBounds) -> Estimate:
    squares, errors_of_squares = _variance(noisy, span)
    roots = np.sqrt(squares)

    def errors(miss: float) -> Floats:
        error = errors_of_squares(miss)
        below: Floats = roots - np.sqrt((squares - error).clip(0))
        above: Floats = np.sqrt(squares + error) - roots
        return np.maximum(below, above)

    return roots, errors
