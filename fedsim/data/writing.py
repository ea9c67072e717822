"""Writing tables that are safe to open in a spreadsheet."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.io.common import get_handle  # type: ignore[import-not-found]

from fedsim.dp.cells.spellings import Strings
from fedsim.dp.floats import Floats
from fedsim.errors import InputError

# What a spreadsheet would evaluate, also after white space. A signed number is harmless.
_FORMULA = r"^[\s\v\x1c-\x1f\x{85}\pZ]*[=+@-]|^[\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_EMPTY = '""'
_ROWS_AT_ONCE = 1 << 14


def write_table(frame: pd.DataFrame | Iterable[pd.DataFrame], path: str | os.PathLike[str]) -> None:
    """Writes Parquet, or comma- or tab-separated UTF-8, by the extension; all or nothing.

    In text files an apostrophe goes before any cell that a spreadsheet would take for a formula.
    `read_table` removes it again. A table too large to hold may come as one or more batches.
    """
    path, batches = Path(path), [frame] if isinstance(frame, pd.DataFrame) else frame
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".xlsm", ".xlsb", ".ods"):
        raise InputError(f"Cannot write the workbook {path}. Name a .csv, .tsv or .parquet file.")
    unfinished = path.parent / f".{os.getpid()}.{path.name}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if suffix in (".parquet", ".pq"):
                _write_parquet(batches, unfinished)
            else:
                _write_text(batches, unfinished, separator="\t" if suffix == ".tsv" else ",")
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _write_parquet(batches: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(batch, preserve_index=False) for batch in batches)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _write_text(batches: Iterable[pd.DataFrame], path: Path, *, separator: str) -> None:
    """The bytes that pandas's `to_csv` would write, but for formulas, and several times faster."""
    with get_handle(path, "wb", compression="infer", is_text=False) as file:
        for number, batch in enumerate(batches):
            if not number:
                names = _cells(pd.Series(batch.columns, dtype=object), separator)
                file.handle.writelines(_lines([pa.array([each]) for each in names], separator))
            columns = [_cells(column, separator) for _, column in batch.items()]
            file.handle.writelines(_lines(columns, separator))


def _lines(columns: list[Strings], separator: str) -> Iterator[bytes]:
    for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
        cells = (each[start : start + _ROWS_AT_ONCE] for each in columns)
        lines = pc.binary_join_element_wise(*cells, _text(separator), null_handling="replace")
        # An empty line would be no row.
        yield "".join(f"{each or _EMPTY}\r\n" for each in lines.to_pylist()).encode()


def _cells(column: "pd.Series[Any]", separator: str) -> Strings:
    if column.dtype == np.float64:
        return _decimals(column.to_numpy())
    texts = pa.chunked_array(pa.array(column.astype("str"), pa.large_string())).combine_chunks()
    if column.dtype.kind in "biufMm":
        return texts
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, p) for p in (_FORMULA, _NUMBER)))
    texts = _wrapped(texts, is_formula, "'", "")
    needs_quotes = pc.match_substring_regex(texts, f'["\r\n{separator}]')
    return _wrapped(pc.replace_substring(texts, '"', '""'), needs_quotes, '"', '"')


def _decimals(values: Floats) -> Strings:
    """As `repr` spells them. Arrow has the same digits, but not the same rule for exponents."""
    texts = pa.array(values, from_pandas=True).cast(pa.large_string())
    texts = _wrapped(texts, pa.array(values == np.trunc(values)), "", ".0")
    extreme = (np.abs(values) >= 1e10) | ((np.abs(values) < 1e-4) & (values != 0))
    spelt = pa.array(map(repr, values[extreme].tolist()), pa.large_string())
    return pc.replace_with_mask(texts, extreme, spelt)


def _wrapped(texts: Strings, chosen: Strings, before: str, after: str) -> Strings:
    if not pc.any(chosen).as_py():
        return texts
    return pc.if_else(
        chosen, pc.binary_join_element_wise(_text(before), _text(after), texts), texts
    )


def _text(value: str) -> Strings:
    return pa.scalar(value, pa.large_string())
