"""Where to call a row positive: by cost, or by the share of rows that can be reviewed."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from fedsim.dp.floats import Floats
from fedsim.errors import InputError
from fedsim.federation.metrics import Array
from fedsim.plan.scenario import Report
from fedsim.reprs import abridged
from fedsim.settings import parse

if TYPE_CHECKING:
    import pandas as pd

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


def choose_threshold(
    probabilities: ArrayLike = (),
    *,
    miss_cost: float | None = None,
    review_share: float | None = None,
) -> float:
    """Finds the probability at or above which to call a row positive.

    Args:
        probabilities: For `review_share`: each row's probability of the positive class, or the two
            columns of `predict_proba`. A threshold that is read from rows is not private.
        miss_cost: How many false alarms cost as much as one missed positive. With calibrated
            probabilities the expected cost is least at 1 / (1 + miss_cost) (Elkan 2001).
        review_share: The most of the rows that may be flagged. Rows that tie for the last place
            are all left out.

    Returns:
        The threshold.

    Example:
        >>> import fedsim
        >>> fedsim.choose_threshold(miss_cost=9)
        0.1
        >>> fedsim.choose_threshold([0.1, 0.7, 0.2, 0.4], review_share=0.5)
        0.4
    """
    if not (rule := rule_of(classes=2, miss_cost=miss_cost, review_share=review_share)):
        raise InputError("Give miss_cost or review_share.")
    return threshold_of(rule, probabilities)


def rule_of(*, classes: int, **given: float | None) -> Report | None:
    """The one of `threshold`, `miss_cost` and `review_share` that was given, checked; or None."""
    if not (chosen := {name: value for name, value in given.items() if value is not None}):
        return None
    if len(chosen) > 1:
        raise InputError(f"Give only one of {' and '.join(chosen)}.")
    if classes != 2:
        raise InputError(f"Only a model of two classes has a threshold. Leave out {min(chosen)}.")
    return parse(Report, chosen, source="The threshold")


def threshold_of(rule: Report, probabilities: ArrayLike) -> float:
    """It reads the `probabilities` only for a share to review."""
    if rule.review_share is None:
        return rule.public_threshold
    values = np.asarray(probabilities, np.float64)
    values = values[:, 1] if values.shape[1:] == (2,) else values
    if values.ndim != 1 or not values.size or not ((values >= 0) & (values <= 1)).all():
        raise InputError("A share to review needs each row's probability of the positive class.")
    room = min(math.floor(rule.review_share * len(values) + 1e-9), len(values) - 1)
    first_left_out = np.partition(values, -room - 1)[-room - 1]
    flagged = values[values > first_left_out]
    return float(flagged.min() if flagged.size else np.nextafter(first_left_out, np.inf))


def share_above(counts: Floats) -> Floats:
    """The share of a class at or above each edge, made to fall from 1 to 0 despite any noise."""
    above = np.clip(np.append(np.cumsum(counts[::-1])[::-1], 0) / counts.sum(), 0, 1)
    return np.asarray((np.minimum.accumulate(above) + np.maximum.accumulate(above[::-1])[::-1]) / 2)


@dataclass(frozen=True)
class Gains:
    """What is flagged as the threshold rises, from counts of each class in bins of probability.

    Exact gains have a bin for each distinct probability. Others are interpolated within a bin.
    """

    edges: Floats
    counts: Floats  # [2, bins], negatives first
    exact: bool

    __repr__ = abridged

    @classmethod
    def of_rows(cls, probabilities: Array, positive: Array) -> Self | None:
        """None unless there are rows of both classes."""
        values, bins = np.unique(probabilities.astype(np.float64), return_inverse=True)
        counts = np.stack([np.bincount(bins, each) for each in (~positive, positive)], dtype=float)
        edges = np.append(values, np.nextafter(values[-1:], np.inf))
        return cls(edges, counts, exact=True) if counts.sum(axis=1).all() else None

    @classmethod
    def of_noised(cls, edges: ArrayLike, counts: ArrayLike, deviation: float) -> Self | None:
        """None unless both classes stand out of noise of this `deviation` on each count."""
        table = np.array(counts, np.float64)
        if len(table) != 2 or table.sum(axis=1).min() <= 2 * deviation * np.sqrt(table.shape[1]):
            return None
        return cls(np.array(edges, np.float64), table, exact=False)

    @property
    def base_rate(self) -> float:
        """The share of rows that are positive."""
        return float(self.counts[1].sum() / self.counts.sum())

    def at(self, thresholds: ArrayLike) -> tuple[Floats, Floats]:
        """The share of all rows that is flagged, and the share of the positives that is caught."""
        asked = np.asarray(thresholds, np.float64)
        false, caught = (
            above[self.edges.searchsorted(asked).clip(max=len(above) - 1)]
            if self.exact
            else np.interp(asked, self.edges, above)
            for above in map(share_above, self.counts)
        )
        return self.base_rate * caught + (1 - self.base_rate) * false, caught

    def thresholds(self, shares: ArrayLike) -> Floats:
        """Those that flag these shares of the rows, or as near as ties allow from below."""
        flagged, asked = self.at(self.edges)[0][::-1], np.asarray(shares, np.float64)
        if self.exact:
            return self.edges[::-1].take(flagged.searchsorted(asked + 1e-12, "right") - 1)
        return np.asarray(np.interp(asked, flagged, self.edges[::-1]))

    def costs(self, thresholds: ArrayLike, miss_cost: float) -> Floats:
        """The mean cost of a row, in false alarms."""
        flagged, caught = self.at(thresholds)
        return flagged - self.base_rate * caught + miss_cost * self.base_rate * (1 - caught)

    def table(self, shares: ArrayLike = SHARES) -> "pd.DataFrame":
        """The threshold and what it gives, for each share of the rows."""
        import pandas as pd

        asked = np.array(shares, np.float64, ndmin=1)
        if asked.ndim != 1 or not ((asked > 0) & (asked <= 1)).all():
            raise InputError("Each share must be above 0 and at most 1, such as 0.05.")
        flagged, caught = self.at(thresholds := self.thresholds(asked))
        lift = caught / np.where(flagged > 0, flagged, np.nan)
        columns = {"threshold": thresholds, "flagged": flagged, "caught": caught}
        columns |= {"precision": lift * self.base_rate, "lift": lift}
        return pd.DataFrame(columns, pd.Index(asked, name="review_share"))
