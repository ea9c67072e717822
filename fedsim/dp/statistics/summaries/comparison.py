"""Two groups compared: by the difference of their means, or by their risks."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtr

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.schema import SchemaLike
from fedsim.dp.statistics.groups import By
from fedsim.dp.statistics.regression.design import Number
from fedsim.dp.statistics.regression.families import Truths
from fedsim.dp.statistics.source import Data
from fedsim.dp.statistics.summaries.estimates import Limits, Means, Shares, freedom_of, t_for
from fedsim.dp.statistics.summaries.layout import effects
from fedsim.dp.statistics.summaries.study import REMEDY, DeclaredSurvey
from fedsim.dp.statistics.summaries.sums import Spread
from fedsim.dp.statistics.survey import Options
from fedsim.errors import InputError

OF_MEANS, OF_RISKS = ["difference of means"], ["risk difference", "risk ratio", "odds ratio"]
_COLUMNS = ["estimate", "standard_error", "lower", "upper", "p_value"]
_COLUMNS += ["control", "treated", "control_rows", "treated_rows"]

Figures = dict[str, Floats | float]
Found = tuple[Figures, Callable[[float], Limits]]


def compare(
    data: Data,
    column: str,
    *,
    by: By,
    epsilon: float,
    schema: SchemaLike = None,
    **options: Unpack[Options],
) -> Release[pd.DataFrame]:
    """How a treated group differs from its control, with a test.

    A number gets Welch's interval and test. An event gets Newcombe's interval for the difference,
    Donner and Zou's for the ratios, and Pearson's test. Each has the noise in its variance.

    Args:
        data: A table, `People`, or sites.
        column: The outcome. With declared bounds it is a number, and is clamped to them. With two
            declared categories the second is the event, unless they are 0 and 1, true and false or
            yes and no. With neither, part of the cost finds which it is, and any bounds.
        by: The two groups, as `{"arm": [control, treated]}`, or a column that declares them.
        epsilon: The whole cost.
        schema: Public bounds, categories and missing codes.
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.

    Returns:
        A table with the row "difference of means", or the rows "risk difference", "risk ratio" and
        "odds ratio". Each has `estimate`, `lower` and `upper` (95%), `p_value`, `standard_error`
        (for a ratio, of its logarithm), each group's own figure as `control` and `treated`, and
        `control_rows` and `treated_rows`. What there is too little information for is NaN or has
        no limit, and a note says so.

    Example:
        >>> import pandas as pd
        >>> from fedsim import dp
        >>> trial = pd.DataFrame({"arm": ["placebo", "drug"] * 6000, "died": [1, 1, 1, 0] * 3000})
        >>> arms, schema = {"arm": ["placebo", "drug"]}, {"died": {"categories": [0, 1]}}
        >>> table = dp.compare(trial, "died", by=arms, schema=schema, epsilon=1, delta=1e-6).value
        >>> round(float(table.estimate["risk ratio"]), 1)
        0.5
    """
    study = DeclaredSurvey(data, epsilon=epsilon, by=by, schema=schema, options=options)
    if len(study.groups.axes) != 1 or len(study.groups) != 2:
        raise InputError(
            "by must list two groups, control first, as in {'arm': ['placebo', 'drug']}."
        )
    study.choose(column, numeric=False, one=True)
    (name,) = study.columns
    study.refuse_groups_as_outcomes()
    is_event = study.schema.column(name, numeric=False).categories
    declared = study.declared.truths(name) if is_event else study.declared.quantity(name)
    study.begin("comparison", cells=4, least_share=0.05)

    outcome = study.settle([declared])[0] if isinstance(declared, Number) else declared
    measures = OF_RISKS if isinstance(outcome, Truths) else OF_MEANS
    with np.errstate(all="ignore"):
        if isinstance(outcome, Truths):
            found = _risks(study, outcome)
        else:
            found = None if outcome is None else _means(study, outcome)
    blank = np.full(len(measures), np.nan)
    figures, limits = found or ({}, lambda _: (blank, blank))
    figures["lower"], figures["upper"] = limits(0.05)
    table = pd.DataFrame(figures, pd.Index(measures, name="measure"), _COLUMNS, dtype=float)
    (axis,) = study.groups.axes
    groups = [f"{axis.column}: {key}" for key in axis.values]
    return study.tabulate(table, limits, layout=partial(effects, groups=groups))


def _means(study: DeclaredSurvey, number: Number) -> Found:
    query = Spread(groups=study.groups.axes, where=study.where, number=number)
    (noisy,) = study.ask([(query, study.filter.left)])
    means = Means.of(number, noisy, sampling=study.sampling)
    study.note_unclear(np.isnan(means.rows), "a mean")
    difference = np.diff(means.estimates)
    variance, doubt = means.variances.sum(keepdims=True), means.doubts.sum(keepdims=True)
    error = np.sqrt(variance)

    def limits(miss: float) -> Limits:
        reach = t_for(miss, variance, doubt) * error
        return difference - reach, difference + reach

    p_value = 2 * stdtr(freedom_of(variance, doubt), -np.abs(difference / error))
    figures = {"estimate": difference, "standard_error": error, "p_value": p_value}
    return {**figures, **_of_groups(means.estimates, means.rows)}, limits


def _risks(study: DeclaredSurvey, truths: Truths) -> Found | None:
    (noisy,) = study.measure([study.cells(truths.axis)])
    study.notes += truths.notes
    if study.misreads(truths.column, noisy.values[:, 2], noisy.noise.deviation):
        return None
    shares = Shares(noisy.values[:, :2], noisy.noise.deviation, study.sampling)
    risks, rows = shares.estimates[:, 1], shares.rows[:, 0]
    study.note_unclear(np.isnan(rows), "a risk")

    def limits(miss: float) -> Limits:
        with np.errstate(all="ignore"):
            ranges = np.array([risks, *(each[:, 1] for each in shares.limits(miss))])
            odds = ranges / (1 - ranges)
            lower = [_least_difference(ranges), _least_ratio(ranges), _least_ratio(odds)]
            swapped, odds = ranges[:, ::-1], odds[:, ::-1]
            upper = [-_least_difference(swapped), 1 / _least_ratio(swapped), 1 / _least_ratio(odds)]
        return np.array(lower), np.array(upper)

    odds, variances = risks / (1 - risks), shares.variances(risks[:, None])[:, 0]
    estimates = np.array([risks[1] - risks[0], risks[1] / risks[0], odds[1] / odds[0]])
    slopes = np.array([np.ones(2), 1 / risks, 1 / (risks * (1 - risks))])
    errors = np.sqrt(slopes**2 @ variances)
    # The test takes the counts as they came, since cutting them at zero would shrink the noise.
    pooled = float((shares.counts[:, 1].sum() / rows.sum()).clip(0, 1))
    score = np.diff(shares.counts[:, 1] / rows) / np.sqrt(shares.variances(pooled).sum())
    lower, upper = limits(0.05)
    if np.isinf(upper[1:]).any() or (lower[1:] == 0).any():
        study.notes.append(f"There is too little information to bound a ratio both ways. {REMEDY}")
    is_known = np.isfinite(errors)
    figures: Figures = {
        "estimate": np.where(is_known, estimates, np.nan),
        "standard_error": np.where(is_known, errors, np.nan),
        "p_value": 2 * ndtr(-np.abs(score)).item(),
    }
    return figures | _of_groups(risks, rows), limits


def _least_difference(ranges: Floats) -> float:
    """`ranges` has rows for the estimates and their two limits, and a column for each group."""
    (control, treated), (_, least), (most, _) = ranges
    return float(treated - control - np.hypot(treated - least, most - control))


def _least_ratio(ranges: Floats) -> np.float64:
    """The least r at which that limit of treated less r times control is not above zero."""
    (control, treated), (_, least), (most, _) = ranges
    if least == 0 or np.isinf(most):
        return np.float64(0 if not np.isnan(ranges).any() else np.nan)
    if np.isinf(treated):
        return np.float64(least / most)
    square, rest = most * (2 * control - most), least * (2 * treated - least)
    return np.float64(
        rest / (control * treated + np.sqrt((control * treated) ** 2 - square * rest))
    )


def _of_groups(figures: Floats, rows: Floats) -> Figures:
    return dict(zip(_COLUMNS[-4:], [*figures, *rows.round()], strict=True))
