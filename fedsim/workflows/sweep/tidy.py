"""From the outcomes of runs to tidy tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedsim.workflows.sweep.journal import Parts, TrialOutcome
from fedsim.workflows.sweep.tables import ALONE_MODEL

# The leading cells of a run's rows, and how it came out.
Entry = tuple[Mapping[str, Any], TrialOutcome]


def runs_table(entries: Sequence[Entry]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **labels,
            **outcome.metrics,
            "epsilon": math.nan if outcome.error else outcome.epsilon,
            "private": outcome.private,
            "training_rows": int(sum(outcome.sites.columns.get("training_rows", ()))),
            "aborted_rounds": outcome.aborted_rounds,
            "status": "failed" if outcome.error else "completed",
            "seconds": math.nan if outcome.seconds is None else outcome.seconds,
            "error": outcome.error,
            "run": outcome.key,
        }
        for labels, outcome in entries
    )


def rounds_table(entries: Sequence[Entry]) -> pd.DataFrame:
    rows = [{**labels, **scores} for labels, outcome in entries for scores in outcome.rounds]
    return _tidied(pd.DataFrame(rows), [*entries[0][0], "round"])


def parts_table(entries: Sequence[tuple[Mapping[str, Any], Parts]], *, noun: str) -> pd.DataFrame:
    tables = [
        pd.DataFrame({**labels, noun: parts.names, **parts.columns}).assign(
            **({ALONE_MODEL: parts.alone_models} if parts.alone_models else {})
        )
        for labels, parts in entries
        if parts.names
    ]
    joined = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return _tidied(joined, [*entries[0][0], noun])


def _tidied(table: pd.DataFrame, leading: Sequence[str]) -> pd.DataFrame:
    """With its leading columns even when it is empty, and its counts as whole numbers."""
    table = table.reindex(columns=list(dict.fromkeys([*leading, *table])))
    counts = {"round", "training_rows", "held_out_rows"}.intersection(table)
    return table.astype(dict.fromkeys(counts, "int64"))
