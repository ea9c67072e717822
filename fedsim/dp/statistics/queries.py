"""The kinds of query that the statistics ask, which a site must list to answer them."""

from fedsim.dp.queries import TABLE_QUERIES
from fedsim.dp.statistics.brackets import Ranks
from fedsim.dp.statistics.regression import REGRESSION_QUERIES
from fedsim.dp.statistics.summaries.sums import LifeTable, Spread

STATISTIC_QUERIES = (*TABLE_QUERIES, *REGRESSION_QUERIES, Ranks, Spread, LifeTable)
