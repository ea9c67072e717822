"""How good the model is, from exact held-out predictions. For the analyst alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.intervals import Interval
from fedsim.federation import metrics
from fedsim.federation.metrics import Array
from fedsim.federation.result import HeldOut
from fedsim.report.markup import shorten
from fedsim.report.page import BarChart, Block, Heatmap, LineChart, Mark, Series, Table, Text, show
from fedsim.report.run import diagnostics
from fedsim.report.run.diagnostics import share, span, with_interval
from fedsim.report.wording import SCORE_NAMES, main_score, percent

MOST_WITH_INTERVALS = 24
RATES = ("sensitivity", "false_positive_rate")
RANKING = ("accuracy", "auc", "c_index", "r2", "rmse", *RATES)
CALIBRATION = ("mean_predicted", "mean_observed", "calibration_slope", "calibration_error")
CHANCE = Series("Chance", [0, 1], [0, 1], style="reference")
_MOST_CONFUSED_CLASSES = 20
_OF_TWO_CLASSES = ("Predicted probability", "Share that were positive")
_OF_MANY_CLASSES = ("Probability of the likeliest class", "Share that were right")


def quality(held_out: HeldOut, classes: Sequence[str], *, threshold: float) -> list[Block]:
    if not classes:
        return _regression(held_out)
    return _binary(held_out, classes, threshold) if len(classes) == 2 else _many(held_out, classes)


def calibration(found: Mapping[str, Interval], *, classes: int, survival: bool = False) -> Table:
    """Whether the predictions can be taken at their word: in the large, in slope and overall."""
    meanings = {
        "mean_predicted": "Should match the mean observed: calibration in the large.",
        "mean_observed": "The share of positive rows." if classes else "The target's true mean.",
        "calibration_slope": "Below 1 the predictions are too extreme; above 1, too timid."
        + " It judges the likeliest class." * (classes > 2),
        "brier": "The mean squared error of the probabilities. Lower is better.",
    }
    if survival:
        meanings["mean_predicted"] = "The events expected of a row while it was followed."
        meanings["mean_observed"] = "The share that had the event by the horizon. It should match."
    if classes == 2:
        rate = found["mean_observed"].estimate
        meanings["brier"] += f" A constant scores {show(rate * (1 - rate))}."
    rows = [
        [SCORE_NAMES[name], found[name].estimate, span(found[name]), meaning]
        for name, meaning in meanings.items()
        if name in found
    ]
    return Table(
        ["Score", "Value", "95% interval", "How to read it"], rows, "Calibration in figures"
    )


def _binary(held_out: HeldOut, classes: Sequence[str], threshold: float) -> list[Block]:
    probabilities, positive = held_out.predictions[:, 1], held_out.targets == 1
    if positive.all() or not positive.any():
        return [Text("Every held-out row is of one class, so there are no curves to draw.")]
    curves, flagged = diagnostics.curves(probabilities, positive), probabilities >= threshold
    prevalence, name = float(positive.mean()), shorten(classes[1], 60)
    average_precision = metrics.precisions_at(probabilities, positive)[0].mean()
    here = f"at {threshold:.3g}"
    sensitivity, false_rate = float(flagged[positive].mean()), float(flagged[~positive].mean())
    precision = float(positive[flagged].mean()) if flagged.any() else np.nan
    return [
        Text(f"The positive class is “{name}”: {percent(prevalence)} of the held-out rows."),
        replace(
            roc_chart(curves.false_positive_rate, curves.sensitivity),
            marks=[Mark(false_rate, sensitivity, here)],
        ),
        LineChart(
            "Precision and recall",
            "Recall (sensitivity)",
            "Precision",
            [
                Series("Model", curves.sensitivity, curves.precision),
                Series("Chance", [0, 1], [prevalence] * 2, style="reference"),
            ],
            x_range=(0, 1),
            y_range=(0, 1),
            marks=[Mark(sensitivity, precision, here, falling=True)],
            note=f"Average precision {show(average_precision)}.",
        ),
        _calibration(held_out, _OF_TWO_CLASSES),
        _thresholds(held_out, curves, threshold),
    ]


def roc_chart(false_positive_rate: Floats, sensitivity: Floats, *, source: str = "") -> LineChart:
    series = [Series("Model", false_positive_rate, sensitivity), CHANCE]
    labels = "False-positive rate", "Sensitivity"
    return LineChart(f"ROC curve{source}", *labels, series, x_range=(0, 1), y_range=(0, 1))


def calibration_chart(points: Floats, labels: tuple[str, str] = _OF_TWO_CLASSES) -> LineChart:
    """A row of `points` has a mean claim, the share that came true, and that share's limits."""
    claims, shares, lows, highs = points.T
    top = min(1.0, max(0.1, 1.05 * max(*claims, *highs)))
    series = [
        Series("Model", claims, shares, lows, highs, style="points"),
        Series("Perfect", [0, top], [0, top], style="reference"),
    ]
    return LineChart("Calibration", *labels, series, x_range=(0, top), y_range=(0, top))


