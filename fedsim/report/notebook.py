"""A result in a few lines of text, and as a notebook's cell."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.federation.statement import StatedGuarantee, in_brief
from fedsim.report import guarantee
from fedsim.report.markup import left_out, shorten, show
from fedsim.report.page import Block, Facts, Figures, Notice, Table, Text, fragment
from fedsim.report.wording import SCORE_NAMES, counted, headline_scores, sentence
from fedsim.reprs import shown, summary

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.computations.result import ComputationResult
    from fedsim.federation.result import Result

_MOST_SCORES, _MOST_NOTES, _MOST_TABLES, _MOST_ROWS, _MOST_COLUMNS = 5, 3, 4, 8, 10
_LONGEST_NAME, _LONGEST_NOTE = 60, 400


def result_text(result: "Result") -> str:
    scores = ", ".join(f"{name} {show(value)}" for name, value in _scores(result).items())
    whose = "exact, for the analyst only" if result.metrics_are_exact else "noised"
    return summary(
        f"Result of {shown(result.name)}: {result.status}, {_extent(result)}",
        in_brief(result.privacy),
        scores and f"held out ({whose}): {scores}",
        _whereabouts(result.folder, result.notes),
    )


def result_html(result: "Result") -> str:
    privacy, whose = result.privacy, "exact: not private" if result.metrics_are_exact else "noised"
    figures: dict[str, object] = {"Epsilon": guarantee.budget_figure(privacy)}
    for name, value in _scores(result).items():
        figures[shorten(SCORE_NAMES.get(name, name), _LONGEST_NAME)] = value, whose
    facts = {
        "Training": f"{result.strategy}, {_extent(result)}",
        "Model": f"{result.architecture}, with {counted(result.parameters, 'trained weight')}",
        **_against(privacy),
    }
    if result.simulated_seconds is not None:
        facts["Simulated time"] = f"{show(result.simulated_seconds)} seconds"
    blocks = [*guarantee.warnings(result.statement()), Figures(figures), Facts(facts)]
    if result.status == "failed":
        blocks.insert(0, Notice("No round completed.", "There is no trained model.", "warning"))
    if privacy.private:
        text = (
            "The guarantee covers the model and its statement, in model/. This view, the rest of "
            "the result and a notebook that keeps them are not covered."
        )
        blocks.append(Notice("For the analyst only.", text))
    blocks += _notes((*result.caveats, *result.notes))
    return fragment("Result", result.name, blocks, footer=_whereabouts(result.folder))


def computation_text(result: "ComputationResult") -> str:
    sites = counted(len(result.site_names), "site")
    return summary(
        f"ComputationResult of {shown(result.name)}: {result.computation} at {sites}",
        in_brief(result.privacy),
        f"tables: {shown(result.table_names)}",
        _whereabouts(result.folder, result.notes),
    )


def computation_html(result: "ComputationResult") -> str:
    privacy, names = result.privacy, result.table_names
    figures = {
        "Epsilon": guarantee.budget_figure(privacy),
        "Noise": guarantee.noise_figure(privacy, masked=result.masked),
    }
    blocks: list[Block] = [Figures(figures)]
    if not privacy.private:
        blocks.insert(0, Notice("Not private.", sentence(privacy.not_private_because), "warning"))
    blocks += [_table(name, result.tables[name]) for name in names[:_MOST_TABLES]]
    if more := left_out(len(names), _MOST_TABLES, "tables"):
        blocks.append(Text(f"{more} The rest are in `tables`."))
    blocks += [Facts(_against(privacy)), *_notes(result.notes)]
    if privacy.private:
        text = "It covers these tables, which are in release/, and not the names of the sites."
        is_weak = bool(guarantee.weakness(privacy))
        title = "The guarantee is weak." if is_weak else "Under the guarantee."
        blocks.append(Notice(title, text, "warning" if is_weak else "good"))
    return fragment("Result", result.name, blocks, footer=_whereabouts(result.folder))


def _scores(result: "Result") -> dict[str, float]:
    """The leading ones: exact in a simulation, and else those that stand out of the noise."""
    found: Mapping[str, float] = result.metrics
    if not result.metrics_are_exact and result.noised_score:
        found = result.noised_score.informative()
    names = [*found] if result.task == "custom" else headline_scores(found, len(result.classes))
    return {name: found[name] for name in names[:_MOST_SCORES]}


def _extent(result: "Result") -> str:
    sites = counted(len(result.privacy.sites), "site")
    return f"{result.completed_rounds:,} of {counted(result.planned_rounds, 'round')} at {sites}"


def _against(privacy: StatedGuarantee) -> dict[str, str]:
    return {"Holds against": sentence(privacy.holds_against)} if privacy.private else {}


def _whereabouts(folder: Path, notes: Sequence[str] = ()) -> str:
    where = [f"folder: {folder}"] if folder != Path() else []
    return "; ".join([*where, *([f"{counted(len(notes), 'note')} in .notes"] if notes else [])])


def _notes(notes: Sequence[str]) -> list[Block]:
    blocks: list[Block] = [Notice("Note.", shorten(n, _LONGEST_NOTE)) for n in notes[:_MOST_NOTES]]
    more = left_out(len(notes), _MOST_NOTES, "notes")
    return [*blocks, Text(more)] if more else blocks


def _table(name: str, table: "pd.DataFrame") -> Table:
    part = table.iloc[:_MOST_ROWS, :_MOST_COLUMNS].astype(object)
    cells = part.where(part.notna(), None).to_numpy().tolist()
    rows, columns = table.shape
    note = f"{left_out(rows, _MOST_ROWS, 'rows')} {left_out(columns, _MOST_COLUMNS, 'columns')}"
    return Table(
        [shorten(str(each), _LONGEST_NAME) for each in part], cells, name, note=note.strip()
    )
