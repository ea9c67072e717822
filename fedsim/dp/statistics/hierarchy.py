"""TopDown (Abowd et al. 2022): counts at every level of a hierarchy, which add up."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.dp.events import Neighbours, checked_count
from fedsim.dp.floats import Floats, as_floats
from fedsim.dp.mechanisms.release import Release
from fedsim.dp.noise import Integers
from fedsim.dp.privacy_filter import shares_of
from fedsim.dp.queries.axes import code_values, spelling_of
from fedsim.dp.queries.sums import BETWEEN_CELLS, ONE_ROW, STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.dp.statistics.consistency import reconcile
from fedsim.dp.statistics.source import MOST_ROWS, People, Source, listed
from fedsim.dp.statistics.survey import Survey
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

Region = tuple[Any, ...]


def top_down(
    data: "pd.DataFrame | People | Mapping[Region, int] | pd.Series[int]",
    *,
    regions: Sequence[Region],
    epsilon: float,
    levels: Sequence[str] | None = None,
    split: Sequence[float] | None = None,
    total: int | None = None,
    delta: float = 0.0,
    neighbours: Neighbours = "add_remove",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[dict[Region, int]]:
    """TopDown: a non-negative integer for every region, each the sum of those within it.

    Each level is measured with its share of the cost. Least squares then combines the levels (Hay
    et al. 2010), and each region's whole count is divided among its parts.

    Args:
        data: A count for each path, or a table or `People` whose `levels` columns hold the paths.
        regions: The public list of the smallest regions, empty or not, each a path such as ("Ohio",
            "Lake").
        epsilon: The whole cost.
        levels: A table's columns, largest region first.
        split: A weight for each measured level, from the top down. By default they are even.
        total: The whole count, if it is public. It is kept as it is, and takes no share.
        delta: Above 0 for Gaussian noise in place of Laplace's.
        neighbours: "add_remove" or "replace".
        budget: Charged the whole cost, before any row is read.
        stream: The source of noise, for tests.

    Returns:
        The count of each region, and of every prefix of its path: ("Ohio",), and () for the whole.

    Example:
        >>> from fedsim import dp
        >>> census = {("Ohio", "Lake"): 2300, ("Ohio", "Erie"): 750}
        >>> counts = dp.top_down(census, regions=list(census), epsilon=1).value
        >>> counts[()] == counts["Ohio", "Lake"] + counts["Ohio", "Erie"]
        True
    """
    nodes, parents = _tree(regions)
    source = None if isinstance(data, Mapping | pd.Series) else Source(data)
    if source is not None:
        source.need_table("top_down")
        levels = () if levels is None else source.columns(levels, numeric=False)
        if len(levels) != len(parents):
            raise InputError(f"levels must name the table's {len(parents)} columns, largest first.")
    first = 0 if total is None else 1
    known = None if total is None else min(checked_count("total", total), MOST_ROWS)
    measured = len(nodes) - first
    shares = shares_of("Each weight in split", [1] * measured if split is None else listed(split))
    if len(shares) != measured:
        raise InputError(f"split must weight the {measured} measured levels, from the top down.")
    survey = Survey(
        source or Source(pd.DataFrame()),
        epsilon=epsilon,
        options={"delta": delta, "neighbours": neighbours, "stream": stream},
    )
    survey.check_least_share(shares.min())
    survey.cost.charge(budget, f"TopDown counts of {len(nodes[-1]):,} regions")

    counts = [_leaf_counts(data if source is None else source, levels or (), nodes[-1])]
    for parent, above in zip(parents[::-1], nodes[-2::-1], strict=True):
        counts.insert(0, np.zeros(len(above), np.int64))
        np.add.at(counts[0], parent, counts[1])
    answers = [
        survey.perturb(
            exact.clip(max=MOST_ROWS) * STEPS_PER_UNIT,
            share=share,
            replacement=BETWEEN_CELLS if len(exact) > 1 else ONE_ROW,
            whole=True,
        )
        for exact, share in zip(counts[first:], shares, strict=True)
    ]
    noisy = [np.array([known], np.float64)] * first + [each.values for each in answers]
    variances = [0.0] * first + [each.noise.scale**2 for each in answers]
    final = reconcile(noisy, variances, parents)
    paths = [path for level in nodes for path in level]

    def bound(miss: float) -> dict[Region, float]:
        strays = [0.0] * first + [each.noise.bound(miss) for each in answers]
        errors = [np.abs(a - b) + c for a, b, c in zip(final, noisy, strays, strict=True)]
        return dict(zip(paths, np.concatenate(errors).tolist(), strict=True))

    value = dict(zip(paths, np.concatenate(final).tolist(), strict=True))
    return survey.cost.release(value, mechanism=survey.filter.kind, bound=bound)


def _tree(regions: Sequence[Region]) -> tuple[list[list[Region]], list[Integers]]:
    """The regions at each level from the top, and for all but the top each one's parent."""
    leaves = [tuple(listed(path)) for path in listed(regions)]
    if not leaves or not leaves[0] or any(len(path) != len(leaves[0]) for path in leaves):
        raise InputError(
            "regions must list paths of one length, such as ('Ohio', 'Lake'). "
            "Where a region has no parts, repeat its name."
        )
    if not all(pd.api.types.is_scalar(name) for path in leaves for name in path):
        raise InputError("Each step of a region's path must be a plain name or number.")
    spellings = {tuple(map(spelling_of, path)) for path in leaves}
    if min(len(spellings), len(set(leaves))) < len(leaves):
        raise InputError("A region is listed twice. Case and spaces are ignored.")
    nodes: list[list[Region]] = [leaves]
    parents: list[Integers] = []
    while nodes[0] != [()]:
        places: dict[Region, int] = {}
        parents.insert(0, np.array([places.setdefault(p[:-1], len(places)) for p in nodes[0]]))
        nodes.insert(0, list(places))
    return nodes, parents


def _leaf_counts(data: Any, levels: Sequence[str], leaves: list[Region]) -> Integers:
    if not isinstance(data, Source):
        given = {tuple(listed(path)): count for path, count in data.items()}
        counts: Floats = as_floats(np.fromiter((given.get(path, 0) for path in leaves), object))
        return np.nan_to_num(counts).clip(0, MOST_ROWS).astype(np.int64)
    of_leaves, of_rows = zip(
        *(
            _codes(data.table[level], names)
            for level, names in zip(levels, zip(*leaves, strict=True), strict=True)
        ),
        strict=True,
    )
    places = pd.MultiIndex.from_arrays(of_leaves).get_indexer(pd.MultiIndex.from_arrays(of_rows))
    return np.bincount(places[data.rows().selection()] + 1, minlength=len(leaves) + 1)[1:]


def _codes(column: "pd.Series[Any]", names: Sequence[Any]) -> tuple[list[int], Integers]:
    """One level's names and a column's values, numbered alike."""
    numbers: dict[str, int] = {}
    listed_codes = [numbers.setdefault(spelling_of(name), len(numbers)) for name in names]
    return listed_codes, code_values(column, lambda value: numbers.get(value, -1), missing=-1)
