"""Exact scores of survival curves, which are `Baseline.curves`, against `follow_up`'s targets."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import hazard_at, unsigned
from fedsim.dp.floats import Floats

Array = NDArray[Any]


class Pairs(NamedTuple):
    """For each row: the rows that it can be compared with, and those that are ordered right."""

    compared: Floats
    right: Floats


def log_risks(curves: Array) -> Floats:
    """What ranks the rows: the log of their cumulative hazards, at the horizon that all reach."""
    if not len(curves) or not np.ptp(curves[:, 0, -1]):
        return np.log(curves[:, 1, -1])
    return np.log(hazard_at(curves[:, 0], curves[:, 1], curves[:, 0, -1].min()))


def constant_curves(knots: Floats, targets: Array, *, rows: int) -> Floats:
    """For so many `rows`, the one curve that fits these targets best, given half an event more."""
    times, events = unsigned(targets)
    lengths = np.diff(knots, prepend=0)
    exposure = (times[:, None] - (knots - lengths)).clip(0, lengths).sum(axis=0)
    seen = np.bincount(knots.searchsorted(times[events]), minlength=len(knots) + 1)[:-1]
    rates = (seen + 0.5 / len(knots)) / (exposure + lengths / 2)
    return np.tile([knots, np.cumsum(rates * lengths)], (rows, 1, 1))


def pairs(
    risks: Floats, targets: Array, parts: Array | None = None, *, later: bool = False
) -> Pairs:
    """Harrell's pairs within each part, counted for the row with the event, or for the `later` one.

    An event is compared with the rows that outlasted it, and those censored at its very time. A tie
    in risk counts half.
    """
    times, events = unsigned(targets)
    parts = np.zeros(len(times), np.int64) if parts is None else parts
    ends, heights = _ranks(parts, 2 * _ranks(0, times) + ~events), _ranks(parts, risks)
    everyone = np.ones(len(times), bool)
    asking, counted = (everyone, events) if later else (events, everyone)
    if later:
        ends, heights, parts = (each.max(initial=0) - each for each in (ends, heights, parts))
    found = Pairs(np.zeros(len(times)), np.zeros(len(times)))
    found.compared[asking] = np.sort(parts[counted]).searchsorted(parts[asking], "right")
    found.compared[asking] -= np.sort(ends[counted]).searchsorted(ends[asking], "right")
    # Two ends first differ in one bit. A later part's rows are all higher, and so never count.
    for bit in range(int(ends.max(initial=0)).bit_length()):
        blocks = ends >> bit
        keys = np.sort((blocks * len(ends) + heights)[counted & (blocks % 2 == 1)])
        rows = asking & (blocks % 2 == 0)
        starts = (blocks[rows] + 1) * len(ends)
        lower = [keys.searchsorted(starts + heights[rows], side) for side in ("left", "right")]
        found.right[rows] += (lower[0] + lower[1]) / 2 - keys.searchsorted(starts)
    return found


def _ranks(parts: Array | int, values: Array) -> NDArray[np.int64]:
    """Dense ranks, by part and then by value."""
    keys = parts * len(values) + np.unique(values, return_inverse=True)[1]
    return np.unique(keys, return_inverse=True)[1].astype(np.int64)
