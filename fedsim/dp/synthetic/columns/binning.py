"""The fine cells in which a column is measured, and their grouping by its noisy histogram."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery.ranges import Distribution
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins, Categories, Grouped, Spiked
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.synthetic.columns.declared import PublicColumn
from fedsim.dp.synthetic.columns.domain import ColumnModel, NumberLimits
from fedsim.dp.synthetic.columns.dtypes import dtype_for

_MOST_PARTS = 32
_BESIDE = np.arange(-3, 5)
_SURE = 3.7  # deviations, for a cell in which no rows are expected
MOST_NUMBER_CELLS = 32
MOST_CATEGORY_CELLS = 100
_PRESENT = 4.0  # deviations that missing or unlisted values need before any are generated


def noise_of(answer: Answer) -> float:
    """The deviation to judge counts by. Without noise, a single row is enough."""
    return max(answer.deviation, 1e-3)


@dataclass(frozen=True)
class NumberBins:
    """Bins between `edges`, and spikes: `found` to be frequent, or `guessed` as likely to be.

    `expected` is the rows that discovery plainly saw in each bin. Guessed spikes, and bins at an
    edge or with none expected, need evidence before any row is generated in them.
    """

    name: str
    edges: Floats
    decimals: int | None
    bounds: tuple[float, float] | None
    found: frozenset[float]
    guessed: frozenset[float]
    expected: Floats
    few_valued: bool = False
    empty: bool = False

    @classmethod
    def over(
        cls,
        name: str,
        found: Distribution,
        *,
        decimals: int | None,
        spikes: frozenset[float],
        guessed: frozenset[float],
        least: float,
    ) -> Self:
        """Bins of about `least` rows, with others for the gaps between them and the tails."""
        bounds, guessed = found.known.bounds, guessed - spikes
        if found.zeros > 3.5 * found.noise:
            spikes |= {0.0}
        lows, highs = _snapped(found.lows, decimals), _snapped(found.highs, decimals)
        real = (lows < highs) & found.plain
        if not (found.seen and real.any()):
            ends = np.array(sorted(spikes | guessed) or bounds)[[0, -1]]
            return cls(name, ends, decimals, bounds, spikes, guessed, np.zeros(1), empty=True)
        lows, highs, counts = lows[real], highs[real], found.counts[real]
        edges = np.unique(_joined(lows, highs, counts, least))
        edges = np.unique(_snapped(np.append(edges, _tails(edges, found)), decimals))
        step = 0.0 if decimals is None else 10.0**-decimals
        heavy = (highs - lows < 1.5 * step) & (counts > max(least / 2, counts.sum() / 20))
        if few := bool(counts[heavy].sum() > counts.sum() / 2):
            # Which values there are is settled one by one, with those that lie beside them.
            beside = _snapped((lows[heavy, None] + step * (_BESIDE + 0.5)).ravel(), decimals)
            edges = np.union1d(edges, beside.clip(edges[0], edges[-1]))
        corners = np.stack([lows, highs], axis=1).ravel()
        below = np.interp(edges, corners, np.append(0, counts.cumsum()).repeat(2)[1:-1])
        expected = np.diff(below) * (np.diff(below) > min(least / 4, below[-1] / 10))
        return cls(name, edges, decimals, bounds, spikes, guessed, expected, few_valued=few)

    @property
    def axis(self) -> Spiked:
        """Values beyond the outer edges fall in the end bins."""
        bins = Bins(column=self.name, edges=tuple(self.edges[1:-1].tolist()))
        return Spiked(bins=bins, spikes=tuple(sorted(self.found | self.guessed)))

    @property
    def range(self) -> NumberLimits:
        low, high = self.edges[[0, -1]].tolist()
        return NumberLimits(low=low, high=high, decimals=self.decimals, bounds=self.bounds)

    @property
    def bins(self) -> int:
        return len(self.edges) - 1

    @property
    def _inner(self) -> NDArray[np.bool_]:
        """The bins among others that hold rows. Noise alone may have emptied a narrow one."""
        company = np.convolve(self.expected > 0, [1, 1, 1])[1:-1]
        widths = np.pad(np.diff(self.edges), 1)
        narrow = widths[1:-1] < 2.5 * np.maximum(widths[:-2], widths[2:])
        inner: NDArray[np.bool_] = (company == 3) | (
            (company == 2) & narrow & (not self.few_valued)
        )
        return inner

    @property
    def bearable_noise(self) -> float:
        """The most noise under which a histogram settles which values a column of few has."""
        typical = np.average(self.expected, weights=self.expected + 1e-9)
        return float(typical) / 9 if self.few_valued else np.inf

    def believed(self, answer: Answer) -> NDArray[np.bool_]:
        """Which cells of a histogram on this grid may yield rows."""
        noise, counts = noise_of(answer), answer.values[: self.bins]
        believed = answer.values > _SURE * noise
        believed[self.bins : -1] |= np.isin(self.axis.spikes, list(self.found))
        expected = self.expected > 0
        bar = _SURE * noise if self.few_valued else np.maximum(self.expected / 3, noise / 2)
        shown = believed[: self.bins] | (expected & (counts > bar))
        if self.expected @ shown < self.expected.sum() / 2:  # noise hides the histogram
            shown |= expected
        if not self.few_valued:  # a tail goes on from where the rows are
            shown |= (np.convolve(shown, [1, 0, 1])[1:-1] > 0) & (counts > 2 * noise)
        between = np.logical_or.accumulate(shown) & np.logical_or.accumulate(shown[::-1])[::-1]
        believed[: self.bins] = (shown | (between & self._inner)) & (not self.empty)
        return believed


def _joined(lows: Floats, highs: Floats, counts: Floats, least: float) -> Floats:
    """Edges that join light bins and split heavy ones. No join spreads many rows far wider."""
    edges, held = [lows[0]], 0.0
    for at, (low, high, count) in enumerate(zip(lows, highs, counts, strict=True)):
        if at:
            joint = (held + count) / (high - edges[-1])
            parts = ((held, highs[at - 1] - edges[-1]), (count, high - low))
            thinned = any(rows > least / 4 and rows > 1.6 * joint * width for rows, width in parts)
            far = low - highs[at - 1] > (highs[-1] - lows[0]) / 8
            if thinned or far or max(held, count) >= least or held + count > 1.5 * least:
                edges += [highs[at - 1], low]
                held = 0.0
        edges += np.linspace(low, high, int(min(count // least, _MOST_PARTS)) + 1)[1:-1].tolist()
        held += count
    return np.array([*edges, highs[-1]])


def _tails(edges: Floats, found: Distribution) -> Floats:
    """Ever wider edges out to the declared bounds, or enough for a thin tail; never past zero."""
    low, high = edges[[0, -1]]
    reaches = (high - low) * np.geomspace(0.8 / len(edges), 2, 1 + round(np.log(2 * len(edges))))
    below, above = low - reaches, high + reaches
    if found.known.bounds:
        ends = found.known.first_edges()[[0, -1]]
        return np.concatenate([ends, np.clip([*below, *above], *ends)])
    halving = 0.5 ** np.arange(1, len(reaches))
    if low > 0:
        below = np.maximum(below, np.append(low * halving, 0))
    if high < 0:
        above = np.minimum(above, np.append(high * halving, 0))
    return np.concatenate([below, above])


def _snapped(edges: Floats, decimals: int | None) -> Floats:
    """Moves each edge to half a step below the first value that it admits."""
    if decimals is None:
        return edges
    snapped: Floats = (np.ceil(edges * 10**decimals - 1e-6) - 0.5) / 10**decimals
    return snapped


def number_column(
    column: PublicColumn, grid: NumberBins, answer: Answer, *, rows: float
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
    column: PublicColumn, axis: Categories, answer: Answer, *, rows: float, declared: bool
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


def _has_missing(column: PublicColumn, answer: Answer) -> bool:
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
