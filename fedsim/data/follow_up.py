"""A survival target: how long a row was followed, and whether that ended in the event.

The two are kept as one number, the time, with a minus sign if the row was censored. The sign of
zero counts, so only `signed` and `unsigned` should make and read it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def signed(times: "ArrayLike", events: "ArrayLike") -> Floats:
    """The targets for these times, and events of 1 or 0. NaN where either is impossible."""
    times, events = np.asarray(times, np.float64), np.asarray(events, np.float64)
    known = np.isfinite(times) & (times >= 0) & np.isin(events, (0, 1))
    return np.where(known, np.copysign(times, events - 0.5), np.nan)


def unsigned(targets: NDArray[Any]) -> tuple[Floats, NDArray[np.bool_]]:
    """Each row's time, and whether it had the event."""
    return np.abs(targets, dtype=np.float64), ~np.signbit(targets)


def hazard_at(knots: Floats, hazards: Floats, times: "ArrayLike") -> Floats:
    """Each row's cumulative hazard at its time, or at the horizon if that comes first.

    `knots` and `hazards` are [rows, points], and the hazard is constant between the knots.
    """
    lengths = np.diff(knots, prepend=0)
    passed = (np.asarray(times, np.float64)[..., None] - (knots - lengths)) / lengths
    total: Floats = (passed.clip(0, 1) * np.diff(hazards, prepend=0)).sum(axis=-1)
    return total


def expected_and_seen(curves: Floats, targets: NDArray[Any]) -> tuple[Floats, Floats]:
    """Each row's events by its curve while it was followed, and in fact, up to the horizon."""
    times, events = unsigned(targets)
    seen = events & (times <= curves[:, 0, -1])
    return hazard_at(curves[:, 0], curves[:, 1], times), seen.astype(np.float64)


def survival_at(curves: Floats, times: Sequence[float]) -> Floats:
    """[rows, times]: each row's chance of being without the event."""
    return np.exp(-np.column_stack([hazard_at(curves[:, 0], curves[:, 1], at) for at in times]))


def risks_of(curves: Floats) -> Floats:
    """Each row's chance of the event by the horizon."""
    return -np.expm1(-curves[:, 1, -1])
