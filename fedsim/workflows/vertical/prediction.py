"""Predictions from a saved vertical model, for which the other parties release new scores."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER, claim_folder
from fedsim.plan.scenario import Engine
from fedsim.settings import parse
from fedsim.vertical.checks import charge, check_private, checked_join
from fedsim.vertical.holder import HolderPart, evidence_of
from fedsim.vertical.intersection import Join
from fedsim.vertical.lenders import SCORE, Lenders
from fedsim.vertical.line import open_line
from fedsim.vertical.parts import ABSENT, PartyModel
from fedsim.vertical.result import RESULT, VerticalResult
from fedsim.vertical.tables import Reading, Tables, party_files, read_party

Stored = TypeVar("Stored", bound=BaseModel)


def predict_vertical(
    run: str | Path,
    tables: Tables,
    *,
    afresh: bool = False,
    skip_spent: bool = False,
    engine: str = "local",
    budget: Budget | Reservation | None = None,
    reading: Reading | None = None,
    party_reading: Mapping[str, Reading] | None = None,
    join: Join = "private",
) -> pd.DataFrame:
    """Predicts for the label holder's people. The predictions are for the label holder alone.

    A person's first score costs each other party that holds them its share of epsilon. Later calls
    get the same score for nothing.

    Args:
        run: The folder that `train_vertical` wrote.
        tables, engine, reading, party_reading, join: As for `train_vertical`. How the training
            files were spelt or joined does not carry over.
        afresh: Draws new scores, at the same cost again.
        skip_spent: Takes the last score, or none, of a person who is past the run's cap. Otherwise
            the party refuses, with BudgetExceededError.
        budget: Charged the share of each party that gives any new score, once all checks pass.

    Returns:
        For each of the label holder's rows: the key, the `prediction`, any classes' probabilities,
        and how many parties scored.

    Example:
        >>> import pandas as pd
        >>> from fedsim.workflows.vertical import predict_vertical, train_vertical
        >>> bank = pd.DataFrame({"id": range(2000), "late": [0, 1] * 1000})
        >>> shop = pd.DataFrame({"id": range(2000), "basket": ["small", "large"] * 1000})
        >>> run = train_vertical([bank[5:], shop[5:]], key="id", target="late", epsilon=10).folder
        >>> predict_vertical(run, [bank[:5], shop[:5]]).scores_used.tolist()
        [1, 1, 1, 1, 1]
    """
    folder, runs_on = Path(run), parse(Engine, {"name": engine}, source="engine")
    result = _load(VerticalResult, folder / RESULT).model_copy(update={"folder": folder})
    if not (folder / LEDGER).is_file():
        raise InputError(f"{folder / LEDGER} is missing, and no party scores without its ledger.")
    check_private(budget, private=result.private)
    names = [party.name for party in result.parties]
    files = party_files(tables, reading, party_reading, known=names)
    home = names.index(result.label_holder)
    own = _load(HolderPart, result.part_path(home))
    parts = {s: _load(PartyModel, result.part_path(s)) for s in range(len(names)) if s != home}
    holder = read_party(files[names[home]], result.key, own.encoder.layout)
    parties = {s: read_party(files[names[s]], result.key, parts[s].encoder.layout) for s in parts}
    terms, seed = result.terms, result.reproducible_seed
    lenders = Lenders(parties=parties, parts=parts, terms=terms, seed=seed, join=checked_join(join))
    with (
        claim_folder(folder, name="vertical", resume=True),
        open_line(folder, names, lenders, runs_on) as line,
    ):
        number, everyone = line.journal.last(SCORE) + 1, np.ones(len(holder.keys), bool)
        line.join(holder.keys)
        if scoring := line.quote(number, afresh=afresh, skip_spent=skip_spent):
            cost = replace(terms.level_event(), count=scoring)
            charge(budget, cost, f"Vertical prediction of {result.target}")
        levels = line.score(everyone, number, afresh=afresh, skip_spent=skip_spent)
    rows = holder.table(own.encoder.layout)
    predicted = own.predict(rows, evidence_of(levels, terms))
    columns = {"prediction": predicted}
    if classes := own.encoder.layout.classes:
        columns = {"prediction": np.array(classes)[predicted.argmax(axis=1)]}
        columns |= {f"probability_{c}": p for c, p in zip(classes, predicted.T, strict=True)}
    table = pd.DataFrame({**columns, "scores_used": (levels != ABSENT).sum(axis=1)})
    table.insert(0, result.key, rows.index, allow_duplicates=True)
    return table


def _load(model: type[Stored], path: Path) -> Stored:
    try:
        return model.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a vertical run.") from None
    except ValidationError:
        raise InputError(f"{path} is not of a vertical run that this version can read.") from None
