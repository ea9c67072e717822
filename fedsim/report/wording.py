"""Names and phrases that several pages share."""

import math
from collections.abc import Container, Mapping

from fedsim.federation.metrics import is_rare
from fedsim.federation.statement import round_up
from fedsim.report.markup import MISSING, scientific, show

SCORE_NAMES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "c_index": "C-index",
    "r2": "R²",
    "rmse": "RMSE",
    "loss": "Loss",
    "calibration_error": "Calibration error",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "mean_predicted": "Mean predicted",
    "mean_observed": "Mean observed",
    "calibration_gap": "Predicted less observed",
    "sensitivity": "Sensitivity",
    "false_positive_rate": "False-positive rate",
}


def main_score(available: Container[str], classes: int) -> str:
    """The score to lead with: AUC for two classes, accuracy for more, or C-index or R²."""
    if "c_index" in available:
        return "c_index"
    preferred = ["auc", "accuracy"] if classes == 2 else ["accuracy"] if classes else ["r2", "rmse"]
    return next((name for name in preferred if name in available), preferred[-1])


def headline_scores(found: Mapping[str, float], classes: int) -> list[str]:
    """Those of these scores that suit the outcome, the one to lead with first."""
    names = (
        ["auc", "accuracy"] if classes == 2 else ["accuracy", "auc"] if classes else ["r2", "rmse"]
    )
    if classes == 2 and is_rare(found):
        # Average precision is of the positive class, so says little when the other is the rare one.
        names = ["average_precision", "auc"] if found["mean_observed"] < 0.5 else ["auc"]
    return [name for name in ("c_index", *names) if name in found]


def in_a_sentence(score: str) -> str:
    name = SCORE_NAMES[score]
    return name if name.isupper() or score == "c_index" else name.lower()


def bound(value: float) -> str:
    """An upper bound such as epsilon, rounded up, so that the figure shown is true too."""
    if not math.isfinite(value) or value == 0:
        return show(value)
    rounded = round_up(value, figures=3)
    return f"{rounded:,.12g}" if 1e-3 <= value < 1e9 else scientific(rounded)


def percent(share: float) -> str:
    return f"{100 * share:.1f}%" if math.isfinite(share) else MISSING


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def sentence(text: str) -> str:
    """Words from a result, as a sentence of their own."""
    text = text.strip()
    return text[:1].upper() + text[1:] + ("" if text.endswith(".") or not text else ".")
