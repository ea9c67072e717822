"""Learns what was not declared, under the same budget: the row count, categories and bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsim.dp.discovery import NoisyCounts, find_distributions, frequent_values
from fedsim.dp.discovery.categories import commonest_spellings, least_nameable
from fedsim.dp.discovery.ranges import Distribution, Known, sharpen
from fedsim.dp.queries.axes import MOST_DECIMALS, Categories, Decimals, Fingerprints
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.schema import Value
from fedsim.dp.synthetic.columns.binning import NumberBins, category_column, noise_of, number_column
from fedsim.dp.synthetic.columns.declared import PublicColumn
from fedsim.dp.synthetic.columns.domain import RARE, ColumnModel, Domain
from fedsim.dp.synthetic.graphical.bayesian_network import sums_by
from fedsim.dp.synthetic.graphical.private_pgm import NoisyMarginal
from fedsim.errors import InputError

MOST_SPIKES = 200
ROWS_SHARE = 0.005
_SHARPENING_SHARE, _SETTLING_SHARE = 0.35, 0.15
_VAST = (-(2.0**64), 2.0**64)  # past the octaves: nanoseconds since 1970, and long identifiers
_LEAST = 3.5  # deviations of noise that a bin's rows should outnumber
_COSTLY = (
    "The table is small for this epsilon: learning its columns took {:.0%} of the budget, and "
    "only their commonest values were found. A schema would give a far better copy."
)


@dataclass(frozen=True)
class _Prices:
    """The share of the budget that each step spends on one column."""

    categories: float
    decimals: float
    spikes: float
    range: float


def learn_domain(
    counts: NoisyCounts,
    columns: Sequence[PublicColumn],
    *,
    rows: int | Answer | None,
    histogram_share: float,
) -> tuple[Domain, list[NoisyMarginal], tuple[str, ...]]:
    """The domain, each column's histogram for `histogram_share` of what that leaves, and notes.

    `rows` is the public number of rows, or a noisy count of them if one has been bought.
    """
    public = rows if isinstance(rows, int) else None
    totals = counts([((), ROWS_SHARE)]) if rows is None else [] if isinstance(rows, int) else [rows]
    rough = _row_count(totals, public)
    numbers = [c for c in columns if c.needs_discovery and c.kind != "text"]
    texts = [c for c in columns if c.needs_discovery and c.kind == "text"]
    prices = _prices(counts, numbers, texts, rough)

    shares = {Fingerprints(column=c.name, numeric=False): prices.categories for c in texts}
    if prices.spikes:
        shares |= {Fingerprints(column=c.name, numeric=True): prices.spikes for c in numbers}
    frequent = {axis.column: list(found) for axis, found in frequent_values(counts, shares).items()}
    spikes = {c.name: frequent.get(c.name, [])[:MOST_SPIKES] for c in numbers}
    decimals = _decimals(counts, numbers, prices.decimals)
    found = _distributions(counts, numbers, spikes, decimals, prices.range, rough)
    noise = counts.deviation(histogram_share * counts.filter.left / len(columns))
    grids = {
        c.name: NumberBins.over(
            c.name,
            found[c.name],
            decimals=decimals[c.name],
            spikes=frozenset(found[c.name].known.spikes) & frozenset(spikes[c.name]),
            guessed=_guessed(c, decimals[c.name]),
            least=max(_LEAST * noise, rough / 100),
        )
        for c in numbers
    }

    axes = [
        grids[c.name].axis if c.name in grids else _categories(c, frequent.get(c.name, []))
        for c in columns
    ]
    # Error grows with the number of cells; this split of the budget makes the total least.
    parts = np.array([axis.size for axis in axes]) ** (2 / 3)
    notes = [_COSTLY.format(1 - counts.filter.left)] if counts.filter.left < 0.65 else []
    parts *= histogram_share * counts.filter.left / parts.sum()
    needs = [
        counts.share_for(grids[c.name].bearable_noise) if c.name in grids else 0 for c in columns
    ]
    extra, spare = np.maximum(needs - parts, 0), counts.filter.left - parts.sum()
    parts += extra * min(1, np.clip(spare / 3, 0, _SETTLING_SHARE) / max(extra.sum(), 1e-300))
    answers = counts([((axis,), part) for axis, part in zip(axes, parts, strict=True)])
    total = _row_count(totals + answers, public)

    models, one_way = [], []
    for index, (column, axis, answer) in enumerate(zip(columns, axes, answers, strict=True)):
        if isinstance(axis, Categories):
            model = category_column(
                column, axis, answer, rows=total, declared=not column.needs_discovery
            )
        else:
            model = number_column(column, grids[column.name], answer, rows=total)
        models.append(model)
        one_way.append(_observation(index, model, answer))
    notes += filter(None, map(_note, models))
    return Domain(columns=tuple(models), rows=total), one_way, tuple(notes)


def _row_count(answers: Sequence[Answer], declared: int | None) -> float:
    if declared is not None:
        return declared
    precisions = [1 / (answer.values.size * noise_of(answer) ** 2) for answer in answers]
    return max(float(np.average([a.values.sum() for a in answers], weights=precisions)), 1.0)


def _prices(
    counts: NoisyCounts, numbers: Sequence[PublicColumn], texts: Sequence[PublicColumn], rows: float
) -> _Prices:
    """Spends what it takes to see features a few hundredths of the table in size, within limits.

    A table too small for that spends more, and only on what it cannot do without.
    """

    def share_for(deviation: float) -> float:
        return max(counts.share_for(deviation), 1e-4)

    def total(prices: _Prices) -> float:
        each = prices.spikes + prices.range
        fractional = sum(not column.whole for column in numbers)
        return len(texts) * prices.categories + len(numbers) * each + fractional * prices.decimals

    units = _Prices(categories=6, decimals=0.2, spikes=1.5, range=1.6)
    if not total(units):
        return units
    unit = min(share_for(rows / 300), 0.3 / total(units))
    if unit < share_for(rows / 30) or least_nameable(counts, unit * units.categories) > rows / 12:
        units = _Prices(categories=3, decimals=0.3, spikes=0, range=0.8)
        unit = min(share_for(rows / 100), 0.6 * counts.filter.left / total(units))
    return _Prices(*(unit * each for each in vars(units).values()))


def _decimals(
    counts: NoisyCounts, numbers: Sequence[PublicColumn], share: float
) -> dict[str, int | None]:
    """The decimal places that each column is written to, if that is few and fits its bounds."""
    decimals: dict[str, int | None] = {column.name: 0 for column in numbers}
    unknown = [column for column in numbers if not column.whole]
    answers = counts([((Decimals(column=column.name),), share) for column in unknown])
    for column, answer in zip(unknown, answers, strict=True):
        rows = answer.values[:-1]
        places = int(np.flatnonzero(rows > 4 * noise_of(answer)).max(initial=rows.argmax()))
        low, high = column.schema.bounds or (0, 1)
        fits = places <= MOST_DECIMALS and (high - low) * 10**places >= 1
        decimals[column.name] = places if fits else None
    return decimals


def _guessed(column: PublicColumn, decimals: int | None) -> frozenset[float]:
    """Values that rows often pile up on: zero, and the bounds."""
    if column.schema.bounds is None:
        return frozenset([0.0])
    low, high = column.schema.bounds
    guessed = {each for each in (low, 0.0, high) if low <= each <= high}
    if decimals is None:
        return frozenset(guessed)
    many = (high - low) * 10**decimals > 200  # else a bin is as good as a spike
    return frozenset(each for each in guessed if many and round(each, decimals) == each)


def _distributions(
    counts: NoisyCounts,
    numbers: Sequence[PublicColumn],
    spikes: dict[str, list[float]],
    decimals: dict[str, int | None],
    share: float,
    rows: float,
) -> dict[str, Distribution]:
    known = {}
    for column in numbers:
        places, bounds = decimals[column.name], column.schema.bounds
        low, high = bounds or (-np.inf, np.inf)
        apart = {spike for spike in spikes[column.name] if low <= spike <= high}
        apart |= _guessed(column, places) if bounds else set()
        step = 0.0 if places is None else 10.0**-places
        known[column.name] = Known(bounds, step, tuple(sorted(apart)))

    def is_lost(found: Distribution) -> bool:
        placed = found.apart + found.zeros + found.missing
        if found.known.bounds == _VAST:
            return bool(np.abs(found.quantiles(with_zeros=False, count=1)[0]) > 0.9 * _VAST[1])
        return not found.seen and placed <= max(0.8 * rows, 4 * found.noise)

    found = find_distributions(counts, list(known), rows=rows, share=share, known=known)
    if lost := [name for name in found if is_lost(found[name])]:
        share = 0.4 * counts.filter.left / len(lost)
        known |= {name: replace(known[name], bounds=_VAST) for name in lost if found[name].beyond}
        found |= find_distributions(counts, lost, rows=rows, share=share, known=known)
    if lost := [name for name in found if is_lost(found[name])]:
        names = ", ".join(map(repr, lost[:8])) + ", ..." * (len(lost) > 8)
        raise InputError(
            f"There are too few rows to learn the bounds of {names} privately at this epsilon, "
            "or the values pass 1e19. "
            f"Declare them in the schema, as in {lost[0]} = {{ bounds = [0, 100] }}, or raise "
            "epsilon. This attempt has spent its budget."
        )
    seen = {name: each for name, each in found.items() if each.seen}
    return found | sharpen(counts, seen, rows=rows, share=_SHARPENING_SHARE * counts.filter.left)


def _categories(column: PublicColumn, frequent: Sequence[Value]) -> Categories:
    values: tuple[Value, ...] = tuple(sorted(commonest_spellings(frequent)))
    # Either truth names the other, however rare that is.
    if column.kind == "boolean" or (
        values and set(values) <= {"False", "True"} and not column.dtype
    ):
        values = (False, True)
    return Categories(column=column.name, values=column.schema.categories or values)


def _observation(index: int, model: ColumnModel, answer: Answer) -> NoisyMarginal:
    groups, weights = np.array(model.axis.groups), np.array(model.weights)
    cells = sums_by(groups, weights > 0)
    return NoisyMarginal((index,), sums_by(groups, weights), cells * answer.deviation**2)


def _note(model: ColumnModel) -> str | None:
    unlisted = model.weights[-2] / sum(model.weights)
    if model.weights[-1] == sum(model.weights):
        return f"{model.name!r} has too few values to learn at this epsilon, and is left empty."
    if model.range or unlisted < 0.005:
        return None
    start = f"About {unlisted:.0%} of {model.name!r}"
    if model.lists_every_value:
        return f"{start} is outside its declared categories, and is generated from them instead."
    return f"{start} is too rare to name, and is written {RARE}. Declare categories to keep them."
