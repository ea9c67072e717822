"""Sites' tables with no target and no split, for statistics and synthetic data.

Unlike a run, these may hide whether a row is there at all, so no one row may make a site.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.loading import by_site_name
from fedsim.data.partitions import deal
from fedsim.data.population import Indices
from fedsim.data.reading.hints import Hints
from fedsim.data.reading.names import match_column, match_columns
from fedsim.data.reading.tables import RawReading, Source, read_raw
from fedsim.data.settings import MAX_SITES, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.tables import name_codes, with_keys_as_text
from fedsim.dp.cells import MISSING
from fedsim.dp.queries.axes import Categories, persons_of
from fedsim.errors import InputError
from fedsim.settings import parse

Tables = Source | Sequence[Source] | Mapping[str, Source]


class SiteAssignment(NamedTuple):
    """Each row's site. `from_rows` says that the sites were read from a column, not declared.

    Then `blanks` marks the rows that have no value but their site and person.
    """

    names: tuple[str, ...]
    owners: Indices
    from_rows: bool = False
    blanks: NDArray[np.bool_] | None = None


def read_site_tables(
    tables: Tables,
    hints: Hints,
    *,
    sites: int | None = None,
    site_column: str | None = None,
    person_column: str | None = None,
    shuffle: Shuffle | None = None,
) -> tuple[RawReading, SiteAssignment]:
    """A site for each table, or for each value of `site_column`; or the rows dealt to `sites`.

    The cells lack the site's column, and those that `hints` skip. Dealing keeps the rows of each
    value of `person_column` together. It follows `shuffle`, or else a new secret.
    """
    if sites is not None and site_column is not None:
        raise InputError("Give a number of sites or a site column, not both.")
    listed = [tables] if isinstance(tables, pd.DataFrame | str | PathLike) else tables
    sources, left_out = by_site_name(listed), [*hints.skip]
    if site_column is not None:
        skip = [name for name in hints.skip if not match_column(name, [site_column])]
        hints = Hints.of(hints, verbatim=(*hints.verbatim, site_column), skip=skip)
        left_out.append(site_column)
    if person_column is not None:
        hints = Hints.of(hints, columns=with_keys_as_text(hints.columns, person_column))
    read, persons = read_raw(sources, hints), None
    assigned = SiteAssignment(tuple(sources), np.repeat(np.arange(len(sources)), read.lengths))
    if person_column is not None:
        persons = persons_of(read.raw.column(read.find(person_column), "text"))
    if site_column is not None:
        column = read.raw.column(found := read.find(site_column), "text")
        if values := read.raw.declaration(found).categories:
            # A sum is the same wherever its rows are, so unlisted ones can go to the last site.
            codes = Categories(column=found, values=values).codes(column.to_frame())
            assigned = SiteAssignment(tuple(map(str, values)), codes.clip(max=len(values) - 1))
        else:
            names, owners = name_codes(column, most=MAX_SITES, key="site_column")
            keys = {found, person_column and read.find(person_column)}
            empty = [read.raw.cell_kinds(n) == MISSING for n in read.raw.names if n not in keys]
            assigned = SiteAssignment(
                *_without_lone_sites(names, owners, persons),
                from_rows=True,
                blanks=np.all(empty, axis=0) if empty else None,
            )
    elif sites is not None:
        partition = parse(PartitionSettings, {"sites": sites}, source="sites")
        alike = np.zeros(len(read.raw), np.int64)
        owners = deal(partition, alike, persons=persons, shuffle=shuffle or Shuffle.fresh(0))
        assigned = SiteAssignment(partition.site_names, owners)
    return replace(read, raw=read.raw.without(match_columns(left_out, read.header))), assigned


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
