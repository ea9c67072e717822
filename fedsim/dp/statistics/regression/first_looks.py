"""Up to three rounds that count the rows, find each column's scale, and make a life table.

They decide where the fit starts, how it weights the rows, and a baseline hazard that it corrects.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedsim.dp.discovery.ranges import CERTAIN, Distribution, Known
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Answer, Axis, Bins, Categories, Counts
from fedsim.dp.statistics.regression.design import Feature, Levels, Number
from fedsim.dp.statistics.regression.families import Hazards, Linear, Poisson
from fedsim.dp.statistics.regression.rounds import Request, Rounds
from fedsim.dp.statistics.regression.sums import OutcomeCounts, Specification

TALLY_SHARE = 0.012
LEAST_SHARE, MOST_SHARE = 0.025, 0.06  # of each look at the columns
LIFE_TABLE_SHARE = 0.02
_CLARITY = 40  # the rows over the noise on a histogram's cell
_DEGREE_CLARITIES = (10, 150, 600)  # the events over the life table's noise, for each more degree


@dataclass(frozen=True)
class Start:
    """The model with its columns scaled, its complete `rows`, and its outcome's `mean`.

    `left_out` counts the other rows, and is zero unless noise cannot explain it.
    """

    model: Specification
    rows: float
    mean: float
    left_out: float
    doubts: tuple[str, ...]

    @property
    def intercept(self) -> float:
        return self.model.family.link(self.mean)


def first_looks(model: Specification, rounds: Rounds) -> Start:
    family, design, tilts = model.family, model.design, rounds.tilts
    (tally,) = rounds([(OutcomeCounts(model=model), TALLY_SHARE * tilts.get("count", 1))])
    noise, left_out = tally.deviation, tally.values[2:]
    rows = max(tally.values[:2].sum(), noise, 1)
    fewest = min(noise + 0.5, rows / 2)
    events = float(np.clip(tally.values[1], fewest, rows - fewest))
    left_out = np.where(left_out > 3 * noise + 0.5, left_out, 0)

    columns = list(design.features)
    if isinstance(family, Hazards):
        columns.append(family.time)
    elif isinstance(family, Poisson):  # even parts of its bounds would not tell 0 from 1
        columns.append(family.outcome.model_copy(update={"bounds": None}))
    elif isinstance(family, Linear):
        columns.append(family.outcome)
    whole = np.clip(rounds.share_for(rows / _CLARITY) * len(columns), LEAST_SHARE, MOST_SHARE)
    kinds = ["x"] * len(design.features) + ["y"]
    shares = [whole / len(columns) * tilts.get(kind, 1) for kind in kinds]

    def counts(share: float, *axes: Axis) -> Request:
        return Counts(axes=axes, where=model.where), share

    answers = rounds(
        [counts(share, _first_axis(c)) for c, share in zip(columns, shares, strict=False)]
    )
    found = {
        place: Distribution.first(answer, _known(each), rows=rows + left_out.sum())
        for place, (each, answer) in enumerate(zip(columns, answers, strict=True))
        if isinstance(each, Number)
    }
    last = []
    if isinstance(family, Hazards):
        clarity = events / rounds.deviation(LIFE_TABLE_SHARE)
        times = _times(found.pop(len(design.features)), family.times[-1], clarity)
        intervals = Bins(column=family.time.column, edges=times[1:])
        last = [counts(LIFE_TABLE_SHARE, _known(family.time).axis(intervals), family.outcome.axis)]
    cuts = {
        place: each.cuts(rounds.deviation(shares[place]))
        for place, each in found.items()
        if each.nonzero and each.is_narrow
    }
    axes = {p: Bins(column=columns[p].column, edges=found[p].edges(own)) for p, own in cuts.items()}
    closer = rounds([*(counts(shares[p], found[p].known.axis(a)) for p, a in axes.items()), *last])
    for (place, axis), answer in zip(axes.items(), closer, strict=False):
        found[place] = found[place].divided(cuts[place], axis, answer)

    scaled = [_scaled(each, answers[p], found.get(p)) for p, each in enumerate(columns)]
    mean = events / rows
    if isinstance(family, Hazards):
        family = _with_life_table(family, times, closer[-1], clarity)
    elif isinstance(family, Linear):
        family, mean = family.model_copy(update={"outcome": scaled[-1]}), 0.0
    elif isinstance(family, Poisson):
        values = np.floor(_values(found.pop(len(design.features))))
        mean *= values[values > 0].mean() if values.max() > 0 else 1
    design = design.model_copy(update={"features": tuple(scaled[: len(design.features)])})
    doubts = _doubts(model, tally, {columns[p].column: each for p, each in found.items()})
    model = Specification(design=design, family=family, where=model.where)
    return Start(model, rows, mean, left_out.sum(), doubts)


def _doubts(
    model: Specification, tally: Answer, found: Mapping[str, Distribution]
) -> tuple[str, ...]:
    """Reasons to give no intervals, whatever the fit finds."""
    rows, clear = tally.values[:2].sum(), CERTAIN * tally.deviation + 0.5
    if tally.values[3] > max(clear, rows / 20):
        return (
            f"many rows hold a value in {model.family.outcome.column!r} that cannot be this "
            "model's outcome. Counts and times must not be negative. An event must be 0 or 1, yes "
            "or no, or one of two declared categories.",
        )
    if rows < clear:
        return ("too few rows have every column of the model, for this epsilon.",)
    return tuple(
        f"the noise hid the scale of {name!r}. Declare its bounds."
        for name, each in found.items()
        if not each.seen and not each.zeros
    )


def _first_axis(feature: Feature) -> Axis:
    if isinstance(feature, Levels):
        return Categories(column=feature.column, values=feature.values)
    known = _known(feature)
    return known.axis(Bins(column=feature.column, edges=tuple(known.first_edges().tolist())))


def _known(number: Number) -> Known:
    """Its codes for missing are counted apart, or they would set its scale."""
    return Known(number.bounds, spikes=tuple(sorted({*number.missing})))


def _values(found: Distribution) -> Floats:
    plain = found.plain
    bins = {name: getattr(found, name)[plain] for name in ("lows", "highs", "counts")}
    return replace(found, **bins).quantiles(with_zeros=True, count=400)


def _scaled(feature: Feature, answer: Answer, found: Distribution | None) -> Feature:
    if isinstance(feature, Levels):
        counts = np.maximum(answer.values[:-2], answer.deviation + 1)
        return feature.model_copy(update={"shares": tuple((counts / counts.sum()).tolist())})
    values = _values(found) if found and found.seen else np.zeros(1)
    scale, gaps = float(values.std()), np.abs(values - np.median(values))
    if not scale:  # nearly all are zero, and the others are likeliest to be ones
        return feature.model_copy(update={"scale": 0.1, "jump": 10.0})
    jump = float(gaps @ gaps / gaps.sum() / scale)
    return feature.model_copy(update={"centre": float(values.mean()), "scale": scale, "jump": jump})


def _times(exits: Distribution, horizon: float, clarity: float) -> tuple[float, ...]:
    """A life table's edges: close where many leave, and early on, where hazards change fastest."""
    values = _values(exits).clip(horizon * 1e-9, horizon)
    top, count = np.quantile(values, 0.99), int(np.clip(clarity / 4, 2, 40))
    both = np.concatenate([values, top * np.linspace(0, 1, len(values)) ** 3])
    inner = np.quantile(both, np.arange(1, count) / count)
    return tuple(np.unique([0, *inner, top, horizon]).tolist())


def _with_life_table(
    family: Hazards, times: tuple[float, ...], table: Answer, clarity: float
) -> Hazards:
    degree = 1 + int(np.searchsorted(_DEGREE_CLARITIES, clarity))
    censored, seen = table.values[: len(times), :2].T
    least = (table.deviation + 1) / 2
    later = np.cumsum((censored + seen).clip(least / 10)[::-1])[::-1][1:]
    censored, seen = censored[:-1].clip(0), seen[:-1].clip(least)
    hazards = np.log1p(seen / (np.maximum(later, least) + censored / 2))
    cumulative = np.append(0, np.cumsum(hazards.clip(1e-9, 2)))
    update = {"times": times, "cumulative": tuple(cumulative.tolist()), "degree": degree}
    return family.model_copy(update=update)
