"""Table 1: each group's size, and what its columns hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries import Categories, Query
from fedsim.dp.queries.axes import Grouped
from fedsim.dp.schema import SchemaLike, Value
from fedsim.dp.statistics.brackets import SHARES, Brackets, close_in
from fedsim.dp.statistics.groups import By, categories_of
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.regression.families import Truths
from fedsim.dp.statistics.source import Columns, Data, listed
from fedsim.dp.statistics.summaries.estimates import Limits, Means, Shares, z_for
from fedsim.dp.statistics.summaries.layout import DESCRIBED, ROUGH, table_one
from fedsim.dp.statistics.summaries.study import DeclaredSurvey
from fedsim.dp.statistics.summaries.sums import TO_POWERS, Spread
from fedsim.dp.statistics.survey import Options
from fedsim.errors import InputError

QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
# Beside 1 for each column's mean and deviation, or its categories.
_SIZE_WEIGHT, _QUARTILES_WEIGHT = 0.5, 1.5


@dataclass(frozen=True)
class _Part:
    """One column's rows of the table. Each figure is by group, and then by category."""

    categories: Sequence[Value | None]
    figures: dict[str, Floats]
    limits: Callable[[float], Limits]


def describe(
    data: Data,
    columns: Columns = None,
    *,
    epsilon: float,
    by: By = None,
    schema: SchemaLike = None,
    quartiles: bool | str | Sequence[str] = True,
    **options: Unpack[Options],
) -> Release[pd.DataFrame]:
    """A study's Table 1, for one charge. Printing the release lays it out as a journal would.

    Args:
        data: A table, `People`, or sites.
        columns: What to describe; by default, all but the groups. One with declared categories
            gets their shares. Any other is a number, clamped to its bounds. Where those are not
            declared, part of the cost finds them, or that the column holds only 0 and 1.
        epsilon: The cost of the whole table. More groups cost nothing more, and more columns do.
        by: The groups: columns with declared categories, or a list of keys for each column.
        schema: Public bounds, categories and missing codes.
        quartiles: Whether numbers get a median and quartiles too, or which of them do. Those
            columns take two and a half times the share of the cost.
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.
            Give a delta: with many columns, Laplace noise is far larger.

    Returns:
        A table with a row for each `column` or `category`, and group. `estimate` is the mean, or
        the category's share of the rows that have a value, within `lower` and `upper` (95%).
        `count` is the rows that it is of, `missing` those with no value, and `rows` the group's.
        Numbers have `sd`, `q1`, `median` and `q3`, with limits such as `median_lower`. What there
        is too little information for is NaN, and a note says so.

    Example:
        >>> import pandas as pd
        >>> from fedsim import dp
        >>> trial = pd.DataFrame({"age": [50, 60, 70] * 4000, "sex": ["F", "M"] * 6000})
        >>> schema = {"age": {"bounds": [18, 100]}, "sex": {"categories": ["F", "M"]}}
        >>> table = dp.describe(trial, ["age", "sex"], schema=schema, epsilon=3, delta=1e-6).value
        >>> round(table.estimate[0]), table.estimate[1:].round(1).tolist()
        (60, [0.5, 0.5])
    """
    study = DeclaredSurvey(data, epsilon=epsilon, by=by, schema=schema, options=options)
    study.choose(columns, numeric=False)
    declared = {name: _declared(study, name) for name in study.columns}
    numbers = [each for each in declared.values() if isinstance(each, Number)]
    names = [each.column for each in numbers]
    if not isinstance(quartiles, bool):
        for name in sorted({*map(str, listed(quartiles))} - {*names}):
            raise InputError(f"quartiles names {name!r}, which is not among the numbers described.")
    wanted = names if quartiles is True else listed(quartiles or ())
    cells = sum(40 if isinstance(each, Number) else each.size for each in declared.values())
    study.begin("description", cells=cells, least_share=0.02)

    settled = declared | dict(zip(names, study.settle(numbers), strict=True))
    known = {name: each for name, each in settled.items() if each is not None}
    ranked = {n: each for n, each in known.items() if n in wanted and isinstance(each, Number)}
    unit = study.filter.left / (_SIZE_WEIGHT + len(known) + _QUARTILES_WEIGHT * len(ranked))
    targets, share = np.array([*QUARTILES.values()]), unit * _QUARTILES_WEIGHT
    brackets = close_in(study, [*ranked.values()], targets, share=share, sampling=study.sampling)
    size, *answers = study.ask(
        [
            (study.cells(), unit * _SIZE_WEIGHT),
            *((_query(study, each), unit) for each in known.values()),
            *((each.query(study), share * SHARES[-1]) for each in brackets),
        ]
    )
    noisy = dict(zip(known, answers, strict=False))
    ranks = dict(zip(ranked, zip(brackets, answers[len(known) :], strict=True), strict=True))
    tallies = [size, *(noisy[name] for name in known if not isinstance(known[name], Number))]
    sizes, variance = _sizes(study, tallies)
    parts: dict[str, _Part] = {}
    with np.errstate(all="ignore"):
        for name, each in settled.items():
            if isinstance(each, Number):
                parts[name] = _numbers(study, each, noisy[name], ranks.get(name), sizes, variance)
            else:
                parts[name] = (each and _shares(study, each, noisy[name])) or _blank(len(sizes))
    return _release(study, parts, sizes)


