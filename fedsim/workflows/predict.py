"""A saved model applied to a table, as a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.data.options import ReadingOptions
from fedsim.data.reading import find_column, read_table
from fedsim.errors import InputError
from fedsim.federation.model import Model


def predict_table(
    model: Model, path: Path, *, keep: Sequence[str] = (), reading: ReadingOptions | None = None
) -> pd.DataFrame:
    """A row for each of the table's: the columns to `keep`, the prediction, and probabilities."""
    layout = model.encoder.layout
    if not layout.feature_columns:
        raise InputError(
            "This model takes images or tokens: pass arrays to fedsim.load_model(...)."
        )
    rows = model.encoder.read(path, reading)
    if model.classes:
        probabilities = model.predict_proba(rows)
        columns = {
            "prediction": np.array(model.classes)[probabilities.argmax(axis=1)],
            **{f"probability_{c}": p for c, p in zip(model.classes, probabilities.T, strict=True)},
        }
    else:
        columns = {"prediction": model.predict(rows)}
    predictions = pd.DataFrame(columns)
    if keep:
        kept = read_table(
            path,
            **(reading or ReadingOptions()).given(),
            only=keep,
            expected=(*layout.feature_columns, *keep),
            verbatim=keep,
            keep_empty_rows=True,
        )
        names = [find_column(name, list(kept.columns), context=str(path)) for name in keep]
        predictions = pd.concat([kept[names].reset_index(drop=True), predictions], axis=1)
    predictions.attrs["notes"] = rows.attrs.get("notes", ())
    return predictions
