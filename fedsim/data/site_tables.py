"""Sites' tables with no target and no split, for statistics and synthetic data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.loading import by_site_name
from fedsim.data.partitions import deal
from fedsim.data.population import Indices
from fedsim.data.reading import Hints, find_column, read_tables
from fedsim.data.settings import MAX_SITES, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.tables import name_codes, with_keys_as_text
from fedsim.errors import InputError
from fedsim.settings import parse

Table = pd.DataFrame | str | PathLike[str]


@dataclass(frozen=True)
class SiteTables:
    """All the simulated sites' rows in one table. `owners` gives each row's site."""

    names: tuple[str, ...]
    table: pd.DataFrame
    owners: Indices


def read_site_tables(
    tables: Table | Sequence[Table] | Mapping[str, Table],
    *,
    sites: int | None = None,
    site_column: str | None = None,
    person_column: str | None = None,
    seed: int = 0,
    **hints: Any,
) -> SiteTables:
    """A site for each table, or for each value of `site_column`; or the rows dealt to `sites`.

    Dealing keeps each person's rows together. The other keywords are those of `read_table`.
    """
    if sites is not None and site_column is not None:
        raise InputError("Give a number of sites or a site column, not both.")
    sources = _named(tables)
    verbatim = () if site_column is None else (site_column,)
    if person_column is not None:
        hints["columns"] = with_keys_as_text(hints.get("columns", {}), person_column)
    read = read_tables(sources, Hints(verbatim=verbatim, **hints))
    table, names = read.table, tuple(sources)
    owners = np.repeat(np.arange(len(names)), read.lengths)
    if site_column is not None:
        found = find_column(site_column, read.header, context=read.label)
        names, owners = name_codes(table.pop(found), most=MAX_SITES, key="site_column")
    elif sites is not None:
        partition, persons = parse(PartitionSettings, {"sites": sites}, source="sites"), None
        if person_column is not None:
            found = find_column(person_column, read.header, context=read.label)
            persons = table[found].factorize()[0]
        shuffle = Shuffle(seed=seed)
        names = partition.site_names
        owners = deal(partition, np.zeros(len(table), np.int64), persons=persons, shuffle=shuffle)
    table.attrs["notes"] = read.notes
    return SiteTables(names, table, owners)


def _named(tables: Table | Sequence[Table] | Mapping[str, Table]) -> Mapping[str, Any]:
    if isinstance(tables, Mapping):
        return {str(name): table for name, table in tables.items()}
    listed = [tables] if isinstance(tables, pd.DataFrame | str | PathLike) else list(tables)
    paths = [Path(table) for table in listed if not isinstance(table, pd.DataFrame)]
    if paths and len(paths) == len(listed):
        return by_site_name(paths)
    return {f"site-{number}": table for number, table in enumerate(listed, 1)}
