"""A table's cells before its columns have kinds, and how each cell is read as one."""

from fedsim.dp.cells.table import DATE, MISSING, NUMBER, TEXT, RawTable

__all__ = ["DATE", "MISSING", "NUMBER", "TEXT", "RawTable"]
