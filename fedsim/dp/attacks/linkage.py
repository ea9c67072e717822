"""Linkage (Sweeney 2002): joining a table with no identifiers to one that names people."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedsim.dp.attacks.classes import Codes, checked_columns, classes_of, codes_of
from fedsim.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class Linkage:
    """What `link` finds.

    Attributes:
        on: The columns that were joined on.
        rows: How many rows the table has.
        matched: How many have at least one outside match.
        found: How many share their values with one outside row, and with no other row of either
            table.
        correct: How many found rows have identifiers that agree, if that can be told.
        candidates: Each row's number of outside matches.
        people: A line for each found row, indexed by place in both tables: the outside row, and the
            released row's other columns.
    """

    on: tuple[str, ...]
    rows: int
    matched: int
    found: int
    correct: int | None
    candidates: Codes = field(repr=False)
    people: pd.DataFrame = field(repr=False)


def link(
    table: pd.DataFrame,
    outside: pd.DataFrame,
    *,
    on: str | Sequence[str],
    identifiers: str | Sequence[str] = (),
) -> Linkage:
    """Drops the table's `identifiers`, then joins it to `outside` on the quasi-identifiers.

    Text matches whatever its case and outer spaces, and a missing value matches nothing.

    Args:
        table: The table to be released.
        outside: A table that names people, such as a public register.
        on: The quasi-identifiers, which both tables have.
        identifiers: The table's columns that name people. Those that `outside` has too serve only
            to check the result.

    Returns:
        How many rows were found, and what is learnt of each.

    Example:
        >>> import pandas as pd
        >>> from fedsim.dp import attacks
        >>> table = pd.DataFrame({"age": [30, 30, 41], "illness": ["flu", "cold", "gout"]})
        >>> register = pd.DataFrame({"name": ["Ana", "Ben"], "age": [30, 41]})
        >>> attacks.link(table, register, on="age").people.values.tolist()
        [['Ben', 41, 'gout']]
    """
    names = checked_columns(table, on, label="The table")
    checked_columns(outside, names, label="The outside table")
    dropped = checked_columns(table, identifiers, label="The table") if len(identifiers) else []
    if both := [name for name in dropped if name in names]:
        raise InputError(f"{both[0]!r} cannot be both dropped and joined on.")
    rows, codes = len(table), [_joint_codes(table, outside, name) for name in names]
    classes, complete = classes_of(codes), np.all(codes, axis=0)
    ours, theirs = classes[:rows], np.flatnonzero(complete[rows:])
    sizes = np.bincount(ours, minlength=classes.max() + 1)
    candidates = np.bincount(classes[rows + theirs], minlength=len(sizes))[ours]
    found = np.flatnonzero((candidates == 1) & (sizes[ours] == 1))
    partner = np.zeros(len(sizes), np.int64)
    partner[classes[rows + theirs]] = theirs
    partners = partner[ours[found]]

    checks = [_joint_codes(table, outside, name) for name in dropped if name in outside]
    agree = [(each[found] == each[rows + partners]) & (each[found] > 0) for each in checks]
    learnt = table.drop(columns=[*dropped, *names]).take(found).reset_index(drop=True)
    learnt.columns = [f"{name} (released)" if name in outside else name for name in learnt]
    people = pd.concat([outside.take(partners).reset_index(drop=True), learnt], axis=1)
    people.index = pd.MultiIndex.from_arrays([found, partners], names=["row", "outside row"])
    return Linkage(
        on=tuple(names),
        rows=rows,
        matched=int(np.count_nonzero(candidates)),
        found=len(found),
        correct=int(np.all(agree, axis=0).sum()) if agree else None,
        candidates=candidates,
        people=people,
    )


def _joint_codes(table: pd.DataFrame, outside: pd.DataFrame, name: str) -> Codes:
    """One numbering of a column's values over the rows of both tables, with 0 for missing."""
    (our_codes, ours), (their_codes, theirs) = _distinct(table[name]), _distinct(outside[name])
    kinds = [_kind(values) for values in (ours, theirs) if len(values)]
    if len(set(kinds)) > 1:
        raise InputError(
            f"{name!r} holds {kinds[0]} in the table but {kinds[1]} in the outside table, so "
            "nothing could match. Write it the same way in both."
        )
    joint = np.append(codes_of(pd.concat([ours, theirs], ignore_index=True)), 0)
    places = np.append(our_codes, np.where(their_codes < 0, -1, their_codes + len(ours)))
    return joint[places]


def _distinct(column: "pd.Series[Any]") -> "tuple[Codes, pd.Series[Any]]":
    codes, distinct = column.factorize()
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = distinct.astype(distinct.categories.dtype)
    values = pd.Series(distinct).infer_objects()
    if _kind(values) == "text":
        values = values.astype(str).str.strip().str.casefold()
    return codes, values.astype(np.int8) if values.dtype.kind == "b" else values


def _kind(values: "pd.Series[Any]") -> str:
    kind = values.dtype.kind
    return "dates" if kind == "M" else "numbers" if kind in "biuf" else "text"
