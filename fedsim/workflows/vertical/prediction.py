"""Predictions from a saved vertical model, for which the other parties release new scores."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fedsim.dp.budget.budget import Budget, Reservation
from fedsim.errors import InputError
from fedsim.federation.folder import claim_folder
from fedsim.plan.scenario import Engine
from fedsim.settings import parse
from fedsim.vertical.checks import check_private, checked_join
from fedsim.vertical.holder import HolderPart
from fedsim.vertical.intersection import Join
from fedsim.vertical.leading import lead_prediction
from fedsim.vertical.lenders import Lenders, Wishes
from fedsim.vertical.line import open_line
from fedsim.vertical.parts import PartyModel
from fedsim.vertical.result import VerticalResult, load_stored
from fedsim.vertical.study import SECTION
from fedsim.vertical.tables import Reading, Tables, party_files, read_party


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
    result = VerticalResult.load(folder)
    if result.deployed:
        raise InputError(
            f"The other parties keep their parts of {run}. Use `fedsim deploy predict`."
        )
    check_private(budget, private=result.private)
    names, home = result.names, result.home
    files = party_files(tables, reading, party_reading, known=names)
    own = load_stored(HolderPart, result.part_path(home))
    parts = {
        s: load_stored(PartyModel, result.part_path(s)) for s in range(len(names)) if s != home
    }
    holder = read_party(files[names[home]], result.key, own.encoder.layout)
    parties = {s: read_party(files[names[s]], result.key, parts[s].encoder.layout) for s in parts}
    terms, seed = result.terms, result.reproducible_seed
    lenders = Lenders(parties=parties, parts=parts, terms=terms, seed=seed, join=checked_join(join))
    with (
        claim_folder(folder, name=SECTION, resume=True),
        open_line(folder, names, holder.keys, lenders, runs_on) as line,
    ):
        return lead_prediction(line, result, own, holder, Wishes(afresh, skip_spent), budget)
