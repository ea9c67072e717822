"""Where a column's numbers lie, whatever their size, from noisy histograms.

The first histogram has a cell for each octave, from a power of two to the next and of either sign,
and one for zero. Later ones cut the bins that hold rows into equal parts. Noise swamps single parts
long before it swamps the whole, so each bin's rows are shared out from the top down, half by half.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery.counts import NoisyCounts
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins
from fedsim.dp.queries.noisy_sum import Answer

POWERS = np.arange(-40, 60)
# The octaves' lower edges in ascending order, with zero in the middle, and the last upper edge.
BOUNDS = np.concatenate(
    [-(2.0 ** (POWERS[::-1] + 1)), [-(2.0 ** POWERS[0])], 2.0**POWERS, [2.0**60]]
)
ZERO = len(POWERS)
# Among a few hundred octaves or bins, noise alone passes this many deviations once in 1,000.
CERTAIN = 4.5
FAINT = 2.0

# By how much the rows must outnumber the noise for a second histogram, and a bin's to be halved.
_TO_ASK_AGAIN, _TO_CUT = 11.0, 3.5
_MOST_CUTS = 7
# Of a column's share: the octaves, their parts, and two closer looks at narrow columns alone.
_SHARES = (0.35, 0.45, 0.13, 0.07)


def find_distributions(
    counts: NoisyCounts, columns: Sequence[str], *, rows: float, share: float
) -> dict[str, "Distribution"]:
    """Each column's distribution, in up to four sums.

    `rows` is the public or noisy number of rows, and at most `share` is spent on each column.
    """
    shares = _SHARES if rows >= _TO_ASK_AGAIN * counts.deviation(share) else (1.0,)
    edges = tuple(BOUNDS.tolist())
    answers = counts([((Bins(column=name, edges=edges),), share * shares[0]) for name in columns])
    found = {
        name: Distribution.by_octave(answer, rows=rows)
        for name, answer in zip(columns, answers, strict=True)
    }
    asked = [name for name in columns if found[name].nonzero]
    for part in shares[1:]:
        if not asked:
            break
        each = share * part * len(columns) / len(asked)
        cuts = {name: found[name].cuts(counts.deviation(each)) for name in asked}
        axes = [Bins(column=name, edges=found[name].edges(cuts[name])) for name in asked]
        for axis, answer in zip(axes, counts([((axis,), each) for axis in axes]), strict=True):
            found[axis.column] = found[axis.column].divided(cuts[axis.column], axis, answer)
        asked = [name for name in asked if found[name].is_narrow]
    return found


@dataclass(frozen=True)
class Distribution:
    """Estimated rows by bin. `noise` is the deviation of an octave's count.

    `beyond` counts the values too large for any octave. Unless `located`, noise hid where most
    values lie, and the bins are little more than a guess.
    """

    lows: Floats
    highs: Floats
    counts: Floats
    zeros: float
    missing: float
    beyond: float
    noise: float
    located: bool

    @classmethod
    def by_octave(cls, answer: Answer, *, rows: float) -> Self:
        """From noisy counts of the cells that `BOUNDS` makes."""
        octaves, deviation = answer.values[1:-2].astype(float), answer.deviation
        outside = max(answer.values[0], answer.values[-2])
        zeros, missing, beyond = (
            float(np.clip(count, 0, rows)) if count > bar * deviation else 0.0
            for count, bar in ((octaves[ZERO], 2.5), (answer.values[-1], 2.5), (outside, CERTAIN))
        )
        others = max(rows - zeros - missing - beyond, deviation)
        counts = _octave_totals(octaves, deviation, others) if deviation else octaves
        counts[ZERO] = 0
        used = counts > 1e-4 * counts.sum()
        lows, highs = BOUNDS[:-1][used], BOUNDS[1:][used]
        located = bool(octaves[octaves > CERTAIN * deviation].sum() > (rows - missing) / 2)
        return cls(lows, highs, counts[used], zeros, missing, beyond, deviation, located)

    def cuts(self, deviation: float) -> NDArray[np.int64]:
        """How often each bin's rows can bear to be halved, under this much noise on each part."""
        clarity = self.counts / max(_TO_CUT * deviation, self.nonzero / 1000)
        cuts: NDArray[np.int64] = (2 * np.log2(clarity)).clip(0, _MOST_CUTS).astype(np.int64)
        return cuts

    def edges(self, cuts: NDArray[np.int64]) -> tuple[float, ...]:
        return tuple(np.union1d(*self._parts(cuts)).tolist())

    def divided(self, cuts: NDArray[np.int64], axis: Bins, answer: Answer) -> Self:
        """With each bin cut into parts, given the noisy counts over `edges(cuts)`."""
        lows, highs = self._parts(cuts)
        cells = answer.values[np.searchsorted(axis.edges, lows, side="right")]
        counts = _refine(self.counts, cuts, cells, answer.deviation)
        used = counts > 1e-4 * counts.sum()
        return replace(self, lows=lows[used], highs=highs[used], counts=counts[used])

    def _parts(self, cuts: NDArray[np.int64]) -> tuple[Floats, Floats]:
        parts = 2**cuts
        widths = np.repeat((self.highs - self.lows) / parts, parts)
        places = np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)
        lows = np.repeat(self.lows, parts) + places * widths
        return lows, lows + widths

    @property
    def is_narrow(self) -> bool:
        """Whether nearly all values lie within a few bins, so that their spread is still hidden."""
        spread = np.ptp(self.quantiles(with_zeros=True, count=10))
        return bool(0 < spread < 3 * (self.highs - self.lows)[self.counts.argmax()])

    @property
    def nonzero(self) -> float:
        return float(self.counts.sum())

    def quantiles(self, *, with_zeros: bool, count: int = 2000) -> Floats:
        """Evenly spaced quantiles of the values present, taken as uniform within each bin."""
        lows, highs, counts = self.lows, self.highs, self.counts
        if with_zeros or not len(counts):
            place = np.searchsorted(lows, 0)
            lows, highs = np.insert(lows, place, 0), np.insert(highs, place, 0)
            counts = np.insert(counts, place, max(self.zeros, 1e-9))
        ends = np.cumsum(counts)
        ranks = (np.arange(count) + 0.5) / count * ends[-1]
        bins = np.searchsorted(ends, ranks)
        values: Floats = highs[bins] - (highs - lows)[bins] * (ends[bins] - ranks) / counts[bins]
        return values


