"""What an encoder asks about the rows, and what it makes of the noisy answers.

Nothing here sees a row. The queries follow from the layout and the counts, and the encoder from
those and the answers, so it costs no privacy beyond that of the queries.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedsim.data.encoding.columns import (
    CALENDAR,
    CategoryEncoding,
    ColumnEncoding,
    Floats,
    NumberEncoding,
    Scale,
)
from fedsim.data.encoding.encoder import Encoder
from fedsim.data.encoding.histogram import BY_DEPTH, LOCATING, Distribution, Resolution
from fedsim.data.population import Layout
from fedsim.dp.queries import Bins, Categories, Counts, Hashed, Query
from fedsim.dp.schema import Value
from fedsim.errors import InputError

USUAL_NOISE = 6.0  # five sites' local noise on one query, at a quarter of the default budget
# By how much the rows must outnumber the noise of an octave, to find it, and of a bin, to cut it.
TO_FIND, TO_CUT = 12.0, 5.0
TO_ASK_TWICE = 15.0  # likewise of one count, with the budget spread over both histograms
MOST_CELLS = 150_000

BUCKETS = 1024
FOLDS = 35  # keeps apart the usual short vocabularies: yes and no, M and F, A to F, 0 to 5
LEAST_CATEGORIES = 8
MOST_CATEGORIES = 100
MOST_VALUES = 200_000_000  # in the encoded table, past which columns get fewer categories
LEAST_SHARE = 0.002  # of the rows, for a category or missingness to be worth a feature

HURDLE = 0.3  # the share of zeros from which they are a category of their own
HEAVY_TAIL = 4.0  # times the median size, from which a column is compressed
FENCE = 2.5  # times the central range, past which rows are taken for noise
REACH = 4.0  # deviations, within which nearly all rows must lie


def scale_queries(layout: Layout, *, rows: int, noise: float = USUAL_NOISE) -> tuple[Query, ...]:
    """Histograms of each column, and regression target, of which nothing is declared.

    `noise` is the deviation that a count would have if one query had the budget of all. It only
    chooses the bins. Each bin adds its own noise, so coarse ones find a wide or sparse column best,
    while a narrow one needs fine ones. Where the rows can bear it, numbers are asked for both.
    """
    names = _undeclared(layout)
    numbers = _numbers(layout, names)
    if not names:
        return ()

    def finest(choices: dict[int, Resolution], *, signal: float, since: int = 0) -> Resolution:
        suitable = [
            each
            for depth, each in choices.items()
            if signal >= 2 ** ((depth - since) / 2) and len(each.edges) * len(numbers) <= MOST_CELLS
        ]
        return suitable[-1] if suitable else choices[1]

    once = rows / max(noise * math.sqrt(len(names)), 1e-9)
    twice = rows / max(noise * math.sqrt(len(names) + len(numbers)), 1e-9)
    first, second = finest(BY_DEPTH, signal=once / TO_FIND), None
    if twice >= TO_ASK_TWICE:
        coarse = finest(LOCATING, signal=twice / TO_FIND / 2)
        fine = finest(BY_DEPTH, signal=twice / TO_CUT, since=coarse.depth)
        if fine.depth > coarse.depth + 1:
            first, second = coarse, fine

    def axis(name: str) -> Bins | Hashed:
        if name not in numbers:
            return Hashed(column=name, buckets=BUCKETS)
        if layout.columns.get(name) == "date" and second is None:  # always a narrow range of days
            return Bins(column=name, edges=BY_DEPTH[min(first.depth + 3, max(BY_DEPTH))].edges)
        return Bins(column=name, edges=first.edges)

    again = [Bins(column=name, edges=second.edges) for name in numbers] if second else []
    return tuple(Counts(axes=(each,)) for each in (*map(axis, names), *again))


def fit_encoder(
    layout: Layout, *, rows: int, answers: Sequence[Floats], deviation: float
) -> Encoder:
    """The encoder for `answers` to `scale_queries`, each count with noise of this deviation."""
    names = _undeclared(layout)
    counts: dict[str, list[Floats]] = {name: [] for name in names}
    for name, answer in zip([*names, *_numbers(layout, names)], answers, strict=False):
        counts[name].append(answer)
    most_features = _most_features(layout, rows)
    columns: list[ColumnEncoding] = []
    for name in _in_order(layout):
        kind, declared = layout.columns[name], layout.declaration(name)
        if declared.categories:
            columns.append(_declared_categories(name, declared.categories))
        elif kind == "text":
            columns.append(_hashed(name, counts[name][0], rows, deviation, most_features))
        elif declared.bounds:
            scale = _declared_scale(declared.bounds)
            columns.append(NumberEncoding(kind=kind, column=name, scale=scale, missing_share=0))
        else:
            found = Distribution.behind(counts[name], rows=rows, deviation=deviation)
            number = _number(name, found, rows, deviation, is_date=kind == "date")
            columns.append(number)
    if columns and not any(column.names for column in columns):
        raise InputError(
            "No column has values that recur, so there is nothing to learn from. Identifiers and "
            "free text make no features."
        )
    target = Scale()
    if layout.target in counts:
        found = Distribution.behind(counts[layout.target], rows=rows, deviation=deviation)
        target = _scale(found, with_zeros=True, may_bend=False)
    elif not layout.classes and (bounds := layout.declaration(layout.target).bounds):
        target = _declared_scale(bounds)
    return Encoder(layout=layout, columns=tuple(columns), target=target)


def widest_input(layout: Layout, *, rows: int) -> int:
    """The most features that an encoder for this many rows can make, whatever the answers."""
    if layout.array:
        return math.prod(layout.array.shape)
    most_features, width = _most_features(layout, rows), 0
    for name, kind in layout.columns.items():
        declared = layout.declaration(name)
        if declared.categories:
            width += len(declared.categories) + 2  # another value, and none
        elif kind == "text":
            width += most_features + min(FOLDS, most_features)
        else:
            width += (2 if declared.bounds else 3) + (len(CALENDAR) if kind == "date" else 0)
    return width


def _most_features(layout: Layout, rows: int) -> int:
    texts = max(1, list(layout.columns.values()).count("text"))
    room = (MOST_VALUES // max(rows, 1) - len(layout.columns)) // texts
    return max(LEAST_CATEGORIES, min(MOST_CATEGORIES, room))


def _in_order(layout: Layout) -> list[str]:
    """By name, so that the order of a file's columns changes nothing."""
    return sorted(layout.columns, key=lambda name: (name.casefold(), name))


