"""A personalised model in the terminal."""

from pathlib import Path

from rich.table import Table

from fedsim.federation.personalised import STAYS, PersonalisedModel
from fedsim.report.markup import MISSING, show
from fedsim.report.terminal import plain_console, printable
from fedsim.report.wording import SCORE_NAMES, counted, main_score

_NAMES = {
    "shared": "the shared model",
    "boosting": "your own boosting",
    "linear": "your own linear model",
    "personalised": "personalised",
}


def show_personalised(model: PersonalisedModel, folder: Path) -> None:
    """What went into it, how each part scored on the site's rows, and that it must stay."""
    console, how = plain_console(), model.card.personalised
    for note in how.notes:
        console.print(f"Note: {printable(note)}")
    whole = how.scores["personalised"]
    shown = [main_score(whole, len(model.classes)), "loss" if model.classes else "rmse"]
    shown = [name for name in dict.fromkeys([*shown, "mean_predicted"]) if name in whole]
    people = f" of {how.people:,} people" if how.people else ""
    mean = f", whose mean is {show(whole['mean_observed'])}" if "mean_observed" in whole else ""
    console.print(f"Scores on your {counted(how.rows, 'row')}{people}{mean}:")
    table = Table("", box=None, pad_edge=False)
    for name in ("Weight", *map(SCORE_NAMES.__getitem__, shown)):
        table.add_column(name, justify="right")
    for part, label in _NAMES.items():
        if found := how.scores.get(part):
            weight = "" if part == "personalised" else f"{how.weights.get(part, 0):.2f}"
            table.add_row(
                label, weight, *(show(found[n]) if n in found else MISSING for n in shown)
            )
    console.print(table)
    caveats = ["Your own models' are cross-validated."] if "linear" in how.scores else []
    if not how.unseen:
        caveats.append("The first and last flatter if the shared model was trained on these rows.")
    console.print(*caveats)
    console.print(f"No privacy was spent. This model is NOT PRIVATE. {STAYS}")
    console.print(f"Model (not to be shared): {printable(str(folder))}")
