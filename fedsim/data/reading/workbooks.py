"""Excel and OpenDocument workbooks."""

import csv
import io
from functools import partial

import python_calamine as calamine

from fedsim.data.reading.delimited import TextSource
from fedsim.data.reading.grid import read_grid
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.typed import Sheet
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
                name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names
            }
    except calamine.CalamineError as error:
        raise InputError(f"{label} is not a readable workbook ({error}). Save it again.") from None
    # The longest sheet, if it is so much the longest that no one row could change that.
    cells = {name: sheet.to_python() for name, sheet in sheets.items()}
    used = {name: [row for row in rows if set(row) != {""}] for name, rows in cells.items()}
    main, *others = sorted(used, key=lambda name: -len(used[name]))
    rows = used[main]
    for other in others:
        if (count := len(used[other])) > 1 and (
            2 * count + 2 > len(rows) or used[other][0] == rows[0]
        ):
            raise InputError(
                f"{label} has a table on each of the sheets {main!r}, {other!r}. Choose one with "
                "--sheet (data.sheet)."
            )
    # With no header a sheet is as wide as its rows, and one row must not set that.
    is_numbered = hints.header is False or hints.numbered
    if is_numbered and any(sum(row[edge] != "" for row in rows) == 1 for edge in (0, -1)):
        raise InputError(f"{label} has a column with only one cell. Give the sheet a header.")
    text = io.StringIO()
    text.write("\n" * (sheets[main].start or (0,))[0])  # so that lines have their rows' numbers
    csv.writer(text).writerows(map(text_of, row) for row in cells[main])
    sheet = read_grid(
        TextSource(partial(io.StringIO, text.getvalue(), newline=""), ",", label), hints
    )
    if others:
        sheet.notes.append(f"{label}: read the sheet {main!r}. Choose another with --sheet.")
    return sheet
