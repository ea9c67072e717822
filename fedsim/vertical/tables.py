"""Each party's table, read apart from the others'."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.options import ReadingOptions
from fedsim.data.pool import PREPARED, Pool, declared_layout
from fedsim.data.population import Layout
from fedsim.data.reading import Hints, find_column, read_raw
from fedsim.data.reading.names import match_column
from fedsim.data.reading.tables import Source
from fedsim.data.settings import DataSettings
from fedsim.data.splits import Keys, keys_of
from fedsim.dp.cells import RawTable
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import EVERY_OTHER_NUMBER, renamed
from fedsim.errors import InputError, suggest
from fedsim.settings import parse
from fedsim.vertical.parts import Party

Tables = Mapping[str, Source] | Sequence[Source]
Reading = ReadingOptions | Mapping[str, Any]

MOST_COLUMNS = 2000


@dataclass(frozen=True)
class PartyFile:
    """A party's table, and how that table is laid out and spelt."""

    name: str
    source: Source
    reading: ReadingOptions


def party_files(
    tables: Tables,
    reading: Reading | None = None,
    party_reading: Mapping[str, Reading] | None = None,
    *,
    known: Sequence[str] = (),
) -> dict[str, PartyFile]:
    """`reading` is for every table, and a party's entry in `party_reading` overrides it."""
    sources, own = _name_tables(tables, known), party_reading or {}
    for name in own:
        if name not in sources:
            raise _no_such_party(name, sources)
    return {n: party_file(n, source, reading, own.get(n)) for n, source in sources.items()}


def party_file(name: str, source: Source, *readings: Reading | None) -> PartyFile:
    """Each of `readings` overrides those before it."""
    options: dict[str, Any] = {}
    for each in readings:
        options |= each.given() if isinstance(each, ReadingOptions) else dict(each or {})
    return PartyFile(
        name, source, parse(ReadingOptions, options, source=f"The reading options of {name}")
    )


def _no_such_party(name: str, parties: Iterable[str]) -> InputError:
    return InputError(f"There is no party {name!r}. The parties are: {', '.join(parties)}.")


def _name_tables(tables: Tables, known: Sequence[str]) -> dict[str, Source]:
    """A list's parties are named after their files, or else are the `known` ones in order."""
    if isinstance(tables, str | Path | pd.DataFrame) or len(tables) < 2:
        raise InputError("A vertical federation needs a table for each of two or more parties.")
    if isinstance(tables, Mapping):
        names, sources = list(map(str, tables)), list(tables.values())
    else:
        sources = list(tables)
        names = [
            f"party {place}" if isinstance(each, pd.DataFrame) else Path(each).stem
            for place, each in enumerate(sources, 1)
        ]
        if len(names) == len(known) and set(names) != set(known):
            names = list(known)
    if len(set(names)) < len(names):
        raise InputError("Two tables have the same name. Name each party, as NAME=FILE.")
    if known and set(names) != set(known):
        raise InputError(f"Give a table for each of the model's parties: {', '.join(known)}.")
    return dict(zip(names, sources, strict=True))


