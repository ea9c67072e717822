"""Survival curves and the log-rank test, from a noisy life table.

A curve adds up the noise of every interval before it. So the table is measured three times over,
by interval, by runs of them and as a whole, and least squares joins the three (Hay et al. 2010).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, Unpack

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression
from scipy.special import chdtrc

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_size, checked_whole
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.schema import SchemaLike
from fedsim.dp.statistics.groups import By
from fedsim.dp.statistics.source import Data, listed
from fedsim.dp.statistics.summaries.estimates import (
    CERTAIN,
    Limits,
    if_clear,
    score_limits,
    z_for,
)
from fedsim.dp.statistics.summaries.layout import CURVES, survival_summary
from fedsim.dp.statistics.summaries.study import DeclaredSurvey
from fedsim.dp.statistics.summaries.sums import LifeTable
from fedsim.dp.statistics.survey import Options
from fedsim.errors import InputError

USUAL_TIMES, MOST_TIMES = 20, 200
_SHARES = (0.5, 0.3, 0.2)


def kaplan_meier(
    data: Data,
    *,
    time: str,
    event: str,
    horizon: float,
    epsilon: float,
    by: By = None,
    times: int | Sequence[float] = USUAL_TIMES,
    schema: SchemaLike = None,
    **options: Unpack[Options],
) -> Release[pd.DataFrame]:
    """Each group's survival curve with its band and numbers at risk, and the log-rank test.

    The curve is given at public times. A row that is censored between two of them is at risk for
    the part that it stayed. Rows with a missing cell or a negative time are left out.

    Args:
        data: A table, `People`, or sites.
        time: The column of times to the event, or to censoring.
        event: The column that says which: 1, true, yes or the second of two declared categories
            for an event.
        horizon: A public end of follow-up, in the time's units. Later times are censored at it.
        epsilon: The cost of all the curves and their test.
        by: The groups: columns with declared categories, or a list of keys for each column.
        times: How many even steps lead to the horizon, or a list of the times themselves.
        schema: Public categories and missing codes.
        **options: `delta`, `budget`, `where`, `neighbours` and `stream`, as for every statistic.

    Returns:
        A table with a row for each group and `time`, from 0. It has `survival` within `lower` and
        `upper` (95%, at each time), the rows still `at_risk`, the `events` so far, and the log-rank
        test's `p_value`. A curve is NaN from where too few are at risk, and a note says so.

    Example:
        >>> import pandas as pd
        >>> from fedsim import dp
        >>> trial = pd.DataFrame({"days": [100, 200, 400, 400] * 3000, "died": 1})
        >>> terms = {"horizon": 360, "times": 2, "epsilon": 1, "delta": 1e-6}
        >>> curve = dp.kaplan_meier(trial, time="days", event="died", **terms).value
        >>> curve.time.tolist(), round(float(curve.survival[2]), 1)
        ([0.0, 180.0, 360.0], 0.5)
    """
    study = DeclaredSurvey(data, epsilon=epsilon, by=by, schema=schema, options=options)
    ends = _times(times, checked_size("horizon", horizon, within=1e15))
    study.choose([time, event], numeric=False)
    study.refuse_groups_as_outcomes()
    time, event = study.columns
    follow_up = study.declared.number(time).model_copy(update={"bounds": None})
    truths = study.declared.truths(event)
    study.begin("survival curves", cells=5 * len(ends) + 15, least_share=min(_SHARES))

    fine = LifeTable(
        groups=study.groups.axes, where=study.where, time=follow_up, event=truths, times=ends
    )
    runs = (1, math.ceil(len(ends) ** 0.5), len(ends))
    queries = [fine.model_copy(update={"merged": merged}) for merged in runs]
    shares = [share * study.filter.left for share in _SHARES]
    answers = study.ask(list(zip(queries, shares, strict=True)))
    cells, covariance = _joined(queries, answers)
    study.notes += truths.notes
    if is_misread := study.misreads(event, cells[:, -1], math.sqrt(covariance[-1, -1])):
        cells = np.full_like(cells, np.nan)
    if (lost := cells[:, -2].sum()) > CERTAIN * math.sqrt(covariance[-2, -2] * len(cells)) + 0.5:
        study.notes.append(f"About {lost:,.0f} rows with no time or no event are left out.")
    curves = _LifeTable.of(cells, covariance, sampling=study.sampling)
    study.note_unclear(np.isnan(curves.raw[:, -1]) & (not is_misread), "a curve up to the horizon")

    keys = study.group_columns(besides=["time", *CURVES])
    table = keys.merge(pd.DataFrame({"time": [0.0, *ends]}), how="cross")
    table["survival"] = _falling(curves.raw).ravel()
    table["lower"], table["upper"] = curves.limits(0.05)
    table["at_risk"], table["events"] = (each.ravel() for each in _counts(cells))
    table["p_value"] = curves.log_rank()
    table = table[["time", *keys, *CURVES]]
    return study.tabulate(table, curves.limits, estimate="survival", layout=survival_summary)


def _times(times: int | Sequence[float], horizon: float) -> tuple[float, ...]:
    if np.isscalar(times):
        count = checked_whole("times", times, at_most=MOST_TIMES)
        return (*(float(f"{horizon * step / count:.12g}") for step in range(1, count)), horizon)
    ends = [checked_size("Each of times", each, within=1e15) for each in listed(times) if each != 0]
    ends += [] if ends[-1:] == [horizon] else [horizon]
    if len(ends) > MOST_TIMES or not all(early < late for early, late in pairwise(ends)):
        raise InputError(
            f"times must list up to {MOST_TIMES} times, rising to the horizon at most."
        )
    return tuple(ends)


def _joined(queries: Sequence[LifeTable], answers: Sequence[Noisy]) -> tuple[Floats, Floats]:
    """Each group's unmerged cells by weighted least squares, and the covariance of their noise."""
    precision, totals = np.zeros(()), np.zeros(())
    for query, noisy in zip(queries, answers, strict=True):
        cells, weight = query.cells, noisy.noise.deviation**-2
        precision = precision + weight * (cells[:, None] == cells)
        totals = totals + weight * noisy.values[:, cells]
    covariance = np.asarray(np.linalg.inv(precision), np.float64)
    return totals @ covariance, covariance


