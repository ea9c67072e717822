"""One private statistic of a table, or of several sites' tables without pooling them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedsim.computations.questions import OF_ONE_COLUMN, Question
from fedsim.data.options import ReadingOptions
from fedsim.data.reading import Hints, find_column
from fedsim.data.shuffling import Shuffle
from fedsim.data.site_tables import Table, read_site_cells
from fedsim.dp import statistics
from fedsim.dp.budget import Spendable
from fedsim.dp.cells import TEXT, RawTable
from fedsim.dp.mechanisms.release import NOISE_ONLY, Release
from fedsim.dp.schema import Column, Schema
from fedsim.dp.statistics.reading import WORD, is_declared_text, is_mostly, plain_cells, quantities
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.workflows.federate import FederatedSum

DELTA_ACROSS_SITES = 1e-9

_TRUST = {
    "local": "Each site added all its own noise, so the guarantee holds against the server too.",
    "shared": "The sites shared the noise, so the guarantee rests on the masking, and on "
    "at most {} of them siding with the server.",
    "central": "The server added the noise, so it saw the exact totals and must be trusted.",
}


@contextmanager
def open_sites(
    tables: Table | Sequence[Table] | Mapping[str, Table],
    *,
    sites: int | None = None,
    site_column: str | None = None,
    person_column: str | None = None,
    hints: Mapping[str, Any] | None = None,
    **terms: Any,
) -> Iterator["FederatedSum"]:
    """Sites to pass to `fedsim.dp`'s statistics in place of a table. No rows are pooled.

    There is a site for each table or each value of `site_column`, or the rows are dealt to `sites`.
    `hints` go to `read_table`, and the other keywords, such as `noise`, to `federated_sum`.
    """
    from fedsim.workflows.federate import federated_sum

    given, seed = Hints(**(hints or {})), terms.get("reproducible_seed")
    cells = read_site_cells(
        tables,
        replace(given, columns=_without_bounds(given.columns)),
        sites=sites,
        site_column=site_column,
        person_column=person_column,
        shuffle=Shuffle.fresh(seed or 0, reproducible=seed is not None),
    )
    if person_column is not None:
        person_column = find_column(person_column, list(cells.dtypes), context="The table")
    columns = {
        # Floats have no spelling to keep.
        name: cells.raw.column(name, "number")
        if getattr(dtype, "kind", None) == "f" and name != person_column
        else plain_cells(cells.raw, name)
        for name, dtype in cells.dtypes.items()
    }
    table = pd.DataFrame(columns, index=pd.RangeIndex(len(cells.raw)), copy=False)
    with federated_sum(cells.tables(table), person_column=person_column, **terms) as noisy_sum:
        yield noisy_sum


def _without_bounds(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Bounds may be those of numbers or of dates, so they do not say how to read a cell."""
    return {name: each.model_copy(update={"bounds": None}) for name, each in columns.items()}