@contextmanager
def named_errors(party: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{party}: {error}") from None


@dataclass(frozen=True)
class KeyedTable:
    """Each row's key, as its digest and as it is `written`, and the other columns' cells."""

    keys: Keys
    written: "pd.Series[Any]"
    raw: RawTable


def read_keyed(file: PartyFile, key: str, **hints: object) -> KeyedTable:
    """Keys are matched as a run matches persons. A row whose key is in doubt stops the reading."""
    given = Hints.of(file.reading, expected=[key], verbatim=[key], **hints)
    with named_errors(file.name):
        raw = read_raw({"the table": file.source}, given).raw
    column = find_column(key, raw.names, context=file.name)
    written = raw.column(column, "text").astype(object).fillna("")
    spelt = [spelling_of(each) for each in written.tolist()]
    keys = keys_of(spelt)
    for faulty, fault, remedy in (
        (pd.Series(spelt) == "", f"have no {key!r}", "Fill them in or remove them"),
        (pd.Series(keys).duplicated(), f"repeat an earlier {key!r}", "Give each person one row"),
    ):
        if faulty.any():
            raise InputError(
                f"{file.name}: {faulty.sum():,} rows {fault}, the first being data row "
                f"{faulty.argmax() + 1:,}. {remedy}."
            )
    return KeyedTable(keys, written, raw.without([column]))


def read_party(file: PartyFile, key: str, layout: Layout) -> Party:
    """A party's rows as a saved model reads them, with their keys as the table's index."""
    read = read_keyed(file, key, columns=layout.fixed_columns(), only=[key, *layout.columns])
    found = {each: find_column(each, read.raw.names, context=file.name) for each in layout.columns}
    table = read.raw.select(found).typed(layout.columns).set_axis(pd.Index(read.written, name=key))
    table.attrs = {PREPARED: True}
    return Party(keys=read.keys, rows=table)


def read_parties(
    files: Mapping[str, PartyFile], data: DataSettings, *, key: str, label_holder: str | None
) -> tuple[dict[str, Party], str]:
    """The parties, with nothing but declarations in their layouts, and the label holder's name."""
    tables = {name: read_keyed(each, key, columns=data.columns) for name, each in files.items()}
    headers = {name: read.raw.names for name, read in tables.items()}
    check_named(data, headers)
    holder = _label_holder(headers, str(data.target), label_holder)
    target = find_column(str(data.target), headers[holder], context=holder)
    data = data.model_copy(update={"target": target})
    parties = {n: party_of(n, read, data, is_holder=n == holder) for n, read in tables.items()}
    return parties, holder


def check_named(data: DataSettings, headers: Mapping[str, Sequence[str]]) -> None:
    everything = [column for header in headers.values() for column in header]
    for column in (*data.ignore, *(each for each in data.columns if each != EVERY_OTHER_NUMBER)):
        if not any(match_column(column, header) for header in headers.values()):
            raise InputError(f"No party has a column {column!r}.{suggest(column, everything)}")


def features_of(header: Sequence[str], unused: Iterable[str]) -> tuple[str, ...]:
    left_out = {match_column(each, header) for each in unused}
    return tuple(each for each in header if each not in left_out)


def party_of(name: str, read: KeyedTable, data: DataSettings, *, is_holder: bool) -> Party:
    """Only the header can make this fail."""
    header, target = read.raw.names, str(data.target)
    if is_holder:
        target = find_column(target, header, context=name)
    features = features_of(header, (target, *data.ignore))
    if len(features) > MOST_COLUMNS or not (features or is_holder):
        raise InputError(
            f"{name} has {len(features):,} columns to learn from, and a party needs 1 to "
            f"{MOST_COLUMNS:,}. Leave the party out, or ignore some columns."
        )
    declared = renamed(data.columns, partial(match_column, header=header))
    own, notes = data.model_copy(update={"columns": declared}), tuple(read.raw.notes)
    kinds = {each: read.raw.declared_kind(each) or "number" for each in features}
    facts: dict[str, Any] = {"target": target, "columns": kinds, "declared": declared}
    if is_holder:
        pool = Pool(read.raw, read.raw, declared_layout(own, **facts), own, notes=notes)
    else:  # it learns a label signal, which needs no classes found and no scale
        layout = Layout(task="classification", classes=("below", "above"), **facts)
        pool = Pool(read.raw, np.zeros(len(read.raw), np.int64), layout, own, notes=notes)
    return Party(keys=read.keys, rows=pool, header=header)


def _label_holder(headers: Mapping[str, Sequence[str]], target: str, named: str | None) -> str:
    if named is not None:
        if named not in headers:
            raise _no_such_party(named, headers)
        return named
    holders = [name for name, header in headers.items() if match_column(target, header)]
    if not holders:
        hint = suggest(target, [column for header in headers.values() for column in header])
        raise InputError(f"No party has the target {target!r}.{hint}")
    if len(holders) > 1:
        raise InputError(
            f"{' and '.join(holders)} each have {target!r}. Choose one with --label-holder."
        )
    return holders[0]
