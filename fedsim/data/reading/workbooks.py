"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Sequence
from functools import partial
from typing import Any

import python_calamine as calamine

from fedsim.data.reading.grid import batches_of, read_grid
from fedsim.data.reading.heading import Line, filled, find_heading
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.sheet import Sheet
from fedsim.dp.cells.spellings import decimal_mark
from fedsim.dp.cells.words import text_of
from fedsim.errors import InputError, suggest


def read_workbook(content: bytes, hints: Hints, label: str) -> Sheet:
    try:
        with calamine.load_workbook(io.BytesIO(content)) as workbook:
            visible = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            if hints.sheet is not None and hints.sheet not in workbook.sheet_names:
                hint = suggest(hints.sheet, visible) or f" It has: {', '.join(visible)}."
                raise InputError(f"{label} has no sheet {hints.sheet!r}.{hint}")
            names = [hints.sheet] if hints.sheet else visible or workbook.sheet_names
            sheets = {
                name: _lines(workbook.get_sheet_by_name(name, load_merged_cells=False))
                for name in names
            }
    except calamine.CalamineError as error:
        raise InputError(f"{label} is not a readable workbook ({error}). Save it again.") from None
    name = _main_sheet(sheets, label)
    lines = sheets[name]
    heading = find_heading(lines, hints, label=label)
    if not heading.record and len(lines) > 1:
        _check_edges(lines, label)
    batches = partial(batches_of, lines, heading, hints, label)
    sheet = read_grid(
        heading, batches, partial(decimal_mark, usual=".", presumed=True), hints, label
    )
    if len(sheets) > 1:
        sheet.notes.append(f"{label}: read the sheet {name!r}. Choose another with --sheet.")
    return sheet


def _lines(sheet: Any) -> list[Line]:
    rows = enumerate(sheet.to_python(), 1 + (sheet.start or (0,))[0])
    return [(number, list(map(text_of, row))) for number, row in rows]


def _main_sheet(sheets: dict[str, list[Line]], label: str) -> str:
    """The longest, if it is so much the longest that no one row could change that."""
    used = {name: [row for _, row in lines if any(row)] for name, lines in sheets.items()}
    main, *others = sorted(used, key=lambda name: -len(used[name]))
    rivals = [
        name
        for name in others
        if len(used[name]) > 1
        and (2 * len(used[name]) + 2 > len(used[main]) or used[name][0] == used[main][0])
    ]
    if rivals:
        raise InputError(
            f"{label} has a table on each of the sheets {', '.join(map(repr, [main, *rivals]))}. "
            "Choose one with --sheet (data.sheet)."
        )
    return main


def _check_edges(lines: Sequence[Line], label: str) -> None:
    """With no header a sheet is as wide as its rows, and one row must not set that."""
    for edge in (0, len(lines[0][1]) - 1):
        if sum(bool(filled([record[edge]])) for _, record in lines) < 2:
            raise InputError(f"{label} has a column with only one cell. Give the sheet a header.")
