"""Trains a vertical model: a join, one label signal, a private fit a party, and one score each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clients.ledger import Booking, Entries
from fedsim.data.population import Layout
from fedsim.data.settings import DataSettings, Task
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import Mask, hold_out_persons
from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.dp.discovery import OTHER
from fedsim.dp.events import ApproximateDP
from fedsim.dp.floats import Floats
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column, Value
from fedsim.federation.folder import claim_folder, write_atomically
from fedsim.federation.metrics import scores
from fedsim.plan.defaults import DEFAULT_DELTA
from fedsim.plan.scenario import Engine
from fedsim.settings import parse
from fedsim.vertical.charging import charge, check_private
from fedsim.vertical.checks import check_columns, check_enough
from fedsim.vertical.holder import HolderPart, evidence_of, fit_alone, make_signal, targets_of
from fedsim.vertical.lenders import FIT, PART, SCORE, Lenders
from fedsim.vertical.line import PartyLine, open_line
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import Party, PartyModel
from fedsim.vertical.result import RESULT, PartyRecord, VerticalResult, write_vertical_page
from fedsim.vertical.tables import Reading, Tables, party_files, read_parties

SIGNAL_SHARE = 0.65  # of the training people; the rest teach the label holder to use the scores


def train_vertical(
    tables: Tables,
    *,
    key: str,
    target: str,
    epsilon: float = 3.0,
    delta: float | None = None,
    cap: float | None = None,
    label_holder: str | None = None,
    ignore: Sequence[str] = (),
    columns: Mapping[str, Column | Mapping[str, Any]] | None = None,
    positive: str | Sequence[str] | None = None,
    task: Task | None = None,
    classes: Sequence[Value] | None = None,
    test_fraction: float = 0.2,
    seed: int = 0,
    engine: str = "local",
    out: str | Path | None = None,
    reproducible: bool = False,
    budget: Budget | Reservation | None = None,
    reading: Reading | None = None,
    party_reading: Mapping[str, Reading] | None = None,
) -> VerticalResult:
    """Trains on a table a party, joined on `key`, and saves each party's part under `out`.

    All that leaves the parties is together (`epsilon`, `delta`)-DP for replacing one person's
    values at all of them. Who is in each table is public. `delta` is 1e-5 by default, and `cap`,
    the most that a person may cost with later predictions, is `epsilon`. A `budget` is charged
    (`epsilon`, `delta`) for one person, once every check has passed.

    `tables` are files or DataFrames, in a list or by their parties' names. `reading` has reading
    options for all of them, and `party_reading` those of single parties, by name. `label_holder`
    says whose `target` counts, if several have it. No party learns from a column in `ignore`.
    `columns` declares kinds, bounds and categories, `task` the task, `classes` the two labels with
    the positive one last, and `positive` the labels to set against the rest. What is not declared
    is found under noise, within `epsilon`.

    A secret picks the `test_fraction` of people who are held out. With `reproducible` that choice
    and the noise follow from `seed`, and nothing is private. `engine` is "local" or "ray".
    """
    given: dict[str, Any] = {
        "target": target,
        "ignore": ignore,
        "columns": columns or {},
        "positive": positive,
    }
    given |= {"task": task, "classes": classes, "test_fraction": test_fraction}
    data = parse(DataSettings, given, source="vertical")
    asked = {
        "epsilon": epsilon,
        "delta": DEFAULT_DELTA if delta is None else delta,
        "cap": epsilon if cap is None else cap,
    }
    whole = parse(PartyTerms, asked, source="vertical")
    check_private(budget, private=whole.private and not reproducible)
    runs_on = parse(Engine, {"name": engine}, source="engine")
    parties, holder_name = read_parties(
        party_files(tables, reading, party_reading), data, key=key, label_holder=label_holder
    )
    terms = whole.at_each_of(len(parties))
    names, holder = list(parties), parties[holder_name]
    home = names.index(holder_name)
    others = {site: party for site, party in enumerate(parties.values()) if site != home}
    for_test, for_signal = (Shuffle.fresh(seed + n, reproducible=reproducible) for n in (0, 1))
    test = hold_out_persons(holder.keys, fraction=test_fraction, shuffle=for_test)
    telling = ~test & hold_out_persons(holder.keys, fraction=SIGNAL_SHARE, shuffle=for_signal)
    exact = [check_columns(name, each, is_holder=each is holder) for name, each in parties.items()]
    check_enough(parties, holder_name, terms, telling=telling)
    lenders = Lenders(parties=others, parts={}, terms=terms, seed=seed if reproducible else None)
    stream = SecretStream.from_seed(seed, "signal") if reproducible else SecretStream()
    _charge(budget, whole, exact[home].target, dry_run=True)
    with (
        claim_folder(Path(out) if out else None, name="vertical", resume=False) as folder,
        open_line(folder, names, lenders, runs_on) as line,
    ):
        _charge(budget, whole, exact[home].target)
        held = line.join(holder.keys)
        told = telling & held.any(axis=1)
        part, evidence = _train(line, home, holder, held, test, told, terms, stream)
        states = line.journal.history(lenders.ids).states
        parts: dict[int, PartyModel | HolderPart] = {home: part}
        parts |= {
            s.site: PartyModel.model_validate_json(s.data) for s in states if s.number == PART
        }
        layout = part.encoder.layout
        targets = targets_of(holder.pool, layout)
        known = test & ~np.isnan(targets)
        rows, truth = holder.table(layout)[known], targets[known]
        shared = dict(zip(others, held.sum(axis=0).tolist(), strict=True))
        result = VerticalResult(
            folder=folder,
            key=key,
            target=exact[home].target,
            label_holder=holder_name,
            terms=terms,
            reproducible_seed=lenders.seed,
            parties=tuple(
                PartyRecord(
                    name=names[site],
                    columns=tuple(party.pool.layout.columns),
                    people=shared.get(site, len(holder.keys)),
                    fit_events=[each.to_dict() for each in line.journal.events(site, FIT)],
                    level_events=[each.to_dict() for each in line.journal.events(site, SCORE)],
                )
                for site, party in enumerate(parties.values())
            ),
            test_people=int(known.sum()),
            metrics=scores(part.predict(rows, evidence[known]), truth),
            alone=scores(part.predict(rows), truth),
            notes=tuple(
                f"{name}: {note}"
                for site, name in enumerate(names)
                for note in _notes(parties[name], exact[site], parts[site].encoder.layout)
            ),
        )
        for site, stored in parts.items():
            result.part_path(site).parent.mkdir(exist_ok=True)
            write_atomically(result.part_path(site), stored.model_dump_json().encode())
        write_atomically(folder / RESULT, result.model_dump_json(indent=1).encode())
        write_vertical_page(result)
    return result


def _charge(
    budget: Budget | Reservation | None, whole: PartyTerms, target: str, *, dry_run: bool = False
) -> None:
    """Each party uses a person in its fit or for a level, never both, so the shares add up."""
    if whole.private:
        cost = ApproximateDP(epsilon=whole.epsilon, delta=whole.delta)
        charge(budget, cost, f"Vertical training to predict {target}", dry_run=dry_run)


def _train(
    line: PartyLine,
    home: int,
    holder: Party,
    held: Mask,
    test: Mask,
    told: Mask,
    terms: PartyTerms,
    stream: SecretStream,
) -> tuple[HolderPart, Floats]:
    """Each party fits on one group and releases levels for the other, so a person pays once."""
    rest = ~test & ~told
    fit, signals = terms.fit_events(), (terms.level_event(),)
    line.journal.append(Entries([Booking(home, FIT, 0, fit), Booking(home, SCORE, 0, signals)]))
    layout, signal = make_signal(holder, fitted=rest, told=told, terms=terms, stream=stream)
    table, targets = holder.table(layout), targets_of(holder.pool, layout)
    part = fit_alone(layout, table[~test], targets[~test])
    line.fit(holder.keys[told], held[told], signal)
    evidence = evidence_of(line.score(holder.keys, held & ~told[:, None]), terms)
    return part.blended(table[rest], targets[rest], evidence[rest]), evidence


def _notes(party: Party, exact: Layout, found: Layout) -> list[str]:
    """What was skipped in a party's table, and where discovery differs from the exact rows."""
    raw = party.pool.raw_features
    assert raw is not None
    raw.notes.clear()  # of the kinds that were only tried
    party.table(found)
    notes = [*party.pool.notes, *raw.notes]
    for name, kind in exact.columns.items():
        if kind != found.columns[name]:
            notes.append(
                f"{name!r} looks like {kind}, but under noise was found to be "
                f"{found.columns[name]}. Declare its kind in --schema."
            )
    if blank := np.isnan(targets_of(party.pool, found)).sum():
        notes.append(f"{blank:,} rows have no {found.target!r} to learn from, and count as blank.")
    if OTHER in found.classes:
        notes.append(f"Labels too rare to find are called {OTHER}. Name them with --classes.")
    return notes
