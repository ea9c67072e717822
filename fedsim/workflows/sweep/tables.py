"""A sweep's results as tidy tables, and the few statistics that are drawn from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedsim.report.wording import SCORE_NAMES, headline_scores, in_a_sentence, main_score
from fedsim.workflows.sweep.journal import Composed, Parts, TrialOutcome

EPSILON = "privacy.epsilon"
FEDERATED = "federated"
ALONE_MODEL = "alone_model"
# A federated run's sites also have scores under these prefixes, if they personalised its model.
PERSONALISED, OWN_BLEND = "personalised", "own_blend"
LEFT_OUT = "left_out"
FLAT = 0.005  # a privacy-utility curve that rises by no more than this has no knee
TRAININGS = {
    FEDERATED: "Federated",
    "pooled": "Pooled, no DP",
    "pooled_dp": "Pooled, with DP",
    "federated_no_dp": "Federated, no DP",
    "alone": "Each site alone, no DP",
}
# The tables' own columns, which a varied key must not be named.
RESERVED = frozenset(
    {*SCORE_NAMES, "training", "seed", "status", "error", "private", "epsilon", "seconds"}
    | {"training_rows", "held_out_rows", "round", "site", "group", "alone", "joined", "gain"}
    | {"margin", "verdict", "mean", "deviation", "seeds", "low", "high", "aborted_rounds", "run"}
    | {ALONE_MODEL, "joined_model", "shared"}
)


@dataclass(frozen=True)
class SweepTables:
    """Each table opens with a column for each varied key, then `training` and `seed`.

    `runs` has a row for each run; `rounds`, `sites` and `groups` have one for each of those within
    a run. `training` is "federated" or a baseline's name. A baseline that several settings share
    was run once, and is listed under each with the same `run`.
    """

    keys: tuple[str, ...]
    classes: int
    runs: pd.DataFrame
    rounds: pd.DataFrame
    sites: pd.DataFrame
    groups: pd.DataFrame
    composed: tuple[Composed, ...]  # over every noised run in the sweep's folder
    metrics: tuple[str, ...] = field(default=(), kw_only=True)  # a Dataset's, with the loss last

    @property
    def score(self) -> str:
        """The score to lead with, among those that every run with any score has."""
        if self.metrics:
            return next((name for name in self.metrics if name in self.runs), "loss")
        scored = self.runs.filter(list(SCORE_NAMES)).dropna(how="all").dropna(axis=1)
        means = {str(name): mean for name, mean in scored.mean().dropna().items()}
        return next(iter(headline_scores(means, self.classes)), self.part_score)

    @property
    def part_score(self) -> str:
        """The score for a site, group or round. Average precision would follow its base rate."""
        if self.metrics:  # of which no other says whether more is better
            return "accuracy" if "accuracy" in self.runs else "loss"
        return main_score(self.runs.dropna(axis=1, how="all").columns, self.classes)

    @property
    def axis(self) -> str | None:
        """The key to draw along: epsilon, or else the first that is a number, or the first."""
        numeric = [key for key in self.keys if is_number(self.runs[key])]
        return EPSILON if EPSILON in numeric else next(iter([*numeric, *self.keys]), None)

    @property
    def other_keys(self) -> list[str]:
        """The keys, but for the site that is left out."""
        return [key for key in self.keys if key != LEFT_OUT]

    def by_left_out_site(self) -> pd.DataFrame:
        """The scores at each site when it was left out. It is empty if the sweep left none out.

        Returns:
            A row for each site, setting and training, with its `rows`, and each score beside its
            95% limits, such as `auc_lower` and `auc_upper`. They are means over the seeds.
        """
        if LEFT_OUT not in self.keys or "rows" not in self.runs:
            return pd.DataFrame()
        scores = self.metrics or SCORE_NAMES
        names = [f"{name}{end}" for name in scores for end in ("", "_lower", "_upper")]
        grouped = self.runs.dropna(subset="rows").groupby([*self.keys, "training"], sort=False)
        means = grouped[["rows", *(name for name in names if name in self.runs)]].mean()
        return means.round({"rows": 0}).astype({"rows": int}).reset_index()

    def summary(self, score: str | None = None) -> pd.DataFrame:
        """A score's `mean`, `deviation` and count of `seeds`, by setting and training."""
        return over_seeds(self.runs, [*self.keys, "training"], score or self.score)

    def joining(self) -> pd.DataFrame:
        """For each setting and site, whether the model that it gets by joining beats its own.

        Both are scored on that site's held-out rows, and paired by seed. `joined` is the score of
        the `joined_model`: the personalised one where every seed has it, or else the shared one,
        whose score is also in `shared`. `alone_model` names the site's own, the commonest first:
        it is "blend" where personalising does better than that with no shared model at all.
        `verdict` is "yes" or "no" when the gain's 95% interval, `gain` ± `margin`, is clear of
        zero, or else "unclear".
        """
        from scipy.special import stdtrit

        keys, score = [*self.keys, "site"], self.part_score
        own, blend = f"{PERSONALISED}_{score}", f"{OWN_BLEND}_{score}"
        shared = [*keys, "seed", "training", "training_rows", score, own, blend]
        sites = self.sites.reindex(columns=[*shared, ALONE_MODEL])
        alone = sites[sites["training"] == "alone"][[*keys, "seed", score, ALONE_MODEL]]
        alone = alone.rename(columns={score: "alone"})
        pairs = federated(sites[shared]).merge(alone, on=[*keys, "seed"])
        sign, unscored = (
            -1 if score in ("rmse", "loss") else 1,
            pairs[[score, "alone"]].isna().any(axis=1),
        )
        pairs.loc[unscored, [score, "alone", own, blend]] = np.nan

        def by_site(column: "pd.Series[Any]", how: Any) -> Any:
            return column.groupby([pairs[key] for key in keys]).transform(how)

        personalised = by_site(pairs[own].notna() | unscored, "all") & by_site(~unscored, "any")
        edge = sign * (pairs[blend] - pairs["alone"])
        blended = personalised & (by_site(edge, "mean") > 0) & edge.notna()
        pairs["joined"] = pairs[own].where(personalised, pairs[score])
        pairs["joined_model"] = np.where(personalised, PERSONALISED, "shared")
        pairs["alone"] = pairs[blend].where(blended, pairs["alone"])
        pairs[ALONE_MODEL] = pairs[ALONE_MODEL].astype(object).mask(blended, "blend")
        pairs["gain"] = sign * (pairs["joined"] - pairs["alone"])
        table = pairs.groupby(keys, sort=False, as_index=False).agg(
            training_rows=("training_rows", "mean"),
            alone=("alone", "mean"),
            joined=("joined", "mean"),
            gain=("gain", "mean"),
            margin=("gain", "sem"),
            seeds=("gain", "count"),
            alone_model=(ALONE_MODEL, lambda names: " or ".join(names.value_counts().index)),
            joined_model=("joined_model", "first"),
            shared=(score, "mean"),
        )
        table["margin"] *= stdtrit(table["seeds"] - 1, 0.975)
        clear = [table["gain"] > table["margin"], -table["gain"] > table["margin"]]
        return table.assign(verdict=np.select(clear, ["yes", "no"], "unclear"))


