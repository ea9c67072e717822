"""One private statistic of a table, or of several sites' tables without pooling them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from fedsim.computations.questions import OF_ONE_COLUMN, Question
from fedsim.data.options import ReadingOptions
from fedsim.data.reading import Hints, find_column
from fedsim.data.reading.names import match_column
from fedsim.data.shuffling import Shuffle
from fedsim.data.site_tables import Tables, read_site_tables
from fedsim.dp import statistics
from fedsim.dp.budget import Spendable
from fedsim.dp.cells import TEXT, RawTable
from fedsim.dp.mechanisms.release import NOISE_ONLY, WITH_SAMPLING, Release
from fedsim.dp.schema import Column, Schema, renamed
from fedsim.dp.statistics.reading import WORD, is_mostly, plain_cells, quantities
from fedsim.errors import InputError
from fedsim.settings import parse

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
    tables: Tables,
    *,
    sites: int | None = None,
    site_column: str | None = None,
    person_column: str | None = None,
    hints: Mapping[str, object] | None = None,
    noise: Literal["local", "shared", "central"] = "local",
    colluders: int = 1,
    threshold: int | None = None,
    max_rows_per_person: int = 1,
    max_sites_per_person: int = 1,
    engine: Literal["ray", "local"] = "local",
    ledger: Path | None = None,
    reproducible_seed: int | None = None,
) -> Iterator["FederatedSum"]:
    """Simulated sites, to pass to `fedsim.dp`'s statistics in place of a table. No rows are pooled.

    Args:
        tables: Files or DataFrames, a site each, in a list or by name; or one to divide.
        sites: How many sites to deal the rows to, in a secret order.
        site_column: The column that names each row's site. Unless `hints` list its categories or
            the noise is central, the guarantee is then for swapping a row for a blank.
        person_column: The column that tells whose row it is. The unit of privacy is then a person.
        hints: Keywords of `read_table`, such as `encoding`, or `columns` to declare some.
        noise: "local" trusts no one. "shared" is far less noise, and rests on the masks. "central"
            trusts the server.
        colluders: How many sites may side with the server under shared noise.
        threshold: How many sites must finish a masked sum. By default, two thirds.
        max_rows_per_person, max_sites_per_person: How many of a person's rows count at a site, and
            at how many sites. The noise grows to match.
        engine: Where the sites run.
        ledger: A file that keeps each site's record of what it has released.
        reproducible_seed: Makes the noise and the dealing repeatable, and so not private.

    Yields:
        The sites. Their `events()` lists what each has released.

    Example:
        >>> import pandas as pd
        >>> import fedsim
        >>> visits = pd.DataFrame({"age": [30, 50] * 2000})
        >>> with fedsim.open_sites(visits, sites=4, noise="shared") as sites:
        ...     release = fedsim.dp.mean(sites, "age", bounds=(18, 90), epsilon=2, delta=1e-6)
        >>> round(release.value)
        40
    """
    arguments = dict(locals())
    from fedsim.workflows.federate import SiteTerms, federated_sum

    terms = parse(SiteTerms, {k: arguments[k] for k in SiteTerms.model_fields}, source="open_sites")
    given, seed = parse(Hints, hints or {}, source="hints"), reproducible_seed
    read, assigned = read_site_tables(
        tables,
        Hints.of(given, columns=_without_bounds(given.columns)),
        sites=sites,
        site_column=site_column,
        person_column=person_column,
        shuffle=Shuffle.fresh(seed or 0, reproducible=seed is not None),
    )
    raw = read.raw
    person = person_column and find_column(person_column, raw.names, context="The table")
    columns = {
        # Floats have no spelling to keep.
        name: raw.column(name, "number")
        if getattr(raw.dtype(name), "kind", None) == "f" and name != person
        else plain_cells(raw, name)
        for name in raw.names
    }
    table = pd.DataFrame(columns, index=pd.RangeIndex(len(raw)), copy=False)
    with federated_sum(table, assigned, terms, person_column=person) as noisy_sum:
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
    if federation and not across:
        option = next(iter(federation)).replace("_", "-")
        raise InputError(f"--{option} is for sites. Give several tables, --sites or --site-column.")
    division = {key: federation.pop(key, None) for key in ("sites", "site_column")}
    keys = [*question.by, *question.where, *filter(None, [person_column])]
    # With a site column, it takes every column to tell a blank from a row that lacks these.
    needed = [] if division["site_column"] else [*question.measured, *keys]
    hints = Hints.of(reading, columns=_without_bounds(schema.columns), only=needed or None)
    read, assigned = read_site_tables(tables, hints, person_column=person_column, **division)
    raw = read.raw

    def find(name: str) -> str:
        if (found := read.find(name)) not in raw.parts:
            raise InputError(f"{found!r} names the sites, so it cannot be part of the question.")
        return found

    measured, keys = [*map(find, question.measured)], [*map(find, keys)]
    if "categories" in question.arguments or question.covers_sampling:
        measured, keys = [], keys + measured
    elif question.statistic in OF_ONE_COLUMN:
        keys += measured
    for name in measured:
        if question.statistic not in OF_ONE_COLUMN:
            _check_quantities(raw, name)
    table = pd.DataFrame(
        {
            name: plain_cells(raw, name) if name in keys else quantities(raw, name)
            for name in dict.fromkeys(measured + keys)
        },
        index=pd.RangeIndex(len(raw)),
        copy=False,
    )
    header, person = list(table.columns), person_column and find(person_column)
    schema = Schema(columns=renamed(schema.columns, lambda name: match_column(name, read.header)))
    if not across:
        texts = [name for name in keys if raw.declaration(name).is_text]
        data: Any = table.astype(dict.fromkeys(texts, "string"))  # a dtype that counts as declared
        if person:
            data = statistics.People(data, person=person, max_rows=max_rows_per_person)
        return question.ask(data, header, schema, budget)

    from fedsim.workflows.federate import SiteTerms, federated_sum

    federation["max_rows_per_person"] = max_rows_per_person
    terms = parse(SiteTerms, federation, source="The sites")
    with federated_sum(table, assigned, terms, person_column=person) as sites:
        release = question.with_terms(delta=DELTA_ACROSS_SITES).ask(sites, header, schema, budget)
    trust = _TRUST[terms.noise].format(terms.colluders)
    return replace(release, notes=(*release.notes, trust))


def _check_quantities(raw: RawTable, name: str) -> None:
    words = (raw.cell_kinds(name) == TEXT).sum()
    if raw.declaration(name).is_text or (
        2 * words > len(raw) and is_mostly(raw.column(name, "text"), WORD)
    ):
        raise InputError(f"Column {name!r} does not hold numbers. Choose one that does.")


def summary_of(release: Release[Any]) -> dict[str, Any]:
    """The release as JSON: a result for each group, column or bin, with its 95% error bound.

    A table's results are its rows.
    """
    values, errors = release.value, release.error
    is_table = isinstance(values, pd.DataFrame)
    if is_table:
        rows = values.reset_index(drop=values.index.name is None).to_dict("records")
        results = [{name: _plain(cell) for name, cell in row.items()} for row in rows]
    elif not isinstance(values, pd.Series):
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
        "error_covers": WITH_SAMPLING if is_table else NOISE_ONLY,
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
    return value if isinstance(value, int | str | None) else str(value)