def _undeclared(layout: Layout) -> list[str]:
    names = []
    for name in _in_order(layout):
        declared = layout.declaration(name)
        if not (declared.categories or (declared.bounds and layout.columns[name] != "text")):
            names.append(name)
    if not layout.classes and not layout.declaration(layout.target).bounds:
        names.append(layout.target)
    return names


def _numbers(layout: Layout, names: Sequence[str]) -> list[str]:
    return [name for name in names if layout.columns.get(name) != "text"]


def _declared_scale(bounds: tuple[float, float]) -> Scale:
    low, high = bounds
    return Scale(centre=low / 2 + high / 2, deviation=high / 5 - low / 5, bounds=bounds)


def _declared_categories(name: str, values: tuple[Value, ...]) -> CategoryEncoding:
    axis = Categories(column=name, values=values)
    shares = (*[1 / len(values)] * len(values), 0.0, 0.0)
    return CategoryEncoding(axis=axis, cells=tuple(range(axis.size)), shares=shares)


def _hashed(
    name: str, counts: Floats, rows: int, deviation: float, most_features: int
) -> CategoryEncoding:
    """A feature for each bucket that stands out. The rest share a few, if they may matter."""
    # Identifiers and free text spread evenly, and so raise the typical bucket.
    floor = max(float(np.median(counts[:-1])), 0)
    threshold = max(floor + 4 * math.sqrt(deviation**2 + floor), LEAST_SHARE * rows, 2)
    cells = np.argsort(-counts, kind="stable")[:most_features]
    cells = np.sort(cells[counts[cells] > threshold])
    shares = np.clip(counts[cells] / rows, 0, 1)
    shares /= max(shares.sum(), 1)
    # Noise can hide categories that matter. Folds that no row falls in cost nothing but width.
    hidden = threshold > 0.01 * rows or (counts > threshold).sum() > most_features
    if not len(cells) and _is_scattered(counts, rows, deviation):
        hidden = False
    return CategoryEncoding(
        axis=Hashed(column=name, buckets=len(counts) - 1),
        cells=tuple(cells.tolist()),
        shares=tuple(shares.tolist()),
        folds=min(FOLDS, most_features) if hidden else 0,
    )


def _is_scattered(counts: Floats, rows: int, deviation: float) -> bool:
    """Whether the counts' squares rule out all but many small categories, as of identifiers."""
    squares = (counts**2 - deviation**2).sum() + 2 * deviation**2 * math.sqrt(2 * len(counts))
    return bool(squares < rows**2 / 15 and rows > 25 * deviation)


def _number(
    name: str, found: Distribution, rows: int, deviation: float, *, is_date: bool
) -> NumberEncoding:
    nonzero_share = found.nonzero / max(found.nonzero + found.zeros, 1e-9)
    rest = found.quantiles(with_zeros=False, count=4)
    varies = rest[-1] - rest[0] > 0.6 * np.abs(rest).mean()
    hurdle = nonzero_share < 1 - HURDLE and varies and not is_date
    may_be_missing = found.missing + 2.5 * deviation > LEAST_SHARE * rows
    return NumberEncoding(
        kind="date" if is_date else "number",
        column=name,
        scale=_scale(found, with_zeros=not hurdle, may_bend=not is_date),
        nonzero_share=nonzero_share if hurdle else None,
        missing_share=found.missing / rows if may_be_missing else None,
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
    values = values[near | (values == 0)]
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
