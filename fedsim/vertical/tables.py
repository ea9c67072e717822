"""Each party's table, read apart from the others'."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.discovery import exact_layout
from fedsim.data.options import ReadingOptions
from fedsim.data.pool import Pool, declared_layout, has_target
from fedsim.data.population import Layout
from fedsim.data.reading import find_column, kind_of, read_table
from fedsim.data.reading.names import match_column
from fedsim.data.reading.tables import Source
from fedsim.data.settings import DataSettings
from fedsim.data.splits import Keys, keys_of
from fedsim.data.tables import PREPARED
from fedsim.dp.cells import RawTable
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.schema import EVERY_OTHER_NUMBER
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

    def given(options: Reading | None) -> dict[str, Any]:
        return options.given() if isinstance(options, ReadingOptions) else dict(options or {})

    def options_of(name: str) -> ReadingOptions:
        options = given(reading) | given(own.get(name))
        return parse(ReadingOptions, options, source=f"The reading options of {name}")

    return {name: PartyFile(name, source, options_of(name)) for name, source in sources.items()}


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


def read_keyed(file: PartyFile, key: str, **hints: object) -> tuple[Keys, pd.DataFrame]:
    """The digest of each row's key, and the table with the key as its index."""
    name, hints = file.name, hints | file.reading.given()
    try:
        table = read_table(file.source, expected=(key,), verbatim=(key,), **hints)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    written = (
        table.pop(find_column(key, list(table.columns), context=name)).astype(object).fillna("")
    )
    spelt = pd.Series([spelling_of(each) for each in written.tolist()])
    for faulty, fault, remedy in (
        (spelt == "", f"have no {key!r}", "Fill them in or remove them"),
        (spelt.duplicated(), f"repeat an earlier {key!r}", "Give each person one row"),
    ):
        if faulty.any():
            raise InputError(
                f"{name}: {faulty.sum():,} rows {fault}, the first being data row "
                f"{faulty.argmax() + 1:,}. {remedy}."
            )
    return keys_of(spelt.tolist()), table.set_axis(pd.Index(written, name=key))


def read_parties(
    files: Mapping[str, PartyFile], data: DataSettings, *, key: str, label_holder: str | None
) -> tuple[dict[str, Party], str, Floats, list[str]]:
    """The parties, the label holder's name, its targets (NaN where missing), and notes."""
    read = {name: read_keyed(each, key, columns=data.columns) for name, each in files.items()}
    headers = {name: list(table.columns) for name, (_, table) in read.items()}
    everything = [column for header in headers.values() for column in header]
    for column in (*data.ignore, *(each for each in data.columns if each != EVERY_OTHER_NUMBER)):
        if not any(match_column(column, header) for header in headers.values()):
            raise InputError(f"No party has a column {column!r}.{suggest(column, everything)}")
    holder = _label_holder(headers, str(data.target), label_holder)
    target = find_column(str(data.target), headers[holder], context=holder)
    targets, classes = _targets(read[holder][1][target], data)
    parties, notes = {}, []
    for name, (keys, table) in read.items():
        notes += [f"{name}: {note}" for note in table.attrs.get("notes", ())]
        unused = {match_column(each, headers[name]) for each in (target, *data.ignore)}
        features = table[[each for each in headers[name] if each not in unused]]
        if features.shape[1] > MOST_COLUMNS or (features.empty and name != holder):
            raise InputError(
                f"{name} has {features.shape[1]:,} columns to learn from, and a party needs 1 to "
                f"{MOST_COLUMNS:,}. Leave the party out, or ignore some columns."
            )
        # Only the label holder's layout may ask for the scale of a target.
        own_classes = classes if name == holder else ("below", "above")
        layout = Layout(
            columns={str(each): kind_of(features[each]) for each in features},
            target=target,
            task="classification" if own_classes else "regression",
            classes=own_classes,
            declared={
                found: declaration
                for each, declaration in data.columns.items()
                if (found := match_column(each, [*headers[name], EVERY_OTHER_NUMBER]))
            },
        )
        features = features.reset_index(drop=True)
        features.attrs = {PREPARED: True}
        parties[name] = Party(keys=keys, table=features, layout=layout)
    return parties, holder, targets, notes


def _label_holder(headers: Mapping[str, list[str]], target: str, named: str | None) -> str:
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


def _targets(column: "pd.Series[float]", data: DataSettings) -> tuple[Floats, tuple[str, ...]]:
    known = (column.notna() & ~column.isin([np.inf, -np.inf])).to_numpy()
    if not known.any() or kind_of(column) == "date":
        raise InputError(f"The target {column.name!r} has no numbers or classes. Choose another.")
    raw, name = RawTable.of(column.to_frame()), str(column.name)
    pool = Pool(np.empty((len(raw), 0)), raw, declared_layout(data, target=name), data)
    found = exact_layout(pool)
    if len(found.classes) > 2:
        raise InputError(
            f"The target {column.name!r} has {len(found.classes)} classes, and a vertical model "
            "takes two. Name the --positive ones, or for a quantity pass --task regression."
        )
    targets = pool.targets_by(found)
    return np.where(has_target(targets), targets, np.nan), found.classes
