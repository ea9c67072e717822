"""Column discovery: what nobody declared about a table, found under noise and charged.

Training, statistics and synthesis all learn kinds, classes, ranges and categories here. Ranges and
categories need only noisy sums, so they are found in the same way on one table and across sites.
Kinds and classes need the rows in one place.
"""

from fedsim.dp.discovery.categories import CategoryCounts, find_categories, frequent_values
from fedsim.dp.discovery.counts import NoisyCounts, TableCounts
from fedsim.dp.discovery.kinds import find_kinds
from fedsim.dp.discovery.labels import OTHER, find_classes
from fedsim.dp.discovery.ranges import Distribution, find_distributions

__all__ = [
    "OTHER",
    "CategoryCounts",
    "Distribution",
    "NoisyCounts",
    "TableCounts",
    "find_categories",
    "find_classes",
    "find_distributions",
    "find_kinds",
    "frequent_values",
]
