"""The same rows in two sources, which would put each of their people at twice the risk."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.data.reading.names import match_column
from fedsim.data.reading.typed import Sheet
from fedsim.dp.cells import DATE, TEXT
from fedsim.dp.cells.columns import SourceCells
from fedsim.dp.cells.spellings import date_orders, parse_dates
from fedsim.dp.cells.words import Words, pool, widened
from fedsim.errors import InputError

Hashes = NDArray[np.uint64]

LEAST_SHARED_ROWS = 10


def check_for_repeats(sheets: Sequence[Sheet], labels: Sequence[str]) -> None:
    """Stops if two sources share more rows than chance explains, in any order or format."""
    columns = [
        [sheet.columns[own] for sheet, own in zip(sheets, names, strict=True) if own is not None]
        for name in sheets[0].header
        if None not in (names := [match_column(name, sheet.header) for sheet in sheets])
    ]
    pool(part.cells for parts in columns for part in parts)
    lengths = np.array([sheet.rows for sheet in sheets])
    owners = np.repeat(np.arange(len(labels)), lengths)
    whole, unkeyed = np.zeros((2, len(owners)), np.uint64)
    for parts in columns:
        values = [_values(part) for part in parts]
        hashes = pd.util.hash_array(np.concatenate(values))
        whole = pd.util.hash_array(whole) ^ hashes
        if not all(map(_counts_rows, values)):
            unkeyed = pd.util.hash_array(unkeyed) ^ hashes
    pair = _copies(whole, lengths, len(columns)) or _overlap(unkeyed, owners, lengths)
    if pair:
        raise InputError(
            f"{labels[pair[0]]} and {labels[pair[1]]} hold the same rows, and a row that is used "
            "twice has less privacy than is stated. Leave one of them out, or remove those rows."
        )


def _values(part: SourceCells) -> NDArray[np.float64]:
    """A number for each cell, the same however the cell is stored."""
    cells = part.cells if part.labels is None else part.labels
    if isinstance(cells, Words):
        strings, kinds = cells.distinct.strings, cells.distinct.kinds
        hashes = pd.util.hash_array(np.asarray(pc.utf8_lower(strings)), categorize=False) >> 30
        values = np.where(kinds == TEXT, hashes, cells.distinct.under(part.origin.usual_decimal))
        if (kinds == DATE).any():
            day_first, _ = date_orders(strings, cells.counts(), part.origin.day_first)
            values = np.fmax(values, _seconds(parse_dates(strings, day_first != 0)))
        values = values[cells.codes]
    else:
        values = _seconds(cells) if cells.dtype.kind == "M" else widened(cells)
    mantissas, exponents = np.frexp(values)  # formats keep different numbers of digits
    rounded = np.ldexp(np.rint(mantissas * 2**34), exponents - 34) + 0.0
    return np.where(np.isnan(values), -np.inf, rounded)


def _seconds(times: NDArray[np.datetime64]) -> NDArray[np.float64]:
    return np.asarray(np.floor((times - np.datetime64(0, "s")) / np.timedelta64(1, "s")))


def _counts_rows(values: NDArray[np.float64]) -> bool:
    """Whether a column may be a site's own numbering or calendar, which other sites repeat."""
    return all(
        (each == np.rint(each)).all() and len(pd.unique(each)) == len(each)
        for each in (values[:100], values)
    )


def _copies(rows: Hashes, lengths: NDArray[np.int64], width: int) -> tuple[int, int] | None:
    """Two sources that are wholly alike, and too varied to be so by chance."""
    seen: dict[bytes, int] = {}
    for place, (start, stop) in enumerate(pairwise(np.cumsum([0, *lengths]))):
        own = rows[start:stop]
        variety = (len(pd.unique(own)) - 1) * width
        if variety >= 8 + 2 * np.log2(len(lengths)):
            own = np.sort(own)
        elif not variety or len(own) < 20 + 2 * np.log2(len(lengths)):
            continue
        if (first := seen.setdefault(own.tobytes(), place)) != place:
            return first, place
    return None


def _overlap(
    rows: Hashes, owners: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[int, int] | None:
    """Two sources whose rows pair up far more often than those within one source do."""
    order = np.argsort(rows, kind="stable")
    _, starts, counts = np.unique(rows[order], return_index=True, return_counts=True)
    first, second = (owners[order[starts[counts == 2] + step]] for step in (0, 1))
    by_chance = ((first == second).sum() + 3) / max(1, (lengths * (lengths - 1) / 2).sum())
    pairs, shared = np.unique(np.c_[first, second][first != second], axis=0, return_counts=True)
    sizes = lengths[pairs]
    least = np.maximum(4 * by_chance * sizes.prod(axis=1), sizes.min(axis=1) / 10)
    found = pairs[shared >= least.clip(LEAST_SHARED_ROWS)]
    return (int(found[0, 0]), int(found[0, 1])) if len(found) else None
