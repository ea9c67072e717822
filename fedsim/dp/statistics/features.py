"""The k features that share the most information with a target.

With f(t) = t ln t, a feature's score is the sum of f over the cells of its table against the
target, less the sum of f over its own totals. That is -n H(target | feature), which differs from
n times the mutual information by a term that is the same for every feature.

A new row adds 1 to one cell, of count a, and to that cell's total, of count b >= a. With
g(t) = f(t + 1) - f(t), which rises from g(0) = 0, the score moves by g(a) - g(b): never upwards,
and by at most g(b) < ln(b + 1) + 1. We use an f whose increments g are rounded to whole steps and
stop rising at `max_rows`. The argument holds for it word for word, in exact integers, so the
sensitivity is g(max_rows) for a table of any size.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedsim.dp.events import Neighbours
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_stream, checked_whole
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.mechanisms.selection import Draws, rate_for
from fedsim.dp.noise import Integers
from fedsim.dp.queries import Bins
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics.ranges import ColumnBounds, Declared, declared_ranges
from fedsim.dp.statistics.reading import QUANTITY, identities, is_mostly, sorts_of
from fedsim.dp.statistics.source import MOST_ROWS, Columns, Data, Source
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

STEPS_A_NAT = 2**16
MOST_BINS = 1024


def select_features(
    data: Data,
    target: str | ArrayLike,
    *,
    k: int,
    epsilon: float,
    features: Columns = None,
    bounds: Declared = None,
    bins: int = 8,
    max_rows: int = 1_000_000,
    delta: float = 0.0,
    neighbours: Neighbours = "add_remove",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[list[str | int]]:
    """The k features that have the most mutual information with a target.

    Every distinct value that is not a number with bounds is a category, so leave out identifiers.
    The error is in nats of mutual information times the number of rows.

    Args:
        data: An array or DataFrame, or `People`.
        target: A column's name, or an array with a value for each row.
        k: How many to choose.
        epsilon: The whole cost.
        features: The columns to choose among. By default, all but the target.
        bounds: The public (low, high) of the features that are numbers, or a pair for each column
            by name, the target included.
        bins: How many equal bins a number is cut into.
        max_rows: The most rows for which the scores are the true ones. A lower figure gives a
            little less noise.
        delta: Above 0, the noise grows as the root of k.
        neighbours: "add_remove" or "replace".
        budget: Charged the whole cost, before any row is read.
        stream: The source of noise, for tests.

    Returns:
        Their names, or for an array their positions, best first.

    Example:
        >>> from fedsim import dp
        >>> import pandas as pd
        >>> table = pd.DataFrame({"ward": ["A", "B"] * 2000, "sex": ["F", "F", "M", "M"] * 1000})
        >>> dp.select_features(table, [0, 1] * 2000, k=1, epsilon=1).value
        ['ward']
    """
    source = Source(data)
    source.need_table("select_features")
    label = source.target(target)
    names = source.columns(features, numeric=False, besides=[label])
    if label in names:
        raise InputError(f"The target {label!r} cannot also be a feature.")
    bins = checked_whole("bins", bins, at_most=MOST_BINS)
    ranges = dict(zip(names, declared_ranges(source, names, bounds), strict=True))
    for name, span in ranges.items():
        column = source.table[name]
        if source.chosen_sort(name) not in (None, QUANTITY):
            ranges[name] = None
        elif span is None and column.dtype.kind != "O" and is_mostly(column, QUANTITY):
            raise InputError(f"{name!r} holds numbers, so it needs bounds to be cut into bins.")
    (ranges[label],) = declared_ranges(
        source, [label], bounds if isinstance(bounds, Mapping) else None
    )
    k = checked_whole("k", k, at_most=len(names))
    draws = Draws.plan(k, epsilon=epsilon, delta=delta, neighbours=neighbours, unit=source.unit)
    most = information_sensitivity(checked_whole("max_rows", max_rows, at_most=MOST_ROWS))
    rate = rate_for(draws.each, most * source.rows_per_unit, monotonic=neighbours == "add_remove")
    stream = checked_stream(stream)
    draws.cost.charge(budget, f"{k} of {len(names)} features for {label}")

    counted = source.rows().selection()
    codes = (_codes(source.table, name, ranges[name], bins)[counted] for name in [label, *names])
    classes = next(codes)
    terms = information_terms(len(classes), sensitivity=most)
    scores = np.array([information_score(feature, classes, terms) for feature in codes])
    labels = names if isinstance(data, pd.DataFrame) or source.person else _positions(names)
    return draws.release(scores, labels, rate=rate, stream=stream)


def information_sensitivity(max_rows: int) -> float:
    """The most that one row moves a score, in nats."""
    return float(_increments(np.array([max_rows], np.float64))[0]) / STEPS_A_NAT


def information_terms(rows: int, *, sensitivity: float) -> Integers:
    """f(0) to f(rows), in steps."""
    increments = _increments(np.arange(1, rows, dtype=np.float64))
    rising = np.maximum.accumulate(increments.clip(0, round(sensitivity * STEPS_A_NAT)))
    return np.concatenate([[0, 0], rising.cumsum()])


def information_score(feature: Integers, classes: Integers, terms: Integers) -> float:
    """-n H(classes | feature) in nats, for codes from 0 up."""
    cells = pd.factorize(feature * (classes.max(initial=0) + 1) + classes)[0]
    return float(terms[np.bincount(cells)].sum() - terms[np.bincount(feature)].sum()) / STEPS_A_NAT


def _increments(counts: Floats) -> Integers:
    nats = np.log1p(counts) + counts * np.log1p(1 / counts)
    return np.rint(nats * STEPS_A_NAT).astype(np.int64)


def _codes(table: pd.DataFrame, name: str, span: ColumnBounds | None, bins: int) -> Integers:
    column = table[name]
    if span is None:
        return identities(column)[0] + 1
    axis = Bins(column=name, edges=tuple(np.linspace(*span.bounds, bins + 1)[1:-1]))
    codes, others = axis.codes(table), sorts_of(column) != QUANTITY
    codes[others] = axis.size + identities(column[others])[0]
    return codes


def _positions(names: list[str]) -> list[Any]:
    return [int(name) if name.isdigit() else name for name in names]
