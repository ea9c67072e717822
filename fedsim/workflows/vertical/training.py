"""Trains a vertical model: a join, one label signal, a private fit a party, and one score each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.settings import DataSettings, Task
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import hold_out_persons
from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.dp.events import ApproximateDP
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column, Value
from fedsim.federation.folder import claim_folder, write_atomically
from fedsim.federation.metrics import scores
from fedsim.plan.defaults import DEFAULT_DELTA
from fedsim.plan.scenario import Engine
from fedsim.settings import parse
from fedsim.vertical.checks import (
    charge,
    check_columns,
    check_enough,
    check_private,
    checked_join,
    notes_on,
)
from fedsim.vertical.holder import HolderPart, targets_of
from fedsim.vertical.intersection import Join
from fedsim.vertical.lenders import FIT, PART, SCORE, Lenders
from fedsim.vertical.line import open_line, train_parts
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import PartyModel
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
    lenders = Lenders(
        parties=others,
        parts={},
        terms=terms,
        seed=seed if reproducible else None,
        join=checked_join(join),
    )
    stream = SecretStream.from_seed(seed, "signal") if reproducible else SecretStream()
    _charge(budget, whole, exact[home].target, dry_run=True)
    with (
        claim_folder(Path(out) if out else None, name="vertical", resume=False) as folder,
        open_line(folder, names, lenders, runs_on) as line,
    ):
        line.join(holder.keys)
        shared = dict(zip(line.ids, line.count(np.ones_like(test)), strict=True))
        _charge(budget, whole, exact[home].target)
        part, evidence = train_parts(line, home, holder, test, telling, terms, stream)
        states = line.journal.history(lenders.ids).states
        parts: dict[int, PartyModel | HolderPart] = {home: part}
        parts |= {
            s.site: PartyModel.model_validate_json(s.data) for s in states if s.number == PART
        }
        layout = part.encoder.layout
        targets = targets_of(holder.pool, layout)
        known = test & ~np.isnan(targets)
        rows, truth = holder.table(layout)[known], targets[known]
        result = VerticalResult(
            folder=folder,
            key=key,
            target=exact[home].target,
            label_holder=holder_name,
            terms=terms,
            reproducible_seed=lenders.seed,
            join=join,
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
                for note in notes_on(parties[name], exact[site], parts[site].encoder.layout)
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
