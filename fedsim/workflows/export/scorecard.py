"""A linear or additive model as a table of points, to add up by hand or in a spreadsheet."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.binned import FIRST_DAY, LAST_DAY
from fedsim.data.encoding.columns import CALENDAR, MOST_DEVIATIONS, NumberEncoding
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins
from fedsim.errors import InputError
from fedsim.models.attribution import Boosted, DenseNetwork
from fedsim.workflows.export.terms import Curve, Lookup, read_cells

COLUMNS = ("column", "rule", "value", "from", "to", "points", "points_per_unit", "within")
POINTS_TO_DOUBLE, EVEN_POINTS = 20, 600
_TOLERANCE = 0.5  # points, as if they were rounded; or hundredths of an amount's deviation
_MOST_HALVINGS = 8
_DAYS_ADRIFT = 1.25  # the most that leap years put a day of the year from its place in the seasons

Line = dict[str, object]


def scorecard(
    network: DenseNetwork | Boosted,
    encoder: Encoder,
    terms: list[Curve | Lookup],
    *,
    warning: str = "",
) -> pd.DataFrame:
    """A row has the base's points, and one line's for each column, or each part of a date.

    A `warning` opens the base's line.
    """
    if isinstance(network, DenseNetwork) and len(network.weights) > 1:
        raise InputError("An MLP's columns interact, so it has no scorecard. Export it as .onnx.")
    if isinstance(network, Boosted) and len(network.leaves):
        raise InputError(
            "This model has trees, whose columns interact, so it has no scorecard. Export it as "
            ".onnx, or train with model.trees = false."
        )
    layout, (unit, offset) = encoder.layout, encoder.score_scale
    intercept = network.weights[0][1] if isinstance(network, DenseNetwork) else network.intercept
    per_log, classes = POINTS_TO_DOUBLE / math.log(2), layout.classes

    def card(weights: Floats, base: float, meaning: str, tolerance: float) -> pd.DataFrame:
        meaning, points = f"{warning} {meaning}".lstrip(), base + intercept @ weights
        lines: list[Line] = [{"rule": "base", "value": meaning, "points": points}]
        for term in terms:
            is_date = layout.columns.get(term.column) == "date"
            own = list(
                _looked_up(term, term.table @ weights, encoder)
                if isinstance(term, Lookup)
                else _curved(term.encoding, term.weights @ weights, tolerance)
            )
            if own[-1]["rule"] == "missing":
                codes = layout.declaration(term.column).missing
                own[:0] = [own[-1] | {"rule": "equals", "value": str(code)} for code in codes]
            lines += [_spelt({"column": term.column, **line}, is_date=is_date) for line in own]
        return pd.DataFrame(lines, columns=COLUMNS).fillna({"points_per_unit": 0, "within": 0})

    if baseline := encoder.baseline:
        meaning = (
            f"The cumulative hazard by {layout.target} = {baseline.horizon:.12g} is 1 at "
            f"{EVEN_POINTS} points, and doubles with each {POINTS_TO_DOUBLE} more"
        )
        base = EVEN_POINTS + per_log * (offset + math.log(sum(baseline.hazards)))
        table = card(np.array([per_log * unit]), base, meaning, _TOLERANCE)
    elif not classes:
        meaning = f"The points add up to the predicted {layout.target}"
        table = card(np.array([unit]), offset, meaning, _TOLERANCE * unit / 100)
    elif len(classes) == 2:
        meaning = (
            f"The odds that {layout.target} is {classes[1]} are even at {EVEN_POINTS} points, and "
            f"double with each {POINTS_TO_DOUBLE} more"
        )
        table = card(np.array([-per_log, per_log]), EVEN_POINTS, meaning, _TOLERANCE)
    else:
        meaning = f"A class is twice as likely as one with {POINTS_TO_DOUBLE} points fewer"
        cards = [
            card(row, EVEN_POINTS, meaning, _TOLERANCE) for row in per_log * np.eye(len(classes))
        ]
        table = pd.concat(cards, keys=classes, names=["class"]).reset_index("class")
    for name, figures in (("points", 9), ("points_per_unit", 9), ("within", 2)):
        table[name] = [float(f"{each:.{figures}g}") for each in table[name]]
    return table


def _spelt(line: Line, *, is_date: bool) -> Line:
    def end(value: object) -> str:
        if not isinstance(value, float | int):
            return ""
        if is_date and line["rule"] == "band":
            micros = round(min(max(value, FIRST_DAY), LAST_DAY) * 86_400e6)
            return str(np.datetime64(micros, "us").item()).removesuffix(" 00:00:00")
        return repr(float(value) + 0.0).removesuffix(".0")

    return line | {key: end(line.get(key)) for key in ("from", "to")}


def _looked_up(term: Lookup, points: Floats, encoder: Encoder) -> Iterator[Line]:
    if isinstance(term.axis, Bins):
        bands = pairwise([None, *term.axis.edges, None])
        for (low, high), row in zip(bands, term.rows, strict=False):
            yield {"rule": "band", "from": low, "to": high, "points": points[row]}
    else:
        cells = read_cells(encoder, term.column, term.values)  # some may be read as missing
        for value, row in zip(term.values, term.rows_of(cells), strict=True):
            yield {"rule": "equals", "value": value, "points": points[row]}
        others = points[term.others]
        usual = np.median(others)
        yield {"rule": "other", "points": usual, "within": np.abs(others - usual).max()}
    yield {"rule": "missing", "points": points[term.rows[-1]]}


def _curved(encoding: NumberEncoding | None, weights: Floats, tolerance: float) -> Iterator[Line]:
    if encoding is None:
        yield {"rule": "band", "points": 0.0, "points_per_unit": weights[0]}
        return
    scale, name = encoding.scale, encoding.column

    def points(*parts: str) -> Callable[[Floats], Floats]:
        """Of these parts of the calendar; or with none, of all that is not the calendar's."""
        calendar = {f"{name}: {part}" for part in parts or CALENDAR}
        chosen = weights * [(each in calendar) == bool(parts) for each in encoding.names]

        def at(values: Floats) -> Floats:
            block = np.empty((len(weights), len(values)), np.float32)
            encoding.write(pd.DataFrame({name: values}), block)
            return np.asarray(chosen @ block)

        return at

    def trend(values: Floats) -> Floats:  # zero may have a line of its own
        return points()(np.where(values == 0, 1e-300, values))

    if encoding.nonzero_share is not None:
        yield {"rule": "equals", "value": "0", "points": points()(np.zeros(1))[0]}
    ends = scale.centre + scale.deviation * MOST_DEVIATIONS * np.array([-1, 1])
    ends = scale.knee * np.sinh(ends.clip(-700, 700)) if scale.knee else ends
    size = min(scale.knee or math.inf, ends[1] - ends[0]) / 100
    low, high = (_rounded(end, size) for end in ends.clip(*scale.bounds or (None, None)))
    first, last = trend(np.array([low, high]))
    beyond = np.abs(trend(np.array([-1e300, 1e300])) - (first, last))
    yield {"rule": "band", "to": low, "points": first, "within": beyond[0]}
    yield from _bands("band", trend, low, high, tolerance, knee=scale.knee)
    yield {"rule": "band", "from": high, "points": last, "within": beyond[1]}
    if encoding.kind == "date":
        season, weekend, time = points(*CALENDAR[:2]), points(CALENDAR[2]), points(*CALENDAR[3:])
        adrift = _DAYS_ADRIFT * np.abs(np.diff(season(np.arange(367.0)))).max()
        for line in _bands("day of year", lambda day: season(day - 1), 1, 367, tolerance):
            yield line | {"within": line["within"] + adrift}
        monday, saturday = weekend(np.array([4.0, 2.0]))
        yield {"rule": "day of week", "from": 1, "to": 6, "points": monday}
        yield {"rule": "day of week", "from": 6, "to": 8, "points": saturday}
        yield from _bands("hour", lambda hour: time(hour / 24), 0, 24, tolerance)
    yield {"rule": "missing", "points": points()(np.array([np.nan]))[0]}


def _bands(
    rule: str,
    points: Callable[[Floats], Floats],
    low: float,
    high: float,
    tolerance: float,
    *,
    knee: float | None = None,
    halvings: int = _MOST_HALVINGS,
) -> Iterator[Line]:
    """Straight pieces, each halved until it is within the tolerance of the curve."""
    if low >= high:
        return
    values = np.linspace(low, high, 65)
    if knee:
        bent = np.linspace(math.asinh(low / knee), math.asinh(high / knee), len(values))
        values[1:-1] = knee * np.sinh(bent[1:-1])
    found = points(values)
    slope = (found[-1] - found[0]) / (high - low)
    error = np.abs(found[0] + slope * (values - low) - found).max()
    if error <= tolerance or not halvings:
        line = {"rule": rule, "from": low, "to": high, "points": found[0]}
        yield line | {"points_per_unit": slope, "within": error}
        return
    middle = _rounded(values[32], values[40] - values[24])
    for ends in ((low, middle), (middle, high)):
        yield from _bands(rule, points, *ends, tolerance, knee=knee, halvings=halvings - 1)


def _rounded(value: float, size: float) -> float:
    """To the power of ten below `size`."""
    return round(float(value), -math.floor(math.log10(size)))
