"""The report on a plan of analyses: its tables and figures, and the paragraph on its methods."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedsim.computations.methods import summary_of
from fedsim.computations.result import RELEASE, AnalysisRecord, ComputationResult
from fedsim.dp.statistics.summaries import layout
from fedsim.report import guarantee
from fedsim.report.charts.study import ForestPlot, SurvivalPlot
from fedsim.report.computation import laid_out
from fedsim.report.page import (
    Block,
    Chart,
    Facts,
    Figures,
    Heading,
    Notice,
    Series,
    Table,
    Text,
    write_page,
)
from fedsim.report.wording import bound, counted, sentence

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"
_LIMITS = ["estimate", "lower", "upper"]
_NOISE_ALONE = "The limits are a 95% bound on the noise alone, and not on sampling error."
_FOOTNOTES = {
    "describe": "Every figure has noise in it, so counts need not add up. Percentages are of the "
    "rows that have a value. Missing is shown where there is clearly some, and ~ marks a rough SD.",
    "kaplan_meier": "Counts have noise in them.",
    **dict.fromkeys(
        ["glm", "proportional_hazards"],
        "Each term is adjusted for the others. A category is set against its column's reference, "
        "which is not listed, and a number's effect is for one unit.",
    ),
}


def write_reports(result: ComputationResult) -> None:
    """The page in the release may be shared. The analyst's also names the sites."""
    blocks, folder = [*_opening(result), *_results(result), *_closing(result)], result.folder
    page = {"kind": "Study report", "title": result.name, "lead": result.description}
    write_page(folder / RELEASE / REPORT, blocks=blocks, **page)
    write_page(folder / REPORT, blocks=[*blocks, *_sites(result)], **page)


def analysis_figures(result: ComputationResult) -> dict[str, "Figure"]:
    """Each chart by the heading that it stands under."""
    figures, heading = {}, ""
    for block in _results(result):
        if isinstance(block, Heading):
            heading = block.text
        elif isinstance(block, Chart):
            figures[heading] = block.figure()
    return figures


def _opening(result: ComputationResult) -> list[Block]:
    privacy, blocks = result.privacy, guarantee.weakness(result.privacy)
    if result.reproducible:
        text = "Its noise follows from the seed. The epsilon is that of a run with secret noise."
        blocks.append(Notice("Not private.", text, "warning"))
    if any(each.lacks_sites for each in result.analyses):
        text = "Each result is of the sites that answered it, and so are its intervals."
        blocks.append(Notice("Some sites dropped out.", text, "warning"))
    figures = {
        "Epsilon": guarantee.budget_figure(privacy),
        "Noise": guarantee.noise_figure(privacy, masked=result.masked),
        "Analyses": len(result.analyses),
    }
    return [*blocks, Figures(figures)]


def _results(result: ComputationResult) -> list[Block]:
    blocks: list[Block] = []
    risks = {}
    for record in result.analyses:
        table = result.tables[record.name]
        shown = laid_out(record, table)
        note = _FOOTNOTES.get(record.kind, "") if record.covers_sampling else _NOISE_ALONE
        blocks += [
            Heading(record.name),
            Text(summary_of(record)),
            *(_CHARTS[record.kind](record, table) if record.kind in _CHARTS else ()),
            Table(
                list(shown.columns),
                shown.to_numpy().tolist(),
                note=note,
                journal=record.covers_sampling,
            ),
            *(Notice("Note.", each) for each in record.notes),
        ]
        if "risk ratio" in record.measures:
            risks[record.name] = table.iloc[record.measures.index("risk ratio")]
    if len(risks) > 1:
        forest = _forest(
            "Each comparison, treated against control",
            [*risks],
            pd.DataFrame(risks).T,
            "Risk ratio",
        )
        blocks += [Heading("Risk ratios"), forest]
    return blocks


def _forest(title: str, labels: Sequence[object], table: pd.DataFrame, measure: str) -> ForestPlot:
    ratios, effects = measure.lower().endswith("ratio"), table[_LIMITS].to_numpy(float)
    texts = [
        "too little information" if np.isnan(row[1]) else layout.with_limits(*row, least=2 * ratios)
        for row in effects
    ]
    names = [*map(str, labels)]
    return ForestPlot(title, names, effects, texts, f"{measure} (95% CI)", ratios=ratios)


