"""A query: what each row adds to a sum. Whoever holds the rows clips that, and adds it up."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Categories
from fedsim.dp.queries.rows import CodedTable, Selection
from fedsim.errors import InputError
from fedsim.settings import Settings

# A row adds whole numbers of steps, of a length of at most STEPS_PER_UNIT. Sums are then exact in
# any order, and rounding cannot raise the sensitivity.
STEPS_PER_UNIT = 2**24
MAX_CELLS = 2**24
JUST_UNDER_ONE = 1 - 2.0**-30  # covers the rounding in a length
# A factor's entries are whole numbers of these parts, so that products of 2**26 rows fit 64 bits.
FACTOR_PARTS = 2**13
_ROWS_A_BLOCK = 1 << 15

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


class Beside(NamedTuple):
    """A row adds a vector to the sum's first line, and as for `Outer` to the square below that.

    The two share one bound. The vector is cut to it, and the square to what the vector leaves.
    """

    vectors: NDArray[np.float64]
    factors: Sequence[NDArray[np.float64]]


class Factored(NamedTuple):
    """For each factor, a row picks one of its rows, and adds that times each of its own weights.

    The sum has shape [the factors' widths together, weights]. It is found from histograms of the
    weights, so no row's contribution is ever formed. All of a person's rows count, each for less.

    Args:
        factors: Matrices of up to 255 rows, with entries from -1 to 1, as `on_grid` rounds them.
        picks: For each factor, the number that each row picks. One past its end adds nothing.
        weights: [weights, rows].
        reach: For each row, a length that its weights could have had. It is then shortened as if
            they did, so that the clipping need not depend on its label.
    """

    factors: Sequence[NDArray[np.floating]]
    picks: Sequence[NDArray[np.uint8]]
    weights: NDArray[np.floating]
    reach: NDArray[np.floating] | float = 0.0


Contributions = NDArray[Any] | Cells | Outer | Beside | Factored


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

    # For a sum whose rows each take much memory. It is exact, so parts add up to the same.
    _in_parts: ClassVar[bool] = False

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
            An array of the query's shape for each row, or their `Cells`, `Outer`, `Beside` or
            `Factored` form. A contribution that is not finite counts as zero.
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
    parts = (rows.parts if query._in_parts else ()) or [rows]
    return np.asarray(reduce(np.add, (_clipped_steps(query, part, public) for part in parts)))


def _clipped_steps(query: Query, rows: CodedTable, public: Arrays) -> NDArray[np.int64]:
    size, counted = query.size, rows.selection(query.filters)
    with np.errstate(all="ignore"):  # a warning would tell of a private value
        found = query.per_row(rows, public)
        if isinstance(found, Outer):
            return _outer_steps(query, found, rows, counted, size)
        if isinstance(found, Beside):
            return _beside_steps(query, found, rows, counted)
        if isinstance(found, Factored):
            return _factored_steps(query, found, rows)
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
        steps = in_steps(amounts * is_inside / query.l2_bound, places)
    if not isinstance(found, Cells):
        return np.array([own.sum(axis=0) for own in _by_party(steps, owners[:, 0], rows.parties)])
    totals = np.zeros(rows.parties * size, np.int64)
    np.add.at(totals, owners * size + places * is_inside, steps)
    return totals.reshape(rows.parties, size)


def _beside_steps(
    query: Query, found: Beside, rows: CodedTable, counted: Selection
) -> NDArray[np.int64]:
    vectors = _by_row(query, np.asarray(found.vectors, np.float64), len(rows))
    steps = in_steps(vectors[counted] / query.l2_bound)
    left = np.sqrt(STEPS_PER_UNIT**2 - np.einsum("ij,ij->i", steps, steps))  # whole, and so exact
    size = query.size - steps.shape[1]
    squares = _outer_steps(query, Outer(found.factors), rows, counted, size, left)
    lines = [own.sum(axis=0) for own in _by_party(steps, rows.owners[counted], rows.parties)]
    return np.hstack([lines, squares])


def _outer_steps(
    query: Query,
    found: Outer,
    rows: CodedTable,
    counted: Selection,
    size: int,
    most: Floats | int = STEPS_PER_UNIT,
) -> NDArray[np.int64]:
    """A square of `size` cells, to which each row adds a length of at `most` so many steps."""
    factors = [_by_row(query, np.asarray(each, np.float64), len(rows)) for each in found.factors]
    if any(each.shape[1] ** 2 != size for each in factors):
        raise InputError(f"{type(query).__name__}.per_row gave rows of the wrong shape.")
    assert len(rows) * STEPS_PER_UNIT < 2**53  # or floats would not add exactly
    owners, totals = rows.owners[counted], np.zeros((rows.parties, size), np.int64)
    persons = rows.persons_at_parties(counted) if found.by_person else None
    unit = STEPS_PER_UNIT / query.l2_bound
    for factor in _in_roots([each[counted] for each in factors], unit=unit, most=most):
        vectors, holders = factor, owners
        if persons is not None:
            _, firsts, places = np.unique(persons, return_index=True, return_inverse=True)
            sums = np.zeros((len(firsts), factor.shape[1]))
            np.add.at(sums, places, factor)
            vectors, holders = sums / math.sqrt(rows.rows_per_person), owners[firsts]
        totals += np.array([*map(_products, _by_party(vectors, holders, rows.parties))])
    return totals


def _in_roots(
    factors: Sequence[Floats], *, unit: Floats | float, most: Floats | int
) -> Iterator[Floats]:
    """Each factor, scaled so that a product of 1 is a `unit` of steps, and each row cut to `most`.

    The length of a row's products is at most its vectors' squared lengths together. The cut leaves
    room for rounding each entry by a half.
    """
    rounding = math.sqrt(sum(each.shape[1] for each in factors)) / 2
    longest = np.maximum(np.sqrt(most) * JUST_UNDER_ONE - rounding, 0)
    lengths = np.sqrt(sum(np.einsum("ij,ij->i", each, each) for each in factors))
    scales = np.fmin(np.sqrt(unit), longest / lengths)[:, None]
    for factor in factors:
        vectors = factor * scales
        vectors[~np.isfinite(lengths)] = 0
        yield vectors


def _products(vectors: Floats) -> NDArray[np.int64]:
    """The sum of v v', flat. The vectors are made whole in place, so that floats add it exactly."""
    np.rint(vectors, out=vectors)
    return np.asarray((vectors.T @ vectors).ravel(), np.int64)


def _by_party(array: NDArray[Any], owners: NDArray[np.int64], parties: int) -> list[NDArray[Any]]:
    if parties == 1:
        return [array]
    ends = np.cumsum(np.bincount(owners, minlength=parties))
    return np.split(array[np.argsort(owners, kind="stable")], ends[:-1])


def _by_row(query: Query, array: NDArray[Any], rows: int) -> NDArray[Any]:
    if array.shape[:1] != (rows,):
        raise InputError(f"{type(query).__name__}.per_row must give one entry for each row.")
    return array.reshape(rows, math.prod(array.shape[1:]))


def in_steps(amounts: Floats, places: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Each row cut to a length of 1 and rounded towards zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", amounts, amounts))
    plain_sums = np.abs(amounts).sum(axis=1)
    if places is not None and places.ndim == 2 and places.shape[1] > 1:
        # Amounts that fall in one cell add up.
        repeats = (np.diff(np.sort(places, axis=1), axis=1) == 0).any(axis=1)
        lengths = np.where(repeats, plain_sums, lengths)
    # Whole steps that add up to at most 1 are within the bound exactly, and are left as they are.
    scales = np.where(plain_sums <= 1, 1, np.minimum(1, JUST_UNDER_ONE / lengths))
    steps = np.trunc(amounts * (scales * STEPS_PER_UNIT)[:, None])
    steps[~np.isfinite(lengths)] = 0
    return np.asarray(steps, np.int64)


def cut(vectors: Floats, bound: float) -> Floats:
    """Each row shortened to at most `bound`. One whose length is not finite becomes zero."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        shortened: Floats = vectors * (bound / np.maximum(lengths, bound))[:, None]
    shortened[~np.isfinite(lengths)] = 0
    return shortened


def bounded_steps(vectors: Floats, shares: Floats, *, outer: bool) -> NDArray[np.int64]:
    """The sum, in steps, of the vectors or of their `outer` products, whatever they hold.

    Each is cut to a length of 1, weighted by its share and made whole, so the sum is exact. The
    `shares` of one unit's rows must add up to at most 1.
    """
    assert len(vectors) * STEPS_PER_UNIT < 2**53  # or floats would not add exactly
    scales = shares * STEPS_PER_UNIT
    if outer:
        with np.errstate(all="ignore"):
            return _products(*_in_roots([vectors], unit=scales, most=scales))
    total = np.trunc(cut(vectors, JUST_UNDER_ONE) * scales[:, None]).sum(axis=0)
    return np.asarray(total, np.int64)


def on_grid(factor: NDArray[np.floating]) -> NDArray[np.float64]:
    """A factor as a `Factored` sum takes it: between -1 and 1, and in whole parts."""
    parts = np.rint(np.nan_to_num(np.asarray(factor, float)).clip(-1, 1) * FACTOR_PARTS)
    return np.asarray(parts / FACTOR_PARTS)


def _factored_steps(query: Query, found: Factored, rows: CodedTable) -> NDArray[np.int64]:
    """In whole numbers throughout. Only the total is rounded, by under one step in each cell."""
    count, parties = len(rows), rows.parties
    weights = np.asarray(found.weights, np.float64) / query.l2_bound
    fits = weights.ndim == 2 and len(found.factors) == len(found.picks)
    fits = fits and all(each.ndim == 2 and len(each) < 256 for each in found.factors)
    fits = fits and sum(each.shape[1] for each in found.factors) * len(weights) == query.size
    if not (fits and {weights.shape[1:], *(each.shape for each in found.picks)} == {(count,)}):
        raise InputError(f"{type(query).__name__}.per_row gave factors of the wrong shape.")
    assert count * STEPS_PER_UNIT * FACTOR_PARTS < 2**63
    factors = [np.vstack([on_grid(each), np.zeros(each.shape[1])]) for each in found.factors]
    squares = [np.einsum("ij,ij->i", each, each) for each in factors]
    sizes = np.fmax(np.sqrt(np.einsum("ij,ij->j", weights, weights)), found.reach / query.l2_bound)
    shares = rows.shares(query.filters) * np.isfinite(weights).all(axis=0)
    room = STEPS_PER_UNIT * JUST_UNDER_ONE - math.sqrt(query.size)
    totals = [np.zeros((len(weights), parties * len(each)), np.int64) for each in factors]
    for start in range(0, count, _ROWS_A_BLOCK):
        block = slice(start, start + _ROWS_A_BLOCK)
        picks = [
            np.minimum(np.asarray(each[block], np.uint8), len(factor) - 1)
            for each, factor in zip(found.picks, factors, strict=True)
        ]
        square = sum(_picked(own, each) for own, each in zip(squares, picks, strict=True))
        # Never taken as shorter than one part, so that a block's histogram is exact in floats.
        lengths = sizes[block] * np.sqrt(np.maximum(square, FACTOR_PARTS**-2.0))
        steps = np.trunc(weights[:, block] * (room * shares[block] / np.maximum(lengths, 1)))
        steps[~np.isfinite(steps)] = 0
        for total, each, factor in zip(totals, picks, factors, strict=True):
            cells = rows.owners[block] * len(factor) + each
            for own, amounts in zip(total, steps, strict=True):
                own += np.bincount(cells, amounts, len(own)).astype(np.int64)
    parts = [
        total.reshape(len(weights), parties, -1) @ (factor * FACTOR_PARTS).astype(np.int64)
        for total, factor in zip(totals, factors, strict=True)
    ]
    exact = np.concatenate(parts, axis=2).transpose(1, 2, 0).reshape(parties, -1)
    return np.asarray(exact // FACTOR_PARTS)


def _picked(squares: NDArray[np.float64], picks: NDArray[np.uint8]) -> NDArray[np.float64] | float:
    """A factor whose rows are equally long needs no look at the picks."""
    return float(squares[0]) if (squares[:-1] == squares[0]).all() else squares.take(picks)
