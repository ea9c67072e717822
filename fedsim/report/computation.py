"""A computation in the terminal: its stages and its release."""

import math
from typing import TYPE_CHECKING

from rich.table import Table

from fedsim.computations.result import RELEASE, AnalysisRecord, ComputationResult, budget_shares
from fedsim.dp import accounting
from fedsim.plan.stages import StagedPlan
from fedsim.report.terminal import masking_and_engine, plain_console, printable, rounded_up

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS_SHOWN, MOST_COLUMNS_SHOWN = 12, 8
_UNDECLARED = "undeclared kinds and classes"


def show_stages(plan: StagedPlan, *, in_full: bool) -> None:
    console, scenario, privacy = plain_console(), plan.scenario, plan.scenario.privacy
    guarantee = f"epsilon {privacy.epsilon:g}, delta {plan.delta:.3g} a {privacy.unit}"
    console.print(
        printable(
            f"{scenario.name}: {scenario.kind} at {len(plan.metadata.names):,} sites; "
            f"{f'{guarantee}, {privacy.noise} noise' if plan.noised else 'NOT PRIVATE'}; "
            f"{masking_and_engine(plan)}"
        )
    )
    if not in_full:
        return
    names = [each["name"] for each in scenario.analysis or ()]
    names = names or [each.name for each in plan.stages]
    costs = [plan.central, *(stage.cost for stage in plan.stages)]
    first = "analysis" if scenario.analysis else "stage"
    table = Table(first, "share of the budget", "epsilon on its own", box=None, pad_edge=False)
    for name, cost, share in zip([_UNDECLARED, *names], costs, budget_shares(plan), strict=True):
        if cost:
            epsilon = accounting.epsilon(cost, delta=plan.delta)
            table.add_row(printable(str(name)), f"{share:.1%}" * plan.noised, f"{epsilon:.3f}")
    console.print(table, "Nothing was run or spent.", sep="\n")


def laid_out(record: AnalysisRecord, table: "pd.DataFrame") -> "pd.DataFrame":
    """An analysis's table as it is to be read."""
    from fedsim.dp.statistics.summaries import layout

    if record.kind == "compare":
        ((name, keys),) = record.arguments["by"].items()
        return layout.effects(table, [f"{name}: {key}" for key in keys])
    if record.kind in ("glm", "proportional_hazards"):
        return layout.terms(table, family=record.family)
    ways = {"describe": layout.table_one, "kaplan_meier": layout.survival_summary}
    return ways[record.kind](table) if record.kind in ways else table


def show_release(result: ComputationResult) -> None:
    console = plain_console()
    journal = {each.name: each for each in result.analyses if each.covers_sampling}
    for name, table in result.tables.items():
        if name in journal:
            from fedsim.dp.statistics.summaries.layout import as_text

            lines = [name, *as_text(laid_out(journal[name], table)).splitlines()]
        else:
            lines = [f"{name}: {len(table):,} {'row' if len(table) == 1 else 'rows'}"]
            if len(table) <= MOST_ROWS_SHOWN and len(table.columns) <= MOST_COLUMNS_SHOWN:
                text = table.to_string(index=False, float_format="{:.6g}".format, na_rep="")
                lines += text.splitlines()
        console.print("", *map(printable, lines), sep="\n", soft_wrap=True)
    console.print("", *(printable(f"Note: {note}") for note in result.notes), sep="\n")
    for name, sites in result.sites.items():
        if absent := sorted({*result.site_names} - {*sites}):
            console.print(printable(f"{name} lacks the rows of {', '.join(absent):.300}."))
    if (page := result.folder / "report.html").exists():
        console.print(f"The report is {page}.")
    if result.reproducible or math.isinf(result.privacy.epsilon):
        console.print(f"NOT PRIVATE. The results are in {result.folder / RELEASE}.")
    else:
        console.print(
            f"Spent epsilon {rounded_up(result.privacy.epsilon)} at delta "
            f"{result.privacy.delta:.3g}. Share {result.folder / RELEASE}, and nothing else of "
            "the run's folder."
        )
