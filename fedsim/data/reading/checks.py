"""Stops for rows and columns that would be read otherwise than they were meant."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from fedsim.data.reading.body import FOOTER_KEPT
from fedsim.data.reading.delimited import Record
from fedsim.data.reading.heading import TITLE_REMEDY, compare
from fedsim.data.reading.hints import Hints
from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT, RawTable
from fedsim.dp.cells.columns import CODES, SourceCells
from fedsim.dp.cells.spellings import matches, spellings_of
from fedsim.dp.cells.table import LEAST_SHARE_OF_KIND
from fedsim.dp.cells.words import Words
from fedsim.errors import InputError

_AS_TEXT = 'declare the column with kind = "text"'
_WITH_UNIT = r"^-?\d[\d.,]*(?P<unit> [\pL°/][\pL\pN°/^]{0,11}|[mkµ]?g|[mck]m|m[lL]|°[CF])$"
_UNIT_OR_RULE = re.compile(r"\(.*\)|\[.*\]|[-=:]{3,}")
_MOST_DOSES = 20  # fewer amounts, such as 10 mg and 20 mg, serve well as categories
_SUMMARY = (
    r"(?i)^(?:(?:grand|sub)[ -]?)?(?:totals?|totale|totaal|sum|summe|suma|somme|gesamt\w*|mean|"
    r"average)(?::| \(.*\)| result)?$"
)


def check_for_units(records: Sequence[Record], hints: Hints, label: str) -> None:
    """Stops if the first row has no number, and words of another sort than the other rows'."""
    if hints.skip_rows is None and len(records) > 2 and (oddity := _oddity(*records)):
        raise InputError(
            f"{label}: the first row has {oddity}, and may hold units or names. To skip it, pass "
            "--skip-rows 1 (data.skip_rows = 1). If it is data, pass --skip-rows 0. If it is the "
            f"header, and the line above it a title, {TITLE_REMEDY}"
        )


def _oddity(first: Record, *others: Record) -> str | None:
    kinds, heads, recurring = compare(first, others)
    if np.isin(kinds, (NUMBER, DATE)).any():
        return None
    if len(heads) > (spellings_of(list(recurring)).kinds == TEXT).any():
        return f"{heads[0][:40]!r} above numbers"
    if {cell.strip() for cell in first} - {""} == {"-"}:
        return "only dashes"
    if recurring or not (words := np.flatnonzero(kinds == TEXT).tolist()):
        return None
    among_few = sum(10 * len({row[place] for row in others}) <= len(others) for place in words)
    if among_few > 1 or all(_UNIT_OR_RULE.fullmatch(first[place].strip()) for place in words):
        return f"{first[words[0]][:40]!r}, unlike the rows below"
    return None


def check_for_totals(
    parts: Sequence[SourceCells], lines_after: int, hints: Hints, label: str
) -> None:
    """Stops if a row looks like a summary of the others, by its label or by its sums."""
    if hints.skip_footer == 0 or (rows := len(parts[0].cells)) < 3:
        return
    suspects = [row for part in parts[:3] for row in _labelled_as_totals(part)]
    if suspects or any(map(_ends_in_its_sum, parts)):
        row = min(suspects, default=rows - 1)
        count = rows - row + lines_after + (hints.skip_footer or 0)
        remedy = f"To skip it, pass --skip-footer {count} (data.skip_footer = {count})."
        raise InputError(
            f"{label}: {parts[0].quote(row)} may start a row of totals. "
            f"{remedy if rows - row <= 5 else 'If so, remove each such row.'} {FOOTER_KEPT}"
        )


def _labelled_as_totals(part: SourceCells) -> list[int]:
    """Rows that say Total, unless that is one of their column's ordinary values."""
    if not isinstance(cells := part.cells, Words):
        return []
    if not len(rows := np.flatnonzero(matches(cells.distinct.strings, _SUMMARY)[cells.codes])):
        return []
    is_plain = matches(cells.distinct.strings, r"(?i)^sub")[cells.codes[rows]].any()
    others = np.bincount(np.delete(cells.distinct.kinds[cells.codes], rows), minlength=4)
    is_last = rows[0] >= len(cells) - 5 and len(set(cells.codes[rows])) == len(rows)
    among_numbers = others[NUMBER] + others[DATE] > 4 * others[TEXT]
    return [int(rows[0])] if is_plain or among_numbers or is_last else []


def _ends_in_its_sum(part: SourceCells) -> bool:
    if isinstance(cells := part.cells, Words):
        cells = cells.distinct.under(part.origin.usual_decimal)[cells.codes]
    with np.errstate(all="ignore"):
        last, others = cells[-1], cells[:-1]
        is_large = abs(last) > 3 * np.fmax.reduce(np.abs(others))
        return bool(is_large and abs(last - np.nansum(others)) <= 1e-4 * abs(last))


def check_columns(raw: RawTable) -> None:
    """Makes every stop that a column's cells can cause, so that none comes after a charge."""
    for name, parts in raw.parts.items():
        if (settled := raw.declared_kind(name)) == "text":
            continue
        if settled or len(parts) > 1:
            _check_kinds(raw, name, [part for part in parts if not (settled and part.labels)])
        for part in parts:
            if isinstance(part.cells, Words):
                _check_units(name, part, part.cells)
                for kind, code in CODES.items():
                    if (part.cells.distinct.kinds == code).any():  # reading stops if in doubt
                        part.quantities(name, kind, raw.declaration(name, kind))


def _check_kinds(raw: RawTable, name: str, parts: Sequence[SourceCells]) -> None:
    """Stops if a source mostly lacks the kind that is declared, or that another source has."""
    cells, settled = [part.kinds(raw.declaration(name)) for part in parts], raw.declared_kind(name)
    present = np.array([np.count_nonzero(each) for each in cells])
    for kind, code in CODES.items():
        fitting = np.array([np.count_nonzero(each == code) for each in cells])
        has = (fitting >= LEAST_SHARE_OF_KIND * present) & (present > 2)
        lacks = present - fitting > np.maximum(1, present / 2)
        if lacks.any() and (kind == settled if settled else has.any()):
            one, other = int(has.argmax()), int(lacks.argmax())
            claim = (
                f"should hold {kind}s" if settled else f"holds {kind}s in {parts[one].origin.label}"
            )
            odd = parts[other].quote(int((~np.isin(cells[other], (MISSING, code))).argmax()))
            raise InputError(
                f"Column {name!r} {claim}, but mostly does not in {parts[other].origin.label}, "
                f"which has {odd}. Correct it, or {_AS_TEXT}."
            )


def _check_units(name: str, part: SourceCells, cells: Words) -> None:
    counts = cells.counts() * (cells.distinct.kinds != MISSING)
    if (cells.distinct.kinds == TEXT).sum() > _MOST_DOSES:
        found = pc.extract_regex(cells.distinct.strings, _WITH_UNIT)
        fits = np.asarray(found.is_valid())
        if counts[fits].sum() > counts.sum() / 2 and len(found.filter(fits).field(0).unique()) <= 3:
            raise InputError(
                f"{part.origin.label}, column {name!r} holds numbers with a unit, such as "
                f"{part.quote(int(fits[cells.codes].argmax()))}. Remove the unit, or {_AS_TEXT}."
            )
