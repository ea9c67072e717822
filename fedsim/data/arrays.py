"""Features that come as arrays: vectors that are already scaled, images and tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import signed
from fedsim.data.pool import Pool, declared_layout
from fedsim.data.population import ArrayForm
from fedsim.data.settings import DataSettings
from fedsim.data.targets import classes_of, declared_classes
from fedsim.errors import InputError

BRIGHTEST = 255.0


def array_pool(pairs: Mapping[str, tuple[Any, Any]], data: DataSettings) -> Pool:
    """One pool from each site's (features, targets)."""
    for key in ("site_column", "person_column", "group_column", "features", "ignore", "test_after"):
        if getattr(data, key):
            raise InputError(f"data.{key} names columns, which arrays lack. Pass a DataFrame.")
    if data.task == "survival":
        pairs = {name: (pair[0], _follow_up(name, pair[1])) for name, pair in pairs.items()}
    parts = {name: _checked(name, *pair) for name, pair in pairs.items()}
    forms = {name: _form_of(features) for name, (features, _) in parts.items()}
    first, form = next(iter(forms.items()))
    for name, other in forms.items():
        if other != form:
            raise InputError(
                f"The examples of {name} are {other.dtype} of shape {other.shape}, but those of "
                f"{first} are {form.dtype} of shape {form.shape}. Give all sites the same form."
            )
    features, labels = (
        part[0] if len(part) == 1 else np.concatenate(part)
        for part in zip(*parts.values(), strict=True)
    )
    name = data.target or "y"
    layout = declared_layout(data, target=name, array=form, declared=data.columns)
    sites = np.repeat(np.arange(len(parts)), [len(labels) for _, labels in parts.values()])
    pool = Pool(features, labels, layout, data, tuple(parts), sites)
    if data.task in ("regression", "survival"):
        if labels.dtype.kind not in "biuf":
            raise InputError(f'The target {name!r} is text, so data.task cannot be "regression".')
        return replace(pool, targets=labels.astype(np.float64))
    if declared_classes(data, name):
        distinct, codes = np.unique(labels, return_inverse=True)
        return replace(pool, targets=classes_of(distinct.tolist(), layout, data)[codes])
    import pandas as pd  # it is slow to import, and declared classes do without

    from fedsim.dp.cells import RawTable

    raw = RawTable.of(pd.DataFrame({name: labels}))
    return replace(pool, targets=raw, may_be_indices=labels.dtype.kind in "iu")


def _follow_up(name: str, targets: Any) -> NDArray[np.float64]:
    pairs = np.asarray(targets)
    if pairs.shape[1:] == (2,) and pairs.dtype.kind in "iuf":
        found = signed(*pairs.T)
        if np.isfinite(found).all():
            return found
    raise InputError(
        f"{name}: survival targets need the shape [rows, 2]: a time of 0 or more, and then 1 for "
        "an event or 0 for censoring."
    )


def _form_of(features: NDArray[Any]) -> ArrayForm:
    shape = features.shape[1:]
    if features.dtype == np.uint8 and len(shape) > 1:
        return ArrayForm(shape=shape, divisor=BRIGHTEST)
    return ArrayForm(shape=shape, dtype="int64" if features.dtype.kind in "iu" else "float32")


def _checked(name: str, features: Any, targets: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    try:
        features, targets = np.asarray(features), np.asarray(targets)
    except ValueError:
        raise InputError(f"{name}: the examples differ in length. Pad them to one shape.") from None
    if targets.shape[1:] == (1,):
        targets = targets[:, 0]
    if features.ndim < 2 or targets.shape != features.shape[:1] or not features.size:
        raise InputError(
            f"{name}: features of shape {features.shape} and targets of shape {targets.shape} "
            "do not fit. Give one example and one target for each of at least one row."
        )
    if features.dtype.kind not in "biuf":
        raise InputError(f"{name}: an array of features must hold numbers. Pass a DataFrame.")
    if features.dtype.kind == "f":
        with np.errstate(over="ignore"):
            features = features.astype(np.float32, copy=False)
    for what, values in (("features", features), ("target", targets)):
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            raise InputError(
                f"{name}: row {np.argwhere(~finite)[0, 0]} has NaN or infinity in its {what}. "
                "Fill it in, or pass a DataFrame, in which values may be missing."
            )
    return features, targets.astype(str) if targets.dtype.kind == "O" else targets