def _declared(study: DeclaredSurvey, name: str) -> Number | Grouped:
    """Categories have a cell each, then one for other values and one for missing."""
    column = study.schema.column(name, numeric=False)
    if not column.categories:
        return study.declared.quantity(name)
    values = categories_of(name, column.categories).values
    fine, others = Categories(column=name, values=values + column.missing), len(values)
    groups = (*range(others), *(others + 1 for _ in column.missing), others, others + 1)
    return Grouped(fine=fine, groups=groups)


def _query(study: DeclaredSurvey, column: Number | Truths | Grouped) -> Query:
    if isinstance(column, Number):
        return Spread(groups=study.groups.axes, where=study.where, number=column)
    return study.cells(column.axis if isinstance(column, Truths) else column)


def _sizes(study: DeclaredSurvey, tallies: Sequence[Noisy]) -> tuple[Floats, float]:
    """Each group's rows, from all the tallies that count them, and the variance of that."""
    cells = [study.groups.rows_of(each.values) for each in tallies]
    cells = [each[:, None] if each.ndim == 1 else each for each in cells]
    pairs = zip(cells, tallies, strict=True)
    weights = np.array([1 / (each.shape[1] * noisy.noise.deviation**2) for each, noisy in pairs])
    totals = np.array([each.sum(axis=1) for each in cells])
    return weights @ totals / weights.sum(), 1 / weights.sum()


def _numbers(
    study: DeclaredSurvey,
    number: Number,
    noisy: Noisy,
    ranks: tuple[Brackets, Noisy] | None,
    sizes: Floats,
    variance: float,
) -> _Part:
    means = Means.of(number, noisy, sampling=study.sampling)
    is_unclear, count = np.isnan(means.rows), noisy.values @ TO_POWERS[0]
    study.note_unclear(is_unclear, repr(number.column))
    variance += (noisy.noise.deviation * np.linalg.norm(TO_POWERS[0])) ** 2
    figures = {"estimate": means.estimates, "count": count, **_missing(sizes - count, variance)}
    lower, upper = means.limits_of_deviations(0.05)
    study.note_unclear(upper > ROUGH * lower, f"more than a rough SD of {number.column!r}")
    figures |= {"sd_lower": lower, "sd_upper": upper}
    figures["sd"] = np.where(means.spreads > 0, means.standard_deviations, np.nan)
    if ranks is not None:
        brackets, counts = ranks
        found = np.sort([brackets.estimates(counts), *brackets.interval(counts, 0.05)])
        is_lost = (found[1] == brackets.marks[:, :1]) & (found[2] == brackets.marks[:, -1:])
        study.note_unclear(is_lost.any(axis=1) & ~is_unclear, f"the quartiles of {number.column!r}")
        found[:, is_lost | is_unclear[:, None]] = np.nan
        for ending, values in zip(("", "_lower", "_upper"), found, strict=True):
            figures |= {name + ending: each for name, each in zip(QUARTILES, values.T, strict=True)}

    def limits(miss: float) -> Limits:
        lower, upper = means.limits(miss)
        return lower[:, None], upper[:, None]

    return _Part([None], {name: each[:, None] for name, each in figures.items()}, limits)


def _shares(study: DeclaredSurvey, column: Truths | Grouped, noisy: Noisy) -> _Part | None:
    cells, deviation = study.groups.rows_of(noisy.values), noisy.noise.deviation
    if study.misreads(column.column, cells[:, -2], deviation):
        return None
    shares = Shares(cells[:, :-2], deviation, study.sampling)
    study.note_unclear(np.isnan(shares.rows[:, 0]), repr(column.column))
    labels = study.schema.column(column.column, numeric=False).categories or (0, 1)
    missing = _missing(cells[:, -2:].sum(axis=1, keepdims=True), 2 * deviation**2)
    whole = shares.estimates / shares.estimates.sum(axis=1, keepdims=True)

    def limits(miss: float) -> Limits:
        lower, upper = shares.limits(miss)
        return np.minimum(lower, whole), np.maximum(upper, whole)

    return _Part(labels, {"estimate": whole, "count": shares.counts, **missing}, limits)


def _missing(counts: Floats, variance: float) -> dict[str, Floats]:
    reach = z_for(0.05) * np.sqrt(variance)
    upper = counts.clip(0) + reach
    return {"missing": counts, "missing_lower": counts - reach, "missing_upper": upper}


def _blank(groups: int) -> _Part:
    blank = np.full((groups, 1), np.nan)
    return _Part([None], {"estimate": blank}, lambda _: (blank, blank))


def _release(
    study: DeclaredSurvey, parts: dict[str, _Part], sizes: Floats
) -> Release[pd.DataFrame]:
    def limits(miss: float) -> Limits:
        lower, upper = np.hstack(
            [np.array(part.limits(miss)).mT.reshape(2, -1) for part in parts.values()]
        )
        return lower, upper

    keys, tables = study.group_columns(besides=["column", "category", *DESCRIBED]), []
    for name, part in parts.items():
        shape = len(keys), len(part.categories)
        figures = {**part.figures, "rows": sizes[:, None]}
        table = pd.DataFrame({k: np.broadcast_to(v, shape).T.ravel() for k, v in figures.items()})
        labels = pd.DataFrame({"category": part.categories}, dtype=object)
        tables.append(labels.merge(keys, how="cross").assign(column=name).join(table))
    table = pd.concat(tables, ignore_index=True).reindex(
        columns=["column", "category", *keys, *DESCRIBED]
    )
    table["lower"], table["upper"] = limits(0.05)
    counts = ["count", "rows", "missing", "missing_lower", "missing_upper"]
    table[counts] = table[counts].round().clip(lower=0) + 0.0
    return study.tabulate(table, limits, layout=table_one)
