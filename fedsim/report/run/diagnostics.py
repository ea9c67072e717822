"""Curves, 95% intervals and a verdict on held-out predictions, laid out as in `metrics`."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.data.follow_up import unsigned
from fedsim.data.row_losses import row_losses
from fedsim.dp.floats import Floats
from fedsim.dp.intervals import Interval
from fedsim.federation import metrics, survival_metrics
from fedsim.federation.metrics import Array
from fedsim.federation.result import HeldOut, NoisedScore, Result
from fedsim.report.markup import MISSING, show

Z95 = 1.959964


@dataclass(frozen=True)
class Curves:
    """Rates as the threshold falls through every distinct probability, from above them all."""

    thresholds: Floats
    sensitivity: Floats
    false_positive_rate: Floats
    precision: Floats


def span(estimate: Interval) -> str:
    return f"{show(estimate.lower)} to {show(estimate.upper)}"


def with_interval(estimate: Interval | None) -> str:
    return f"{show(estimate.estimate)} ({span(estimate)})" if estimate else MISSING


def curves(probabilities: Array, positive: Array) -> Curves:
    """ROC and precision-recall, for rows of which some, but not all, are positive."""
    order = np.argsort(-probabilities)
    falling = probabilities[order]
    last_of_tie = np.append(np.flatnonzero(np.diff(falling)), len(falling) - 1)
    hits = np.cumsum(positive[order])[last_of_tie]
    flagged = last_of_tie + 1
    return Curves(
        thresholds=np.append(np.inf, falling[last_of_tie]),
        sensitivity=np.append(0, hits / hits[-1]),
        false_positive_rate=np.append(0, (flagged - hits) / (flagged[-1] - hits[-1])),
        precision=np.append(hits[0] / flagged[0], hits / flagged),
    )


def share(flags: Array, persons: Array | None = None) -> Interval | None:
    """The share of true flags with Wilson's interval, widened if one person has many rows."""
    if not len(flags):
        return None
    value, trials = float(flags.mean()), float(len(flags))
    if persons is not None:
        trials = float(len(np.unique(persons)))
        if (error := _standard_error(flags - value, persons)) > 0:
            trials = min(len(flags), value * (1 - value) / error**2)
    return Interval(value, *wilson(value, trials))


