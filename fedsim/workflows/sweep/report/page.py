"""A sweep's `report.html`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedsim.report.markup import left_out as left_out_note
from fedsim.report.page import Block, Figures, Heading, Notice, Table, write_page
from fedsim.report.wording import bound, counted
from fedsim.workflows.sweep.report import left_out, sections
from fedsim.workflows.sweep.tables import LEFT_OUT, SweepTables, federated, score_name

_SETTINGS_IN_A_NOTEBOOK = 8


def write_sweep_page(
    path: Path,
    tables: SweepTables,
    *,
    title: str,
    lead: str = "",
    findings: Sequence[Block] | None = None,
    kind: str = "Sweep",
) -> Path:
    """`findings` take the place of the usual sections. The cost and the full table stay."""
    if findings is None:
        findings = usual_findings(tables)
    blocks = [_headline(tables), _cost(tables), *_failures(tables)]
    blocks += [*findings, Heading("Every setting"), sections.summary_table(tables)]
    if LEFT_OUT not in tables.keys:  # whose own table has it
        blocks += sections.calibration(tables)
    return write_page(path, kind=kind, title=title, lead=lead, blocks=blocks)


def overview(tables: SweepTables) -> list[Block]:
    """For a notebook: the headline, the cost, any failures and the first few settings."""
    runs, keys = tables.runs, list(tables.keys)
    numbers = runs.groupby(keys, sort=False).ngroup() if keys else runs["seed"] * 0
    first = replace(tables, runs=runs[numbers < _SETTINGS_IN_A_NOTEBOOK])
    more = left_out_note(numbers.max() + 1, _SETTINGS_IN_A_NOTEBOOK, "settings")
    table = sections.summary_table(first)
    table = replace(table, note=f"{table.note} {more}".strip())
    return [_headline(tables), _cost(tables), *_failures(tables)[:1], table]


def usual_findings(tables: SweepTables) -> list[Block]:
    if not tables.by_left_out_site().empty:
        return [*left_out.findings(tables), *sections.baselines(tables)]
    usual = (sections.scores, sections.baselines, sections.groups, sections.joining)
    return [block for section in (*usual, sections.learning) for block in section(tables)]


def _headline(tables: SweepTables) -> Figures:
    means, seeds = federated(tables.summary())["mean"], tables.runs["seed"].nunique()
    name = score_name(tables.score, within_a_sentence=True)
    noun = "Sites left out" if tables.keys == (LEFT_OUT,) else "Settings"
    figures: dict[str, object] = {noun: (len(means), f"over {counted(seeds, 'seed')}")}
    if len(means) > 1:
        figures[f"Highest {name}"] = means.max(), "mean over the seeds"
        figures[f"Lowest {name}"] = means.min(), "mean over the seeds"
    else:
        figures[score_name(tables.score)] = means.max(), "mean over the seeds"
    for composed in tables.composed:
        label = "Composed epsilon" + f", per {composed.unit}" * (len(tables.composed) > 1)
        detail = counted(composed.runs, "run") + ", not private" * (not composed.private)
        figures[label] = bound(composed.epsilon), detail
    return Figures(figures)


def cost_in_brief(tables: SweepTables) -> list[str]:
    lines = [
        f"composed over {counted(each.runs, 'run')} with DP: epsilon {bound(each.epsilon)}, delta "
        f"{each.delta:g} per {each.unit}" + ", but NOT PRIVATE: seeded noise" * (not each.private)
        for each in tables.composed
    ]
    is_exact = tables.runs["epsilon"] == math.inf
    plain = tables.runs["run"][is_exact].nunique()
    return [*lines, f"NOT PRIVATE: {counted(plain, 'run')} without DP" * bool(plain)]


def cost_in_words(tables: SweepTables) -> str:
    sentences = [
        f"Releasing the models of this folder's {counted(composed.runs, 'run')} with DP would cost "
        f"epsilon {bound(composed.epsilon)} in all, at delta {bound(composed.delta)} per "
        f"{composed.unit}"
        + ("." if composed.private else ", had their noise not come from the seed.")
        for composed in tables.composed
    ]
    if sentences and LEFT_OUT in tables.keys:
        sentences.append("A site's rows train every model but the one that leaves it out.")
    if not tables.runs["private"][tables.runs["status"] == "completed"].all():
        sentences.append("Runs that are not private have no guarantee at all.")
    return " ".join([*sentences, "Choosing a winner by these exact scores is not covered."])


def _cost(tables: SweepTables) -> Notice:
    return Notice("For the analyst only.", cost_in_words(tables))


def _failures(tables: SweepTables) -> list[Block]:
    failed = tables.runs[tables.runs["status"] == "failed"]
    if failed.empty:
        return []
    text = "They are left out of the means. Run the sweep again to retry them."
    columns = [*tables.keys, "training", "seed", "error"]
    return [
        Notice(f"{counted(len(failed), 'run')} failed.", text, "warning"),
        Table(columns, failed[columns].to_numpy().tolist()),
    ]
