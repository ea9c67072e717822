"""A query: what each row adds to a sum. Whoever holds the rows clips that, and adds it up."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.queries.axes import Categories
from fedsim.dp.queries.rows import CodedTable, Selection
from fedsim.errors import InputError
from fedsim.settings import Settings

# A row adds whole numbers of steps, of a length of at most STEPS_PER_UNIT. Sums are then exact in
# any order, and rounding cannot raise the sensitivity.
STEPS_PER_UNIT = 2**24
MAX_CELLS = 2**24
JUST_UNDER_ONE = 1 - 2.0**-30  # covers the rounding in a length

Arrays = Mapping[str, NDArray[Any]]


class Sensitivity(NamedTuple):
    """The furthest that one row moves an answer, in the query's units, by each norm."""

    l1: float
    l2: float


class Cells(NamedTuple):
    """For each row, the places in the flattened sum that it adds to, and what it adds there.

    Args:
        places: A row for each of the table's, with one axis or two.
        values: Of the same shape. With none, a row adds 1 at each of its places.
    """

    places: NDArray[np.integer]
    values: NDArray[np.floating] | None = None


class Outer(NamedTuple):
    """A row adds v v' to a square sum, for its vector v in each of the `factors`.

    Each factor has a row for each of the table's. With `by_person`, the vectors of a person's rows
    are added up first, and the product is divided by the most rows that count of one person.
    """

    factors: Sequence[NDArray[np.float64]]
    by_person: bool = False


Contributions = NDArray[Any] | Cells | Outer


class Query(Settings):
    """A sum over rows, described by its fields so that it can be sent to a site.

    A subclass gives its `shape` and `per_row`, and its `l2_bound` if that is not 1.

    Example:
        >>> from fedsim.core import Query
        >>> class Total(Query):
        ...     column: str
        ...     def per_row(self, rows, public):
        ...         return rows.numbers(self.column)
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the sum. By default it is one number."""
        return ()

    @property
    def l2_bound(self) -> float:
        """The length that each row's contribution is cut to. The noise is in proportion to it."""
        return 1.0

    @property
    def sensitivity(self) -> Sensitivity:
        """How far adding or removing a row moves the answer, in units of `l2_bound`."""
        return Sensitivity(math.sqrt(self.size), 1.0)

    @property
    def replacement_sensitivity(self) -> Sensitivity:
        """How far replacing a row moves it."""
        return Sensitivity(2 * self.sensitivity.l1, 2.0)

    @property
    def filters(self) -> tuple[Categories, ...]:
        """Only rows with a listed value in each of these columns count."""
        return ()

    @property
    def size(self) -> int:
        """How many numbers the sum has."""
        return math.prod(self.shape)

    def per_row(self, rows: CodedTable, public: Arrays) -> Contributions:
        """What each row adds, which must follow from that row and the public arrays alone.

        Args:
            rows: The table, whose `numbers(column)` and `cells(axes)` read its columns.
            public: The arrays that came with the request.

        Returns:
            An array of the query's shape for each row, or their `Cells` or `Outer`. A contribution
            that is not finite counts as zero.
        """
        raise NotImplementedError

    def steps(self, rows: CodedTable) -> NDArray[np.int64]:
        """The exact, clipped sum of a query that needs no public arrays.

        Args:
            rows: The table.

        Returns:
            Whole steps of the query's bound, with a row for each party.
        """
        return clipped_steps(self, rows, {})


