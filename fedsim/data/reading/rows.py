"""Lines that are nobody's row. Its own cells must prove it of a line; a mere likeness is a stop."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.data.reading.heading import COMMENT, Heading, Record, are_quantities, filled, kinds_of
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import name_key, tidy_name
from fedsim.dp.cells import DATE, NUMBER, TEXT
from fedsim.dp.cells.columns import Part
from fedsim.dp.cells.spellings import Strings, matches
from fedsim.dp.cells.words import Words
from fedsim.errors import InputError

Batch = Sequence[Strings]  # some rows, as an array for each column

_REMARK = re.compile(r"(?i)[#*†©]+\s|\*+[^\W\d]|\(\d+ rows?\b|(sources?|notes?|quelle)\s?:")
_UNIT_OR_RULE = re.compile(r"[(\[][^\W\d_][^()\[\]]{0,20}[)\]]|[(\[][%°$€£].{0,9}[)\]]|[-=]{3,}")
_SUMMARY = (
    r"(?i)^(?:(?:grand|sub)[ -]?)?(?:totals?|totale|totaal|sum|summe|suma|somme|gesamt\w*|mean|"
    r"average)(?::| \(.*\)| result)?$"
)
_FOOTER_KEPT = "If it is data, pass --skip-footer 0 (data.skip_footer = 0)."


def is_note(record: Record) -> bool:
    """Whether a line is one remark, with no other cell."""
    if len(places := filled(record)) != 1 or places[0] or len(record) < 2:
        return False
    text = record[0].strip()
    is_sentence = len(record) > 2 and (len(text.split()) > 2 or ": " in text)
    return is_sentence or _REMARK.match(text) is not None


@dataclass
class RowFilter:
    """Drops empty rows, remarks, repeated headers and bracketed units from one pass over a file."""

    heading: Heading
    hints: Hints
    label: str
    kept: int = 0
    dropped: int = 0
    kept_empty: int = 0
    lines_after: int = 0  # the last row so far, empty ones aside
    _note: str = ""  # one such line that is a sentence

    def __call__(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            data, unseen = np.ones(len(batch[0]), bool), 0
            for row in self._suspects(batch):
                record = [column[row].as_py() for column in batch]
                is_filler = self._is_filler(record)
                if is_filler or (self.hints.skip_footer != 0 and is_note(record)):
                    self._keep(row - unseen)
                    data[row], unseen = False, row + 1
                    self.dropped += 1
                    self.lines_after += bool(filled(record))
                    self._note = self._note if is_filler or not self.kept else record[0]
            self._keep(len(data) - unseen)
            if data.any():
                keep = pa.array(data)
                yield batch if data.all() else [column.filter(keep) for column in batch]

    def _keep(self, rows: int) -> None:
        if rows and self._note:  # which may then be a sparse row, or the heading of a section
            raise InputError(
                f"{self.label}: {self._note[:40]!r} stands alone on a line among the rows. If it "
                f"is a remark, remove it. {_FOOTER_KEPT}"
            )
        self.kept += rows
        self.lines_after *= not rows

    def _suspects(self, batch: Batch) -> list[int]:
        """The few rows that need a closer look, found a column at a time."""
        rows = np.arange(len(batch[0]))
        for place in range(len(batch) > 1, len(batch)):
            cells = batch[place].take(rows)
            name = "".join(self.heading.record[place : place + 1]).strip()
            named = np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), name))
            rows = rows[named | matches(cells, r"^[\pZ\s]*(?:$|[(\[]|---|===)")]
            if len(rows) < 3:
                break
        return [int(row) for row in rows]

    def _is_filler(self, record: Record) -> bool:
        cells = [record[place].strip() for place in filled(record)]
        if not cells:
            self.kept_empty += self.hints.keep_empty_rows
            return not self.hints.keep_empty_rows
        if len(cells) == 1 < len(record) and COMMENT.match(record[0]):
            return True
        names = [cell for cell in self.heading.record if cell.strip()]
        if len(cells) == len(names) > 1 and all(
            name_key(tidy_name(cell)) == name_key(tidy_name(name))
            for cell, name in zip(cells, names, strict=True)
        ):
            return True
        return len(cells) > 1 and all(map(_UNIT_OR_RULE.fullmatch, cells))


def check_for_units(records: Sequence[Record], hints: Hints, label: str) -> None:
    """Stops if the first row has words where the others have numbers, and no number itself."""
    if hints.skip_rows is not None or len(records) < 3:
        return
    kinds = kinds_of(records, len(records[0]))
    words, numeric = kinds[0] == TEXT, are_quantities(kinds[1:])
    usual = [
        any(row[p] == records[0][p] for row in records[1:])
        for p, is_word in enumerate(words)
        if is_word
    ]
    odd = words & numeric
    if odd.sum() > any(usual) and not np.isin(kinds[0], (NUMBER, DATE)).any():
        word = records[0][int(odd.argmax())][:40]
        raise InputError(
            f"{label}: the first row has {word!r} above numbers, and may "
            "hold units or names. To skip it, pass --skip-rows 1 (data.skip_rows = 1). If it is "
            "data, pass --skip-rows 0."
        )


def check_for_totals(parts: Sequence[Part], lines_after: int, hints: Hints, label: str) -> None:
    """Stops if a row looks like a summary of the others, by its label or by its sums."""
    rows = len(parts[0].cells)
    if hints.skip_footer == 0 or rows < 3:
        return
    suspects = [row for part in parts[:3] for row in _labelled_as_totals(part)]
    if any(map(_ends_in_its_sum, parts)):
        suspects.append(rows - 1)
    if suspects:
        row = min(suspects)
        count = rows - row + lines_after + (hints.skip_footer or 0)
        remedy = f"To skip it, pass --skip-footer {count} (data.skip_footer = {count})."
        raise InputError(
            f"{label}: {parts[0].quote(row)} may start a row of totals. "
            f"{remedy if rows - row <= 5 else 'If so, remove each such row.'} {_FOOTER_KEPT}"
        )


def _labelled_as_totals(part: Part) -> list[int]:
    """Rows that say Total, unless that is one of their column's ordinary values."""
    cells = part.cells
    if not isinstance(cells, Words):
        return []
    strings = cells.distinct.strings
    rows = np.flatnonzero(matches(strings, _SUMMARY)[cells.codes])
    if not len(rows):
        return []
    is_plain = matches(strings, r"(?i)^sub")[cells.codes[rows]].any()
    among_numbers = are_quantities(cells.distinct.kinds[np.delete(cells.codes, rows), None])[0]
    is_last = rows[0] >= len(cells) - 5 and len(set(cells.codes[rows])) == len(rows)
    return [int(rows[0])] if is_plain or among_numbers or is_last else []


def _ends_in_its_sum(part: Part) -> bool:
    cells = part.cells
    if isinstance(cells, Words):
        if cells.distinct.kinds[cells.codes[-1]] != NUMBER:
            return False
        cells = cells.distinct.under(part.origin.usual_decimal)[cells.codes]
    with np.errstate(all="ignore"):
        last, others = float(cells[-1]), cells[:-1]
        if not abs(last) > 3 * np.fmax.reduce(np.abs(others)):
            return False
        return bool(abs(last - np.nansum(others)) <= 1e-4 * abs(last))
