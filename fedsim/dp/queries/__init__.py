"""Sums over rows, described as data, so that one algorithm runs on a table or across sites."""

from fedsim.dp.queries.axes import Axis, Bins, Categories, Hashed
from fedsim.dp.queries.noisy_sum import Answer, Measurement, NoisySum, TableNoisySum
from fedsim.dp.queries.query import Arrays, Cells, Factored, Query
from fedsim.dp.queries.rows import CodedTable
from fedsim.dp.queries.sums import TABLE_QUERIES, ClippedSum, Counts, Moments

__all__ = [
    "TABLE_QUERIES",
    "Answer",
    "Arrays",
    "Axis",
    "Bins",
    "Categories",
    "Cells",
    "ClippedSum",
    "CodedTable",
    "Counts",
    "Factored",
    "Hashed",
    "Measurement",
    "Moments",
    "NoisySum",
    "Query",
    "TableNoisySum",
]