def query(
    question: Question,
    tables: Sequence[Path],
    *,
    schema: Schema | None = None,
    reading: ReadingOptions | None = None,
    person_column: str | None = None,
    max_rows_per_person: int = 1,
    federation: Mapping[str, Any] | None = None,
    budget: Spendable | None = None,
) -> Release[Any]:
    """Answers from one table, or across sites if there are several or `federation` makes them.

    The files are parsed before the budget is charged, so that a misspelt column costs nothing.
    What the reader noticed about their cells is private, and is not passed on.
    """
    schema, federation = schema or Schema(), dict(federation or {})
    across = len(tables) > 1 or bool(federation.keys() & {"sites", "site_column"})
    for option in () if across else federation:
        raise InputError(
            f"--{option.replace('_', '-')} is for sites. "
            "Give several tables, --sites or --site-column."
        )
    division = {key: federation.pop(key, None) for key in ("sites", "site_column")}
    keys = [*question.by, *question.where, *filter(None, [person_column])]
    needed = [*question.columns, *keys, *filter(None, [division["site_column"]])]
    options = (reading or ReadingOptions()).given()
    hints = Hints(**options, columns=_without_bounds(schema.columns), only=needed or None)
    cells = read_site_cells(tables, hints, person_column=person_column, **division)

    def find(name: str) -> str:
        found = find_column(name, cells.header, context=str(tables[0]))
        if found not in cells.dtypes:
            raise InputError(f"{found!r} names the sites, so it cannot be part of the question.")
        return found

    measured, keys = [*map(find, question.columns)], [*map(find, keys)]
    if "categories" in question.arguments:
        measured, keys = [], keys + measured
    elif question.statistic in OF_ONE_COLUMN:
        keys += measured
    for name in measured:
        if question.statistic not in OF_ONE_COLUMN:
            _check_quantities(cells.raw, name)
    table = pd.DataFrame(
        {
            name: plain_cells(cells.raw, name) if name in keys else quantities(cells.raw, name)
            for name in dict.fromkeys(measured + keys)
        },
        index=pd.RangeIndex(len(cells.raw)),
        copy=False,
    )
    header, person = list(table.columns), person_column and find(person_column)
    # Under the table's own names, however the schema spells them.
    own = {
        name: each for name in header if (each := Hints(columns=schema.columns).declaration(name))
    }
    schema = Schema(columns={**schema.columns, **own})
    if not across:
        texts = [name for name in keys if is_declared_text(cells.raw, name)]
        data: Any = table.astype(dict.fromkeys(texts, "string"))  # a dtype that counts as declared
        if person:
            data = statistics.People(data, person=person, max_rows=max_rows_per_person)
        return question.ask(data, header, schema, budget)

    from fedsim.workflows.federate import federated_sum

    question = question.with_terms(delta=DELTA_ACROSS_SITES)
    people: dict[str, Any] = {"person_column": person, "max_rows_per_person": max_rows_per_person}
    with federated_sum(cells.tables(table), **people, **federation) as sites:
        release = question.ask(sites, header, schema, budget)
    trust = _TRUST[federation.get("noise", "local")].format(federation.get("colluders", 1))
    return replace(release, notes=(*release.notes, trust))


def _check_quantities(raw: RawTable, name: str) -> None:
    words = (raw.cell_kinds(name) == TEXT).sum()
    if is_declared_text(raw, name) or (
        2 * words > len(raw) and is_mostly(raw.column(name, "text"), WORD)
    ):
        raise InputError(f"Column {name!r} does not hold numbers. Choose one that does.")


def summary_of(release: Release[Any]) -> dict[str, Any]:
    """The release as JSON: a result for each group, column or bin, with its 95% error bound."""
    values, errors = release.value, release.error
    if not isinstance(values, pd.Series):
        results = [{"key": {}, "value": _plain(values), "error": _plain(errors)}]
    else:
        names = values.index.names
        keys = values.index if len(names) > 1 else zip(values.index)
        results = [
            {
                "key": dict(zip(names, map(_plain, key), strict=True)),
                "value": _plain(value),
                "error": _plain(error),
            }
            for key, value, error in zip(keys, values, errors, strict=True)
        ]
    return {
        "format": 1,
        "results": results,
        "error_unit": release.error_unit or None,
        "error_covers": NOISE_ONLY,
        "mechanism": release.mechanism,
        "epsilon": release.epsilon,
        "delta": release.delta,
        "neighbours": release.neighbours,
        "unit": release.unit,
        "events": [event.to_dict() for event in release.events],
        "notes": list(release.notes),
    }


def _plain(value: Any) -> Any:
    """A key or a figure as JSON, in which a whole number has no point."""
    if isinstance(value, pd.Interval):
        return [_plain(float(value.left)), _plain(float(value.right))]
    if isinstance(value, float):
        return None if not math.isfinite(value) else int(value) if value.is_integer() else value
    return value if isinstance(value, int | str) else str(value)
