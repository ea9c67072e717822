"""Makes an encoder from what is declared of the columns, and what discovery finds of the rest.

Nothing here sees a row, so the encoder costs no privacy beyond that of the noisy counts.
"""

import math
from collections.abc import Mapping

import numpy as np

from fedsim.data.encoding.baseline import Baseline, find_baseline
from fedsim.data.encoding.columns import (
    CategoryEncoding,
    ColumnEncoding,
    NumberEncoding,
    Scale,
)
from fedsim.data.encoding.encoder import Encoder
from fedsim.data.population import Layout
from fedsim.dp.discovery import (
    CategoryCounts,
    Distribution,
    NoisyCounts,
    find_categories,
    find_distributions,
)
from fedsim.dp.discovery.ranges import CERTAIN, sharpen
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Categories, Hashed
from fedsim.dp.queries.noisy_sum import Answer
from fedsim.dp.schema import Value
from fedsim.errors import InputError

COUNTING_SHARE = 0.03  # at most, for the number of rows that have a target
SPARE_FOR_TARGET = 0.3  # for more looks at an amount, if the first do not show its scale
# Between these, a target's squared errors neither overflow nor vanish.
LEAST_TARGET_RANGE, MOST_TARGET_RANGE = 1e-150, 1e150

FOLDS = 35  # keeps apart the usual short vocabularies: yes and no, M and F, A to F, 0 to 5
LEAST_CATEGORIES = 8
MOST_CATEGORIES = 100
MOST_VALUES = 200_000_000  # in the encoded table, past which columns get fewer categories
LEAST_SHARE = 0.002  # of the rows, for a category or missingness to be worth a feature

HURDLE = 0.3  # the share of zeros from which they are a category of their own
HEAVY_TAIL = 4.0  # times the median size, from which a column is compressed
FENCE = 2.5  # times the central range, past which rows are taken for noise
REACH = 4.0  # deviations, within which nearly all rows must lie

NOTHING_RECURS = (
    "No column has values that recur, so there is nothing to learn from. Identifiers and free text "
    "make no features."
)


def undeclared_columns(layout: Layout) -> list[str]:
    """The features, and a regression's target, that have neither bounds nor categories.

    A survival target is always among them, since its life table cannot be declared.
    """
    names: list[str] = []
    if layout.is_dataset:
        return names
    for name in in_order(layout):
        declared = layout.declaration(name)
        if not (declared.categories or (declared.bounds and layout.columns[name] != "text")):
            names.append(name)
    if layout.event or not (layout.classes or layout.declaration(layout.target).bounds):
        names.append(layout.target)
    return names


def find_encoder(layout: Layout, counts: NoisyCounts, *, rows: int) -> Encoder:
    """Spends what is left in the filter of `counts` on the undeclared columns.

    `rows` is the public number of units, among which some may be blank.
    """
    names = undeclared_columns(layout)
    if not names:
        return unmeasured_encoder(layout)
    filled = count_filled(counts, rows)
    if layout.event:
        return _survival_encoder(layout, counts, names[:-1], rows=rows, filled=filled)
    return _measured_encoder(layout, counts, names, rows=rows, filled=filled)


def count_filled(counts: NoisyCounts, rows: int) -> float:
    """About how many of the public number of `rows` are not blank."""
    share = min(counts.share_for(rows / 200), COUNTING_SHARE * counts.filter.left)
    (counted,) = counts([((), share)])
    filled = float(counted.values)
    return rows if filled > rows - 3 * counted.deviation else max(filled, counted.deviation, 1)


