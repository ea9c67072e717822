"""Writing tables that are safe to open in a spreadsheet."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.errors import InputError

# What a spreadsheet would evaluate, also after white space. A signed number is harmless.
FORMULA = r"(?s)^(?![+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)(\s*[=+@-].*|[\t\r].*)"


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
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pa.Table.from_pandas(batch, preserve_index=False) for batch in batches)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _write_text(batches: Iterable[pd.DataFrame], path: Path, *, separator: str) -> None:
    for number, batch in enumerate(batches):
        # The csv module quotes a bare carriage return only if it is in the terminator.
        _without_formulas(batch).to_csv(
            path,
            mode="a" if number else "w",
            header=not number,
            index=False,
            sep=separator,
            lineterminator="\r\n",
        )


def _without_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    guarded = frame.copy(deep=False)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufMm":
            guarded.isetitem(place, _guard(frame.iloc[:, place]))
    return guarded.set_axis(_guard(pd.Series(frame.columns, dtype=object)), axis=1)


def _guard(column: "pd.Series[Any]") -> Any:
    codes, distinct = column.astype("str").factorize()
    texts = pd.Series([*distinct, ""], dtype=object).str.replace(FORMULA, r"'\1", regex=True)
    return texts.to_numpy()[codes]
