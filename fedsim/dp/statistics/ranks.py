"""Quantiles, by the exponential mechanism or by a noisy tree. Errors are in rows of rank."""

from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np
import pandas as pd

from fedsim.dp.events import checked_number
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.exponential_sampler import race
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.mechanisms.selection import shortfall
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.noise import Integers, uniform_integers
from fedsim.dp.queries import Bins
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics import brackets
from fedsim.dp.statistics.groups import By
from fedsim.dp.statistics.ranges import ColumnBounds, Declared, complete_ranges, declared_ranges
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.source import Columns, Data, Source, listed
from fedsim.dp.statistics.survey import Options, Statistic, Survey
from fedsim.errors import InputError

Method = Literal["exponential", "tree", "brackets"]

POINTS = 2**24
# With q a multiple of this, a score is an exact float for up to 2^32 rows.
Q_STEP = 2.0**-20
BRANCHES, DEPTH = 16, 4
LEAVES = BRANCHES**DEPTH
MOST_BY_EXPONENTIAL = 8
MOST_QUANTILES = 10_000


def quantiles(
    data: Data,
    column: Columns = None,
    *,
    q: float | Sequence[float] = (0.25, 0.5, 0.75),
    epsilon: float,
    bounds: Declared = None,
    method: Method | None = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """The values below which lie the shares `q` of the rows. They never decrease as q rises.

    "exponential" (Smith 2011) divides epsilon among the quantiles, resolves 2^-24 of the bounds,
    and takes neither a delta nor sites. "tree" narrows down all quantiles at once through four
    noisy histograms, and resolves 2^-16. The error of both is how many rows the result's rank may
    be from the target. "brackets" takes three histograms, and its error and `interval` are in the
    values' own units.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        q: A share from 0 to 1, or a list of them.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        method: "exponential", "tree" or "brackets". By default the first, for up to eight quantiles
            with no delta, and otherwise the second.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        A Series by group, column and `q`, or a number where there is one of each.

    Example:
        >>> from fedsim import dp
        >>> ages = [20, 30, 40] * 2000
        >>> dp.quantiles(ages, q=[0.1, 0.9], bounds=(0, 100), epsilon=1).value.tolist()
        [20.0, 40.0]
    """
    survey = Survey(Source(data), epsilon=epsilon, options=options, by=by)
    survey.choose(column)
    targets = np.array([checked_number("q", each, at_most=1) for each in listed(q)])
    if not 1 <= len(targets) <= MOST_QUANTILES:
        raise InputError(f"q must list from 1 to {MOST_QUANTILES:,} shares, such as (0.5, 0.9).")
    pure = survey.filter.kind == "laplace"
    if method is None:
        method = "exponential" if pure and len(targets) <= MOST_BY_EXPONENTIAL else "tree"
    if method not in ("tree", "brackets") and (method != "exponential" or not pure):
        raise InputError(
            f"method must be 'tree', 'brackets', or 'exponential' with no delta, not {method!r}."
        )
    declared = declared_ranges(survey.source, survey.columns, bounds)
    name = "median" if targets.tolist() == [0.5] else "quantiles"
    inner = None if np.isscalar(q) else pd.Index(targets, name="q")
    if method == "brackets":
        survey.begin(name, cells=32 + 4 * len(targets), least_share=min(brackets.SHARES))
        return _by_brackets(survey, complete_ranges(survey, declared), targets, inner)
    if method == "tree":
        intervals = len(targets) * (len(survey.groups) if not survey.finds_keys else LEAVES)
        cells = min(intervals * (BRANCHES + 1), LEAVES) + 2
        survey.begin(name, cells=cells, least_share=1 / DEPTH)
        ranges = complete_ranges(survey, declared)
        values, noise = _by_tree(survey, ranges, targets)

        def error(miss: float) -> float:
            return noise.bound_of_sum(miss / LEAVES, BRANCHES * DEPTH)
    else:
        survey.begin(name, least_share=1 / len(targets))
        ranges = complete_ranges(survey, declared)
        values, rate = _by_exponential(survey, ranges, targets)

        def error(miss: float) -> float:
            return shortfall(miss, rate=rate, candidates=POINTS + 1)

    # Sorting moves no result further from its rank than the worst was: hence the union bound.
    places, columns = np.argsort(np.argsort(targets)), len(ranges)
    return survey.release(
        [span.vouch(np.sort(each)[:, places]) for span, each in zip(ranges, values, strict=True)],
        lambda miss: [error(miss / len(targets))] * columns,
        inner=inner,
        mechanism=method,
        error_unit="rows of rank",
    )


def median(
    data: Data,
    column: Columns = None,
    *,
    epsilon: float,
    bounds: Declared = None,
    method: Method | None = None,
    by: By = None,
    **options: Unpack[Options],
) -> Release[Statistic]:
    """`quantiles` at one half.

    Args:
        data: A list, array, Series or DataFrame, `People`, or sites.
        column: A column's name, or a list of them, which then share the cost. By default, all.
        epsilon: The whole cost.
        bounds: The public (low, high) that values are clamped to, or a pair for each column by
            name. Any that are left out are found privately, for 30% of the cost.
        method: As for `quantiles`.
        by: A result for each group, at no more cost: a list of public keys for each of some
            columns. With only the columns' names the keys are found privately, which takes a delta.
        **options: `delta` (above 0 for Gaussian noise, which sites need), `budget` (charged once,
            before any row is read), `where` (the values that a row must have, by column),
            `neighbours` and `stream`.

    Returns:
        The median. A Series by group and column, where there are several.

    Example:
        >>> from fedsim import dp
        >>> dp.median([20, 30, 40] * 2000, bounds=(0, 100), epsilon=1).value
        30.0
    """
    return quantiles(
        data, column, q=0.5, epsilon=epsilon, bounds=bounds, method=method, by=by, **options
    )


def _by_brackets(
    survey: Survey, ranges: list[ColumnBounds], targets: Floats, inner: "pd.Index[float] | None"
) -> Release[Statistic]:
    numbers = [
        Number(column=c, bounds=r.bounds) for c, r in zip(survey.columns, ranges, strict=True)
    ]
    share = survey.filter.left / len(numbers)
    searches = brackets.close_in(survey, numbers, targets, share=share, sampling=0)
    answers = survey.ask([(each.query(survey), share * brackets.SHARES[-1]) for each in searches])
    parts = list(zip(ranges, searches, answers, strict=True))
    places = np.argsort(np.argsort(targets))
    values = [span.vouch(np.sort(each.estimates(noisy))[:, places]) for span, each, noisy in parts]

    def limits(miss: float) -> list[Floats]:
        return [span.vouch(np.array(each.interval(noisy, miss))) for span, each, noisy in parts]

    def errors(miss: float) -> list[Floats]:
        return [
            np.abs(ends - each).max(axis=0) for ends, each in zip(limits(miss), values, strict=True)
        ]

    return survey.release(values, errors, inner=inner, mechanism="brackets", limits=limits)


def _by_exponential(
    survey: Survey, ranges: list[ColumnBounds], targets: Floats
) -> tuple[list[Floats], float]:
    cells = survey.cells()
    targets = np.rint(targets / Q_STEP) * Q_STEP
    # A row moves a score by q or 1 - q; a replacement by their sum, or in two groups by either.
    moves = np.maximum(targets, 1 - targets)
    if survey.cost.neighbours == "replace":
        moves = 2 * moves if survey.grouped else np.ones_like(moves)
    multiplier = survey.filter.take(survey.filter.left) * len(ranges) * survey.source.rows_per_unit
    rate = 1 / (2 * multiplier * float(moves.sum()))
    groups = survey.groups.rows_of(np.arange(cells.size).reshape(cells.shape))
    results, counted = [], survey.rows.selection(cells.where)
    for column, span in zip(survey.columns, ranges, strict=True):
        numbers = survey.rows.numbers(column)[counted].clip(*span.bounds)
        present = ~np.isnan(numbers)
        points = np.rint((numbers[present] - span.low) / span.width * POINTS).astype(np.int64)
        keys = np.sort(survey.rows.cells(cells.axes)[counted][present] * (POINTS + 1) + points)
        drawn = np.empty((len(groups), len(targets)))
        for row, first in enumerate(groups * (POINTS + 1)):
            start, stop = np.searchsorted(keys, [first, first + POINTS + 1])
            drawn[row] = _draw(keys[start:stop] - first, targets, rate, survey.stream)
        results.append(_simplest(span, (drawn - 0.5) / POINTS, 1 / POINTS))
    return results, rate


def _draw(points: Integers, targets: Floats, rate: float, stream: SecretStream) -> list[int]:
    """A grid point for each target. Its score is minus the distance from its ranks to the target.

    Points between two values share a score, so each such run races as one, weighted by its length.
    A point on a value has every rank of the rows there, so heavy ties give that very value.
    """
    distinct, counts = np.unique(points, return_counts=True)
    starts = np.concatenate([[0], np.stack([distinct, distinct + 1], axis=1).ravel()])
    lengths = np.diff(starts, append=POINTS + 1)
    ranks = np.concatenate([[0], counts.cumsum()]).repeat(2)
    real = lengths > 0
    starts, lengths, below, through = starts[real], lengths[real], ranks[:-1][real], ranks[1:][real]
    drawn = []
    for target in targets * len(points):
        scores = -np.maximum(np.maximum(below - target, target - through), 0)
        (run,) = race(stream, scores, rate=rate, weights=lengths)
        drawn.append(
            int(starts[run] + uniform_integers(stream, below=int(lengths[run]), size=1)[0])
        )
    return drawn


def _by_tree(
    survey: Survey, ranges: list[ColumnBounds], targets: Floats
) -> tuple[list[Floats], Noise]:
    """Each level splits the intervals that hold a target, and steps into the part that holds it.

    A level is one histogram however many intervals it splits, since they do not overlap.
    """
    share = survey.filter.left / DEPTH
    starts = np.zeros((len(ranges), len(survey.groups), len(targets)), np.int64)
    ranks = np.zeros(starts.shape)
    noises = []
    for level in range(DEPTH):
        width = LEAVES // BRANCHES ** (level + 1)
        marks = starts[..., None] + width * np.arange(BRANCHES + 1)
        cuts = [np.setdiff1d(each, [0, LEAVES]) for each in marks]
        queries = [
            survey.cells(Bins(column=column, edges=tuple(span.low + each / LEAVES * span.width)))
            for column, span, each in zip(survey.columns, ranges, cuts, strict=True)
        ]
        for column, noisy in enumerate(survey.measure(queries, share=share)):
            cells = np.searchsorted(cuts[column], marks[column, ..., :-1], side="right")
            counts = np.take_along_axis(noisy.values[:, None, :], cells, axis=-1)
            through = counts.cumsum(axis=-1)
            if level == 0:
                ranks[column] = targets * through[..., -1]
            reached = through >= ranks[column, ..., None]
            reached[..., -1] = True
            part = reached.argmax(axis=-1)
            ranks[column] -= np.take_along_axis(through - counts, part[..., None], axis=-1)[..., 0]
            starts[column] += part * width
            noises.append(noisy.noise)
    values = [
        _simplest(span, each / LEAVES, 1 / LEAVES)
        for span, each in zip(ranges, starts, strict=True)
    ]
    return values, max(noises, key=lambda noise: noise.scale)


def _simplest(span: ColumnBounds, starts: Floats, length: float) -> Floats:
    lower = span.low + starts * span.width
    return brackets.simplest(lower, lower + length * span.width).clip(*span.bounds)
