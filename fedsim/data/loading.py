"""From a scenario's [data] and [partition] to the rows of every site."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fedsim.data.arrays import array_pool
from fedsim.data.datasets import POOLED, dataset_pool, refuse_datasets
from fedsim.data.dealing import Dealing, partition_pool, split_pool
from fedsim.data.discovery import exact_layout
from fedsim.data.generate import generate_pool
from fedsim.data.named import data_set
from fedsim.data.pool import Pool
from fedsim.data.population import Population
from fedsim.data.settings import DataSettings, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.errors import InputError

__all__ = ["load_population"]


def load_population(
    data: DataSettings, partition: PartitionSettings | None, *, seed: int, supplied: object = None
) -> Population:
    """Every site's rows, as whoever holds them all sees them. Nothing here is private.

    Args:
        data: The source of the rows, and what is declared of them. Kinds and classes that are not
            declared are read with no noise.
        partition: How to deal the rows. With None, several tables are a site each, and one table
            without a site column is dealt to five.
        seed: Fixes the dealing, the held-out rows and any generated rows.
        supplied: Rows in place of the source: a DataFrame or a pair of arrays (features, targets),
            or a list or mapping of either with one for each site.

    Returns:
        The sites' names, their `train` and `test` rows, and the `layout` of the columns.

    Example:
        >>> from fedsim.data.loading import load_population
        >>> from fedsim.data.settings import DataSettings, PartitionSettings
        >>> data, partition = DataSettings(generate={"rows": 300}), PartitionSettings(sites=3)
        >>> load_population(data, partition, seed=0).train.counts(3).tolist()
        [80, 80, 80]
    """
    dealing = deal_rows(data, partition, Shuffle(seed=seed), supplied=supplied)
    return dealing.population(exact_layout(dealing.pool))


def deal_rows(
    data: DataSettings,
    partition: PartitionSettings | None,
    shuffle: Shuffle,
    *,
    supplied: Any = None,
    adapt: Callable[[Pool], Pool] = lambda pool: pool,
) -> Dealing:
    """Reads or makes the rows that `data` names, gives each a site, and holds some out.

    The arguments are as for `load_population`. `adapt` may change the pool before it is dealt.
    With `data.factory`, what is `supplied` is the length of each Dataset, by name.
    """
    if partition is not None and data.site_column is not None:
        raise InputError("Give data.site_column or a [partition] (--sites), not both.")
    if supplied is None and data.generate is not None:  # such rows follow from the seed anyway
        pool = generate_pool(data, partition or PartitionSettings(), seed=shuffle.seed)
        return split_pool(pool, Shuffle(seed=shuffle.seed))
    if supplied is None:
        refuse_datasets(data)
    elif data.factory is not None:
        pool = adapt(dataset_pool(supplied, data))
        if pool.site_names == (POOLED,):
            pool = partition_pool(pool, partition or PartitionSettings(), shuffle)
        return split_pool(pool, shuffle)
    if supplied is not None:
        pool = _supplied_pool(supplied, data)
    elif data.dataset is not None:
        named = data_set(data.dataset)
        data = named.with_defaults(data, partitioned=partition is not None)
        pool = named.load(data)
    elif data.files:
        pool = _table_pool(by_site_name(data.files), data)
    else:
        raise InputError("There are no rows: give data.files, data.dataset or data.generate.")
    pool = adapt(pool)
    has_sites = len(pool.site_names) > 1 or data.site_column or isinstance(supplied, Mapping | list)
    if partition is not None or not has_sites:
        pool = partition_pool(pool, partition or PartitionSettings(), shuffle)
    return split_pool(pool, shuffle)


def _table_pool(sources: Mapping[str, Any], data: DataSettings) -> Pool:
    from fedsim.data.tables import table_pool  # pandas is slow to import

    return table_pool(sources, data)


def by_site_name(tables: Mapping[str, Any] | Iterable[Any]) -> dict[str, Any]:
    """Files take the shortest form of path that tells all apart, and other tables a number."""
    if isinstance(tables, Mapping):
        return {str(name): table for name, table in tables.items()}
    if not (tables := list(tables)) or not all(isinstance(t, str | PathLike) for t in tables):
        return {f"site-{number}": table for number, table in enumerate(tables, 1)}
    files = list(map(Path, tables))
    repeated, count = Counter(path.resolve() for path in files).most_common(1)[0]
    if count > 1:
        raise InputError(f"data.files lists {repeated} twice. Each row may be used only once.")
    for names in (
        [path.stem for path in files],
        [path.name for path in files],
        [path.parent.name for path in files],
    ):
        if len(set(names)) == len(files):
            return dict(zip(names, files, strict=True))
    return {str(path): path for path in files}


def _supplied_pool(supplied: Any, data: DataSettings) -> Pool:
    parts = by_site_name(
        supplied if isinstance(supplied, Mapping | list) else {"the data": supplied}
    )
    pairs = [part for part in parts.values() if isinstance(part, tuple) and len(part) == 2]
    if parts and len(pairs) == len(parts):
        if not all(_is_table(features) for features, _ in pairs):
            return array_pool(parts, data)
        target = data.target or str(getattr(pairs[0][1], "name", None) or "y")
        parts = {name: _with_target(name, *pair, target=target) for name, pair in parts.items()}
        data = data.model_copy(update={"target": target})
    paths = {name: Path(each) for name, each in parts.items() if isinstance(each, str | PathLike)}
    if not parts or not all(name in paths or _is_table(each) for name, each in parts.items()):
        raise InputError(
            "The data must be a DataFrame, a table's path or a tuple (features, targets) of "
            "arrays, or a dict or list of those with one for each site."
        )
    return _table_pool(parts | paths, data)


def _is_table(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _with_target(name: str, table: Any, targets: Any, *, target: str) -> Any:
    if len(getattr(targets, "shape", ())) > 1 and targets.shape[1] > 1:
        raise InputError(
            f"{name} has several targets a row. For survival, pass one table, and name its columns "
            "in data.target and data.event."
        )
    if len(targets) != len(table):
        raise InputError(f"{name} has {len(table):,} rows but {len(targets):,} targets.")
    return table.assign(**{target: getattr(targets, "array", targets)})
