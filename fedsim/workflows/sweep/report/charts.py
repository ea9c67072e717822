"""Charts of a score's mean and deviation over seeds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.report.page import BarChart, LineChart, Mark, Series
from fedsim.workflows.sweep.tables import (
    EPSILON,
    FEDERATED,
    TRAININGS,
    is_number,
    knee,
    over_seeds,
    score_name,
    split,
    value_text,
)

_MOST_OWN_TICKS = 10
# How far to the right of the largest epsilon "none" stands, on a logarithmic axis.
_NONE_BEYOND = 2.5


def score_chart(
    title: str,
    table: pd.DataFrame,
    *,
    along: str,
    by: Sequence[str] = (),
    score: str,
    label: str = "",
) -> LineChart | BarChart:
    """The score along one column, with a series for each combination of the columns in `by`."""
    means = over_seeds(table, [*by, along], score)
    means["low"], means["high"] = (means["mean"] + sign * means["deviation"] for sign in (-1, 1))
    label = label or score_name(score)
    if not is_number(means[along]):
        return _dots(title, means, along, by, label)
    values = np.unique(means[along])
    finite = values[np.isfinite(values)]
    wide = len(finite) > 2 and finite[0] > 0 and finite[-1] >= 10 * finite[0]
    log = along == EPSILON or (wide and along != "round")
    beyond = _NONE_BEYOND * finite.max(initial=1.0)
    ticks = {float(min(value, beyond)): value_text(value) for value in values}
    series, marks = [], list[Mark]()
    for (name, unsorted), (_, runs) in zip(split(means, by), split(table, by), strict=True):
        rows = unsorted.sort_values(along)
        x = np.minimum(rows[along].to_numpy(dtype=float), beyond)
        mean, low, high = (rows[column].to_numpy() for column in ("mean", "low", "high"))
        if "training" in by and name != TRAININGS[FEDERATED]:
            series.append(Series(name, x, mean, style="dashed"))  # five bands would be a blur
            continue
        series.append(Series(name, x, mean, low, high))
        if along == EPSILON and (bend := knee_of(runs, score)) is not None:
            marks.append(Mark(bend, float(mean[x == bend][0]), "" if marks else "knee"))
    return LineChart(
        title,
        {EPSILON: "Epsilon", "round": "Round"}.get(along, along),
        label,
        series,
        log_x=bool(log),
        x_ticks=ticks if len(ticks) <= _MOST_OWN_TICKS else None,
        marks=marks,
    )


def knee_of(runs: pd.DataFrame, score: str) -> float | None:
    """The knee of the one curve that these runs make."""
    scores = runs.groupby([EPSILON, "seed"])[score].mean().unstack()
    # What a seed does to the whole curve has no bearing on its shape.
    errors = (scores - scores.mean()).sem(axis=1).dropna()
    return knee(scores.index, scores.mean(axis=1), noise=errors.median() if len(errors) else 0.0)


def _dots(title: str, means: pd.DataFrame, along: str, by: Sequence[str], label: str) -> BarChart:
    values = means[along].unique()
    lines = {name: rows.set_index(along).reindex(values) for name, rows in split(means, by)}
    mean, low, high = (
        {name: rows[column].to_numpy() for name, rows in lines.items()}
        for column in ("mean", "low", "high")
    )
    labels = [TRAININGS[value] if along == "training" else value_text(value) for value in values]
    return BarChart(title, labels, mean, label, low=low, high=high, style="dots")
