"""From sites' tables to one pool: which column plays which part."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.data.pool import Pool, declared_layout
from fedsim.data.population import Indices, Layout
from fedsim.data.reading import Hints, find_column, read_raw
from fedsim.data.settings import MAX_GROUPS, MAX_SITES, DataSettings, DateSplit
from fedsim.data.splits import Keys, is_later, keys_of
from fedsim.data.targets import check_labels, merge_labels
from fedsim.dp.cells import DATE, MISSING, NUMBER, TEXT, RawTable
from fedsim.dp.queries.axes import numbers_of, spelling_of
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column, Kind, renamed
from fedsim.errors import InputError

BLANK = "(blank)"
MOST_LABELS_COMPARED = 5000


def with_keys_as_text(columns: Mapping[str, Column], name: str) -> dict[str, Column]:
    """As numbers, long keys would round to one person, and lettered ones would go missing."""
    return {**columns, name: columns.get(name, Column()).model_copy(update={"kind": "text"})}


def hints_for(data: DataSettings) -> Hints:
    """How to read the files. Columns of names stay text, so that 007 is not 7."""
    columns = data.columns
    if data.person_column is not None:
        columns = with_keys_as_text(columns, data.person_column)
    roles = (data.target, data.event, data.site_column, data.person_column, data.group_column)
    used = {name for name in (*roles, data.test_after and data.test_after.column) if name}
    return Hints.of(
        data,
        columns=columns,
        expected=tuple(sorted(used)),
        only=(*data.features, *sorted(used)) if data.features else None,
        skip=tuple(name for name in data.ignore if name not in used),
        verbatim=() if data.site_column is None else (data.site_column,),
    )


def table_pool(sources: Mapping[str, Path | pd.DataFrame], data: DataSettings) -> Pool:
    """One pool from the sites' tables. Without a site column, each table is a site.

    An empty `data.target` means that there is none.
    """
    read = read_raw(sources, hints_for(data))
    raw, notes = read.raw, read.notes

    def column(name: str, key: str) -> str:
        return find_column(name, read.header, context=f"data.{key}: {read.label}")

    if data.target is None:
        raise InputError(
            "Name the column to predict, with --target or data.target. "
            f"The columns are: {', '.join(read.header[:50])}."
        )
    target_name = data.target and column(data.target, "target")
    if data.task == "survival" and not data.event:
        raise InputError(
            "Survival needs data.event: the column that is 1 where the event happened, and 0 where "
            f"the row was censored. The columns are: {', '.join(read.header[:50])}."
        )
    event, site, person, group = (
        column(name, key) if (name := getattr(data, key)) is not None else None
        for key in ("event", "site_column", "person_column", "group_column")
    )
    left_out = {target_name, event, site, person, *(column(name, "ignore") for name in data.ignore)}
    later = None
    if data.test_after:
        dated = column(data.test_after.column, "test_after")
        later = _later_rows(raw, dated, data.test_after)
        if not data.features:  # every held-out date lies beyond those that were trained on
            left_out.add(dated)
    chosen = [column(name, "features") for name in data.features or read.header]
    chosen = [name for name in dict.fromkeys(chosen) if name not in left_out]
    if not chosen:
        raise InputError(f"{read.label} has no column left to learn {target_name!r} from.")
    declared = renamed(data.columns, lambda name: column(name, "columns"))

    data = data.model_copy(update={"columns": declared, "event": event})
    site_names, sites = tuple(sources), np.repeat(np.arange(len(sources)), read.lengths)
    targets: RawTable | NDArray[Any] = raw
    if target_name:
        check_target(raw, target_name, data, dict(zip(sources, read.lengths, strict=True)))
    else:
        targets, data = np.zeros(len(raw)), data.model_copy(update={"task": "regression"})
    if site is not None:
        site_names, sites = name_codes(raw.column(site, "text"), most=MAX_SITES, key="site_column")
    groups = None
    if group is not None:
        names, codes = name_codes(raw.column(group, "text"), most=MAX_GROUPS, key="group_column")
        groups = np.array(names)[codes]
    kept = {*chosen, target_name, event, EVERY_OTHER_NUMBER}
    layout = declared_layout(
        data,
        target=target_name,
        columns={name: raw.declared_kind(name) or "number" for name in chosen},
        declared={name: declaration for name, declaration in declared.items() if name in kept},
        test_after=data.test_after,
        names=data.names,
        decimal=data.decimal,
        day_first=data.day_first,
    )
    persons = None
    if person is not None:
        counted = raw.cell_kinds(target_name) != MISSING if target_name else np.ones(len(raw), bool)
        persons = _person_keys(raw.column(person, "text"), counted)
    facts = (site_names, sites, persons, groups)
    return Pool(raw, targets, layout, data, *facts, later=later, notes=notes)


def _later_rows(raw: RawTable, name: str, split: DateSplit) -> NDArray[np.float64]:
    """By each row's own cell. Where most cells are of another kind, the reading stops."""
    kind: Kind = "date" if isinstance(split.value, str) else "number"
    values = numbers_of(raw.column(name, kind))
    if 2 * np.isfinite(values).sum() < (raw.cell_kinds(name) != MISSING).sum():
        raise InputError(
            f"data.test_after: its value is a {kind}, but most cells of {name!r} are not. Give a "
            "date, such as 2024-01-31, for a column of dates, and a number for one of numbers."
        )
    return np.where(np.isfinite(values), is_later(values, split.value), np.nan)


