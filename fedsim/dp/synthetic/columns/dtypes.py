"""Which dtypes say something public about a column, and giving generated values theirs."""

import re
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.dp.cells.words import kind_of_type

Kind = Literal["number", "date", "text", "boolean"]

_LARGEST_WHOLE = 2.0**63 - 1024
_DAY = np.timedelta64(1, "D")
_DECIMAL = re.compile(r"decimal(\d+)\((\d+), (-?\d+)\)\[pyarrow\]")


def dtype_named(name: str) -> Any:
    if match := _DECIMAL.fullmatch(name):  # the one numeric name that pandas cannot read back
        return pd.ArrowDtype(getattr(pa, f"decimal{match[1]}")(int(match[2]), int(match[3])))
    return pd.api.types.pandas_dtype(name)


def name_of(dtype: Any) -> str | None:
    """The name to store, or None for a dtype in which values cannot be generated."""
    if isinstance(dtype, pd.SparseDtype):
        return None
    try:
        dtype_named(str(dtype))
    except (TypeError, ValueError, NotImplementedError):
        return None
    is_text = dtype.type is str or str(dtype) in ("object", "category")
    return str(dtype) if is_text or kind_of_dtype(dtype) != "text" else None


def kind_of_dtype(dtype: Any) -> Kind:
    """Durations count as numbers of days, and periods as the dates on which they start."""
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    return "boolean" if dtype.kind == "b" else kind_of_type(dtype, inferred=False) or "text"


def zone_of(dtype: Any) -> Any:
    return getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)


def dtype_for(kind: Kind, chosen: str | None, *, whole: bool, gaps: bool) -> str:
    """The chosen dtype, or the plainest for what was found, with room for any missing values."""
    plainest = {"number": "int64" if whole else "float64", "date": "datetime64[us]"}
    name = chosen or (plainest | {"text": "str", "boolean": "bool"})[kind]
    dtype = dtype_named(name)
    if gaps and isinstance(dtype, np.dtype) and dtype.kind in "iub":
        return str(pd.array(np.zeros(0, dtype)).dtype)
    return name


def typed(
    values: "pd.Series[Any]", kind: Kind, *, dtype: str | None, whole: bool, local: bool = False
) -> "pd.Series[Any]":
    """In `dtype` if there is one. With `local`, dates are by the clock of that dtype's zone."""
    target = None if dtype is None else dtype_named(dtype)
    if kind == "date":
        values = _dates(values, zone_of(target), local=local)
        if isinstance(target, pd.PeriodDtype):
            values = values.dt.to_period(target.freq)
    elif kind == "boolean":
        values = values.astype("boolean")
    elif kind == "text":
        values = values if dtype == "object" else values.astype("str")
    elif target is not None and target.kind == "m":
        unit = getattr(target, "numpy_dtype", target)
        ticks = _whole(values * (_DAY / np.ones(1, unit)[0]), None)
        values = pd.Series(ticks.to_numpy(np.int64, na_value=np.iinfo(np.int64).min).view(unit))
    elif target is not None and _DECIMAL.match(str(target)):
        digits, places = target.pyarrow_dtype.precision, target.pyarrow_dtype.scale
        most = 10.0 ** (digits - places) * (1 - max(10.0**-digits, 1e-15))
        values = values.astype("float64").clip(-most, most).round(places)
    elif whole or (target is not None and target.kind in "iu"):
        values = _whole(values, target)
    else:
        values = values.astype("float64")
    if target is None or (isinstance(target, np.dtype) and target.kind in "iub" and values.hasnans):
        return values
    return values.astype(target)


def _dates(days: "pd.Series[Any]", zone: Any, *, local: bool) -> "pd.Series[Any]":
    seconds = (days * 86400).round().clip(-6e10, 2.5e11)  # the years 1 to 9999, roughly
    times = pd.to_datetime(seconds.astype("Int64"), unit="s")
    if zone is None:
        return times
    summer = np.ones(len(times), bool)
    return times.dt.tz_localize(zone if local else "UTC", summer, nonexistent="shift_forward")


def _whole(values: "pd.Series[Any]", target: Any) -> "pd.Series[Any]":
    if values.dtype.kind == "f":
        values = values.round().clip(-_LARGEST_WHOLE, _LARGEST_WHOLE)
    values = values.astype("Int64")
    if target is not None and target.kind in "iu":
        limits = np.iinfo(getattr(target, "numpy_dtype", target))
        values = values.clip(limits.min, min(limits.max, np.iinfo(np.int64).max))
    return values