def _survival_encoder(
    layout: Layout, counts: NoisyCounts, names: list[str], *, rows: int, filled: float
) -> Encoder:
    """Few rows have the event, so declared categories are centred too, to shorten gradients."""
    listed = [name for name in layout.columns if layout.declaration(name).categories]
    parts = {"life": 3 if layout.horizon else 6, "listed": len(listed) / 8, "rest": len(names)}
    unit = counts.filter.left / sum(parts.values())
    baseline = find_baseline(layout, counts, rows=rows, filled=filled, share=unit * parts["life"])
    axes = [_declared_categories(n, layout.declaration(n).categories or ()) for n in listed]
    answers = counts([((each.axis,), unit / 8) for each in axes])
    centred = {
        each.column: _centred(each, found, filled)
        for each, found in zip(axes, answers, strict=True)
    }
    encoder = _measured_encoder(layout, counts, names, rows=rows, filled=filled)
    columns = tuple(centred.get(each.column, each) for each in encoder.columns)
    return encoder.model_copy(update={"columns": columns, "baseline": baseline})


def _centred(declared: CategoryEncoding, found: Answer, rows: float) -> CategoryEncoding:
    """Moves the listed values' equal shares towards the counts, as far as the noise allows."""
    listed = len(declared.cells) - 2
    gaps = found.values[:listed] / rows
    trust = 1 / (1 + (listed * found.deviation / rows) ** 2 / 2)
    shares = (1 / listed + trust * (gaps - gaps.mean())).clip(0.1 / listed)
    return declared.model_copy(
        update={"shares": (*map(rounded_share, shares / shares.sum()), 0.0, 0.0)}
    )


def _measured_encoder(
    layout: Layout, counts: NoisyCounts, names: list[str], *, rows: int, filled: float
) -> Encoder:
    if not names:
        return _encoder(layout, {})
    texts = [name for name in names if layout.columns.get(name) == "text"]
    numbers = [name for name in names if layout.columns.get(name) != "text"]
    spare = SPARE_FOR_TARGET * counts.filter.left if layout.target in names else 0.0
    most, share = most_categories(layout, rows), (counts.filter.left - spare) / len(names)
    distributions = find_distributions(counts, numbers, rows=filled, share=share, for_scale=True)
    target, categories = None, {}
    if found := distributions.get(layout.target):
        target = target_scale(layout.target, found, counts, rows=filled, spare=spare)
    if texts:
        share = counts.filter.left / len(texts)
        categories = find_categories(counts, texts, rows=filled, share=share, most=most)
    encoder = _encoder(
        layout,
        {
            name: found_number(name, distributions[name], filled, is_date=kind == "date")
            if name in distributions
            else found_categories(categories[name], filled, most)
            for name in names
            if (kind := layout.columns.get(name))
        },
    )
    if encoder.columns and not encoder.feature_names:
        raise InputError(NOTHING_RECURS)
    return encoder.model_copy(update={"target": target}) if target else encoder


def target_scale(
    name: str, found: Distribution, counts: NoisyCounts, *, rows: float, spare: float
) -> Scale:
    """Raises InputError where no scale that noise lets us find would let the target be learnt."""
    if not found.seen:
        found = find_distributions(counts, [name], rows=rows, share=spare)[name]
    elif found.nonzero and _is_unresolved(_gathered(found)):
        found = sharpen(counts, {name: found}, rows=rows, share=spare)[name]
    found, problem = _gathered(found), ""
    if found.beyond > found.nonzero:
        problem = "too large to measure. Declare its bounds in [data.columns], or use larger units"
    elif not found.seen and found.nonzero <= 3 * found.noise < found.zeros:
        problem = "zero, or too small to measure. Declare its bounds in [data.columns]"
    elif found.nonzero and _is_far_out(found) and _is_unresolved(found):
        problem = "too close together to measure. Declare narrow bounds in [data.columns]"
    if problem:
        raise InputError(f"Most values of {name!r} are {problem}.")
    return _scale(found, with_zeros=True, may_bend=False)


def _gathered(found: Distribution) -> Distribution:
    """Far from zero a few stray rows would swamp the spread. Elsewhere they may be a long tail."""
    return found.without_strays() if found.nonzero and _is_far_out(found) else found


def _is_far_out(found: Distribution) -> bool:
    """Whether all values lie within a tenth of their median, but for what noise could make."""
    (middle,) = found.quantiles(with_zeros=True, count=1)
    distances = np.maximum(np.abs(found.lows - middle), np.abs(found.highs - middle))
    strays = found.zeros + found.counts[distances > abs(middle) / 10].sum()
    return bool(strays <= min(4 * found.noise, found.nonzero / 5))


