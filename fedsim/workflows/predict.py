"""A saved model applied to a table, as a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.follow_up import risks_of, survival_at
from fedsim.data.options import ReadingOptions
from fedsim.data.reading import find_column, read_table
from fedsim.data.writing import write_table
from fedsim.errors import InputError
from fedsim.federation.model import DATASET_MODEL, Model, survival_times
from fedsim.federation.personalised import PersonalisedModel
from fedsim.federation.thresholds import threshold_of
from fedsim.plan.scenario import Report


def write_predictions(
    model: Model,
    path: Path,
    out: Path,
    *,
    keep: Sequence[str] = (),
    times: Sequence[float] | None = None,
    explain: int | None = None,
    rule: Report | None = None,
    reading: ReadingOptions | None = None,
    allow_drift: bool = False,
) -> tuple[int, Sequence[str]]:
    """Writes a row for each of the table's: the columns to `keep`, a prediction and probabilities.

    A survival model has its chance of no event at each of the `times` in their place.
    `explain` adds that many reasons, as `Model.explain` gives them.
    With two classes, a `rule` sets the threshold, and a note says what it flagged.
    Returns the count of rows, and the reader's notes.
    """
    layout = model.encoder.layout
    if layout.is_dataset:
        raise InputError(DATASET_MODEL)
    if not layout.feature_columns:
        raise InputError(
            "This model takes images or tokens: pass arrays to fedsim.load_model(...)."
        )
    asked = survival_times(model.horizon, times) if model.horizon or times else []
    rows = model.encoder.read(path, reading)
    kept = pd.DataFrame(index=range(len(rows)))
    if keep:
        kept = read_table(
            path,
            **(reading or ReadingOptions()).given(),
            only=keep,
            expected=(*layout.feature_columns, *keep),
            usual_names=layout.names,
            verbatim=keep,
            keep_empty_rows=True,
        )
        names = (find_column(name, list(kept.columns), context=str(path)) for name in keep)
        kept = kept[list(dict.fromkeys(names))]

    notes, threshold = list(rows.attrs.get("notes", ())), None
    if rule:  # a share is of the whole table, so it takes a pass of its own
        ranked = model.predict_proba(rows, allow_drift=allow_drift) if rule.review_share else ()
        threshold = threshold_of(rule, ranked)
    flagged = 0

    def batches() -> Iterator[pd.DataFrame]:
        nonlocal flagged
        start = 0
        for batch, *reasons in (
            zip(model.batches(rows, allow_drift=allow_drift))
            if explain is None
            else model.explained_batches(rows, explain, allow_drift=allow_drift)
        ):
            parts = [pd.DataFrame({"prediction": _spelt(model, batch)})]
            if threshold is not None:
                parts[0]["prediction"] = np.take(layout.classes, batch[:, 1] >= threshold)
                flagged += int((batch[:, 1] >= threshold).sum())
            if isinstance(model, PersonalisedModel):
                parts[0]["model"] = "personalised (not private)"
            if layout.classes:
                parts.append(pd.DataFrame(batch, columns=layout.classes).add_prefix("probability_"))
            if asked:
                names = [f"survival_{each:.12g}" for each in asked]
                parts.append(pd.DataFrame(survival_at(batch, asked), columns=names))
            own = kept.iloc[start : (start := start + len(batch))].reset_index(drop=True)
            yield _beside(own, pd.concat([*parts, *reasons], axis=1))

    write_table(batches(), out)
    if threshold is not None:
        notes.append(
            f"{flagged:,} rows ({flagged / len(rows):.1%}) are called {layout.classes[1]!r:.60}, "
            f"at a threshold of {threshold:.6g}."
        )
    return len(rows), notes


def _beside(kept: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """A kept column that has a result's name, such as `score`, becomes `score_kept`."""
    taken, names = {*kept.columns, *results.columns}, {}
    for name in kept.columns.intersection(results.columns):
        names[name] = name
        while names[name] in taken:
            names[name] += "_kept"
    return pd.concat([kept.rename(columns=names), results], axis=1)


def _spelt(model: Model, batch: NDArray[np.float64]) -> NDArray[Any]:
    """Classes as the probabilities' columns spell them."""
    if model.horizon:
        return risks_of(batch)
    names = model.encoder.layout.classes
    return np.array(names)[batch.argmax(axis=1)] if names else batch
