"""Counts, histograms and proportions. One row is in one cell, so all cells share one epsilon."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Unpack

import numpy as np
import pandas as pd

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import Bounds, checked_bounds, checked_whole
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries import Axis, Bins, CodedTable
from fedsim.dp.queries.axes import code_values
from fedsim.dp.queries.sums import BETWEEN_CELLS, STEPS_PER_UNIT
from fedsim.dp.schema import Value
from fedsim.dp.statistics.groups import By, categories_of
from fedsim.dp.statistics.ranges import ColumnBounds, complete_ranges, declared_ranges
from fedsim.dp.statistics.reading import BLANK, QUANTITY, TRUTH, WORD, sorts_of
from fedsim.dp.statistics.source import MOST_ROWS, Data, Source, listed
from fedsim.dp.statistics.survey import Options, Statistic, Survey, over
from fedsim.errors import InputError

USUAL_BINS = 10
MOST_BINS = 2**18
SORT_SHARE = 0.15

Tally = tuple[Survey, Noisy, "pd.Index[Any] | None"]


def count(
    data: Data,
    *,
    epsilon: float,
    by: By = None,
    non_negative: bool = True,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The number of rows. An array's False entries do not count.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        epsilon: The whole cost.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        non_negative: Whether to cut counts at 0. Without that they are unbiased.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        An integer, or a Series of them by group.

    Example:
        >>> from fedsim import dp
        >>> round(dp.count([True, False] * 5000, epsilon=1).value, -2)
        5000
    """
    survey = Survey(Source(data), epsilon=epsilon, options=options, by=by)
    return _as_counts(survey, _rows(survey, "count"), None, non_negative=non_negative)


def fraction(
    data: Data, *, rows: int, epsilon: float, by: By = None, **options: Unpack[Options]
) -> Release[Statistic]:
    """`count` as a share, from 0 to 1, of a public number of rows.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        rows: The public number to divide by.
        epsilon: The whole cost.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The share, or a Series of them by group.

    Example:
        >>> from fedsim import dp
        >>> round(dp.fraction([True, False] * 5000, rows=10_000, epsilon=1).value, 1)
        0.5
    """
    survey = Survey(Source(data), epsilon=epsilon, options=options, by=by)
    rows = checked_whole("rows", rows, at_most=MOST_ROWS)
    noisy = _rows(survey, "fraction")
    return survey.release(
        [(noisy.values / rows).clip(0, 1)],
        lambda miss: [min(noisy.noise.bound(miss) / rows, 1.0)],
        linear=[(noisy, 1 / rows)],
    )