def _is_unresolved(found: Distribution) -> bool:
    """Whether most values are not zero, and lie within the width of two bins."""
    low, middle, high = found.quantiles(with_zeros=True, count=3)
    widths = (found.highs - found.lows)[(found.lows <= middle) & (middle <= found.highs)]
    return bool(middle and high - low < 2 * widths.max(initial=0))


def unmeasured_encoder(layout: Layout, *, rows: int = 1) -> Encoder:
    """The encoder if every column is declared, and otherwise the widest that `rows` can give."""
    most = most_categories(layout, rows)

    def widest(name: str) -> ColumnEncoding:
        kind = layout.columns[name]
        if kind != "text":
            return NumberEncoding(
                kind=kind, column=name, scale=Scale(), nonzero_share=1, missing_share=0
            )
        axis, folds = Hashed(column=name, buckets=most), min(FOLDS, most)
        return CategoryEncoding(axis=axis, cells=(*range(most),), shares=(0,) * most, folds=folds)

    features = (name for name in undeclared_columns(layout) if name in layout.columns)
    return _encoder(layout, {name: widest(name) for name in features})


def _encoder(layout: Layout, found: Mapping[str, ColumnEncoding]) -> Encoder:
    columns = tuple(declared_encoding(layout, name) or found[name] for name in in_order(layout))
    if layout.event:
        first = Baseline(horizon=layout.horizon or 1.0)
        return Encoder(layout=layout, columns=columns, baseline=first)
    return Encoder(layout=layout, columns=columns, target=declared_target(layout))


def declared_encoding(layout: Layout, name: str) -> ColumnEncoding | None:
    declared, kind = layout.declaration(name), layout.columns.get(name, "number")
    if declared.categories:
        return _declared_categories(name, declared.categories)
    if not declared.bounds or kind == "text":
        return None
    scale = _declared_scale(declared.bounds)
    return NumberEncoding(kind=kind, column=name, scale=scale, missing_share=0)


def declared_target(layout: Layout) -> Scale:
    bounds = None if layout.classes else layout.declaration(layout.target).bounds
    if bounds and not LEAST_TARGET_RANGE < bounds[1] - bounds[0] < MOST_TARGET_RANGE:
        raise InputError(
            f"The bounds of {layout.target!r} must be from {LEAST_TARGET_RANGE:g} to "
            f"{MOST_TARGET_RANGE:g} apart, or its errors cannot be scored. Give it in other units."
        )
    return _declared_scale(bounds) if bounds else Scale()


