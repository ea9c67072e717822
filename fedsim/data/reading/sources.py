"""Each kind of source as a Sheet."""

from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fedsim.data.reading.delimited import read_delimited
from fedsim.data.reading.grid import batches_of, read_grid, wanted_columns
from fedsim.data.reading.heading import SAMPLE_RECORDS, find_heading
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import tidy_name
from fedsim.dp.cells.spellings import decimal_mark
from fedsim.dp.cells.words import Sheet, cells_of, text_of
from fedsim.errors import InputError, suggest

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
PARQUET_SIGNATURE = b"PAR1"


def read_sheet(source: Path | pd.DataFrame, hints: Hints, *, label: str) -> Sheet:
    """Goes by a file's first bytes, since exports often carry the wrong extension."""
    if isinstance(source, pd.DataFrame):
        return _read_frame(source, hints, label)
    try:
        with source.open("rb") as file:
            signature = file.read(4)
        if signature == PARQUET_SIGNATURE:
            return _read_parquet(source, hints)
        if signature in WORKBOOK_SIGNATURES:
            return _read_workbook(source, hints)
        return read_delimited(source, hints)
    except FileNotFoundError:
        hint = suggest(source.name, (path.name for path in source.parent.glob("*")))
        raise InputError(f"There is no file {source}.{hint}") from None
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from None


def _read_frame(frame: pd.DataFrame, hints: Hints, label: str) -> Sheet:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    header = [tidy_name(name) for name in frame.columns]
    if len(set(header)) < len(header):
        twice = next(name for name in header if header.count(name) > 1)
        raise InputError(f"{label} has two columns named {twice!r}. Rename or remove one.")
    wanted = wanted_columns(header, hints) if header else []
    columns = {header[place]: cells_of(frame.iloc[:, place]) for place in wanted}
    return Sheet(header, columns, len(frame), hints.decimal or ".")


def _read_parquet(path: Path, hints: Hints) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
            header = [tidy_name(name) for name in stored]
            columns = {
                header[place]: cells_of(file.read([stored[place]]).column(0).to_pandas())
                for place in wanted_columns(header, hints)
            }
            return Sheet(header, columns, file.metadata.num_rows, hints.decimal or ".")
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _read_workbook(path: Path, hints: Hints) -> Sheet:
    import python_calamine as calamine

    try:
        with path.open("rb") as file, calamine.load_workbook(file) as workbook:
            visible = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            if hints.sheet is not None and hints.sheet not in workbook.sheet_names:
                hint = suggest(hints.sheet, visible) or f" It has: {', '.join(visible)}."
                raise InputError(f"{path} has no sheet {hints.sheet!r}.{hint}")
            names = [hints.sheet] if hints.sheet else visible or workbook.sheet_names
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
            chosen = max(sheets, key=lambda sheet: sheet.height * sheet.width)
            rows = chosen.to_python()
    except calamine.CalamineError as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again.") from None
    # Numbers typed as text decide the decimal mark, and true numbers are then written with it.
    texts = [[cell for cell in row if isinstance(cell, str)] for row in rows[:SAMPLE_RECORDS]]
    decimal = hints.decimal or decimal_mark(texts, usual=".", presumed=True)
    mark = decimal or "."
    records = [
        [text_of(cell).replace(".", mark if isinstance(cell, float) else ".") for cell in row]
        for row in rows
    ]
    heading = find_heading(records[:SAMPLE_RECORDS], hints, label=str(path))
    batches = partial(batches_of, records[heading.first_row :])
    sheet = read_grid(heading, batches, hints, decimal=decimal, label=str(path))
    if len(names) > 1:
        sheet.notes.append(f"{path}: read the largest sheet, {chosen.name!r}; see data.sheet.")
    return sheet
