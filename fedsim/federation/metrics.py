"""Exact scores of held-out predictions. They are for the analyst: no guarantee covers them.

`predictions` are probabilities, [rows, classes] with the positive class last; values, [rows]; or
survival curves, [rows, 2, knots]. `targets` are class indices, values or signed times.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import expected_and_seen
from fedsim.data.row_losses import LEAST_PROBABILITY, row_losses
from fedsim.dp.floats import Floats
from fedsim.federation import survival_metrics

Array = NDArray[Any]

CALIBRATION_BINS = 10
# Below this share, always naming the other class is right so often that accuracy says little.
_RARE_SHARE = 0.2


def is_rare(found: Mapping[str, float]) -> bool:
    """Whether either of two classes is rare, by these scores of theirs."""
    share = found.get("mean_observed", 0.5)
    return min(share, 1 - share) < _RARE_SHARE


def scores(predictions: Array, targets: Array) -> dict[str, float]:
    """Accuracy and AUC, R² and RMSE, or the C-index; and the loss. An undefined score is left out.

    With many classes, AUC is the mean over the classes present of each against the rest.
    """
    if not len(targets) or not np.isfinite(predictions).all():
        return {}
    with np.errstate(all="ignore"):
        loss = float(row_losses(predictions, targets).mean())
        if predictions.ndim == 1:
            spread = np.var(targets, dtype=np.float64) if np.ptp(targets) else np.nan
            found = {"r2": float(1 - loss / spread), "rmse": math.sqrt(loss)}
        elif predictions.ndim == 3:
            pairs = survival_metrics.pairs(survival_metrics.log_risks(predictions), targets)
            found = {"c_index": float(pairs.right.sum() / pairs.compared.sum())}
        else:
            areas = [_area(*pair) for pair in one_against_rest(predictions, targets)]
            found = {
                "accuracy": float(np.mean(predictions.argmax(axis=1) == targets)),
                "auc": sum(areas) / len(areas) if areas else math.nan,
            }
    return {name: score for name, score in {**found, "loss": loss}.items() if math.isfinite(score)}


def final_scores(predictions: Array, targets: Array) -> dict[str, float]:
    """`scores`, with those of calibration and average precision, which a round is spared.

    With many classes, average precision is the mean over the classes, the slope judges the
    likeliest class, and there is no one mean to predict.
    """
    found = scores(predictions, targets)
    if "loss" not in found:
        return found
    with np.errstate(all="ignore"):
        claimed, happened = forecasts(predictions, targets)
        if predictions.ndim == 2:
            precisions = [
                precisions_at(probabilities, positive)[0].mean()
                for probabilities, positive in one_against_rest(predictions, targets)
            ]
            found["average_precision"] = sum(precisions) / len(precisions) if precisions else np.nan
            found["brier"] = squared_errors(predictions, targets).mean()
        if has_one_mean(predictions):
            found |= {"mean_predicted": claimed.mean(), "mean_observed": happened.mean()}
        if fitted := calibration_slope(predictions, targets):
            found["calibration_slope"] = fitted[0]
    return {name: float(score) for name, score in found.items() if math.isfinite(score)}


def has_one_mean(predictions: Array) -> bool:
    """Whether there is one mean to predict, which many classes lack."""
    return predictions.ndim != 2 or predictions.shape[1] == 2


def group_scores(
    predictions: Array, targets: Array, groups: Array, *, threshold: float
) -> dict[str, dict[str, float]]:
    """Each group's `rows`, its `final_scores`, and how a classifier errs on it."""
    found = {}
    for name in np.unique(groups).tolist():
        own = predictions[groups == name], targets[groups == name]
        table = scores_by(*own, np.zeros(len(own[1])), count=1, threshold=threshold)
        defined = {score: float(each[0]) for score, each in table.items() if np.isfinite(each[0])}
        found[name] = defined | final_scores(*own)
    return found


def scores_by(
    predictions: Array, targets: Array, parts: Array, *, count: int, threshold: float = 0.5
) -> dict[str, Floats]:
    """`scores`, `rows` and calibration within each site or group. An undefined score is NaN.

    `parts` numbers each row's part from 0 to `count` - 1. Two classes also have their sensitivity
    and false-positive rate at the `threshold`.
    """
    parts = parts.astype(np.int64)
    rows = np.bincount(parts, minlength=count).astype(np.float64)

    def mean(values: Array) -> Floats:
        return np.bincount(parts, weights=values, minlength=count) / rows

    with np.errstate(all="ignore"):
        loss = mean(row_losses(predictions, targets))
        claimed, happened = forecasts(predictions, targets)
        means = {"mean_predicted": mean(claimed), "mean_observed": mean(happened)}
        if predictions.ndim == 3:
            pairs = survival_metrics.pairs(survival_metrics.log_risks(predictions), targets, parts)
            c_index = mean(pairs.right) / mean(pairs.compared)
            return {"rows": rows, "c_index": c_index, "loss": loss, **means}
        if predictions.ndim == 1:
            # Shifting by one of a part's own targets makes a constant part's spread exactly zero.
            anchors = np.zeros(count)
            anchors[parts] = targets
            shifted = targets - anchors[parts]
            spread = mean((shifted - mean(shifted)[parts]) ** 2)
            r2 = np.where(spread > 0, 1 - loss / spread, np.nan)
            return {"rows": rows, "r2": r2, "rmse": np.sqrt(loss), "loss": loss, **means}
        total, defined = np.zeros(count), np.zeros(count)
        for pair in one_against_rest(predictions, targets):
            areas = _areas_by(*pair, parts, rows)
            total += np.nan_to_num(areas)
            defined += ~np.isnan(areas)
        flagged = claimed >= threshold
        rates = {
            "sensitivity": mean(flagged * happened) / mean(happened),
            "false_positive_rate": mean(flagged * (1 - happened)) / mean(1 - happened),
        }
        cells = parts * CALIBRATION_BINS + calibration_bin(claimed)
        gaps = np.bincount(cells, weights=happened - claimed, minlength=count * CALIBRATION_BINS)
        return {
            "rows": rows,
            "accuracy": mean(predictions.argmax(axis=1) == targets),
            "auc": total / defined,
            "loss": loss,
            "brier": mean(squared_errors(predictions, targets)),
            "calibration_error": np.abs(gaps).reshape(count, CALIBRATION_BINS).sum(axis=1) / rows,
            **(rates | means if has_one_mean(predictions) else {}),
        }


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
    """What calibration judges: a claim for each row, and what came true.

    It is a value; the events expected while the row was followed (Crowson et al. 2016); or the
    probability of the positive class, or with many classes of the likeliest (Guo et al. 2017).
    """
    if predictions.ndim == 1:
        return predictions, targets
    if predictions.ndim == 3:
        return expected_and_seen(predictions, targets)
    binary = predictions.shape[1] == 2
    claimed = predictions[:, 1] if binary else predictions.max(axis=1)
    happened = targets == (1 if binary else predictions.argmax(axis=1))
    return claimed.astype(np.float64), happened.astype(np.float64)