def most_categories(layout: Layout, rows: int) -> int:
    texts = max(1, list(layout.columns.values()).count("text"))
    room = (MOST_VALUES // max(rows, 1) - len(layout.columns)) // texts
    return max(LEAST_CATEGORIES, min(MOST_CATEGORIES, room))


def rounded_share(share: float) -> float:
    """To three figures, so that the count of rows that it was divided by cannot be recovered."""
    return float(f"{min(max(share, 0.0), 1.0):.3g}")


def in_order(layout: Layout) -> list[str]:
    """By name, so that the order of a file's columns changes nothing."""
    return sorted(layout.columns, key=lambda name: (name.casefold(), name))


def _declared_scale(bounds: tuple[float, float]) -> Scale:
    low, high = bounds
    return Scale(centre=low / 2 + high / 2, deviation=high / 5 - low / 5, bounds=bounds)


def _declared_categories(name: str, values: tuple[Value, ...]) -> CategoryEncoding:
    axis = Categories(column=name, values=values)
    shares = (*[1 / len(values)] * len(values), 0.0, 0.0)
    return CategoryEncoding(axis=axis, cells=tuple(range(axis.size)), shares=shares)


def found_categories(found: CategoryCounts, rows: float, most: int) -> CategoryEncoding:
    """A feature for each named value and each bucket that stands out. The rest share a few."""
    counts, deviation, named = found.answer.values, found.answer.deviation, len(found.axis.values)
    # Identifiers and free text spread evenly, and so raise the typical bucket.
    floor = max(float(np.median(counts[named:-1])), 0)
    threshold = max(floor + 4 * math.sqrt(deviation**2 + floor), LEAST_SHARE * rows, 2)
    chosen = counts > np.where(np.arange(len(counts)) < named, LEAST_SHARE * rows, threshold)
    cells = np.argsort(np.where(chosen, -counts, np.inf), kind="stable")[:most]
    cells = np.sort(cells[chosen[cells]])
    shares = counts[cells] / max(counts[cells].sum(), rows)
    # Noise can hide categories that matter, unless those that show already hold all the rows.
    rest = rows - counts[cells].sum()
    hidden = threshold > 0.01 * rows or chosen.sum() > most
    if len(cells):
        hidden &= rest > 0.01 * rows + deviation * math.sqrt(len(cells))
    elif _is_scattered(counts, rows, deviation):
        hidden = False
    return CategoryEncoding(
        axis=found.axis,
        cells=tuple(cells.tolist()),
        shares=tuple(map(rounded_share, shares.tolist())),
        folds=min(FOLDS, most) if hidden else 0,
    )


def _is_scattered(counts: Floats, rows: float, deviation: float) -> bool:
    """Whether the counts' squares rule out all but many small categories, as of identifiers."""
    squares = (counts**2 - deviation**2).sum() + 2 * deviation**2 * math.sqrt(2 * len(counts))
    return bool(squares < rows**2 / 15 and rows > 25 * deviation)


def found_number(name: str, found: Distribution, rows: float, *, is_date: bool) -> NumberEncoding:
    nonzero_share = found.nonzero / max(found.nonzero + found.zeros, 1e-9)
    rest = found.quantiles(with_zeros=False, count=4)
    varies = rest[-1] - rest[0] > 0.6 * np.abs(rest).mean()
    hurdle = nonzero_share < 1 - HURDLE and varies and not is_date
    may_be_missing = found.missing + 2.5 * found.noise > LEAST_SHARE * rows
    return NumberEncoding(
        kind="date" if is_date else "number",
        column=name,
        scale=_scale(found, with_zeros=not hurdle, may_bend=not is_date),
        nonzero_share=rounded_share(nonzero_share) if hurdle else None,
        missing_share=rounded_share(found.missing / rows) if may_be_missing else None,
        located=found.located,
    )


def _scale(found: Distribution, *, with_zeros: bool, may_bend: bool) -> Scale:
    """The mean and deviation, without the tails that noise or a few rows could have made."""
    doubt = found.noise / max(found.nonzero, 1e-9)
    nonzero = found.quantiles(with_zeros=False)
    values = found.quantiles(with_zeros=with_zeros)

    def central(tail: float) -> Floats:
        return np.quantile(nonzero, [tail, 1 - tail])

    # A stray bin far from the rest is dropped; a tail that may be real is only pulled in.
    low, high = central(min(0.2, 0.005 + 3 * doubt))
    near = np.abs(values - (low + high) / 2) <= FENCE * (high - low)
    has_zeros = found.zeros > min(CERTAIN * found.noise, found.nonzero / 10)
    values = values[near | ((values == 0) & has_zeros)]
    values = np.where(values == 0, 0, values.clip(*central(min(0.1, 0.005 + 1.5 * doubt))))
    knee = None
    typical = float(np.median(np.abs(nonzero)))
    if may_bend and np.abs(values).max() > HEAVY_TAIL * typical > 0:
        knee = typical / 2
        values = np.arcsinh(values / knee)
    centre = float(values.mean())
    # A rare flag has a small deviation, but must not become a huge feature.
    reach = float(np.abs(values - centre).max()) / REACH if may_bend else 0
    return Scale(centre=centre, deviation=max(float(values.std()), reach) or 1.0, knee=knee)
