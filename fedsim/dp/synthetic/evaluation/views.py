"""One column of several tables, put on a common footing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Bins, Categories, numbers_of, spelling_of, texts_of
from fedsim.dp.synthetic.columns.dtypes import kind_of_dtype

REAL, SYNTHETIC, HOLDOUT = range(3)
_MOST_CATEGORIES = 200


@dataclass(frozen=True)
class AlignedColumn:
    """Each table's cells, which the real table defines, and its numbers unless it is text."""

    name: str
    labels: tuple[str, ...]
    cells: list[NDArray[np.int16]]
    numbers: list[Floats] | None

    @classmethod
    def of(cls, name: str, tables: Sequence[pd.DataFrame], *, bins: int) -> "AlignedColumn":
        real = tables[REAL][name]
        kind = "text" if isinstance(real.dtype, pd.PeriodDtype) else kind_of_dtype(real.dtype)
        numbers = None if kind in ("text", "boolean") else [_finite(t[name]) for t in tables]
        if numbers is None:
            axis, labels = _categories(name, real)
            return cls(name, labels, [axis.codes(t).astype(np.int16) for t in tables], None)
        starts = np.unique(numbers[REAL][~np.isnan(numbers[REAL])])
        if len(starts) > bins:
            starts = np.unique(np.linspace(starts[0], starts[-1], bins + 1)[:-1])
        binned = Bins(column=name, edges=tuple(starts[1:].tolist()))
        shown = [_label(start, dated=kind == "date") for start in starts] or ["any"]
        cells = [binned.codes(table).astype(np.int16) for table in tables]
        return cls(name, (*shown, "missing"), cells, numbers)

    def counts(self, table: int) -> NDArray[np.int64]:
        return np.bincount(self.cells[table], minlength=len(self.labels))


def _finite(column: "pd.Series[Any]") -> Floats:
    numbers = numbers_of(column)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _categories(name: str, real: "pd.Series[Any]") -> tuple[Categories, tuple[str, ...]]:
    positions, texts = texts_of(real)
    commonest = np.argsort(-np.bincount(positions[positions >= 0]), kind="stable")
    listed: dict[str, str] = {}
    for place in commonest[:_MOST_CATEGORIES]:
        listed.setdefault(spelling_of(texts[place]), texts[place])
    values = tuple(listed.values())
    return Categories(column=name, values=values), (*values, "others", "missing")


def _label(start: float, *, dated: bool) -> str:
    return str(np.datetime64(int(start), "D")) if dated else f"{start:.6g}"
