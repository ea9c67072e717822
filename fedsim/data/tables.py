"""From sites' tables to one pool: which column plays which part."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data.pool import Pool
from fedsim.data.population import Indices, Layout
from fedsim.data.reading import Hints, find_column, kind_of, read_tables
from fedsim.data.settings import MAX_SITES, DataSettings
from fedsim.data.splits import Keys, keys_of
from fedsim.data.targets import merge_labels, read_target
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column
from fedsim.errors import InputError

PREPARED = "fedsim_prepared"
BLANK = "(blank)"
MAX_GROUPS = 200
MOST_CELLS_IN_DOUBLE_PRECISION = 5_000_000


def with_keys_as_text(columns: Mapping[str, Column], name: str) -> dict[str, Column]:
    """As numbers, long keys would round to one person, and lettered ones would go missing."""
    return {**columns, name: columns.get(name, Column()).model_copy(update={"kind": "text"})}


def hints_for(data: DataSettings) -> Hints:
    """How to read the files. Columns of names stay text, so that 007 is not 7."""
    columns = data.columns
    if data.person_column is not None:
        columns = with_keys_as_text(columns, data.person_column)
    roles = (data.target, data.site_column, data.person_column, data.group_column)
    used = {name for name in roles if name is not None}
    return Hints(
        **data.given(),
        columns=columns,
        expected=tuple(sorted(used)),
        only=(*data.features, *sorted(used)) if data.features else None,
        skip=tuple(name for name in data.ignore if name not in used),
        verbatim=() if data.site_column is None else (data.site_column,),
    )


def table_pool(
    sources: Mapping[str, Path | pd.DataFrame],
    data: DataSettings,
    *,
    agreed_classes: tuple[str, ...] = (),
) -> Pool:
    """One pool from the sites' tables. Without a site column, each table is a site."""
    read = read_tables(sources, hints_for(data))
    table, notes = read.table, read.notes

    def column(name: str, key: str) -> str:
        return find_column(name, read.header, context=f"data.{key}: {read.label}")

    if data.target is None:
        raise InputError(
            "Name the column to predict, with --target or data.target. "
            f"The columns are: {', '.join(read.header[:50])}."
        )
    target_name = column(data.target, "target")
    site, person, group = (
        column(name, key) if (name := getattr(data, key)) is not None else None
        for key in ("site_column", "person_column", "group_column")
    )
    left_out = {target_name, site, person, *(column(name, "ignore") for name in data.ignore)}
    chosen = [column(name, "features") for name in data.features or read.header]
    chosen = [name for name in dict.fromkeys(chosen) if name not in left_out]
    if not chosen:
        raise InputError(f"{read.label} has no column left to learn {target_name!r} from.")
    declared = {
        name if name == EVERY_OTHER_NUMBER else column(name, "columns"): declaration
        for name, declaration in data.columns.items()
    }

    site_names, sites = tuple(sources), np.repeat(np.arange(len(sources)), read.lengths)
    known = (table[target_name].notna() & ~table[target_name].isin([np.inf, -np.inf])).to_numpy()
    if not known.all():
        for name, rows in zip(sources, np.bincount(sites, known), strict=True):
            if not rows:
                raise InputError(f"{name} has no row with a value for {target_name!r}.")
        notes += (f"{(~known).sum():,} rows with no {target_name!r} were left out.",)
        table, sites = table[known].reset_index(drop=True), sites[known]
    if site is not None:
        site_names, sites = name_codes(table[site], most=MAX_SITES, key="site_column")
    groups = None
    if group is not None:
        group_names, codes = name_codes(table[group], most=MAX_GROUPS, key="group_column")
        groups = np.array(group_names)[codes]

    if kind_of(table[target_name]) == "date":
        raise InputError(f"The target {target_name!r} holds dates. Choose numbers or classes.")
    codes, distinct = table[target_name].factorize()
    data = data.model_copy(update={"columns": declared})
    target = read_target(
        np.asarray(distinct), codes, name=target_name, data=data, agreed=agreed_classes
    )
    layout = Layout(
        columns={name: kind_of(table[name]) for name in chosen},
        target=target_name,
        task=target.task,
        classes=target.classes,
        names=data.names,
        decimal=data.decimal,
        day_first=data.day_first,
        declared={
            name: declaration
            for name, declaration in declared.items()
            if name in (*chosen, target_name, EVERY_OTHER_NUMBER)
        },
    )
    persons = None if person is None else _person_keys(table[person])
    features = _features(table, chosen, exact=[n for n, c in declared.items() if c.categories])
    return Pool(features, target.values, layout, site_names, sites, persons, groups, notes=notes)


def site_pool(path: Path, data: DataSettings, *, name: str, layout: Layout) -> Pool:
    """One site's file, with the agreed kinds and classes in place of those it would suggest."""
    agreed = data.model_copy(
        update={
            "target": layout.target,
            "task": layout.task,
            "features": layout.feature_columns,
            "ignore": (),
            "site_column": None,
            "columns": layout.fixed_columns(),
        }
    )
    pool = table_pool({name: path}, agreed, agreed_classes=layout.classes)
    assert isinstance(pool.features, pd.DataFrame)
    if layout.array:
        with np.errstate(over="ignore"):
            features = pool.features.to_numpy(np.float32)
        # A large table's numbers come clipped to the largest that single precision holds.
        if not (np.abs(features) < np.finfo(np.float32).max).all():
            raise InputError(
                f"{path} has missing or infinite values, which the agreed layout does not allow. "
                "Fill them in."
            )
        pool = replace(pool, features=features)
    return replace(pool, layout=layout)


def name_codes(column: "pd.Series[Any]", *, most: int, key: str) -> tuple[tuple[str, ...], Indices]:
    codes, distinct = column.factorize()
    if len(distinct) > most:
        raise InputError(
            f"data.{key}: {column.name!r} has {len(distinct):,} distinct values, and at most "
            f"{most:,} are allowed. Choose a column of a few names or bands."
        )
    return merge_labels([*distinct.tolist(), BLANK], codes % (len(distinct) + 1))


def _person_keys(column: "pd.Series[Any]") -> Keys:
    codes, distinct = column.factorize()
    if (codes < 0).any():
        raise InputError(
            f"data.person_column: {(codes < 0).sum():,} rows have no {column.name!r}, so they "
            "cannot be protected with their person's other rows. Fill them in or remove them."
        )
    return keys_of(map(spelling_of, distinct.tolist())).take(codes)


def _features(
    table: pd.DataFrame, chosen: Sequence[str], *, exact: Collection[str]
) -> pd.DataFrame:
    """Moves the chosen columns out of `table`, halving the precision of a large one's numbers."""
    if len(table) * len(chosen) <= MOST_CELLS_IN_DOUBLE_PRECISION:
        features = table[list(chosen)]
    else:
        halved = [name for name in chosen if kind_of(table[name]) == "number" and name not in exact]
        # One block, unlike many columns, goes back to the system when it is freed.
        block, largest = np.empty((len(halved), len(table)), np.float32), np.finfo(np.float32).max
        for values, name in zip(block, halved, strict=True):
            values[:] = table.pop(name).to_numpy(np.float64).clip(-largest, largest)
            pa.default_memory_pool().release_unused()
        numbers = pd.DataFrame(block.T, columns=halved, copy=False)
        features = pd.concat([numbers, table], axis=1)[list(chosen)]
    features.attrs[PREPARED] = True
    return features
