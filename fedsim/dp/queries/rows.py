"""The rows that queries run on: whose they are, their cells, and which of them count."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.queries.axes import Axis, Categories, Codes, numbers_of

if TYPE_CHECKING:
    import pandas as pd

Selection = NDArray[np.intp] | slice
Derived = TypeVar("Derived")

_MOST_BYTES_REMEMBERED = 1 << 28
_ROWS_A_PART, _ROWS_A_PARTY = 1 << 13, 200


def within_cap(persons: Codes, limit: int) -> NDArray[np.bool_]:
    """Marks at most `limit` rows of each person, evenly spread through that person's rows.

    Which of a person's rows stay depends on no one else's rows.
    """
    order = np.argsort(persons, kind="stable")
    _, starts, sizes = np.unique(persons[order], return_index=True, return_counts=True)
    ranks = np.arange(len(persons)) - starts.repeat(sizes)
    totals = sizes.repeat(sizes)
    kept = np.empty(len(persons), np.bool_)
    kept[order] = (ranks * limit + totals // 2) % totals < limit
    return kept


def within_site_cap(persons: Codes, sites: Codes, most: int) -> NDArray[np.bool_]:
    """Marks each person's rows at the `most` sites where that person has most rows."""
    width = sites.max(initial=0) + 1
    pairs, pair_of_row, rows = np.unique(
        persons * width + sites, return_inverse=True, return_counts=True
    )
    order = np.lexsort((-rows, pairs // width))
    holders = pairs[order] // width
    kept = np.empty(len(pairs), np.bool_)
    kept[order] = np.arange(len(pairs)) - holders.searchsorted(holders) < most
    return kept[pair_of_row]


class CodedTable:
    """Rows of one party or many, remembering each axis's codes between queries.

    With `persons`, which numbers each row's person (-1 for nobody: the row is left out), a query
    counts at most `rows_per_person` rows of each person at each party. One person then moves an
    answer that many times further than one row does, and the noise must grow to match.
    """

    def __init__(
        self,
        table: "pd.DataFrame",
        owners: Codes | None = None,
        parties: int = 1,
        *,
        persons: Codes | None = None,
        rows_per_person: int = 1,
    ) -> None:
        self.table = table
        self.parties = parties
        self.rows_per_person = rows_per_person
        self.owners = np.zeros(len(table), np.int64) if owners is None else owners
        self._persons = persons
        self._codes: dict[Axis, NDArray[np.unsignedinteger]] = {}
        self._selections: dict[tuple[Categories, ...], Selection] = {}
        self._shares: dict[tuple[Categories, ...], NDArray[np.float64]] = {}
        self._derived: dict[type, tuple[object, Any]] = {}

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def parts(self) -> list["CodedTable"]:
        """The rows in tables that fit the processor's cache, or none if these rows already do.

        All of a person's rows are in one part.
        """
        count = len(self) // max(_ROWS_A_PART, _ROWS_A_PARTY * self.parties)
        if count < 2:
            return []
        persons, size = self._persons, -(-len(self) // count)
        picks: list[Selection] = [slice(at, at + size) for at in range(0, len(self), size)]
        if persons is not None:
            homes = persons % count
            picks = [np.flatnonzero(homes == home) for home in np.unique(homes)]
        return [
            CodedTable(
                self.table.iloc[rows],
                self.owners[rows],
                self.parties,
                persons=None if persons is None else persons[rows],
                rows_per_person=self.rows_per_person,
            )
            for rows in picks
        ]

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A column as floats, NaN where it is missing. Dates are days since 1970."""
        return numbers_of(self.table[column])

    def cells(self, axes: tuple[Axis, ...]) -> Codes:
        """Each row's position in a flattened table of these axes."""
        cells = np.zeros(len(self), np.int64)
        for axis in axes:
            cells = cells * axis.size + self._codes_of(axis)
        return cells

    def selection(self, where: tuple[Categories, ...] = ()) -> Selection:
        """The rows that hold a listed value in each of these columns, within the cap."""
        if not where and self._persons is None:
            return slice(None)
        if where not in self._selections:
            self._make_room(self._selections, bytes_a_row=8)
            rows = self._listed(where)
            if (holders := self.persons_at_parties(rows)) is not None:
                rows = rows[within_cap(holders, self.rows_per_person)]
            self._selections[where] = rows
        return self._selections[where]

    def shares(self, where: tuple[Categories, ...] = ()) -> NDArray[np.float64]:
        """In place of a `selection`: a weight for each row. A person's total at most the cap."""
        if where not in self._shares:
            rows, shares = self._listed(where), np.zeros(len(self))
            shares[rows] = 1
            if (holders := self.persons_at_parties(rows)) is not None:
                _, holder, sizes = np.unique(holders, return_inverse=True, return_counts=True)
                shares[rows] = np.minimum(1, self.rows_per_person / sizes[holder])
            self._shares = {where: shares}
        return self._shares[where]

    def _listed(self, where: tuple[Categories, ...]) -> NDArray[np.intp]:
        kept = np.ones(len(self), np.bool_) if self._persons is None else self._persons >= 0
        for axis in where:
            kept &= self._codes_of(axis) < len(axis.values)
        return np.flatnonzero(kept)

    def persons_at_parties(self, rows: Selection) -> Codes | None:
        """A number for each of these rows' person and party, if rows have persons."""
        if self._persons is None:
            return None
        return self._persons[rows] * self.parties + self.owners[rows]

    def derived(self, key: object, derive: Callable[["CodedTable"], Derived]) -> Derived:
        """What `derive` makes of the rows, kept until another key of the same type comes."""
        if type(key) not in self._derived or self._derived[type(key)][0] != key:
            self._derived.pop(type(key), None)
            self._derived[type(key)] = key, derive(self)
        found: Derived = self._derived[type(key)][1]
        return found

    def _make_room(self, remembered: dict[Any, Any], *, bytes_a_row: int) -> None:
        """Drops the oldest, so that a long run of different queries cannot fill a site's memory."""
        if len(remembered) * len(self) * bytes_a_row > _MOST_BYTES_REMEMBERED:
            del remembered[next(iter(remembered))]

    def _codes_of(self, axis: Axis) -> NDArray[np.unsignedinteger]:
        if axis not in self._codes:
            self._make_room(self._codes, bytes_a_row=2)
            self._codes[axis] = axis.codes(self.table).astype(np.min_scalar_type(axis.size))
        return self._codes[axis]
