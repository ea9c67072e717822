"""From a column's noisy histogram to its weights, and to the coarse cells of the joint model."""

import math

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.queries.axes import Categories, Grouped
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.synthetic.declared import Declared
from fedsim.dp.synthetic.domain import ColumnModel
from fedsim.dp.synthetic.dtypes import dtype_for
from fedsim.dp.synthetic.grid import NumberBins, noise_of
from fedsim.dp.synthetic.network import Floats

MOST_NUMBER_CELLS = 32
MOST_CATEGORY_CELLS = 100
_PRESENT = 4.0  # deviations that missing or unlisted values need before any are generated


def number_column(
    column: Declared, grid: NumberBins, answer: Answer, *, rows: float
) -> ColumnModel:
    counts, noise, axis = answer.values, noise_of(answer), grid.axis
    believed = grid.believed(answer)
    believed[-1] = _has_missing(column, answer)
    if not believed.any():
        first, last = (grid.bins, axis.size) if grid.empty else (0, grid.bins)
        believed[first + counts[first:last].argmax()] = True
    weights = _weights(counts, believed, rows)

    middles = (grid.edges[:-1] + grid.edges[1:]) / 2
    order = np.argsort(np.concatenate([middles, axis.spikes]), kind="stable")
    # With k cells a side, a two-way table should hold about three deviations of rows in a cell.
    most = int(np.clip(0.6 * math.sqrt(rows / noise), 4, MOST_NUMBER_CELLS))
    least = 3 * noise
    while (runs := _runs(weights[order], least))[-1] >= most:
        least = max(least * 1.15, 1.0)
    groups = np.zeros(axis.size, np.int64)
    groups[order] = runs
    groups[-1] = runs[-1] + 1
    whole = grid.decimals == 0 and bool(weights[:-1].any())
    return ColumnModel(
        kind=column.kind,
        dtype=dtype_for(column.kind, column.dtype, whole=whole, gaps=weights[-1] > 0),
        local_time=True,
        axis=Grouped(fine=axis, groups=_occupied(groups, weights)),
        weights=tuple(weights.tolist()),
        range=grid.range,
    )


def category_column(
    column: Declared, axis: Categories, answer: Answer, *, rows: float, declared: bool
) -> ColumnModel:
    counts, noise = answer.values, noise_of(answer)
    believed = np.ones(axis.size, bool)
    believed[-2] = counts[-2] > _PRESENT * noise
    believed[-1] = _has_missing(column, answer)
    believed[-2] |= not believed.any()
    weights = _weights(counts, believed, rows)

    groups = np.arange(axis.size)
    rank = np.argsort(np.argsort(-weights, kind="stable"))
    rare = (weights < 3 * noise) | (rank >= MOST_CATEGORY_CELLS - 2)
    rare[-1] = False
    groups[rare & (rank > 1)] = axis.size
    kind, whole = column.kind, all(isinstance(value, int) for value in axis.values)
    if column.dtype is None and _are_truths(axis) and (declared or not weights[-2]):
        kind = "boolean"
    return ColumnModel(
        kind=kind,
        dtype=dtype_for(kind, column.dtype, whole=whole, gaps=weights[-1] > 0),
        axis=Grouped(fine=axis, groups=_occupied(groups, weights)),
        weights=tuple(weights.tolist()),
        lists_every_value=declared,
    )


def _are_truths(axis: Categories) -> bool:
    return len(axis.values) == 2 and all(isinstance(value, bool) for value in axis.values)


def _has_missing(column: Declared, answer: Answer) -> bool:
    return column.may_be_missing and answer.values[-1] > _PRESENT * noise_of(answer)


def _weights(counts: Floats, believed: NDArray[np.bool_], rows: float) -> Floats:
    """Counts made non-negative by lowering them all alike, which keeps their total.

    Clipping alone would turn the noise on every empty cell into rows.
    """
    kept = counts[believed]
    total = float(np.clip(kept.sum(), 1.0, rows))
    descending = np.sort(kept)[::-1]
    level = ((descending.cumsum() - total) / np.arange(1, len(kept) + 1)).max()
    weights = np.zeros(len(counts))
    weights[believed] = (kept - level).clip(0)
    return weights


def _runs(weights: Floats, least: float) -> NDArray[np.int64]:
    """Numbers neighbouring cells in runs of about `least` weight. A heavy cell stands alone."""
    runs, run, held = np.zeros(len(weights), np.int64), 0, 0.0
    for index, weight in enumerate(weights.tolist()):
        if weight > 0 and (held >= least or (weight >= least and held >= least / 2)):
            run, held = run + 1, 0.0
        runs[index] = run
        held += weight
    return runs.clip(0, max(run - 1, 0)) if held < least / 2 else runs


def _occupied(groups: NDArray[np.int64], weights: Floats) -> tuple[int, ...]:
    """Renumbers the groups from 0. Those with no weight join the heaviest, and yield no values."""
    totals = np.bincount(groups, weights)
    joined = np.where(totals[groups] > 0, groups, totals.argmax())
    return tuple(np.unique(joined, return_inverse=True)[1].tolist())
