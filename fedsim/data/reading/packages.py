"""Stata, SAS, SPSS and JSON files."""

import io
import json
import re
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.typed import Sheet, read_frame, sheet_of
from fedsim.dp.cells.columns import Origin, SourceCells
from fedsim.dp.cells.words import Words, cells_of, text_of
from fedsim.errors import InputError

STATISTICS_READERS = {
    "Stata": "read_dta",
    "SPSS": "read_sav",
    "SAS": "read_sas7bdat",
    "SAS transport": "read_xport",
}
_MONTHS_IN_A_STATA_PERIOD = {"%tm": 1, "%tq": 3, "%th": 6}


def read_statistics_file(package: str, content: bytes, hints: Hints, label: str) -> Sheet:
    """A labelled value is its label as text, and its code as a number. Missing codes are blank."""
    import pyreadstat

    def read(**options: Any) -> Any:
        return getattr(pyreadstat, STATISTICS_READERS[package])(
            io.BytesIO(content), dates_as_pandas_datetime=True, encoding=hints.encoding, **options
        )

    def part(place: int, origin: Origin) -> SourceCells:
        name = frame.columns[place]
        column, storage = frame[name], schema.readstat_variable_types[name]
        shown = schema.original_variable_types[name] or ""
        if empty[name].dtype.kind == "M":
            return SourceCells(cells_of(pd.to_datetime(column)), origin, "date")
        is_number = storage != "string" and pd.api.types.is_numeric_dtype(empty[name])
        if is_number:
            column = column.astype(np.float32 if storage == "float" else np.float64)
        if is_number and (step := _MONTHS_IN_A_STATA_PERIOD.get(shown[:3])):
            months = (column.to_numpy() * step).astype("timedelta64[M]")
            return SourceCells(
                (np.datetime64("1960-01") + months).astype("datetime64[us]"), origin, "date"
            )
        if labels := schema.variable_value_labels.get(name):
            named = Words.of_values(column.map(lambda code: text_of(labels.get(code, code))))
            return SourceCells(cells_of(column), origin, labels=named)
        return SourceCells(cells_of(column), origin, "number" if is_number else None)

    try:
        # The types that pandas gives the columns depend on the values, unless there are none.
        (frame, schema), (empty, _) = read(), read(metadataonly=True)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError) as e:
        raise InputError(
            f"{label} is not a readable {package} file ({e}). Save it again, or name its encoding "
            "with --encoding (data.encoding)."
        ) from None
    return sheet_of(frame.columns, len(frame), part, hints, label)


def read_json(text: str, hints: Hints, label: str) -> Sheet:
    """A list of objects, or an object on each line."""
    one_a_line = re.match(r"\s*\{[^\r\n]*\}\s*([\r\n]\{|$)", text)
    lines = (line for line in re.split(r"[\r\n]", text) if line.strip())
    try:
        rows = json.loads(f"[{','.join(lines)}]" if one_a_line else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid JSON: {getattr(error, 'msg', error)}.") from None
    if (
        not isinstance(rows, list)
        or not all(isinstance(row, dict) for row in rows)
        or (len(rows) == 1 and any(isinstance(cell, dict | list) for cell in rows[0].values()))
    ):
        raise InputError(
            f"{label} is JSON, but not a list with an object for each row. Save it as one, as "
            'pandas does with orient="records", or as CSV.'
        )
    keys = list(hints.names or next(iter(rows), ()))
    for number, row in enumerate(() if hints.names else rows, 1):
        if list(row) != keys:  # JSON has no header, and one row must not add a column
            raise InputError(
                f"{label}, row {number:,}: its JSON keys differ from the first row's. List the "
                "columns with --names (data.names)."
            )
    cells = [[row.get(key) for key in keys] for row in rows]
    return read_frame(pd.DataFrame(cells, columns=keys, dtype=object), hints, label)