def check_target(raw: RawTable, name: str, data: DataSettings, lengths: Mapping[str, int]) -> None:
    """Stops at a target that is plainly not what was meant. Nothing here shapes the run."""
    kinds = raw.cell_kinds(name)
    counts = np.bincount(kinds, minlength=4)
    if data.event and counts[DATE] + counts[TEXT] > counts[NUMBER]:
        raise InputError(
            f"The target {name!r} must be a number: the time from each row's start to its event or "
            "censoring, such as days. From dates, work that out first."
        )
    if counts[DATE] > counts[NUMBER] + counts[TEXT]:
        raise InputError(f"The target {name!r} holds dates. Choose numbers or classes.")
    if data.task == "regression" and counts[TEXT] > counts[NUMBER]:
        raise InputError(f'The target {name!r} is text, so data.task cannot be "regression".')
    worded = counts[TEXT] > counts[NUMBER] / 9 or not counts[NUMBER]
    column, labels, start = raw.column(name, "text" if worded else "number"), {}, 0
    for file, rows in lengths.items():
        distinct = column.iloc[start : (start := start + rows)].dropna().unique()
        labels[file] = {*map(spelling_of, distinct[:MOST_LABELS_COMPARED].tolist())}
        if not labels[file] and not kinds[start - rows : start].any():
            raise InputError(f"{file} has no row with a value for {name!r}.")
        labels[file] = labels[file] or {
            *raw.column(name, "text").iloc[start - rows : start].dropna()
        }
    if not data.event:
        check_labels(labels, data, name)


def site_pool(path: Path, data: DataSettings, *, name: str, layout: Layout) -> Pool:
    """One site's file, with the agreed kinds and classes in place of those it would suggest."""
    agreed = {
        "target": layout.target,
        "task": layout.task,
        "classes": (layout.classes or None) if data.positive is None else data.classes,
        "positive": None,  # which one site's rows may lack
        "features": layout.feature_columns,
        "ignore": (),
        "site_column": None,
        "columns": layout.fixed_columns(),
    }
    pool = table_pool({name: path}, data.model_copy(update=agreed))
    pool = replace(pool, data=pool.data.model_copy(update={"positive": data.positive}))
    if layout.array:
        table = pool.features_by(pool.layout)
        with np.errstate(over="ignore"):
            pool = replace(pool, features=np.asarray(table, np.float32))
        # A large table's numbers come clipped to the largest that single precision holds.
        if not (np.abs(np.asarray(table)) < np.finfo(np.float32).max).all():
            raise InputError(
                f"{path} has missing or infinite values, which the agreed layout does not allow. "
                "Fill them in."
            )
    return replace(pool, layout=layout, targets=pool.targets_by(layout))


def name_codes(column: "pd.Series[Any]", *, most: int, key: str) -> tuple[tuple[str, ...], Indices]:
    codes, distinct = column.factorize()
    if len(distinct) > most:
        raise InputError(
            f"data.{key}: {column.name!r} has {len(distinct):,} distinct values, and at most "
            f"{most:,} are allowed. Choose a column of a few names or bands."
        )
    return merge_labels([*distinct.tolist(), BLANK], codes % (len(distinct) + 1))


def _person_keys(column: "pd.Series[Any]", has_target: NDArray[np.bool_]) -> Keys:
    codes, distinct = column.factorize()
    if nameless := ((codes < 0) & has_target).sum():
        raise InputError(
            f"data.person_column: {nameless:,} rows have no {column.name!r}, so they cannot be "
            "protected with their person's other rows. Fill them in or remove them."
        )
    return keys_of([*map(spelling_of, distinct.tolist()), ""]).take(codes)
