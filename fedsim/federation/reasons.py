"""Each row's score, and the columns that moved it most, by their own names and values."""

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.data.encoding import Encoder
from fedsim.dp.floats import Floats
from fedsim.errors import InputError
from fedsim.models.attribution import Boosted, DenseNetwork


def reasons_of(
    network: DenseNetwork | Boosted,
    encoder: Encoder,
    rows: pd.DataFrame | NDArray[np.float32],
    features: NDArray[np.float32],
    outputs: Floats,
    count: int,
) -> pd.DataFrame:
    """The table that `Model.explain` describes, for `rows` with these `features` and `outputs`."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"The number of reasons must be a whole number from 1, not {count!r:.40}.")
    contrast, offset = _contrast(encoder, outputs), encoder.score_scale[1]
    effects, names = network.effects(features, contrast), encoder.layout.feature_columns
    if isinstance(rows, np.ndarray):
        rows = pd.DataFrame(rows, columns=names)
    else:
        used = [each for each in encoder.columns if each.names]
        widths, names = [len(each.names) for each in used], tuple(each.column for each in used)
        effects = np.add.reduceat(effects, np.cumsum([0, *widths[:-1]]), axis=1)
    order = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count]
    main = np.take_along_axis(effects, order, axis=1)
    table: dict[str, object] = {
        "score": (outputs * contrast).sum(axis=1) + offset,
        "baseline": np.broadcast_to(contrast @ network.reference + offset, len(rows)),
    }
    values = _values(rows, names, order)
    for rank, columns in enumerate(order.T):
        name = f"reason_{rank + 1}"
        table[name] = pd.array(pa.array(names).take(columns), "str")
        table[f"{name}_value"], table[f"{name}_effect"] = values[rank], main[:, rank]
    np.put_along_axis(effects, order, 0, axis=1)
    return pd.DataFrame({**table, "other_effects": effects.sum(axis=1)})


def _contrast(encoder: Encoder, outputs: Floats) -> Floats:
    """The weight of each output in the score: [1, outputs], or with many classes one a row."""
    if encoder.outputs <= 2:
        return np.array([[-1.0, 1.0] if encoder.outputs == 2 else [encoder.score_scale[0]]])
    rows, contrast, first = np.arange(len(outputs)), np.zeros(outputs.shape), outputs.argmax(axis=1)
    contrast[rows, first] = 1
    contrast[rows, np.where(contrast, -np.inf, outputs).argmax(axis=1)] = -1
    return contrast


def _values(
    rows: pd.DataFrame, names: tuple[str, ...], order: NDArray[np.int64]
) -> "list[pd.api.extensions.ExtensionArray]":
    """For each rank, the cell of each row's column, as text. Only those cells are spelt."""
    texts, places, start = [], np.empty(order.shape, np.int64), 0
    for column, name in enumerate(names):
        chosen = np.nonzero(order == column)
        cells = pa.array(rows[name].array.take(chosen[0]), from_pandas=True).cast(pa.string())
        if rows[name].dtype.kind == "M":
            cells = pa.compute.replace_substring_regex(cells, r"( 00:00:00)?\.0+$", "")
        places[chosen] = np.arange(start, start := start + len(cells))
        texts.append(cells)
    joined = pa.concat_arrays(texts)
    return [pd.array(joined.take(each), "str") for each in places.T]
