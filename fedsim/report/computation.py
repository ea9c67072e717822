"""A computation in the terminal: its stages and its release."""

import math

from rich.table import Table

from fedsim.computations.result import RELEASE, ComputationResult
from fedsim.dp import accounting
from fedsim.plan.stages import StagedPlan
from fedsim.report.terminal import plain_console, printable

MOST_ROWS_SHOWN, MOST_COLUMNS_SHOWN = 12, 8


def show_stages(plan: StagedPlan, *, in_full: bool) -> None:
    console, scenario, privacy = plain_console(), plan.scenario, plan.scenario.privacy
    guarantee = f"epsilon {privacy.epsilon:g}, delta {plan.delta:.3g} a {privacy.unit}"
    console.print(
        printable(
            f"{scenario.name}: {scenario.kind} at {len(plan.census.names):,} sites; "
            f"{f'{guarantee}, {privacy.noise} noise' if plan.noised else 'NOT PRIVATE'}; "
            f"masking {'on' if plan.aggregation.masked else 'off'}"
        )
    )
    if not in_full:
        return
    names = [each["name"] for each in scenario.analysis or ()]
    names = names or [each.name for each in plan.stages]
    costs = [*zip(names, (stage.cost for stage in plan.stages), strict=True)]
    table = Table("stage", "epsilon on its own", box=None, pad_edge=False)
    for name, cost in [("undeclared kinds and classes", plan.central), *costs]:
        if cost:
            table.add_row(printable(name), f"{accounting.epsilon(cost, delta=plan.delta):.3f}")
    console.print(table, "Nothing was run or spent.", sep="\n")


def show_release(result: ComputationResult) -> None:
    console = plain_console()
    for name, table in result.tables.items():
        console.print(f"\n{printable(name)}: {len(table):,} {'row' if len(table) == 1 else 'rows'}")
        if len(table) <= MOST_ROWS_SHOWN and len(table.columns) <= MOST_COLUMNS_SHOWN:
            text = table.to_string(index=False, float_format="{:.6g}".format, na_rep="")
            console.print(*map(printable, text.splitlines()), sep="\n")
    console.print("", *(printable(f"Note: {note}") for note in result.notes), sep="\n")
    if result.reproducible or math.isinf(result.epsilon):
        console.print(f"NOT PRIVATE. The results are in {result.folder / RELEASE}.")
    else:
        console.print(
            f"Spent epsilon {result.epsilon:.3f} at delta {result.delta:.3g}. "
            f"Share {result.folder / RELEASE}, and nothing else of the run's folder."
        )