def tidy(entries: Sequence[tuple[Mapping[str, Any], TrialOutcome]]) -> dict[str, pd.DataFrame]:
    """The four tables by name, from the leading cells of each run's rows and how it came out."""
    runs = pd.DataFrame(
        {
            **labels,
            **outcome.metrics,
            **outcome.left_out,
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
    rounds = pd.DataFrame([{**labels, **one} for labels, each in entries for one in each.rounds])
    tables = {
        "round": rounds,
        "site": _stacked([(labels, each.sites) for labels, each in entries], "site"),
        "group": _stacked([(labels, each.groups) for labels, each in entries], "group"),
    }
    for noun, table in tables.items():  # each has its leading columns even when it is empty
        whole = table.reindex(columns=list(dict.fromkeys([*entries[0][0], noun, *table])))
        counts = {"round", "training_rows", "held_out_rows"}.intersection(whole)
        tables[noun] = whole.astype(dict.fromkeys(counts, "int64"))
    return {"runs": runs} | {f"{noun}s": table for noun, table in tables.items()}


def _stacked(entries: Sequence[tuple[Mapping[str, Any], Parts]], noun: str) -> pd.DataFrame:
    tables = [
        pd.DataFrame({**labels, noun: parts.names, **parts.columns}).assign(
            **({ALONE_MODEL: parts.alone_models} if parts.alone_models else {})
        )
        for labels, parts in entries
        if parts.names
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def score_name(score: str, *, within_a_sentence: bool = False) -> str:
    """A user's own metric keeps the name that it was given."""
    if score not in SCORE_NAMES:
        return score
    return in_a_sentence(score) if within_a_sentence else SCORE_NAMES[score]


def federated(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["training"] == FEDERATED]


def is_number(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind in "iuf"


def over_seeds(table: pd.DataFrame, keys: Sequence[str], score: str) -> pd.DataFrame:
    grouped = table.reindex(columns=[*keys, score]).groupby(list(keys), sort=False, as_index=False)
    return grouped.agg(mean=(score, "mean"), deviation=(score, "std"), seeds=(score, "count"))


def against(
    table: pd.DataFrame, key: str, value: Any, *, by: Sequence[str], score: str
) -> pd.DataFrame:
    """The table with a `gain`: each score less that of the same seed and `by` where key = value.

    Pairing removes what the seed does to every setting alike, which can hide their differences.
    """
    references = table[score].where(table[key] == value)
    pairs = references.groupby([table[column] for column in (*by, "seed")])
    return table.assign(gain=table[score] - pairs.transform("max"))


def split(table: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """The table's rows for each combination of the keys' values, with its name."""
    if not keys:
        yield "", table
        return
    for values, rows in table.groupby(list(keys), sort=False):
        yield ", ".join(map(describe, keys, values)), rows


def describe(key: str, value: Any) -> str:
    if key == "training":
        return TRAININGS[value]
    if key == EPSILON and value == np.inf:
        return "no DP"
    return value if isinstance(value, str) else f"{key.split('.')[-1]} {value_text(value)}"


def value_text(value: Any) -> str:
    if isinstance(value, str | bool | np.bool_):
        return str(value)
    return f"{value:,.10g}" if np.isfinite(value) else "none"


def knee(epsilons: ArrayLike, scores: ArrayLike, *, noise: float = 0.0) -> float | None:
    """The epsilon past which more buys little, or None when the curve has no such bend.

    It is the point furthest above the chord of the curve over log epsilon (Satopää et al. 2011).
    A bend no higher than `noise`, the scores' standard error, does not count.
    """
    across, up = np.asarray(epsilons, dtype=float), np.asarray(scores, dtype=float)
    known = np.flatnonzero(np.isfinite(across) & np.isfinite(up))
    order = known[np.argsort(across[known])]
    if len(order) < 3:
        return None
    logs, up = np.log(across[order]), up[order]
    heights = up - np.interp(logs, logs[[0, -1]], up[[0, -1]])
    rise = up[-1] - up[0]
    if rise <= max(2 * noise, FLAT) or heights.max() <= max(noise, 0.05 * rise):
        return None
    return float(across[order][heights.argmax()])