def histogram(
    data: Data,
    column: str | None = None,
    *,
    epsilon: float,
    categories: Sequence[Value] | None = None,
    bins: int | Sequence[float] | None = None,
    bounds: Bounds | None = None,
    by: By = None,
    non_negative: bool = True,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The number of rows in each category or bin.

    Values outside the bins go in the end ones. Missing and unlisted values are not counted. Given
    no categories, bins or bounds, 15% of the cost finds whether the column holds numbers, truths or
    text. The categories of text are then found privately, which takes a delta.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: The column's name. A lone column needs none.
        epsilon: The whole cost.
        categories: The public values to count.
        bins: A list of edges, or a number of equal bins between the `bounds`.
        bounds: The public (low, high) of the bins. If left out, they are found privately.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        non_negative: Whether to cut counts at 0. Without that they are unbiased.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        A Series of integers, by group and then by category or bin.

    Example:
        >>> from fedsim import dp
        >>> wards = ["A", "A", "B"] * 1000
        >>> dp.histogram(wards, categories=["A", "B"], epsilon=1).value.round(-2).tolist()
        [2000, 1000]
    """
    tally = _tally("histogram", data, column, epsilon, categories, bins, bounds, by, options)
    return _as_counts(*tally, non_negative=non_negative)


def proportions(
    data: Data,
    column: str | None = None,
    *,
    epsilon: float,
    categories: Sequence[Value] | None = None,
    bins: int | Sequence[float] | None = None,
    bounds: Bounds | None = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """`histogram` as shares that add to 1 in each group, made from the noisy counts alone.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: The column's name. A lone column needs none.
        epsilon: The whole cost.
        categories: The public values to count.
        bins: A list of edges, or a number of equal bins between the `bounds`.
        bounds: The public (low, high) of the bins. If left out, they are found privately.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        A Series of shares, by group and then by category or bin.

    Example:
        >>> from fedsim import dp
        >>> dp.proportions([20, 70] * 5000, bins=[18, 65, 100], epsilon=1).value.round(1).tolist()
        [0.5, 0.5]
    """
    survey, noisy, labels = _tally(
        "proportions", data, column, epsilon, categories, bins, bounds, by, options
    )
    counts = noisy.values
    kept = counts.clip(0) + (counts.max(axis=-1, keepdims=True, initial=0) == 0)
    shares = kept / kept.sum(axis=-1, keepdims=True)
    totals = counts.sum(axis=-1, keepdims=True)
    moved = np.abs(shares - counts / np.maximum(totals, 1))

    def errors(miss: float) -> list[Floats]:
        strays = noisy.noise.bound_of_sum(miss, counts.shape[-1])
        return [np.minimum(moved + over(strays, totals), 1)]

    return survey.release([shares], errors, inner=labels)


def _rows(survey: Survey, name: str) -> Noisy:
    survey.begin(name, keys_share=1.0)
    if survey.key_counts is not None:
        return survey.key_counts
    if survey.source.is_column and not survey.cells().columns:
        survey.rows = CodedTable(_without_false(survey.source.table))
    return survey.measure([survey.cells()])[0]


def _without_false(table: pd.DataFrame) -> pd.DataFrame:
    column = table.iloc[:, 0]
    if column.dtype.kind == "b":
        return table.loc[column.to_numpy(bool, na_value=False)]
    if column.dtype.kind in "iufmM":
        return table
    return table.loc[code_values(column, lambda value: value != "false", missing=1) > 0]


def _as_counts(
    survey: Survey, noisy: Noisy, labels: "pd.Index[Any] | None", *, non_negative: bool
) -> Release[Statistic]:
    counts = np.rint(noisy.values).astype(np.int64)
    return survey.release(
        [counts.clip(0) if non_negative else counts],
        lambda miss: [math.floor(noisy.noise.bound(miss) + 0.5)],
        inner=labels,
        linear=[(noisy, 1.0)],
    )


def _tally(
    name: str,
    data: Data,
    column: str | None,
    epsilon: float,
    categories: Sequence[Value] | None,
    bins: int | Sequence[float] | None,
    bounds: Bounds | None,
    by: By,
    options: Options,
) -> Tally:
    source = Source(data)
    survey = Survey(source, epsilon=epsilon, options=options, by=by)
    binned = bins is not None or bounds is not None
    survey.choose(column, numeric=binned, one=True)
    column = survey.columns[0]
    if categories is not None and binned:
        raise InputError("Give categories, or else bins and bounds, not both.")
    sort = QUANTITY if binned else source.chosen_sort(column)
    if categories is None and sort == TRUTH:
        categories = (False, True)
    edges = None
    if categories is not None:
        survey.begin(name, cells=categories_of(column, categories).size)
    elif sort == QUANTITY:
        edges = _edges(survey, name, USUAL_BINS if bins is None else bins, bounds)
    else:
        can_find = by is None and source.sites is None and bool(options.get("delta"))
        if by is not None and source.holds_words(column):
            raise InputError(f"List the categories of {column!r}, or count by both columns.")
        if sort == WORD or (not can_find and source.holds_words(column)):
            survey = Survey(source, epsilon=epsilon, options=options, by=column)
            return survey, _rows(survey, name), None
        survey = Survey(source, epsilon=epsilon, options=options, by=by, may_find_keys=can_find)
        survey.choose(column, numeric=False, one=True)
        survey.begin(name, cells=USUAL_BINS + 1, least_share=SORT_SHARE)
        sort = QUANTITY if source.sites is not None else _find_sort(survey, column)
        if sort == WORD and can_find:
            return survey, survey.find_keys([column], share=survey.filter.left), None
        if sort == TRUTH:
            categories = (False, True)
        else:
            edges = _equal_edges(survey, USUAL_BINS, [None])
    axis: Axis
    if edges is None:
        axis = categories_of(column, categories)
        labels: pd.Index[Any] = pd.Index(axis.values, name=column)
    else:
        axis = Bins(column=column, edges=tuple(edges[1:-1]))
        labels = pd.IntervalIndex.from_breaks(edges, closed="left", name=column)
    noisy = survey.measure([survey.cells(axis)])[0]
    return survey, Noisy(noisy.values[:, : len(labels)], noisy.noise, noisy.sensitivity), labels


def _find_sort(survey: Survey, column: str) -> int:
    """What most of a column's cells hold, by noisy counts. Where noise hides that, numbers."""
    sorts = sorts_of(survey.source.table[column])[survey.rows.selection()]
    noisy = survey.perturb(
        np.bincount(sorts, minlength=BLANK)[:BLANK] * STEPS_PER_UNIT,
        share=SORT_SHARE * survey.filter.left,
        replacement=BETWEEN_CELLS,
        whole=True,
    )
    clear = noisy.values.max() > noisy.noise.bound(1e-5)
    return int(noisy.values.argmax()) if clear else QUANTITY


def _equal_edges(survey: Survey, bins: int, declared: Sequence[ColumnBounds | None]) -> list[float]:
    (span,) = complete_ranges(survey, declared)
    return np.linspace(*span.bounds, bins + 1).tolist() if span.known else [-math.inf, math.inf]


def _edges(
    survey: Survey, name: str, bins: int | Sequence[float], bounds: Bounds | None
) -> list[float]:
    """Checks the bins and begins the survey, which must come before any bounds are found."""
    if np.isscalar(bins):
        number = checked_whole("bins", bins, at_most=MOST_BINS)
        declared = declared_ranges(survey.source, survey.columns, bounds)
        survey.begin(name, cells=number + 1)
        return _equal_edges(survey, number, declared)
    pairs = [checked_bounds(pair, "Each two edges in bins") for pair in pairwise(listed(bins))]
    if not pairs or bounds is not None:
        raise InputError("bins must be two or more edges with no bounds, or a number of bins.")
    survey.begin(name, cells=len(pairs) + 1)
    return [pairs[0][0], *(high for _, high in pairs)]