def _thresholds(held_out: HeldOut, curves: diagnostics.Curves, chosen: float) -> Table:
    probabilities, positive = held_out.predictions[:, 1], held_out.targets == 1
    balance = curves.sensitivity[1:] - curves.false_positive_rate[1:]
    options = {
        "Chosen": chosen,
        "Best balance": curves.thresholds[1 + balance.argmax()],
        "90% sensitivity": curves.thresholds[curves.sensitivity.searchsorted(0.9)],
    }
    persons = held_out.persons

    def rate(flags: Array, among: Array) -> str:
        return with_interval(share(flags[among], None if persons is None else persons[among]))

    columns = []
    for threshold in options.values():
        flagged = probabilities >= threshold
        columns.append(
            {
                "Threshold": float(threshold),
                "Rows flagged": percent(flagged.mean()),
                "Sensitivity": rate(flagged, positive),
                "Specificity": rate(~flagged, ~positive),
                "Positive predictive value": rate(positive, flagged),
                "Negative predictive value": rate(~positive, ~flagged),
                "True positives": int((flagged & positive).sum()),
                "False positives": int((flagged & ~positive).sum()),
                "False negatives": int((~flagged & positive).sum()),
                "True negatives": int((~flagged & ~positive).sum()),
            }
        )
    return Table(
        ["", *options],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
        "Calling a row positive at or above a threshold",
        note="With 95% intervals. [report] sets the first. The other two were picked "
        "on these same rows, so they flatter a little.",
    )


def _calibration(held_out: HeldOut, labels: tuple[str, str]) -> LineChart:
    predictions, targets = held_out.predictions, held_out.targets
    bins = diagnostics.reliability(*metrics.forecasts(predictions, targets))
    points = np.array([[claim, seen.estimate, seen.lower, seen.upper] for claim, seen in bins])
    whole = metrics.scores_by(predictions, targets, np.zeros(len(targets)), count=1)
    note = f"Calibration error {show(whole['calibration_error'][0])}."
    return replace(calibration_chart(points, labels), note=note)


def _many(held_out: HeldOut, classes: Sequence[str]) -> list[Block]:
    predictions, targets, count = held_out.predictions, held_out.targets.astype(int), len(classes)
    guesses = predictions.argmax(axis=1)
    actual, guessed = np.bincount(targets, minlength=count), np.bincount(guesses, minlength=count)
    right = np.bincount(targets[guesses == targets], minlength=count)
    rows = []
    for label, name in enumerate(classes):
        alone = np.column_stack([1 - predictions[:, label], predictions[:, label]])
        recall, precision = (
            right[label] / total[label] if total[label] else None for total in (actual, guessed)
        )
        auc = metrics.scores(alone, targets == label).get("auc")
        means = [predictions[:, label].mean(), actual[label] / len(targets)]
        rows.append([name, actual[label], *means, recall, precision, auc])
    blocks: list[Block] = []
    if count <= _MOST_CONFUSED_CLASSES:
        confusion = np.bincount(targets * count + guesses, minlength=count**2).reshape(count, -1)
        note = "Held-out rows by true class (down) and predicted class (across)."
        blocks.append(Heatmap("Confusion", classes, classes, confusion, note=note))
    columns = ["Class", "Rows", "Mean predicted", "Share observed"]
    return [
        *blocks,
        _calibration(held_out, _OF_MANY_CLASSES),
        Table([*columns, "Recall", "Precision", "AUC against the rest"], rows, "By class"),
    ]


