"""A sweep's section on leaving each site out in turn."""

import numpy as np

from fedsim.dp.intervals import Interval
from fedsim.report.page import Block, Heading, LineChart, Series, Table, Text, show
from fedsim.report.run.diagnostics import with_interval
from fedsim.report.run.quality import estimates_chart
from fedsim.report.wording import SCORE_NAMES, in_a_sentence
from fedsim.workflows.sweep.tables import LEFT_OUT, SweepTables, federated, score_name, split

_MOST_CHARTED = 50
_MOST_PANELS = 6
_MEANS = ("mean_predicted", "mean_observed")


def findings(tables: SweepTables) -> list[Block]:
    score, by_site = tables.part_score, federated(tables.by_left_out_site())
    label, blocks = SCORE_NAMES[score], list[Block]()
    if score not in by_site:
        return []
    for setting, rows in list(split(by_site, tables.other_keys))[:_MOST_PANELS]:
        names, found = rows[LEFT_OUT].tolist(), list(map(_intervals, rows.to_dict("records")))
        title = "at the site left out" + (f": {setting}" if setting else "")
        if len(rows) > _MOST_CHARTED:
            points = [Series("Sites", rows["rows"], rows[score], style="points")]
            blocks.append(LineChart(f"{label} {title}", "Rows", label, points, log_x=True))
            continue
        blocks.append(estimates_chart(f"{label} {title}", names, found, [score], label))
        if _MEANS[0] in rows:
            blocks.append(estimates_chart(f"Calibration {title}", names, found, _MEANS, "Mean"))
    text = (
        "Each model was trained on the other sites, and scored on every row of the one left out. "
        f"The {in_a_sentence(score)} there runs from {show(by_site[score].min())} to "
        f"{show(by_site[score].max())}, with a median of {show(by_site[score].median())}."
    )
    return [Heading("Each site left out in turn"), Text(text), *blocks, site_table(tables)]


def site_table(tables: SweepTables) -> Table:
    by_site, keys = tables.by_left_out_site(), tables.other_keys
    keys += ["training"] * (by_site["training"].nunique() > 1)
    wanted = tables.metrics or (tables.part_score, *_MEANS, "calibration_slope")
    names = [name for name in wanted if name in by_site]
    rows = [
        [
            row[LEFT_OUT],
            *(row[key] for key in keys),
            row["rows"],
            *(
                show(row[name]) if name == _MEANS[0] else with_interval(_intervals(row).get(name))
                for name in names
            ),
        ]
        for row in by_site.to_dict("records")
    ]
    note = "With 95% intervals for the luck of the site's rows, as means over any seeds."
    return Table(["Left out", *keys, "Rows", *map(score_name, names)], rows, note=note)


def _intervals(row: dict[object, float]) -> dict[str, Interval]:
    return {
        name: Interval(row[name], row[f"{name}_lower"], row[f"{name}_upper"])
        for name in map(str, row)
        if np.isfinite(row.get(f"{name}_lower", np.nan))
    }
