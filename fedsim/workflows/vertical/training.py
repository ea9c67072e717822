"""Trains a vertical model: a join, one label signal, a private fit a party, and one score each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.settings import Task
from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.dp.schema import Column, Value
from fedsim.federation.folder import claim_folder
from fedsim.plan.scenario import Engine
from fedsim.settings import parse
from fedsim.vertical.checks import (
    check_columns,
    check_private,
    check_shared,
    checked_join,
    notes_on,
)
from fedsim.vertical.intersection import Join
from fedsim.vertical.leading import Leader
from fedsim.vertical.lenders import PART, Lenders
from fedsim.vertical.line import open_line
from fedsim.vertical.parts import PartyModel
from fedsim.vertical.result import VerticalResult
from fedsim.vertical.study import SECTION, VerticalStudy
from fedsim.vertical.tables import Reading, Tables, party_files, read_parties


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
    columns: Mapping[str, Column | Mapping[str, object]] | None = None,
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
    join: Join = "private",
) -> VerticalResult:
    """Trains on a table a party, joined on `key`, and saves each party's part under `out`.

    All that leaves the parties is together (`epsilon`, `delta`)-DP for replacing one person's
    values at all of them. That does not cover who is in each table, which the join protects.

    Args:
        tables: Files or DataFrames, in a list or by their parties' names.
        key: The column that tells, in every table, whose row it is.
        target: The column to predict: two classes, or a quantity.
        epsilon, delta: The whole cost of training. `delta` is 1e-5 by default.
        cap: The most epsilon that a person may cost with later predictions; `epsilon` by default.
        label_holder: The party whose `target` counts, if several have it.
        ignore: Columns that no party learns from.
        columns: Declared kinds, bounds and categories. The rest is found within `epsilon`.
        positive: The labels to set against all others.
        task: "classification" or "regression", if declared.
        classes: The two labels, with the positive one last, if declared.
        test_fraction: The share of people whom a secret holds out for scoring.
        seed: What the held-out people and the noise follow from, if `reproducible`.
        engine: Where the parties run: "local" or "ray".
        out: A new folder for the run. By default it is made under runs/.
        reproducible: Makes the run repeatable, and so not private.
        budget: Charged (`epsilon`, `delta`) for one person, once every check has passed.
        reading: Reading options, such as `encoding`, for every table.
        party_reading: Those of single parties, by name.
        join: "private" is set intersection. "plain" sends hashed keys: it is quicker, gives the
            same model, and hides nobody.

    Returns:
        The held-out scores with the other parties (`metrics`) and `alone`, and the run's `folder`.

    Example:
        >>> import numpy as np, pandas as pd
        >>> from fedsim.workflows.vertical import train_vertical
        >>> spend = np.random.default_rng(0).normal(size=2000)
        >>> bank = pd.DataFrame({"id": range(2000), "late": spend > 0})
        >>> parties = {"bank": bank, "shop": bank[["id"]].assign(spend=spend)}
        >>> result = train_vertical(parties, key="id", target="late", epsilon=10, out="run")
        >>> result.metrics["auc"] > 0.8 > result.alone["auc"]
        True
    """
    given: dict[str, Any] = {"key": key, "target": target, "test_fraction": test_fraction}
    given |= {"epsilon": epsilon, "delta": delta, "cap": cap, "ignore": ignore}
    given |= {"columns": columns or {}, "positive": positive, "task": task, "classes": classes}
    study = parse(VerticalStudy, given, source=SECTION)
    check_private(budget, private=study.whole.private and not reproducible)
    runs_on, fixed = (
        parse(Engine, {"name": engine}, source="engine"),
        seed if reproducible else None,
    )
    files = party_files(tables, reading, party_reading)
    parties, name = read_parties(files, study.data, key=key, label_holder=label_holder)
    names, holder = list(parties), parties[name]
    leader = Leader(name, holder, study, parties=len(names), budget=budget, seed=fixed)
    others = {site: party for site, party in enumerate(parties.values()) if party is not holder}
    exact = {site: check_columns(names[site], others[site], is_holder=False) for site in others}
    for site, party in others.items():  # the join would find this too, but not at once
        shared = np.isin(holder.keys, party.keys)
        check_shared(names[site], name, shared=shared.sum(), fitted=(shared & leader.told).sum())
    terms, join = leader.terms, checked_join(join)
    lenders = Lenders(parties=others, parts={}, terms=terms, seed=fixed, join=join)
    leader.charge(dry_run=True)
    with (
        claim_folder(Path(out) if out else None, name=SECTION, resume=False) as folder,
        open_line(folder, names, holder.keys, lenders, runs_on) as line,
    ):
        result, own = leader.train(line, folder)
        states = line.journal.history(lenders.ids).states
        parts = {s.site: PartyModel.model_validate_json(s.data) for s in states if s.number == PART}
        result.save({result.home: own, **parts})
    notes = result.notes
    for site, party in others.items():
        notes += notes_on(names[site], party, exact[site], parts[site].encoder.layout)
    return result.model_copy(update={"notes": notes})