def _regression(held_out: HeldOut) -> list[Block]:
    predictions, targets = held_out.predictions, held_out.targets
    ends = [predictions.min(), predictions.max()]
    errors = predictions - targets
    counts, edges = np.histogram(errors, bins=int(np.clip(np.sqrt(len(errors)), 3, 40)))
    stride = -(-len(targets) // 1500)
    return [
        LineChart(
            "Actual against predicted",
            "Predicted",
            "Actual",
            [
                Series("Held-out rows", predictions[::stride], targets[::stride], style="points"),
                Series("Perfect", ends, ends, style="reference"),
            ],
            note=f"One row in {stride:,} is drawn." if stride > 1 else "",
        ),
        LineChart(
            "Errors",
            "Predicted minus actual",
            "Rows",
            [Series("Rows", [edges[0], *edges], [0, *counts, 0], style="steps")],
            note=f"Mean {show(errors.mean())}; mean absolute {show(np.abs(errors).mean())}.",
        ),
    ]


def compare(
    held_out: HeldOut,
    parts: Array,
    names: Sequence[str],
    *,
    noun: str,
    classes: int,
    threshold: float,
) -> list[Block]:
    """Scores and calibration side by side for parts of the held-out rows, which `parts` numbers."""
    scored, count = (held_out.predictions, held_out.targets), len(names)
    table = metrics.scores_by(*scored, parts, count=count, threshold=threshold)
    if has_rare_class(held_out):
        del table["accuracy"]
    found, order = (
        estimates_by(held_out, parts, count, threshold),
        np.argsort(-table["rows"], kind="stable"),
    )
    if found and (slopes := [each.get("calibration_slope") for each in found]).count(None) < count:
        table["calibration_slope"] = np.array(spread(slopes)[0])

    def listed(scores: Sequence[str], caption: str, note: str) -> Table:
        scores = [score for score in scores if score in table]
        cells = [
            [
                names[part],
                int(table["rows"][part]),
                *(
                    with_interval(found[part][score])
                    if found and score in found[part] and score != "mean_predicted"
                    else table[score][part]
                    for score in scores
                ),
            ]
            for part in order
        ]
        columns = [noun, "Rows", *map(SCORE_NAMES.__getitem__, scores)]
        return Table(columns, cells, caption, note="With 95% intervals. " * bool(found) + note)

    at = f"A row is called positive from a probability of {threshold:.3g}."
    binned = (
        "Calibration error is the mean gap between predicted and observed, over ten bins of "
        "probability; chance alone makes it larger on few rows."
    )
    blocks: list[Block] = [
        listed(RANKING, "Scores", at * (classes == 2)),
        listed(CALIBRATION, "Calibration", binned * bool(classes)),
    ]
    if len(found) > 2:
        blocks.append(score_chart(names, found, noun=noun.lower(), classes=classes))
    if classes == 2 and len(found) > 1:
        blocks.append(estimates_chart(f"Errors by {noun.lower()}", names, found, RATES, "Share"))
    return blocks


def has_rare_class(held_out: HeldOut) -> bool:
    binary = held_out.predictions.shape[1:] == (2,)
    return binary and metrics.is_rare({"mean_observed": float(held_out.targets.mean())})


def estimates_by(
    held_out: HeldOut, parts: Array, count: int, threshold: float = 0.5
) -> list[dict[str, Interval]]:
    """Each part's scores with intervals, or nothing when there are too many parts to show."""
    found = []
    for part in range(count if count <= MOST_WITH_INTERVALS else 0):
        rows = parts == part
        predictions, targets = held_out.predictions[rows], held_out.targets[rows]
        persons = None if held_out.persons is None else held_out.persons[rows]
        found.append(diagnostics.estimates(predictions, targets, persons))
        for label, name in zip((1, 0), RATES, strict=True):
            if predictions.shape[1:] == (2,) and (own := targets == label).any():
                flagged = predictions[own, 1] >= threshold
                rate = share(flagged, None if persons is None else persons[own])
                found[-1] |= {name: rate} if rate else {}
    return found


def score_chart(
    names: Sequence[str], found: Sequence[Mapping[str, Interval]], *, noun: str, classes: int
) -> BarChart:
    everywhere = set.intersection(*[set(scores) for scores in found if scores] or [set()])
    score = main_score(everywhere | ({"c_index"} & set().union(*found)), classes)
    label = SCORE_NAMES[score]
    return estimates_chart(f"{label} by {noun}", names, found, [score], label)


def estimates_chart(
    title: str,
    names: Sequence[str],
    found: Sequence[Mapping[str, Interval]],
    scores: Sequence[str],
    label: str,
    note: str = "With 95% intervals.",
) -> BarChart:
    """Each part's `scores` as dots."""
    columns = {SCORE_NAMES[name]: spread([each.get(name) for each in found]) for name in scores}
    values, low, high = ({name: each[at] for name, each in columns.items()} for at in range(3))
    return BarChart(title, names, values, label, low=low, high=high, style="dots", note=note)


def spread(estimates: Sequence[Interval | None]) -> list[list[float]]:
    """The estimates, the lower ends and the upper ends."""
    return [
        [getattr(estimate, part) if estimate else np.nan for estimate in estimates]
        for part in ("estimate", "lower", "upper")
    ]
