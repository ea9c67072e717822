"""A site's own table, read as `predict` reads one, with its target and its people."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedsim.data.options import ReadingOptions
from fedsim.data.pool import has_target
from fedsim.data.population import Indices, Layout, Rows
from fedsim.data.reading import Hints, read_raw
from fedsim.data.reading.tables import Source
from fedsim.data.settings import DataSettings
from fedsim.data.tables import check_target, with_keys_as_text
from fedsim.data.targets import read_targets
from fedsim.dp.cells import RawTable
from fedsim.dp.discovery.labels import OTHER, is_mark, is_pair
from fedsim.dp.queries.axes import spelling_of
from fedsim.errors import InputError
from fedsim.federation.metrics import Array
from fedsim.federation.model import Model
from fedsim.report.wording import counted


def read_site(
    model: Model, table: Source, *, person_column: str | None, reading: ReadingOptions | None
) -> tuple[Rows, list[str]]:
    """The rows that have a target, and notes on what was left out."""
    layout = model.encoder.layout
    features = model.encoder.read(table, reading)
    columns = {n: each for n, each in layout.declared.items() if n == layout.target}
    roles = (layout.target, *filter(None, [person_column]))
    hints = Hints.of(
        reading,
        columns=with_keys_as_text(columns, person_column) if person_column else columns,
        expected=(*layout.feature_columns, *roles),
        usual_names=layout.names,
        only=roles,
        keep_empty_rows=True,
    )
    read = read_raw({"The table": table}, hints)
    raw = read.select(roles)
    targets = _targets(raw, layout, read.label)
    known = has_target(targets)
    if not known.any():
        raise InputError(f"{read.label} has no row with a value for {layout.target!r}.")
    notes = list(dict.fromkeys([*features.attrs.get("notes", ()), *read.notes, *raw.notes]))
    if lost := int((~known & features.notna().any(axis=1).to_numpy()).sum()):
        notes.append(f"Left out {counted(lost, 'row')} with no value for {layout.target!r}.")
    rows = Rows(features, targets, np.zeros(len(targets), np.int64)).take(np.flatnonzero(known))
    if person_column:
        rows = replace(rows, persons=_persons(raw.column(person_column, "text")[known]))
    return rows, notes


def _targets(raw: RawTable, layout: Layout, source: str) -> Array:
    """Stops at a label that the model does not know, which may be its rare class misspelt."""
    name, classes, data = layout.target, layout.classes, DataSettings(task=layout.table_task)
    check_target(raw, name, data, {source: len(raw)})
    if len(classes) == 2 and (classes[0] == f"not {classes[1]}" or " or " in classes[1]):
        data = DataSettings(positive=(classes[1], *classes[1].split(" or ")))  # as it names them
    targets = read_targets(raw, layout, data)
    if not classes:
        return targets
    labels = raw.column(name, "text")
    odd = targets < 0
    if OTHER in classes and np.mean(rest := targets == classes.index(OTHER)) > 0.5:
        odd |= rest
    if data.positive and not (targets == 1).any():
        odd |= is_pair(labels.dropna().unique())
    if unknown := [each for each in labels[odd].dropna().unique() if not is_mark(each)]:
        raise InputError(
            f"In {source}, {name!r} has the value {unknown[0]!r:.60}, which is not among the "
            f"model's classes ({', '.join(classes[:20])}). Correct it, or remove those rows."
        )
    return targets


def _persons(column: "pd.Series[str]") -> Indices:
    codes, names = column.factorize()
    if nameless := int((codes < 0).sum()):
        raise InputError(
            f"{column.name!r} is blank in {counted(nameless, 'row')}, so they cannot be kept with "
            "their person's other rows. Fill them in or remove them."
        )
    return pd.factorize(np.array([*map(spelling_of, names)]))[0].take(codes)
