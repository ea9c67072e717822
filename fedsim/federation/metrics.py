"""Exact scores of held-out predictions. They are for the analyst: no guarantee covers them.

`predictions` are probabilities, [rows, classes] with the positive class last, or values, [rows].
`targets` are class indices or values.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]

CALIBRATION_BINS = 10
LOWER_IS_BETTER = frozenset({"loss", "rmse", "calibration_error"})
_LEAST_PROBABILITY = 1e-15
# Below this share, always naming the other class is right so often that accuracy says little.
_RARE_SHARE = 0.2


def is_rare(found: Mapping[str, float]) -> bool:
    """Whether either of two classes is rare, by these scores of theirs."""
    share = found.get("mean_observed", 0.5)
    return min(share, 1 - share) < _RARE_SHARE


def scores(predictions: Array, targets: Array) -> dict[str, float]:
    """Accuracy, AUC and log loss; or R², RMSE and squared loss. An undefined score is left out.

    With many classes, AUC is the mean over the classes present of each against the rest.
    """
    if not len(targets) or not np.isfinite(predictions).all():
        return {}
    with np.errstate(all="ignore"):
        loss = float(losses(predictions, targets).mean())
        if predictions.ndim == 1:
            spread = np.var(targets, dtype=np.float64) if np.ptp(targets) else np.nan
            found = {"r2": float(1 - loss / spread), "rmse": math.sqrt(loss)}
        else:
            areas = [_area(*pair) for pair in one_against_rest(predictions, targets)]
            found = {
                "accuracy": float(np.mean(predictions.argmax(axis=1) == targets)),
                "auc": sum(areas) / len(areas) if areas else math.nan,
            }
    return {name: score for name, score in {**found, "loss": loss}.items() if math.isfinite(score)}


def scores_by(predictions: Array, targets: Array, parts: Array, *, count: int) -> dict[str, Floats]:
    """`scores`, `rows` and a classifier's `calibration_error` within each site or group.

    `parts` numbers each row's part from 0 to `count` - 1. An undefined score is NaN.
    """
    parts = parts.astype(np.int64)
    rows = np.bincount(parts, minlength=count).astype(np.float64)

    def mean(values: Array) -> Floats:
        return np.bincount(parts, weights=values, minlength=count) / rows

    with np.errstate(all="ignore"):
        loss = mean(losses(predictions, targets))
        if predictions.ndim == 1:
            # Shifting by one of a part's own targets makes a constant part's spread exactly zero.
            anchors = np.zeros(count)
            anchors[parts] = targets
            shifted = targets - anchors[parts]
            spread = mean((shifted - mean(shifted)[parts]) ** 2)
            r2 = np.where(spread > 0, 1 - loss / spread, np.nan)
            return {"rows": rows, "r2": r2, "rmse": np.sqrt(loss), "loss": loss}
        total, defined = np.zeros(count), np.zeros(count)
        for pair in one_against_rest(predictions, targets):
            areas = _areas_by(*pair, parts, rows)
            total += np.nan_to_num(areas)
            defined += ~np.isnan(areas)
        claimed, happened = forecasts(predictions, targets)
        cells = parts * CALIBRATION_BINS + calibration_bin(claimed)
        gaps = np.bincount(cells, weights=happened - claimed, minlength=count * CALIBRATION_BINS)
        return {
            "rows": rows,
            "accuracy": mean(predictions.argmax(axis=1) == targets),
            "auc": total / defined,
            "loss": loss,
            "calibration_error": np.abs(gaps).reshape(count, CALIBRATION_BINS).sum(axis=1) / rows,
        }


def losses(predictions: Array, targets: Array) -> Floats:
    """Each row's squared error, or log loss."""
    if predictions.ndim == 1:
        return np.square(predictions.astype(np.float64) - targets)
    given = predictions[np.arange(len(targets)), targets.astype(np.intp)].astype(np.float64)
    return -np.log(np.maximum(given, _LEAST_PROBABILITY))


def one_against_rest(predictions: Array, targets: Array) -> list[tuple[Array, Array]]:
    """For each class that has an AUC: its probabilities, and which rows belong to it."""
    classes = predictions.shape[1]
    sizes = np.bincount(targets.astype(np.intp), minlength=classes)
    return [
        (predictions[:, label], targets == label)
        for label in ([1] if classes == 2 else range(classes))
        if 0 < sizes[label] < len(targets)
    ]


def forecasts(predictions: Array, targets: Array) -> tuple[Floats, Floats]:
    """What calibration judges: a claimed probability for each row, and whether it came true.

    The claim is of the positive class, or with many classes of the likeliest (Guo et al. 2017).
    """
    binary = predictions.shape[1] == 2
    claimed = predictions[:, 1] if binary else predictions.max(axis=1)
    happened = targets == (1 if binary else predictions.argmax(axis=1))
    return claimed.astype(np.float64), happened.astype(np.float64)


def calibration_bin(claimed: Floats) -> NDArray[np.int64]:
    return np.clip(np.nan_to_num(claimed) * CALIBRATION_BINS, 0, CALIBRATION_BINS - 1).astype(int)


def share_below(values: Array, others: Array) -> Floats:
    """For each value, the share of `others` below it, ties counting half."""
    ordered = np.sort(others)
    twice = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return twice / (2.0 * len(others))


def _area(probabilities: Array, positive: Array) -> float:
    # Searching for sorted values is several times quicker.
    return float(share_below(np.sort(probabilities[positive]), probabilities[~positive]).mean())


def _areas_by(probabilities: Array, positive: Array, parts: Array, rows: Floats) -> Floats:
    """Each part's AUC, from one sort of keys that order rows by part and then by probability."""
    keys = parts * len(parts) + np.unique(probabilities, return_inverse=True)[1]
    positives = np.bincount(parts[positive], minlength=len(rows))
    negatives = rows - positives
    found = np.sort(keys[positive])
    below = share_below(found, keys[~positive]) * negatives.sum()
    pairs_won = np.bincount(found // len(parts), weights=below, minlength=len(rows))
    in_earlier_parts = np.cumsum(negatives) - negatives
    areas = (pairs_won - positives * in_earlier_parts) / (positives * negatives)
    return np.where(positives * negatives > 0, np.clip(areas, 0, 1), np.nan)
