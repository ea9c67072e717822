"""Reading tables as people save them: delimited text, workbooks, Parquet and DataFrames."""

from fedsim.data.reading.hints import Hints as Hints
from fedsim.data.reading.names import find_column as find_column
from fedsim.data.reading.tables import read_raw as read_raw
from fedsim.data.reading.tables import read_table

__all__ = ["read_table"]