def _maps(cells: int) -> tuple[Floats, Floats, Floats]:
    """From the cells to each interval's events, its rows at risk, and the rows at each time."""
    count = cells // 3 - 1
    events, stayed, left = np.eye(cells)[:-3].reshape(3, count, cells)
    ends = np.vstack([events + stayed + left, np.eye(cells)[-3]])
    remaining = ends[::-1].cumsum(axis=0)[::-1]
    return events, remaining[:-1] - left, remaining


def _counts(cells: Floats) -> tuple[Floats, Floats]:
    """The rows at risk at each time and the events so far, as counts that move one way."""
    events, _, remaining = _maps(cells.shape[1])
    so_far = _never_rising(-(cells @ events.T).cumsum(axis=1))
    at_risk = _never_rising(cells @ remaining.T)
    return at_risk.round().clip(0) + 0.0, np.pad(-so_far, ((0, 0), (1, 0))).round().clip(0) + 0.0


@dataclass(frozen=True)
class _LifeTable:
    """Arrays are by group and interval. `at_risk` is NaN from where it is too small to divide by.

    Counts that noise took below zero stay in, since cutting them would bias the curve.
    """

    events: Floats
    at_risk: Floats
    covariance: Floats  # of the noise in a group's events, and then in its rows at risk
    sampling: float

    @classmethod
    def of(cls, cells: Floats, covariance: Floats, *, sampling: float) -> Self:
        maps = np.vstack(_maps(cells.shape[1])[:2])
        covariance = maps @ covariance @ maps.T
        events, at_risk = np.split(cells @ maps.T, 2, axis=1)
        at_risk = if_clear(at_risk, np.sqrt(covariance.diagonal()[events.shape[1] :]))
        return cls(events, at_risk + 0 * at_risk.cumsum(axis=1), covariance, sampling)

    @property
    def raw(self) -> Floats:
        return np.cumprod((1 - self.events / self.at_risk).clip(0), axis=1)

    def limits(self, miss: float) -> Limits:
        """Wilson's for as many rows as give Greenwood's variance, with the noise added to that."""
        curve, count = _falling(self.raw).clip(1e-9), self.events.shape[1]
        hazards = (1 - curve[:, 1:] / curve[:, :-1]).clip(1e-9, 1 - 1e-9)
        curve = np.cumprod(1 - hazards, axis=1)
        greenwood = np.cumsum(hazards / (1 - hazards) / self.at_risk, axis=1)
        sampling = self.sampling * greenwood * curve / (1 - curve)
        # How a curve at each time moves with each interval's events and rows at risk.
        slopes = np.nan_to_num(1 / ((1 - hazards) * self.at_risk))[:, None]
        slopes = np.tri(count) * np.nan_to_num(curve)[..., None] * slopes
        slopes = np.concatenate([-slopes, slopes * np.nan_to_num(hazards)[:, None]], axis=2)
        noise = (slopes @ self.covariance * slopes).sum(axis=2)
        limits = score_limits(self.raw.clip(0, 1), -sampling, sampling, noise, z=z_for(miss))
        lower, upper, middle = (_falling(each).ravel() for each in (*limits, self.raw))
        return np.minimum(lower, middle), np.maximum(upper, middle)

    def log_rank(self) -> float:
        """The p-value, over the groups that have a curve and the intervals in which each does."""
        has_curve = ~np.isnan(self.at_risk[:, 0])
        if has_curve.sum() < 2:
            return math.nan
        at_risk = np.nan_to_num(self.at_risk[has_curve])
        events, is_in = self.events[has_curve] * (at_risk > 0), at_risk > 0
        rows = np.maximum(at_risk.sum(axis=0), 1)
        shares, hazards = at_risk / rows, events.sum(axis=0) / rows
        excess = (events - at_risk * hazards).sum(axis=1)
        # By the group whose excess moves, the group that moves it, and the interval.
        slopes = (np.eye(len(shares))[..., None] - shares[:, None]) * is_in
        spread = rows**2 * hazards * (1 - hazards) / np.maximum(rows - 1, 1)
        values, axes = np.linalg.eigh(np.einsum("ghk,hk,k->gh", slopes, shares, spread))
        variance = self.sampling * (axes * values.clip(0)) @ axes.T
        slopes = np.concatenate([slopes, -slopes * hazards], axis=2)
        variance += np.einsum("ghk,fhk->gf", slopes @ self.covariance, slopes)
        statistic = excess[1:] @ np.linalg.pinv(variance[1:, 1:]) @ excess[1:]
        return float(chdtrc(len(excess) - 1, statistic))


def _never_rising(rows: Floats) -> Floats:
    """The nearest such rows. Any NaN is at a row's end, and stays."""
    found = rows.copy()
    for row in found:
        known = ~np.isnan(row)
        row[known] = isotonic_regression(row[known], increasing=False).x if known.any() else ()
    return found


def _falling(curves: Floats) -> Floats:
    """Proper survival curves, with their start at time 0."""
    return np.hstack([1 + 0 * curves[:, :1], _never_rising(curves).clip(0, 1)])
