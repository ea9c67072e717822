"""Reading tables as people save them: delimited text, workbooks, Parquet and DataFrames."""

from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import find_column
from fedsim.data.reading.tables import read_raw, read_table

__all__ = ["Hints", "find_column", "read_raw", "read_table"]
