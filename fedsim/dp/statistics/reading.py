"""How a statistic reads a column: each cell by itself, whatever dtype the others gave it."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fedsim.dp.cells import DATE, NUMBER, TEXT, RawTable
from fedsim.dp.cells.spellings import MISSING, NOT_A_QUANTITY
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Codes, code_values, numbers_of, spelling_of
from fedsim.dp.texts import as_texts

QUANTITY, TRUTH, WORD, BLANK = range(4)

_SORTS = {"true": TRUTH, "false": TRUTH} | dict.fromkeys(MISSING + NOT_A_QUANTITY, BLANK)
_WHOLE = re.compile(r"-?\d+")


def sorts_of(column: "pd.Series[Any]") -> Codes:
    """QUANTITY (a number or a date), TRUTH, WORD or BLANK for each row."""
    if column.dtype.kind in "iufmM":
        return np.where(column.isna(), BLANK, QUANTITY)
    sorts = code_values(column, lambda spelling: _SORTS.get(spelling, WORD), missing=BLANK)
    return np.where((sorts == WORD) & ~np.isnan(numbers_of(column)), QUANTITY, sorts)


def is_mostly(column: "pd.Series[Any]", sort: int) -> bool:
    """Whether most rows are of this sort. This is exact: it may stop a release, never shape one."""
    return 2 * int((sorts_of(column) == sort).sum()) > len(column)


def identities(column: "pd.Series[Any]") -> tuple[Codes, list[str]]:
    """Each row's place among the distinct keys (-1 where missing), and those keys in order.

    A key is its own cell's text, less padding, with 1 and 1.0 alike. Neither the row that comes
    first nor the column's dtype then has a say in its spelling.
    """
    places, distinct = (as_texts(column) if column.dtype == object else column).factorize()
    codes, keys = pd.factorize(np.array([*map(_key, distinct.tolist())], object), sort=True)
    return np.append(codes, -1).astype(np.int64)[places], keys.tolist()


def _key(value: object) -> str:
    spelling = spelling_of(value)
    return spelling if _WHOLE.fullmatch(spelling) else str(value).strip().removesuffix(" 00:00:00")


def as_values(keys: list[str]) -> list[Any]:
    """Released keys as truths or numbers, if all of them are spelt just as those would be."""
    if set(keys) <= {"False", "True"}:
        return [key == "True" for key in keys]
    try:
        numbers = [int(key) if _WHOLE.fullmatch(key) else float(key) for key in keys]
    except ValueError:
        return keys
    is_exact = all(key == str(n) and key != "nan" for key, n in zip(keys, numbers, strict=True))
    return numbers if is_exact else keys


def quantities(raw: RawTable, name: str) -> Floats:
    """A column's numbers, its dates as days since 1970, and its truths as 0 and 1."""
    if (kind := raw.declared_kind(name)) in ("number", "date"):
        return numbers_of(raw.column(name, kind))
    kinds, values = raw.cell_kinds(name), np.full(len(raw), np.nan)
    if (kinds == NUMBER).any():
        values = np.where(kinds == NUMBER, numbers_of(raw.column(name, "number")), values)
    if (kinds == DATE).any():
        values = np.where(kinds == DATE, numbers_of(raw.column(name, "date")), values)
    if (kinds == TEXT).any():
        texts = raw.column(name, "text")
        values = np.where(sorts_of(texts) == TRUTH, numbers_of(texts), values)
    return values


def plain_cells(raw: RawTable, name: str) -> "pd.Series[Any]":
    """A column that serves both as keys and as `quantities`.

    Each cell keeps its spelling, unless it is a number or a date that only its file's conventions
    explain, such as 1,5. That is spelt plainly.
    """
    texts = raw.column(name, "text")
    if raw.declaration(name).is_text:
        return texts
    values, kinds = quantities(raw, name), raw.cell_kinds(name)
    respelt = (kinds != TEXT) & (values != numbers_of(texts)) & ~np.isnan(values)
    if not respelt.any():
        return texts
    cells = texts.to_numpy(object)
    cells[respelt] = values[respelt]
    if (dates := respelt & (kinds == DATE)).any():
        cells[dates] = raw.column(name, "date")[dates].to_numpy(object)
    return as_texts(pd.Series(cells, dtype=object)).astype("category")
