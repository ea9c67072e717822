"""New rows, read as the columns that a model was fitted to."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.options import ReadingOptions
from fedsim.data.pool import PREPARED
from fedsim.data.population import Layout
from fedsim.data.reading import Hints, read_raw
from fedsim.data.reading.tables import Source
from fedsim.dp.schema import Column
from fedsim.errors import InputError


def read_features(
    source: Source | NDArray[Any],
    layout: Layout,
    reading: ReadingOptions | None = None,
    *,
    unsure: Collection[str] = (),
) -> pd.DataFrame:
    """The layout's feature columns of any table, under its names and of its kinds.

    Conventions belong to a file, so `source` is read by its own evidence and by `reading`, and not
    as the training files were. If it has no header, it takes the names that were given to those.
    Noise may have given the `unsure` columns the wrong kind. Unless it was declared, their cells of
    another kind are missing, as they were in training, and are no reason to stop.
    """
    names = layout.feature_columns
    if isinstance(source, np.ndarray | list):
        source = pd.DataFrame(source)
        if all(isinstance(name, int) for name in source.columns):
            if source.shape[1] != len(names):
                raise InputError(f"The model takes {len(names)} columns, not {source.shape[1]}.")
            source.columns = pd.Index(names)
    if isinstance(source, pd.DataFrame) and _is_prepared(source, layout):
        return source
    fixed = layout.fixed_columns()
    hints = Hints.of(
        reading,
        columns=fixed | {name: layout.declared.get(name, Column()) for name in unsure},
        expected=names,
        usual_names=layout.names,
        only=names,
        keep_empty_rows=True,
    )
    read = read_raw({"The table": source}, hints)
    table = read.select(names).typed({name: fixed[name].kind or "number" for name in names})
    table.attrs = {"notes": read.notes, PREPARED: True}
    return table


def _is_prepared(table: pd.DataFrame, layout: Layout) -> bool:
    """Whether reading would change nothing that an encoder sees."""
    return tuple(table.columns) == layout.feature_columns and table.attrs.get(PREPARED, False)
