"""Sites' tables with no target and no split, for statistics and synthetic data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data.loading import by_site_name
from fedsim.data.partitions import deal
from fedsim.data.population import Indices
from fedsim.data.reading import Hints, find_column, read_raw
from fedsim.data.reading.names import name_key
from fedsim.data.settings import MAX_SITES, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.tables import name_codes, with_keys_as_text
from fedsim.dp.cells import RawTable
from fedsim.dp.queries.axes import Categories, persons_of
from fedsim.errors import InputError
from fedsim.settings import parse

Table = pd.DataFrame | str | PathLike[str]


@dataclass(frozen=True)
class SiteTables:
    """All the simulated sites' rows in one table. `owners` gives each row's site.

    `from_rows` says that the sites were read from a column, and not declared.
    """

    names: tuple[str, ...]
    table: pd.DataFrame
    owners: Indices
    from_rows: bool = False


@dataclass(frozen=True)
class SiteCells:
    """As `SiteTables`, before the columns have kinds.

    `dtypes` lists the columns, less the site's, each with the dtype that all its sources give it,
    if they have one. `header` also has those that were not read.
    """

    names: tuple[str, ...]
    raw: RawTable
    owners: Indices
    dtypes: Mapping[str, Any]
    header: tuple[str, ...]
    from_rows: bool = False

    def tables(self, table: pd.DataFrame) -> SiteTables:
        """The same sites, holding these rows as they have been read."""
        return SiteTables(self.names, table, self.owners, self.from_rows)


def read_site_cells(
    tables: Table | Sequence[Table] | Mapping[str, Table],
    hints: Hints,
    *,
    sites: int | None = None,
    site_column: str | None = None,
    person_column: str | None = None,
    shuffle: Shuffle | None = None,
) -> SiteCells:
    """A site for each table, or for each value of `site_column`; or the rows dealt to `sites`.

    Dealing keeps the rows of each value of `person_column` together. It follows `shuffle`, or else
    a new secret.
    """
    if sites is not None and site_column is not None:
        raise InputError("Give a number of sites or a site column, not both.")
    sources = _named(tables)
    if site_column is not None:
        hints = replace(hints, verbatim=(*hints.verbatim, site_column))
    if person_column is not None:
        hints = replace(hints, columns=with_keys_as_text(hints.columns, person_column))
    read = read_raw(sources, hints)
    raw, names, from_rows = read.raw, tuple(sources), False
    owners, columns = np.repeat(np.arange(len(names)), read.lengths), list(raw.names)
    persons = None
    if person_column is not None:
        found = find_column(person_column, read.header, context=read.label)
        persons = persons_of(raw.column(found, "text"))
    if site_column is not None:
        columns.remove(found := find_column(site_column, read.header, context=read.label))
        column, declared = raw.column(found, "text"), hints.declaration(found)
        if declared and declared.categories:
            # A sum is the same wherever its rows are, so unlisted ones can go to the last site.
            codes = Categories(column=found, values=declared.categories).codes(
                column.to_frame(found)
            )
            names = tuple(map(str, declared.categories))
            owners = codes.clip(max=len(names) - 1)
        else:
            names, owners = name_codes(column, most=MAX_SITES, key="site_column")
            (names, owners), from_rows = _without_lone_sites(names, owners, persons), True
    elif sites is not None:
        partition = parse(PartitionSettings, {"sites": sites}, source="sites")
        names, alike = partition.site_names, np.zeros(len(raw), np.int64)
        owners = deal(partition, alike, persons=persons, shuffle=shuffle or Shuffle.fresh(0))
    first, *others = (_dtypes(source) for source in sources.values())
    agreed = {
        key: dtype
        for key, dtype in first.items()
        if all(str(each.get(key)) == str(dtype) for each in others)
    }
    dtypes = {name: agreed.get(name_key(name)) for name in columns}
    return SiteCells(names, raw, owners, dtypes, read.header, from_rows)


def _without_lone_sites(
    names: tuple[str, ...], owners: Indices, persons: Indices | None
) -> tuple[tuple[str, ...], Indices]:
    """A value that one row or person holds joins the largest site, so as not to add its noise."""
    holders = owners if persons is None else np.unique([owners, persons], axis=1)[0]
    sizes = np.bincount(holders, minlength=len(names))
    if sizes.max() < 2:
        return names, owners
    kept, owners = np.unique(
        np.where(sizes[owners] > 1, owners, sizes.argmax()), return_inverse=True
    )
    return tuple(names[site] for site in kept), owners


def _dtypes(source: Path | pd.DataFrame) -> dict[str, Any]:
    """The dtypes of a DataFrame or a Parquet file's schema. Other files have none."""
    if not isinstance(source, pd.DataFrame):
        from pyarrow import parquet

        with suppress(pa.ArrowException, OSError):
            return _dtypes(parquet.read_schema(source).empty_table().to_pandas(types_mapper=_exact))
        return {}
    return {name_key(str(name)): dtype for name, dtype in source.dtypes.items()}


def _exact(stored: Any) -> Any:
    """pandas would hold these two types as mere objects."""
    return (
        pd.ArrowDtype(stored) if pa.types.is_date(stored) or pa.types.is_decimal(stored) else None
    )


def _named(tables: Table | Sequence[Table] | Mapping[str, Table]) -> Mapping[str, Any]:
    if isinstance(tables, Mapping):
        return {str(name): table for name, table in tables.items()}
    listed = [tables] if isinstance(tables, pd.DataFrame | str | PathLike) else list(tables)
    paths = [Path(table) for table in listed if not isinstance(table, pd.DataFrame)]
    if paths and len(paths) == len(listed):
        return by_site_name(paths)
    return {f"site-{number}": table for number, table in enumerate(listed, 1)}
