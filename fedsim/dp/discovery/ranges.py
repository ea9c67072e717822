"""Where a column's numbers lie, whatever their size, from noisy histograms.

The first histogram has a cell for each octave, from a power of two to the next and of either sign,
and one for zero. Later ones cut the bins that hold rows into equal parts. Noise swamps single parts
long before it swamps the whole, so each bin's rows are shared out from the top down, half by half.

Training and synthesis estimate a whole `Distribution`. Statistics, whose noise may be Laplace's and
who know no row count, take just the `span` of the octaves that noise cannot explain.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery.counts import NoisyCounts
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins, Spiked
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
# For a scale: how often an octave is halved at first, unless its rows outnumber the noise by more.
_SCALE_CUTS, _TO_CUT_FOR_SCALE = 4, 20.0
# Of a column's share: the octaves, their parts, and two closer looks at narrow columns alone.
_SHARES = (0.35, 0.45, 0.13, 0.07)
_FIRST_CUTS = 5  # between declared bounds
_MOST_LOOKS, _SHARP_CLARITY = 5, 80

# As `BOUNDS`, but with end cells for all that is larger, and with zero's cell starting at zero.
_SPAN_LOWS = np.concatenate([[-(2.0**64)], np.where(np.arange(len(BOUNDS)) == ZERO, 0, BOUNDS)])
_SPAN_HIGHS = np.append(BOUNDS, 2.0**64)
OCTAVE_CELLS = len(_SPAN_LOWS)


@dataclass(frozen=True)
class Known:
    """What narrows the search of a column.

    Its values lie within `bounds`, and are multiples of `step`. Rows that hold one of the `spikes`
    are counted apart, and are in no bin.
    """

    bounds: tuple[float, float] | None = None
    step: float = 0.0
    spikes: tuple[float, ...] = ()

    def axis(self, bins: Bins) -> Bins | Spiked:
        return Spiked(bins=bins, spikes=self.spikes) if self.spikes else bins

    def first_edges(self) -> Floats:
        if self.bounds is None:
            return BOUNDS
        return np.unique(
            np.linspace(self.bounds[0], self.bounds[1] + self.step, 2**_FIRST_CUTS + 1)
        )


def octaves(column: str) -> Bins:
    """The cells that `span` reads. Each holds its outer edge, so that 0 and 1 span (0, 1)."""
    edges = np.where(BOUNDS > 0, np.nextafter(BOUNDS, np.inf), BOUNDS)
    return Bins(column=column, edges=tuple(edges.tolist()))


def span(counts: Floats, *, threshold: float) -> tuple[float, float] | None:
    """The powers of two around all `octaves` whose noisy counts pass the threshold, if any do."""
    passed = np.flatnonzero(counts[:OCTAVE_CELLS] > threshold)
    return (float(_SPAN_LOWS[passed[0]]), float(_SPAN_HIGHS[passed[-1]])) if len(passed) else None


def find_distributions(
    counts: NoisyCounts,
    columns: Sequence[str],
    *,
    rows: float,
    share: float,
    known: Mapping[str, Known] | None = None,
    for_scale: bool = False,
) -> dict[str, "Distribution"]:
    """Each column's distribution, in up to four sums.

    `rows` is the public or noisy number of rows, and at most `share` is spent on each column.
    `known` gives what is known of any of them. `for_scale` gives up detail to keep the tails, which
    the noise on many small parts would hide.
    """
    shares = _SHARES if rows >= _TO_ASK_AGAIN * counts.deviation(share) else (1.0,)
    facts = {name: (known or {}).get(name, Known()) for name in columns}
    axes = [
        each.axis(Bins(column=name, edges=tuple(each.first_edges().tolist())))
        for name, each in facts.items()
    ]
    answers = counts([((axis,), share * shares[0]) for axis in axes])
    found = {
        name: Distribution.first(answer, facts[name], rows=rows)
        for name, answer in zip(columns, answers, strict=True)
    }
    asked = [name for name in columns if found[name].nonzero]
    for look, part in enumerate(shares[1:]):
        if not asked:
            break
        each = share * part * len(columns) / len(asked)
        deviation, coarse = counts.deviation(each), for_scale and not look
        cuts = {name: found[name].cuts(deviation, coarse=coarse) for name in asked}
        found |= _look_closer(counts, found, cuts, each)
        asked = [name for name in asked if found[name].is_narrow]
    return found


def sharpen(
    counts: NoisyCounts, found: Mapping[str, "Distribution"], *, rows: float, share: float
) -> dict[str, "Distribution"]:
    """Looks again, and for at most `share` in all, at bins that hide a sharp edge or a lone value.

    A column of six years, or of three codes, comes down to those very values.
    """
    found, wanted = dict(found), counts.share_for(rows / _SHARP_CLARITY)
    for look in range(_MOST_LOOKS):
        # The more columns share a look, the fewer of them it can see into.
        cuts: dict[str, NDArray[np.int64]] = {}
        for among in range(1, len(found) + 1):
            each = min(wanted, share / min(2.5, _MOST_LOOKS - look) / among)
            every = {name: own.blurred(counts.deviation(each)) for name, own in found.items()}
            if len(cuts := {name: own for name, own in every.items() if own.any()}) <= among:
                break
        if not cuts:
            break
        found |= _look_closer(counts, found, cuts, each)
        share -= each * len(cuts)
    return found


def _look_closer(
    counts: NoisyCounts,
    found: Mapping[str, "Distribution"],
    cuts: Mapping[str, NDArray[np.int64]],
    share: float,
) -> dict[str, "Distribution"]:
    bins = [Bins(column=name, edges=found[name].edges(own)) for name, own in cuts.items()]
    answers = counts([((found[each.column].known.axis(each),), share) for each in bins])
    return {
        each.column: found[each.column].divided(cuts[each.column], each, answer)
        for each, answer in zip(bins, answers, strict=True)
    }


@dataclass(frozen=True)
class Distribution:
    """Estimated rows by bin. `noise` is the deviation of an octave's count.

    `beyond` counts the values too large for any octave, and `apart` those on known spikes. Unless
    `located`, noise hid where most values lie, and unless `seen`, where any do: the bins are then
    little more than a guess.
    """

    lows: Floats
    highs: Floats
    counts: Floats
    zeros: float
    missing: float
    beyond: float
    noise: float
    located: bool
    apart: float = 0.0
    seen: bool = True
    known: Known = Known()

    @classmethod
    def first(cls, answer: Answer, known: Known, *, rows: float) -> Self:
        """From noisy counts over the `first_edges`."""
        noise, last = answer.deviation, len(answer.values) - 1 - len(known.spikes)
        apart, cells = float(answer.values[last:-1].sum()), answer.values[:last].astype(float)
        if known.bounds is None:
            rest = Answer(np.append(cells, answer.values[-1]), noise)
            found = cls.by_octave(rest, rows=max(rows - apart, 1.0) if known.spikes else rows)
            cells[ZERO + 1] = 0
            sums = [np.convolve(cells[1:-1], np.ones(n), "valid") / n**0.5 for n in (1, 2, 4)]
            seen = bool(max(each.max() for each in sums) > CERTAIN * noise)
            return replace(found, apart=apart, seen=seen, known=known)
        edges, missing = known.first_edges(), max(float(answer.values[-1]), 0.0)
        inner = np.zeros(2**_FIRST_CUTS)
        np.add.at(inner, (np.arange(last) - 1).clip(0, len(edges) - 2), cells)  # as if clamped
        total = np.array([max(rows - apart - missing, noise, 1e-3)])
        shared = _divide(total, inner[None], noise)[0, : len(edges) - 1]
        used = shared >= 1e-4 * shared.sum()
        lows, highs = edges[:-1][used], edges[1:][used]
        return cls(lows, highs, shared[used], 0.0, missing, 0.0, noise, True, apart, known=known)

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

    def cuts(self, deviation: float, *, coarse: bool = False) -> NDArray[np.int64]:
        """How often each bin's rows can bear to be halved, under this much noise on each part."""
        fine, few = (
            self._bearable(max(bar * deviation, self.nonzero / 1000))
            for bar in (_TO_CUT, _TO_CUT_FOR_SCALE)
        )
        return np.minimum(fine, np.maximum(few, _SCALE_CUTS)) if coarse else fine

    def blurred(self, deviation: float) -> NDArray[np.int64]:
        """As `cuts`, for just the bins that hold many of the rows, or end the range abruptly."""
        cuts = self._bearable(max(_TO_CUT * deviation, 0.1))
        clear = np.flatnonzero(self.counts > _TO_CUT * deviation)
        chosen = self.counts > (self.nonzero + self.zeros + self.apart) / 12
        for end in (*clear[:1], *clear[-1:]):
            reach = self.highs[clear[-1]] - self.lows[clear[0]]
            chosen[end] |= 16 * (self.highs - self.lows)[end] > reach
        return cuts * (chosen & (self.counts > 4 * deviation))

    def _bearable(self, least: float) -> NDArray[np.int64]:
        # Parts must stay apart as floats, and gain nothing by being finer than the values.
        widths = self.highs - self.lows
        finest = np.maximum(self.known.step, 2.0**-46 * np.maximum(np.abs(self.lows), widths))
        most = np.ceil(np.log2(widths / finest) - 1e-9).clip(0, _MOST_CUTS)
        cuts: NDArray[np.int64] = (2 * np.log2(self.counts / least)).clip(0, most).astype(np.int64)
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
    def plain(self) -> NDArray[np.bool_]:
        """Which bins lie in octaves whose rows stand out from the noise, or in the fullest."""
        if self.known.bounds or not len(self.counts):
            return np.ones(len(self.counts), bool)
        octave = np.searchsorted(BOUNDS, self.lows, side="right")
        rows = np.bincount(octave, self.counts)
        kept = rows >= min(FAINT * self.noise, rows.max())
        beside = np.convolve(kept, [1, 0, 1])[1:-1] > 0
        return np.asarray(kept & (beside | (rows >= min(5 * self.noise, rows.max()))))[octave]

    def without_strays(self) -> Self:
        """Less the bins far from most of the rows, if noise could have filled them.

        Each closer look may leave such rows behind, in bins far wider than the true spread.
        """
        ends = np.cumsum(self.counts)
        lasts = np.searchsorted(ends, ends - self.counts + 0.6 * self.nonzero)
        widths = np.append(self.highs, np.inf)[lasts] - self.lows
        low, width = self.lows[widths.argmin()], widths.min()
        near = (self.highs > low - width) & (self.lows < low + 2 * width)
        if self.counts[~near].sum() > 2 * CERTAIN * self.noise:
            return self
        return replace(self, lows=self.lows[near], highs=self.highs[near], counts=self.counts[near])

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
    """Where a short run and any clear cells plainly hold the total, the others are only noise."""
    bins = cells.shape[1]
    live, places = np.ones(cells.shape, bool), np.arange(bins)
    sums = np.pad(np.cumsum(cells, axis=1), ((0, 0), (1, 0)))
    best = np.full(len(cells), CERTAIN * deviation)
    for width in 2 ** np.arange(bins.bit_length() - 2):
        runs = (sums[:, width:] - sums[:, :-width]) / np.sqrt(width)
        start, better = runs.argmax(axis=1)[:, None], runs.max(axis=1) > best
        live[better] = ((places >= start - width) & (places < start + 2 * width))[better]
        best = np.maximum(best, runs.max(axis=1))
    live |= cells > CERTAIN * deviation
    holds_most = (cells * live).sum(axis=1) > 0.6 * totals
    rest_is_noise = (cells * ~live).sum(axis=1) < 2.5 * deviation * np.sqrt((~live).sum(axis=1))
    live[~(holds_most & rest_is_noise)] = True
    return live
