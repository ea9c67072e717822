"""A table's cells before its columns have kinds, and how each cell is read as one."""

from fedsim.dp.cells.spellings import DATE, NUMBER, TEXT
from fedsim.dp.cells.spellings import NO_VALUE as MISSING
from fedsim.dp.cells.table import RawTable

__all__ = ["DATE", "MISSING", "NUMBER", "TEXT", "RawTable"]