def _octave_totals(observed: Floats, noise: float, rows: float) -> Floats:
    """The posterior mean over smooth shapes, moved towards the counts as far as they are sure."""
    shapes, squares, log_prior = _shapes()
    # No real column has exactly one of these shapes, however small the noise.
    precision = 1 / (noise**2 + (0.03 * rows) ** 2)
    fit, size = shapes @ observed * precision, squares * precision
    log_posterior = log_prior + rows * fit - rows**2 * size / 2
    weights = np.exp(log_posterior - log_posterior.max())
    expected = rows * (weights @ shapes) / weights.sum()
    trust = np.where(observed > CERTAIN * noise, 1, expected**2 / (expected**2 + 4 * noise**2))
    totals: Floats = np.maximum(expected + trust * (observed - expected), 0)
    return totals


@cache
def _shapes() -> tuple[Floats, Floats, Floats]:
    """Each octave's share under bell curves, plain and logarithmic; their squares; their prior."""

    def bell(standardised: Floats) -> Floats:
        return np.diff(np.tanh(0.85 * standardised)) / 2  # logistic, near the normal's integral

    powers = np.arange(POWERS[0], POWERS[-1], 0.5)[:, None]
    logarithms = np.append(POWERS, POWERS[-1] + 1)
    families = []
    for width in (0.05, 0.35, 0.7, 1.2, 2, 3):
        side = bell((logarithms - powers - (0.25 if width < 0.1 else 0)) / width)
        empty = np.zeros((len(powers), len(POWERS) + 1))
        families += [(np.hstack([empty, side]), 1.0), (np.hstack([side[:, ::-1], empty]), 0.02)]
    for mean, weight in ((-1, 0.1), (0, 1.0), (1, 0.3), (2, 0.5)):
        families.append((bell(BOUNDS / 2**powers - mean), weight))
    shapes = np.vstack([family for family, _ in families])
    shapes[:, ZERO] = 0
    # People choose units in which most values lie between about 0.01 and 10,000.
    size_prior = -3 * np.log1p(((powers[:, 0] - 3) / 8) ** 2)
    log_prior = np.concatenate([size_prior + np.log(weight) for _, weight in families])
    return shapes, (shapes * shapes).sum(axis=1), log_prior


