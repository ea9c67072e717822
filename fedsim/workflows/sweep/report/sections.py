"""The sections of a sweep's page. A study may arrange them as it likes."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.markup import MISSING, left_out
from fedsim.report.page import Block, Heading, LineChart, Series, Table, Text, show
from fedsim.report.wording import SCORE_NAMES, bound, in_a_sentence
from fedsim.workflows.sweep.report.charts import knee_of, score_chart
from fedsim.workflows.sweep.tables import (
    ALONE_MODEL,
    EPSILON,
    FEDERATED,
    FLAT,
    PERSONALISED,
    SweepTables,
    against,
    federated,
    score_name,
    split,
    value_text,
)

BANDS = "Each point is a mean over the seeds; bands and bars reach one standard deviation."
_MOST_PANELS = 6
_MOST_ACROSS = 6
_NEAR = 0.01
_RANKING = ("average_precision", "auc", "accuracy", "c_index", "r2", "rmse", "loss")
_CALIBRATION = ("mean_predicted", "mean_observed", "calibration_slope", "brier")


def scores(tables: SweepTables) -> list[Block]:
    """The score along the main key; for epsilon, the privacy-utility curve and its knee."""
    axis, score, runs = tables.axis, tables.score, federated(tables.runs)
    if axis is None:
        return []
    title = f"{score_name(score)} by {'epsilon' if axis == EPSILON else axis}"
    chart = score_chart(title, runs, along=axis, by=_others(tables), score=score)
    if axis != EPSILON:
        return [Heading("Scores"), Text(BANDS), chart]
    rows = []
    for name, part in split(runs, _others(tables)):
        means, bend = part.groupby(EPSILON)[score].mean(), knee_of(part, score)
        short = means.iloc[-1] - means
        short = short.abs() if tables.metrics else short  # of a user's own, less may be better
        near = means.index[(short <= _NEAR) & np.isfinite(means.index)]
        rows.append(
            [
                name or "All",
                round(part["training_rows"].mean()),
                value_text(bend) if bend else None,
                means[bend] if bend else None,
                means.iloc[-1],
                value_text(near[0]) if len(near) else None,
            ]
        )
    largest = runs[EPSILON].max()
    end = "With no DP" if np.isinf(largest) else f"At epsilon {value_text(largest)}"
    columns = [
        "Curve",
        "Training rows",
        "Knee",
        "At the knee",
        end,
        f"Least epsilon within {_NEAR}",
    ]
    note = (
        "The knee is the epsilon at which a curve bends most: past it, more epsilon buys little. "
        f"A curve has none if it is straight to within the seeds' noise, or rises by under {FLAT}."
    )
    blocks: list[Block] = [Heading("Privacy against utility"), Text(BANDS), chart]
    if np.isinf(largest):
        paired = against(runs, EPSILON, np.inf, by=_others(tables), score=score)
        title = "Against no DP on the same seed"
        label = f"Change in {score_name(score, within_a_sentence=True)}"
        blocks.append(
            score_chart(title, paired, along=EPSILON, by=_others(tables), score="gain", label=label)
        )
    return [*blocks, Table(columns, rows, note=note)]


def baselines(tables: SweepTables) -> list[Block]:
    if tables.runs["training"].nunique() < 2:
        return []
    axis = tables.axis
    text = (
        "All are scored on the same held-out rows. Pooling puts every site's rows in one place. "
        "A site alone trains on its own rows, and its model answers for its own held-out rows. "
        "Those without DP take only the model from the scenario, and not how it is trained."
    )
    along, by = (axis, ["training"]) if axis else ("training", [])
    panels = _panels(
        tables, tables.runs, "Against the baselines", along=along, by=by, score=tables.score
    )
    return [Heading("Baselines"), Text(text if axis else f"{text} {BANDS}"), *panels]


def groups(tables: SweepTables) -> list[Block]:
    if tables.groups.empty:
        return []
    along, by = (tables.axis, ["group"]) if tables.axis else ("group", [])
    title = f"{SCORE_NAMES[tables.part_score]} by group"
    return [
        Heading("Groups"),
        *_panels(
            tables, federated(tables.groups), title, along=along, by=by, score=tables.part_score
        ),
    ]


def learning(tables: SweepTables) -> list[Block]:
    if tables.rounds.empty:
        return []
    title, by = f"{SCORE_NAMES[tables.part_score]} by round", [tables.axis] if tables.axis else []
    panels = _panels(
        tables, federated(tables.rounds), title, along="round", by=by, score=tables.part_score
    )
    return [Heading("Training"), *panels]


def joining(tables: SweepTables) -> list[Block]:
    """For each site, whether joining beats training alone."""
    gains = tables.joining()
    if gains.empty:
        return []
    name = SCORE_NAMES[tables.part_score]
    settings = list(split(gains, tables.keys))
    personalised = gains["joined_model"] == PERSONALISED
    gain = "less that of a model the site trains alone with no DP"
    if tables.part_score in ("rmse", "loss"):
        gain = "taken from that of a model the site trains alone with no DP"
    model = "its personalised model's" if personalised.any() else "the federated model's"
    text = (
        f"A site's gain is {model} {in_a_sentence(tables.part_score)} on its own "
        f"held-out rows, {gain}. The answer is yes "
        "or no when the gain's 95% interval over the seeds is clear of zero; more seeds settle "
        f"more cases. {_own_models(tables)}"
    )
    if personalised.any():
        text += (
            " Where personalising with no shared model does better still, that blend is the "
            "site's own model. A personalised model is not private, and stays at its site."
        )
    if personalised.any() and not (personalised | gains["gain"].isna()).all():
        text += " Runs kept from before were not personalised: joining.csv says which."
    counts = [
        [
            setting or "All sites",
            *(int((rows["verdict"] == verdict).sum()) for verdict in ("yes", "no", "unclear")),
            _signed(rows["gain"].median()),
        ]
        for setting, rows in settings
    ]
    blocks: list[Block] = [Heading("Does joining beat training alone?"), Text(text)]
    if gains["site"].nunique() > _MOST_ACROSS:
        sizes = [gains["training_rows"].min(), gains["training_rows"].max()]
        series = [
            Series(setting or "Sites", rows["training_rows"], rows["gain"], style="points")
            for setting, rows in settings[:_MOST_ACROSS]
        ]
        series.append(Series("No gain", sizes, [0, 0], style="reference"))
        blocks.append(LineChart("Gain by size of site", "Training rows", name, series, log_x=True))
        columns = ["Setting", "Yes", "No", "Unclear", "Median gain"]
        blocks.append(Table(columns, counts, "How many sites gain"))
    return [*blocks, _gains_by_site(settings)]


def _own_models(tables: SweepTables) -> str:
    if tables.metrics:
        return "Each site trains the scenario's model."
    fits = tables.sites.reindex(columns=[ALONE_MODEL])[ALONE_MODEL]
    shares = fits[fits != ""].value_counts(normalize=True)
    return (
        "Each site uses the scenario's model or, on a table, boosting, whichever validates better "
        "on its own training rows: "
        + ", ".join(f"{name} in {share:.0%} of cases" for name, share in shares.items())
        + "."
    )


def _gains_by_site(settings: Sequence[tuple[str, pd.DataFrame]]) -> Table:
    if len(settings) == 1:
        both = (settings[0][1]["joined_model"] == PERSONALISED).any()
        joined = {"shared": "Shared", "joined": "Personalised"} if both else {"joined": "Joined"}
        rows = [
            [
                site["site"],
                round(site["training_rows"]),
                site[ALONE_MODEL],
                site["alone"],
                *(site[column] for column in joined),
                plus_minus(_signed(site["gain"]), site["margin"]),
                site["verdict"],
            ]
            for site in settings[0][1].to_dict("records")
        ]
        return Table(
            [
                "Site",
                "Training rows",
                "Its own model",
                "Alone",
                *joined.values(),
                "Gain",
                "Joining wins",
            ],
            rows,
        )
    cells = pd.DataFrame(
        {
            setting: (rows["gain"].map(_signed) + " " + rows["verdict"]).set_axis(rows["site"])
            for setting, rows in settings
        }
    )
    down, across = "Site", "settings"
    if len(cells) <= _MOST_ACROSS:
        cells, down, across = cells.T, "Setting", "sites"
    shown = cells.iloc[:, :_MOST_ACROSS]
    return Table(
        [down, *map(str, shown)],
        [[name, *row] for name, row in zip(shown.index, shown.to_numpy().tolist(), strict=True)],
        "Each site's gain, and whether joining wins",
        note=f"{left_out(cells.shape[1], shown.shape[1], across)} See also joining.csv.",
    )


def calibration(tables: SweepTables) -> list[Block]:
    names = [name for name in _CALIBRATION if name in tables.runs]
    if tables.metrics or not names:
        return []
    text = (
        "A calibrated model predicts the observed mean, and has a slope of 1. Under 1 its "
        "predictions are too extreme, and over 1 too timid."
    ) + " A lower Brier score is better." * ("brier" in names)
    return [Heading("Calibration"), Text(text), _by_setting(tables, names)]


def summary_table(tables: SweepTables) -> Table:
    """The scores that suit the outcome, the leading one first."""
    if tables.metrics:
        return _by_setting(tables, [name for name in tables.metrics if name in tables.runs])
    is_rare = tables.score == "average_precision"
    names = dict.fromkeys([tables.score, *_RANKING])
    del names["accuracy" if is_rare else "average_precision"]
    return _by_setting(tables, [name for name in names if name in tables.runs])


def _by_setting(tables: SweepTables, names: Sequence[str]) -> Table:
    """A row for each setting, then the baselines; one that no value of a key changes, once."""
    runs, rows = tables.runs, []
    for training, trained in split(runs, ["training"]):
        keys = [key for key in tables.keys if _matters(key, trained, tables.keys)]
        for _, listed in split(trained, keys):
            part = listed.drop_duplicates("run")
            rows.append(
                [
                    training,
                    *(
                        value_text(part[key].iloc[0]) if key in keys else "any"
                        for key in tables.keys
                    ),
                    bound(part["epsilon"].max()),
                    *(mean_and_deviation(part[name]) for name in names),
                    f"{(part['status'] == 'completed').sum()} of {len(part)}",
                ]
            )
    columns = [
        "Training",
        *tables.keys,
        "Epsilon",
        *map(score_name, names),
        "Finished",
    ]
    note = "Means over the seeds, with their standard deviations. Every run is in runs.csv."
    return Table(columns, rows, note=note)


def _matters(key: str, runs: pd.DataFrame, keys: Sequence[str]) -> bool:
    if runs["training"].iloc[0] == FEDERATED:
        return True
    others = [other for other in (*keys, "seed") if other != key]
    return bool(runs.groupby(others)["run"].nunique().max() > 1)


def mean_and_deviation(values: "pd.Series[Any]") -> str:
    return plus_minus(show(values.mean()), values.std())


def plus_minus(value: str, spread: float) -> str:
    if np.isnan(spread):
        return value
    return f"{value} ± {spread:.3f}" if spread < 1 else f"{value} ± {show(spread)}"


def _signed(gain: float) -> str:
    return MISSING if np.isnan(gain) else f"{gain:+.3f}"


def _others(tables: SweepTables) -> list[str]:
    return [key for key in tables.keys if key != tables.axis]


def _panels(
    tables: SweepTables,
    table: pd.DataFrame,
    title: str,
    *,
    along: str,
    by: Sequence[str],
    score: str,
) -> list[Block]:
    """One chart for each combination of the keys that are not the main one."""
    parts = list(split(table, _others(tables)))
    charts: list[Block] = [
        score_chart(f"{title}: {name}" if name else title, rows, along=along, by=by, score=score)
        for name, rows in islice(parts, _MOST_PANELS)
    ]
    omitted = left_out(len(parts), len(charts), "charts")
    return [*charts, Text(omitted)] if omitted else charts
