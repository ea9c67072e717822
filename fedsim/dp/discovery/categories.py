"""A text column's categories: named where enough rows hold them, and hashed where not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.dp.discovery.counts import NoisyCounts, TableCounts
from fedsim.dp.discovery.heavy_hitters import spell_frequent_values
from fedsim.dp.queries.axes import Fingerprints, Hashed, spelling_of
from fedsim.dp.queries.noisy_sum import Answer

BUCKETS = 1024
NAMING_SHARE = 0.6
_DEVIATIONS_TO_SPELL = 14.0  # of a count that had the whole share, for a value of usual length


@dataclass(frozen=True)
class CategoryCounts:
    """The noisy rows in each cell of `axis`: named values, buckets for the others, and missing."""

    axis: Hashed
    answer: Answer


def frequent_values(
    counts: NoisyCounts, shares: Mapping[Fingerprints, float]
) -> dict[Fingerprints, dict[Any, float]]:
    """The texts or numbers that many rows hold in each column, with noisy counts, largest first.

    `shares` gives each column's share of the budget. On one table a threshold picks among the
    values present. Across sites, or with no delta to spare for that, they are spelt out.
    """
    if isinstance(counts, TableCounts) and counts.can_threshold:
        return {axis: counts.above_threshold(axis, share) for axis, share in shares.items()}
    return spell_frequent_values(counts, shares)


def least_nameable(counts: NoisyCounts, share: float) -> float:
    """About how many rows must hold a value for `frequent_values` to find it with this share."""
    if isinstance(counts, TableCounts) and counts.can_threshold:
        return counts.threshold(share)
    return _DEVIATIONS_TO_SPELL * counts.deviation(share)


def commonest_spellings(frequent: Sequence[Any]) -> list[Any]:
    """Of values that differ only by case or padding, the first."""
    first: dict[str, Any] = {}
    for value in frequent:
        first.setdefault(spelling_of(value), value)
    return list(first.values())


def find_categories(
    counts: NoisyCounts, columns: Sequence[str], *, rows: float, share: float, most: int
) -> dict[str, CategoryCounts]:
    """Names up to `most` values of each column, and then counts the rows of those and the rest.

    `rows` is the public or noisy number of rows, and `share` is spent on each column.
    """
    names: dict[str, list[str]] = {}
    if least_nameable(counts, share * NAMING_SHARE) < rows / 2:
        asked = {Fingerprints(column=name, numeric=False): share * NAMING_SHARE for name in columns}
        for axis, frequent in frequent_values(counts, asked).items():
            names[axis.column] = sorted(commonest_spellings(list(frequent))[:most])
        share *= 1 - NAMING_SHARE
    axes = [
        Hashed(column=name, values=tuple(names.get(name, ())), buckets=BUCKETS, hash="polynomial")
        for name in columns
    ]
    answers = counts([((axis,), share) for axis in axes])
    return {each.column: CategoryCounts(each, a) for each, a in zip(axes, answers, strict=True)}