def clipped_steps(query: Query, rows: CodedTable, public: Arrays) -> NDArray[np.int64]:
    """The exact sum, in steps of the query's bound: a row for each party, a column for each cell.

    Whatever `per_row` returns, one row moves it by a length of at most STEPS_PER_UNIT.
    """
    size, counted = query.size, rows.selection(query.filters)
    with np.errstate(all="ignore"):  # a warning would tell of a private value
        found = query.per_row(rows, public)
        if isinstance(found, Outer):
            return _outer_steps(query, found, rows, counted)
        where, values = found if isinstance(found, Cells) else (np.arange(size), found)
        places, owners = np.asarray(where, np.int64), rows.owners[counted, None]
        if isinstance(found, Cells):
            places = _by_row(query, places, len(rows))[counted]
        is_inside = (places >= 0) & (places < size)
        if values is None and places.shape[1] == 1 and query.l2_bound == 1:
            flat = (owners * size + places)[is_inside]
            counts = np.bincount(flat, minlength=rows.parties * size)
            return counts.reshape(rows.parties, size) * STEPS_PER_UNIT
        given = np.ones(places.shape) if values is None else values
        amounts = _by_row(query, np.asarray(given, np.float64), len(given))
        amounts = amounts if values is None else _by_row(query, amounts, len(rows))[counted]
        if amounts.shape[1] != places.shape[-1]:
            raise InputError(f"{type(query).__name__}.per_row gave rows of the wrong shape.")
        steps = _in_steps(amounts * is_inside / query.l2_bound, places)
    if not isinstance(found, Cells):
        return np.array([own.sum(axis=0) for own in _by_party(steps, owners[:, 0], rows.parties)])
    totals = np.zeros(rows.parties * size, np.int64)
    np.add.at(totals, owners * size + places * is_inside, steps)
    return totals.reshape(rows.parties, size)


def _outer_steps(
    query: Query, found: Outer, rows: CodedTable, counted: Selection
) -> NDArray[np.int64]:
    """The vectors are made whole, so that their products add up exactly in floats."""
    width, owners = math.isqrt(query.size), rows.owners[counted]
    factors = [_by_row(query, np.asarray(each, np.float64), len(rows)) for each in found.factors]
    if any(each.shape[1] ** 2 != query.size for each in factors):
        raise InputError(f"{type(query).__name__}.per_row gave rows of the wrong shape.")
    factors = [each[counted] for each in factors]
    root = math.sqrt(STEPS_PER_UNIT)
    longest = max(root * JUST_UNDER_ONE - math.sqrt(width * len(factors)) / 2, 0)  # room to round
    lengths = np.sqrt(sum(line * line for each in factors for line in each.T))
    scales = np.minimum(root / math.sqrt(query.l2_bound), longest / lengths)[:, None]
    persons = rows.persons_at_parties(counted) if found.by_person else None
    assert len(rows) * STEPS_PER_UNIT < 2**53
    totals = np.zeros((rows.parties, query.size), np.int64)
    for factor in factors:
        vectors, holders = factor * scales, owners
        vectors[~np.isfinite(lengths)] = 0
        if persons is not None:
            _, firsts, places = np.unique(persons, return_index=True, return_inverse=True)
            sums = np.zeros((len(firsts), width))
            np.add.at(sums, places, vectors)
            vectors, holders = sums / math.sqrt(rows.rows_per_person), owners[firsts]
        parts = _by_party(np.rint(vectors, out=vectors), holders, rows.parties)
        totals += np.array([(own.T @ own).ravel() for own in parts], np.int64)
    return totals


def _by_party(array: NDArray[Any], owners: NDArray[np.int64], parties: int) -> list[NDArray[Any]]:
    if parties == 1:
        return [array]
    ends = np.cumsum(np.bincount(owners, minlength=parties))
    return np.split(array[np.argsort(owners, kind="stable")], ends[:-1])


def _by_row(query: Query, array: NDArray[Any], rows: int) -> NDArray[Any]:
    if array.shape[:1] != (rows,):
        raise InputError(f"{type(query).__name__}.per_row must give one entry for each row.")
    return array.reshape(rows, math.prod(array.shape[1:]))


def _in_steps(amounts: NDArray[np.float64], places: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each row cut to a length of 1 and rounded towards zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", amounts, amounts))
    plain_sums = np.abs(amounts).sum(axis=1)
    if places.ndim == 2 and places.shape[1] > 1:  # amounts in one cell add up
        repeats = (np.diff(np.sort(places, axis=1), axis=1) == 0).any(axis=1)
        lengths = np.where(repeats, plain_sums, lengths)
    # Whole steps that add up to at most 1 are within the bound exactly, and are left as they are.
    scales = np.where(plain_sums <= 1, 1, np.minimum(1, JUST_UNDER_ONE / lengths))
    steps = np.trunc(amounts * (scales * STEPS_PER_UNIT)[:, None])
    steps[~np.isfinite(lengths)] = 0
    return np.asarray(steps, np.int64)
