"""A boosted model's encoder: each column's bins, from the noisy counts of column discovery."""

import math
from collections.abc import Sequence

import numpy as np

from fedsim.data.encoding import fitting
from fedsim.data.encoding.binned import JUST_ABOVE_ZERO, BinnedEncoding
from fedsim.data.encoding.columns import CategoryEncoding, NumberEncoding
from fedsim.data.encoding.encoder import Encoder
from fedsim.data.population import Layout
from fedsim.dp.discovery import Distribution, NoisyCounts, find_categories, find_distributions
from fedsim.dp.discovery.ranges import Known
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Decimals
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.errors import InputError

BINS = 40  # about so many, of equal rows, for a column's values other than zero
FINEST_CUT = 24  # where noise hid the detail, bins span at least this part of the usual range
MOST_CATEGORIES = 200
WHOLE_SHARE = 0.15  # at most, to tell which columns hold whole numbers
LISTED_SHARE = 0.3  # of another column's, for one whose categories are declared
LEAST_NOISES = 0.5  # a bin's rows, in deviations of a count


def find_binned_encoder(layout: Layout, counts: NoisyCounts, *, rows: int) -> Encoder:
    """Spends what is left in the filter of `counts` on every column, declared or not.

    Args:
        layout: The columns, and what is declared of them.
        counts: The only way to the rows.
        rows: The public number of units, among which some may be blank.

    Returns:
        An encoder whose columns are all binned.
    """
    filled, names = fitting.count_filled(counts, rows), fitting.in_order(layout)
    names = names or list(layout.feature_columns)
    declared = {name: fitting.declared_encoding(layout, name) for name in names}
    listed = [each for each in declared.values() if isinstance(each, CategoryEncoding)]
    unlisted = [name for name in names if not isinstance(declared[name], CategoryEncoding)]
    texts = [name for name in unlisted if layout.columns.get(name) == "text"]
    numbers = [name for name in unlisted if name not in texts]
    whole = _whole_numbers(numbers, counts, filled)

    target = fitting.declared_target(layout)
    if layout.target in fitting.undeclared_columns(layout):
        spare = fitting.SPARE_FOR_TARGET * counts.filter.left
        share = (counts.filter.left - spare) / (len(names) + 1)
        (found,) = find_distributions(counts, [layout.target], rows=filled, share=share).values()
        target = fitting.target_scale(layout.target, found, counts, rows=filled, spare=spare)

    share = counts.filter.left / (len(unlisted) + LISTED_SHARE * len(listed))
    answers = counts([((each.axis,), LISTED_SHARE * share) for each in listed])
    columns = [_of_listed(*pair, filled) for pair in zip(listed, answers, strict=True)]
    known = {name: _known(layout, name, whole=name in whole) for name in numbers}
    measured = find_distributions(counts, numbers, rows=filled, share=share, known=known)
    for name, found in measured.items():
        source = declared[name] or fitting.found_number(
            name, found, filled, is_date=layout.columns.get(name) == "date"
        )
        assert isinstance(source, NumberEncoding)
        columns.append(_of_numbers(source, found))
    if texts:
        most, share = fitting.MOST_CATEGORIES, counts.filter.left / len(texts)
        for each in find_categories(counts, texts, rows=filled, share=share, most=most).values():
            columns.append(_of_categories(fitting.found_categories(each, filled, most)))
    if all(each.size == 1 for each in columns):
        raise InputError(fitting.NOTHING_RECURS)
    columns.sort(key=lambda each: names.index(each.column))
    return Encoder(layout=layout, columns=tuple(columns), target=target)


def _whole_numbers(names: Sequence[str], counts: NoisyCounts, rows: float) -> set[str]:
    """The columns with no sign of a fraction. A flag or a code then has a bin for each value."""
    share = counts.share_for(rows / 40)
    share = min(share, WHOLE_SHARE * counts.filter.left / max(len(names), 1))
    if counts.deviation(share) > rows / 8:
        return set()
    answers = counts([((Decimals(column=name),), share) for name in names])
    return {
        name
        for name, each in zip(names, answers, strict=True)
        if each.values[1:-1].max() <= 3.3 * each.deviation <= each.values[0]
    }


