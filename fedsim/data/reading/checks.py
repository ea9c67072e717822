"""Stops for columns that would be read otherwise than they were meant."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT, RawTable
from fedsim.dp.cells.columns import Part
from fedsim.dp.cells.table import LEAST_SHARE_OF_KIND, exact_kind
from fedsim.dp.cells.words import Words
from fedsim.dp.schema import Column, Kind
from fedsim.errors import InputError

_CODES = {"number": NUMBER, "date": DATE, "text": TEXT}
_AS_TEXT = 'declare the column with kind = "text"'
_WITH_UNIT = r"^-?\d[\d.,]*(?P<unit> [\pL°/][\pL\pN°/^]{0,11}|[mkµ]?g|[mck]m|m[lL]|°[CF])$"
_MOST_DOSES = 20  # fewer amounts, such as 10 mg and 20 mg, serve well as categories


def check_columns(raw: RawTable) -> None:
    """Makes every stop that a column's cells can cause, so that none comes after a charge."""
    for name, parts in raw.parts.items():
        declared, kind = raw.declaration(name), raw.declared_kind(name)
        if kind == "text":
            continue
        if kind is None and len(parts) > 1:
            _check_agreement(name, parts, declared)
        for part in parts:
            if kind is not None and part.labels is None:
                _check_fit(name, part, kind, declared)
            if isinstance(part.cells, Words):
                if (own := kind or exact_kind([part], declared)) == "text":
                    _check_units(name, part, part.cells)
                else:
                    part.quantities(name, own, declared)  # stops at what is ambiguous


def _check_fit(name: str, part: Part, kind: Kind, declared: Column) -> None:
    kinds = part.kinds(declared)
    misfits = (kinds != MISSING) & (kinds != _CODES[kind])
    if misfits.sum() > max(1, (kinds != MISSING).sum() / 2):
        raise InputError(
            f"{part.origin.label}, column {name!r} should hold {kind}s, but most of its values are "
            f"not, such as {part.quote(int(misfits.argmax()))}. Correct them, or {_AS_TEXT}."
        )


def _check_agreement(name: str, parts: Sequence[Part], declared: Column) -> None:
    """Stops if one source has numbers or dates where another mostly has not."""
    counts = np.array([np.bincount(part.kinds(declared), minlength=4) for part in parts])
    present = counts.sum(axis=1) - counts[:, MISSING]
    for kind in ("number", "date"):
        share = counts[:, _CODES[kind]] / present.clip(1)
        has, lacks = (share >= LEAST_SHARE_OF_KIND), (share < 0.5)
        if (has := has & (present > 2)).any() and (lacks := lacks & (present > 2)).any():
            one, other = parts[has.argmax()], parts[lacks.argmax()]
            odd = ~np.isin(other.kinds(declared), (MISSING, _CODES[kind]))
            usual = one.kinds(declared) == _CODES[kind]
            raise InputError(
                f"Column {name!r} holds {kind}s in {one.origin.label}, such as "
                f"{one.quote(int(usual.argmax()))}, but not in {other.origin.label}, which has "
                f"{other.quote(int(odd.argmax()))}. Write it alike in every file, or {_AS_TEXT}."
            )


def _check_units(name: str, part: Part, cells: Words) -> None:
    if len(cells.distinct) <= _MOST_DOSES:
        return
    counts = cells.counts() * (cells.distinct.kinds != MISSING)
    found = pc.extract_regex(cells.distinct.strings, _WITH_UNIT)
    fits = np.asarray(found.is_valid())
    if counts[fits].sum() > counts.sum() / 2 and len(found.filter(fits).field(0).unique()) <= 3:
        raise InputError(
            f"{part.origin.label}, column {name!r} holds numbers with a unit, such as "
            f"{part.quote(int(fits[cells.codes].argmax()))}. Remove the unit, or {_AS_TEXT}."
        )