def squared_errors(predictions: Array, targets: Array) -> Floats:
    """Each row's Brier score: of the positive class, or with many classes summed over them."""
    given = predictions[np.arange(len(targets)), targets.astype(np.intp)]
    summed: Floats = np.einsum("ij,ij->i", predictions, predictions) - 2 * given + 1
    return np.asarray(summed.clip(0) / (2 if predictions.shape[1] == 2 else 1))


def precisions_at(probabilities: Array, positive: Array) -> tuple[Floats, Array, Array]:
    """At each positive row's probability, rising: the precision, rows flagged and threshold."""
    thresholds = np.sort(probabilities[positive])
    flagged = len(probabilities) - np.sort(probabilities).searchsorted(thresholds)
    return (len(thresholds) - thresholds.searchsorted(thresholds)) / flagged, flagged, thresholds


def calibration_slope(predictions: Array, targets: Array) -> tuple[float, Floats] | None:
    """The slope of the outcome on the prediction (Cox 1958), and each row's influence on it.

    It is logistic, on the predicted log odds; linear for a regression; or for survival Poisson, on
    the log hazard ratio. A constant has none, nor do predictions that separate the outcomes.
    """
    from scipy.special import expit, logit  # slow to import

    (claimed, happened), kind = forecasts(predictions, targets), predictions.ndim
    if kind == 3:
        expected, claimed = claimed, survival_metrics.log_risks(predictions)
        exposure = expected / np.exp(claimed)
        exposure *= happened.sum() / max(exposure.sum(), 1e-300)
    if kind == 2:
        claimed = logit(claimed.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
    if kind > 1:
        hits, misses = claimed[happened == 1], claimed[happened == 0]
        misses = claimed if kind == 3 else misses  # an event's row was at risk until then
        if not (hits.size and misses.size and np.ptp(misses)):
            return None
        if hits.min() >= misses.max() or hits.max() <= misses.min():
            return None
    spread = float(claimed.std())
    if not spread > 1e-9 * np.abs(claimed).max():
        return None
    design = np.stack([np.ones(len(claimed)), (claimed - claimed.mean()) / spread])
    line = np.zeros(2)
    for _ in range(50):  # Newton's method; its last Hessian gives the influences
        fitted, weights = line @ design, np.ones(1)
        if kind == 2:
            weights = (fitted := expit(fitted)) * (1 - fitted)
        elif kind == 3:
            weights = fitted = exposure * np.exp(fitted.clip(-50, 50))
        hessian = (design * weights) @ design.T / len(claimed)
        influences = np.linalg.pinv(hessian) @ (design * (happened - fitted))
        step = influences.mean(axis=1)
        if np.abs(step).max() <= 1e-9 * max(1.0, *np.abs(line)):
            return float(line[1]) / spread, influences[1] / spread
        line += step / (max(1, np.abs(step).max()) if kind == 3 else 1)
    return None


def calibration_bin(claimed: Floats) -> NDArray[np.int64]:
    return np.clip(np.nan_to_num(claimed) * CALIBRATION_BINS, 0, CALIBRATION_BINS - 1).astype(int)


def share_below(values: Array, others: Array) -> Floats:
    """For each value, the share of `others` below it, ties counting half."""
    return _count_below(values, others) / len(others)


def _count_below(values: Array, others: Array) -> Floats:
    ordered = np.sort(others)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2.0


def _area(probabilities: Array, positive: Array) -> float:
    # Searching for sorted values is several times quicker.
    return float(share_below(np.sort(probabilities[positive]), probabilities[~positive]).mean())


def _areas_by(probabilities: Array, positive: Array, parts: Array, rows: Floats) -> Floats:
    """Each part's AUC, from one sort of keys that order rows by part and then by probability."""
    keys = parts * len(parts) + np.unique(probabilities, return_inverse=True)[1]
    positives = np.bincount(parts[positive], minlength=len(rows))
    negatives = rows - positives
    found = np.sort(keys[positive])
    below = _count_below(found, keys[~positive])
    pairs_won = np.bincount(found // len(parts), weights=below, minlength=len(rows))
    in_earlier_parts = np.cumsum(negatives) - negatives
    areas = (pairs_won - positives * in_earlier_parts) / (positives * negatives)
    return np.where(positives * negatives > 0, areas, np.nan)