def _known(layout: Layout, name: str, *, whole: bool) -> Known:
    bounds = layout.declaration(name).bounds
    has_zero = bounds is not None and bounds[0] <= 0 <= bounds[1]
    return Known(bounds=bounds, step=float(whole), spikes=(0.0,) * has_zero)


def _of_numbers(source: NumberEncoding, found: Distribution) -> BinnedEncoding:
    """Merges from the left, so that a value which many rows hold keeps a bin to itself."""
    least = max(found.nonzero / BINS, min(LEAST_NOISES * found.noise, found.nonzero / 16))
    lows, counts = _cells(found, least)
    edges: list[float] = []
    totals = [0.0]
    for low, count in zip(lows.tolist(), counts.tolist(), strict=True):
        if totals[-1] >= least or (count >= least and totals[-1] >= least / 4):
            edges.append(low)
            totals.append(0.0)
        totals[-1] += count
    if edges and totals[-1] < least / 4:
        edges.pop()
        totals[-2:] = [sum(totals[-2:])]
    shares = _shares(np.array([*totals, found.missing]))
    return BinnedEncoding(
        source=source, edges=tuple(edges), whole=bool(found.known.step), shares=shares
    )


def _cells(found: Distribution, least: float) -> tuple[Floats, Floats]:
    """The lower edges and rows of the distribution's bins, with wide ones cut evenly, and zero."""
    whole, zeros = bool(found.known.step), found.zeros + found.apart
    usual = np.ptp(found.quantiles(with_zeros=False, count=10)) / FINEST_CUT
    cells = {0.0: zeros} if zeros else {}
    for low, high, count in np.c_[found.lows, found.highs, found.counts][found.plain].tolist():
        if whole:
            low, high = math.ceil(low), math.ceil(high)
        most = (high - low) / max(usual, float(whole), 2.0**-16 * abs(low), 1e-290)
        parts = 2 ** int(np.log2(max(1, min(most, 2 * count / max(least, 1e-9)))))
        for start in low + (high - low) * np.arange(parts) / parts if high > low else ():
            start = math.ceil(start) if whole else start
            if zeros and start == 0:
                start = 1.0 if whole else JUST_ABOVE_ZERO
            cells[start] = cells.get(start, 0.0) + count / parts
    lows = sorted(cells)
    counts = np.array([cells[low] for low in lows])
    if zeros and lows[-1] > 0:  # whatever lies above zero is not zero
        lows[lows.index(0.0) + 1] = 1.0 if whole else JUST_ABOVE_ZERO
    return np.array(lows, float), counts


def _of_listed(source: CategoryEncoding, found: Answer, rows: float) -> BinnedEncoding:
    counts = found.values + (rows - found.values.sum()) / len(found.values)
    counts = np.maximum(counts, found.deviation / 2 * (np.arange(len(counts)) < len(counts) - 2))
    cells = np.sort(np.argsort(-counts, kind="stable")[:MOST_CATEGORIES])
    return _grouped(source, cells.tolist(), counts[cells] / counts.sum())


def _of_categories(source: CategoryEncoding) -> BinnedEncoding:
    return _grouped(source, source.cells, np.array(source.shares), folds=source.folds)


def _grouped(
    source: CategoryEncoding, cells: Sequence[int], shares: Floats, *, folds: int = 0
) -> BinnedEncoding:
    """A bin for each of the `cells`. All others share one, or are folded onto several."""
    others = np.setdiff1d(np.arange(source.axis.size), cells)
    folds = min(max(folds, 1), len(others))
    groups = np.zeros(source.axis.size, np.int64)
    groups[list(cells)] = np.arange(len(cells))
    groups[others] = len(cells) + np.unique(others % max(folds, 1), return_inverse=True)[1]
    folds = groups.max() + 1 - len(cells)
    rest = np.full(folds, max(0.0, 1 - shares.sum()) / max(folds, 1))
    every = _shares(np.append(shares, rest))
    return BinnedEncoding(source=source, groups=tuple(groups.tolist()), shares=every)


def _shares(counts: Floats) -> tuple[float, ...]:
    return tuple(map(fitting.rounded_share, (counts / max(counts.sum(), 1e-9)).tolist()))