def _refine(totals: Floats, cuts: NDArray[np.int64], cells: Floats, deviation: float) -> Floats:
    """Shares each total among the next 2 ** cuts of the cells."""
    starts, counts = np.cumsum(2**cuts) - 2**cuts, np.zeros(len(cells))
    for alike in np.unique(cuts):
        chosen = np.flatnonzero((cuts == alike) & (totals > 0))
        bins = starts[chosen, None] + np.arange(2**alike)
        counts[bins] = _divide(totals[chosen], cells[bins], deviation)
    return counts


def _divide(totals: Floats, cells: Floats, deviation: float) -> Floats:
    """Shares each total among its row of cells; evenly, where the counts cannot tell."""
    live = _live_cells(totals, cells, deviation)
    parts, cells = totals[:, None], cells * live
    rows, bins = cells.shape
    while (count := parts.shape[1]) < bins:
        shape = (rows, count, 2, bins // count // 2)
        halves, widths = cells.reshape(shape).sum(axis=3), live.reshape(shape).sum(axis=3)
        variance = deviation**2 * widths.sum(axis=2)
        trust = parts**2 / np.maximum(parts**2 + 2 * variance, 1e-300)
        lead = np.clip(trust * (halves[..., 0] - halves[..., 1]), -parts, parts)
        # Rows leaked to an empty half would make a narrow column look wide.
        unseen = halves.min(axis=2) < FAINT * (variance / 2) ** 0.5
        plain = np.abs(lead) > np.maximum(FAINT * variance**0.5, 0.6 * parts)
        lead = np.where(unseen & plain, np.sign(lead) * parts, lead)
        lead = np.where(widths.all(axis=2), lead, np.where(widths[..., 0], parts, -parts))
        parts = np.stack([parts + lead, parts - lead], axis=2).reshape(rows, 2 * count) / 2
    return parts


def _live_cells(totals: Floats, cells: Floats, deviation: float) -> NDArray[np.bool_]:
    """Where a short run of cells plainly holds a row's total, the others are only noise."""
    bins = cells.shape[1]
    live, places = np.ones(cells.shape, bool), np.arange(bins)
    sums = np.pad(np.cumsum(cells, axis=1), ((0, 0), (1, 0)))
    best = np.full(len(cells), CERTAIN * deviation)
    for width in 2 ** np.arange(bins.bit_length() - 2):
        runs = (sums[:, width:] - sums[:, :-width]) / np.sqrt(width)
        start, better = runs.argmax(axis=1)[:, None], runs.max(axis=1) > best
        live[better] = ((places >= start - width) & (places < start + 2 * width))[better]
        best = np.maximum(best, runs.max(axis=1))
    holds_most = (cells * live).sum(axis=1) > 0.6 * totals
    rest_is_noise = (cells * ~live).sum(axis=1) < 2.5 * deviation * np.sqrt((~live).sum(axis=1))
    live[~(holds_most & rest_is_noise)] = True
    return live