def _comparison(record: AnalysisRecord, table: pd.DataFrame) -> list[Block]:
    ((name, (control, treated)),) = record.arguments["by"].items()
    title = f"{record.arguments['column']}, for {name} {treated} against {control}"
    if len(table) == 1:
        return [_forest(title, ["Difference"], table, "Difference of means")]
    labels = [each.capitalize() for each in record.measures[1:]]
    return [_forest(title, labels, table[1:], "Ratio")]


def _regression(record: AnalysisRecord, table: pd.DataFrame) -> list[Block]:
    measure, table = layout.as_effects(table, family=record.family)
    outcome = record.arguments.get("outcome") or record.arguments["event"]
    return [_forest(f"{measure}s for {outcome}", table["term"].tolist(), table, measure)]


def _survival(record: AnalysisRecord, table: pd.DataFrame) -> list[Block]:
    groups = table.groupby(
        np.array(layout.group_names(table, besides=["time", *layout.CURVES])), sort=False
    )
    keys = table.columns.drop(["time", *layout.CURVES])
    times, curves, at_risk = layout.spaced(table["time"].unique(), 5), [], {}
    for key, rows in groups:
        name = str(key)
        if len(keys) > 1:  # cut short, "arm: drug, sex: female" would read as "arm: dru…male"
            name = ", ".join(map(str, rows[keys].iloc[0]))
        percents = 100 * rows[["survival", "lower", "upper"]].to_numpy(float).T
        curves.append(Series(name, rows["time"].to_numpy(float), *percents))
        at_risk[name] = [layout.text(n, 0) for n in rows["at_risk"][rows["time"].isin(times)]]
    p_value = layout.p_text(table["p_value"].astype(float).iloc[0])
    remark = "" if p_value == layout.DASH else f"Log-rank P = {p_value}".replace("= <", "< ")
    note = "Bands are 95% intervals at each time. Straight lines join the times that were measured."
    axis = str(record.arguments["time"])
    title = f"Survival, where the event is {record.arguments['event']}"
    title += f", by {' and '.join(keys)}" * (len(keys) > 1)
    return [SurvivalPlot(title, axis, curves, times, at_risk, remark, note=note)]


_CHARTS: Mapping[str, Callable[[AnalysisRecord, pd.DataFrame], list[Block]]] = {
    "compare": _comparison,
    "glm": _regression,
    "proportional_hazards": _regression,
    "kaplan_meier": _survival,
}


def _closing(result: ComputationResult) -> list[Block]:
    rows = [
        [each.name, each.kind, f"{each.share:.1%}", bound(each.epsilon), f"{each.name}.csv"]
        for each in result.analyses
    ]
    replaced = bound(result.privacy.epsilon_replacement)
    return [
        Heading("Methods"),
        Text(result.methods),
        Heading("Privacy"),
        Table(
            ["Analysis", "Kind", "Share of the budget", "Epsilon on its own", "Table"],
            rows,
            note="Shares add up. Epsilons do not: together they cost less than their sum.",
        ),
        Facts(
            {
                "What is protected": guarantee.UNITS[result.privacy.unit],
                "Neighbouring data": f"The {result.privacy.unit}'s values are swapped for blanks. "
                f"Were it replaced by any other instead, epsilon would be {replaced}.",
                "Noise": guarantee.NOISE[result.privacy.noise],
            }
        ),
    ]


def _sites(result: ComputationResult) -> list[Block]:
    text = f"This part is not in {Path(RELEASE, REPORT).as_posix()}, which is the page to share."
    rows = [
        [name, len(sites), ", ".join(sites), ", ".join(sorted({*result.site_names} - {*sites}))]
        for name, sites in result.sites.items()
    ]
    covered: Block = Table(["Analysis", "Sites", "Covers", "Lacks"], rows)
    if not any(row[-1] for row in rows):
        covered = Text(
            sentence(f"every analysis covers all {counted(len(result.site_names), 'site')}")
        )
    return [Heading("Sites"), Notice("For the analyst only.", text), covered]
