"""Sources whose cells have types: DataFrames and Parquet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import Header, checked_header
from fedsim.dp.cells.columns import Origin, SourceCells
from fedsim.dp.cells.words import cells_of, kind_of_type
from fedsim.errors import InputError


@dataclass
class Sheet:
    """A source's whole header, and the cells of the columns that were wanted."""

    header: Header
    columns: dict[str, SourceCells]
    rows: int
    notes: list[str] = field(default_factory=list)


def read_frame(frame: pd.DataFrame, hints: Hints, label: str) -> Sheet:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()

    def part(place: int, origin: Origin) -> SourceCells:
        return SourceCells.of(frame.iloc[:, place], origin)

    return sheet_of(frame.columns, len(frame), part, hints, label)


def read_parquet(content: bytes, hints: Hints, label: str) -> Sheet:
    import pyarrow.parquet

    def part(place: int, origin: Origin) -> SourceCells:
        stored = file.read([names[place]], use_threads=False).column(0)
        if isinstance(stored.type, pa.BaseExtensionType):  # such as pandas's periods
            column = stored.to_pandas()
        else:
            column = pd.Series(pd.arrays.ArrowExtensionArray(stored))
        kind = kind_of_type(column.dtype, inferred=False)
        return SourceCells(cells_of(column), origin, kind, dtype=dtypes.get(names[place]))

    try:
        # Spark's timestamps reach 9999-12-31, which nanoseconds cannot hold.
        file = pyarrow.parquet.ParquetFile(
            pa.BufferReader(content), coerce_int96_timestamp_unit="us"
        )
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        dtypes = _pandas_dtypes(file.schema_arrow)
        return sheet_of(names, file.metadata.num_rows, part, hints, label)
    except pa.ArrowException as error:
        raise InputError(f"{label} is not a readable Parquet file: {error}") from None


def _pandas_dtypes(schema: pa.Schema) -> dict[str, object]:
    def exact(stored: pa.DataType) -> pd.ArrowDtype | None:
        is_object = pa.types.is_date(stored) or pa.types.is_decimal(stored)  # to pandas
        return pd.ArrowDtype(stored) if is_object else None

    try:
        return dict(schema.empty_table().to_pandas(types_mapper=exact).rename(columns=str).dtypes)
    except (pa.ArrowException, LookupError, TypeError, ValueError):  # another writer's metadata
        return {}


def sheet_of(
    names: Iterable[object],
    rows: int,
    part: Callable[[int, Origin], SourceCells],
    hints: Hints,
    label: str,
) -> Sheet:
    header = checked_header(names, label)
    origin, wanted = Origin(label, ".", hints.decimal, hints.day_first), hints.wanted(header)
    columns = {name: part(place, origin) for place, name in enumerate(header) if name in wanted}
    return Sheet(header, columns, rows)