def wilson(value: float, trials: float) -> tuple[float, float]:
    pull = Z95**2 / trials
    centre = (value + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def estimates(
    predictions: Array, targets: Array, persons: Array | None = None
) -> dict[str, Interval]:
    """Each of `metrics.final_scores` with a 95% interval for the luck of which rows were held out.

    The intervals come from each row's influence on the score, which for AUC is the method of
    DeLong et al. (1988), in one pass and with no resampling. One person's rows move together.
    """
    found = metrics.final_scores(predictions, targets)
    if "loss" not in found:
        return {}
    losses, loss = row_losses(predictions, targets), found["loss"]
    result = {"loss": _mean(losses, persons)}
    if predictions.ndim < 3:  # where no loss is negative
        stretch = _stretch(losses / loss - 1, persons) if loss else 1.0
        result["loss"] = Interval(loss, loss / stretch, loss * stretch)
    if "c_index" in found:
        result["c_index"] = _c_index_estimate(found["c_index"], predictions, targets, persons)
    if "rmse" in found:
        result["rmse"] = Interval(*np.sqrt([loss, loss / stretch, loss * stretch]).tolist())
    if "r2" in found:
        spreads, unexplained = np.square(targets - targets.mean()), 1 - found["r2"]
        stretch = _stretch(losses / loss - spreads / spreads.mean(), persons) if loss else 1.0
        result["r2"] = Interval(found["r2"], 1 - unexplained * stretch, 1 - unexplained / stretch)
    if "accuracy" in found and (right := share(predictions.argmax(axis=1) == targets, persons)):
        result["accuracy"] = right
    if "auc" in found:
        result["auc"] = _auc_estimate(found["auc"], predictions, targets, persons)
    if "average_precision" in found:
        precision = found["average_precision"]
        result["average_precision"] = _precision_estimate(precision, predictions, targets, persons)
    result |= _calibration_estimates(found, predictions, targets, persons)
    return {name: result[name] for name in found}


def gain_over_constant(
    predictions: Array, targets: Array, persons: Array | None = None
) -> Interval | None:
    """How far the loss is below that of the best constant for these rows, if they vary."""
    if not len(targets) or not np.ptp(targets) or not np.isfinite(predictions).all():
        return None
    if predictions.ndim == 1:
        constant = np.square(targets - targets.mean())
    elif predictions.ndim == 3:
        flat = survival_metrics.constant_curves(predictions[0, 0], targets, rows=len(targets))
        constant = row_losses(flat, targets)
    else:
        labels = targets.astype(np.intp)
        constant = -np.log(np.bincount(labels)[labels] / len(labels))
    return _mean(constant - row_losses(predictions, targets), persons)


def _calibration_estimates(
    found: dict[str, float], predictions: Array, targets: Array, persons: Array | None
) -> dict[str, Interval]:
    result = {}
    if "brier" in found:
        errors, brier = metrics.squared_errors(predictions, targets), found["brier"]
        stretch = _stretch(errors / brier - 1, persons) if brier else 1.0
        result["brier"] = Interval(brier, brier / stretch, brier * stretch)
    claimed, happened = metrics.forecasts(predictions, targets)
    if predictions.ndim == 1:
        result["mean_predicted"] = _mean(predictions, persons)
        result["mean_observed"] = _mean(targets, persons)
    elif metrics.has_one_mean(predictions) and (observed := share(happened == 1, persons)):
        mean, most = _mean(claimed, persons), 1.0 if predictions.ndim == 2 else math.inf
        result["mean_predicted"] = Interval(
            mean.estimate, max(0.0, mean.lower), min(most, mean.upper)
        )
        result["mean_observed"] = observed
    if "calibration_slope" in found and (fit := metrics.calibration_slope(predictions, targets)):
        result["calibration_slope"] = _mean(fit[0] + fit[1] - fit[1].mean(), persons)
    return result


def _mean(values: Array, persons: Array | None) -> Interval:
    mean = float(values.mean())
    reach = Z95 * _standard_error(values - mean, persons)
    return Interval(mean, mean - reach, mean + reach)


def _precision_estimate(
    average: float, predictions: Array, targets: Array, persons: Array | None
) -> Interval:
    pairs = metrics.one_against_rest(predictions, targets)
    influence = np.zeros(len(targets))
    for probabilities, positive in pairs:
        precisions, flagged, thresholds = metrics.precisions_at(probabilities, positive)
        # A row moves the precision at each threshold that flags it, and a positive adds its own.
        reached = thresholds.searchsorted(probabilities, "right")
        hit, miss = (np.append(0, np.cumsum((y - precisions) / flagged)) for y in (1, 0))
        own = precisions[reached - 1] - precisions.mean()
        influence += np.where(positive, own + hit[reached], miss[reached]) / positive.mean()
    return _on_log_odds(average, _standard_error(influence / len(pairs), persons), _fewest(pairs))


def _auc_estimate(
    auc: float, predictions: Array, targets: Array, persons: Array | None
) -> Interval:
    pairs = metrics.one_against_rest(predictions, targets)
    influence = np.zeros(len(targets))
    for probabilities, positive in pairs:
        inside, outside = probabilities[positive], probabilities[~positive]
        wins, defeats = metrics.share_below(inside, outside), metrics.share_below(outside, inside)
        influence[positive] += (wins - wins.mean()) / positive.mean()
        influence[~positive] -= (defeats - defeats.mean()) / (1 - positive.mean())
    return _on_log_odds(auc, _standard_error(influence / len(pairs), persons), _fewest(pairs))


def _c_index_estimate(
    value: float, predictions: Array, targets: Array, persons: Array | None
) -> Interval:
    risks = survival_metrics.log_risks(predictions)
    sides = [survival_metrics.pairs(risks, targets, later=later) for later in (False, True)]
    influence = np.sum([each.right - value * each.compared for each in sides], axis=0)
    error = _standard_error(influence / sides[0].compared.mean(), persons)
    return _on_log_odds(value, error, int(unsigned(targets)[1].sum()))


def _fewest(pairs: list[tuple[Array, Array]]) -> int:
    return min(min(int(positive.sum()), int((~positive).sum())) for _, positive in pairs)


def _on_log_odds(value: float, error: float, fewest: int) -> Interval:
    """The interval of a score between 0 and 1, whose rarest kind of row has the `fewest`."""
    if error < 1e-12 or fewest < 5:
        # So few rows cannot show their own variance, which is at most that of `fewest` coins.
        return Interval(value, *wilson(value, fewest))
    odds, stretch = value / (1 - value), math.exp(Z95 * error / (value * (1 - value)))
    return Interval(value, odds / (odds + stretch), odds / (odds + 1 / stretch))


def _standard_error(influence: Array, persons: Array | None) -> float:
    rows = len(influence)
    if persons is not None:
        influence = np.bincount(np.unique(persons, return_inverse=True)[1], weights=influence)
    units = len(influence)
    return math.sqrt(float(influence @ influence) * units / max(1, units - 1)) / rows


def _stretch(influence_on_log: Array, persons: Array | None) -> float:
    """The factor either side of a positive score that makes its interval."""
    return math.exp(Z95 * _standard_error(influence_on_log, persons))


def reliability(claimed: Floats, happened: Floats) -> list[tuple[float, Interval]]:
    """Mean claim against the share that came true, in bins of about as many rows each.

    Bins of equal width would put nearly every row of a rare outcome in the first.
    """
    count = int(np.clip(len(claimed) // 15, 2, metrics.CALIBRATION_BINS))
    edges = np.quantile(claimed, np.arange(1, count) / count)
    bins = edges.searchsorted(claimed)
    return [
        (float(claimed[bins == at].mean()), observed)
        for at in range(count)
        if (observed := share(happened[bins == at]))
    ]


def no_better_than_a_constant(result: Result, held_out: HeldOut | None) -> str:
    """Empty if the held-out rows show the model to be better, or cannot be scored at all."""
    if result.task == "custom":  # the user's own metrics have no known level of chance
        return ""
    constant = "the same probabilities" if result.classes else "the mean"
    constant = "the same curve" if result.event else constant
    useless = (
        "The model is no better than a constant: held-out rows cannot tell it from giving every "
        f"row {constant}."
    )
    if held_out is None:
        return useless if result.noised_score and _at_chance(result.noised_score) else ""
    scored = (held_out.predictions, held_out.targets, held_out.persons)
    gain = gain_over_constant(*scored)
    if gain is None or gain.lower > 0:
        return ""
    auc = estimates(*scored).get("c_index" if result.event else "auc")
    if auc is None or auc.lower <= 0.5:
        return useless
    if gain.estimate > 0:
        return ""
    return (
        "The model ranks rows better than chance, but its probabilities are no better than a "
        "constant: do not read them as risks."
    )


def _at_chance(score: NoisedScore) -> bool:
    found = score.informative()
    return any(
        name in found and found[name] - score.margins.get(name, 0.0) <= chance
        for name, chance in (("auc", 0.5), ("c_index", 0.5), ("r2", 0.0))
    )
