from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsim.cli.options import reading_options

if TYPE_CHECKING:
    from fedsim.data.options import ReadingOptions


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("table", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--person-column", metavar="COLUMN", help="Keep each person's rows in one fold.")
@click.option("--unseen", is_flag=True, help="The shared model was trained on none of these rows.")
@click.option("--seed", default=0, type=click.IntRange(min=0), help="Chooses the folds.")
@click.option("--factory", metavar="MODULE:NAME", help="What built the model, if it is your own.")
@click.option("--allow-drift", is_flag=True, help="Go on if a column does not fit the model.")
@reading_options
def command(
    run: Path,
    table: Path,
    out: Path,
    person_column: str | None,
    unseen: bool,
    seed: int,
    factory: str | None,
    allow_drift: bool,
    reading: "ReadingOptions",
) -> None:
    """Fit a shared model to your own site's rows.

    RUN is a run's folder, or its model/. TABLE has your rows, with the target. This spends no
    privacy, and the result has none: it must stay at your site. `fedsim predict` opens it.
    """
    from fedsim.report.personalised import show_personalised
    from fedsim.workflows.personalising import personalise

    model = personalise(
        run,
        table,
        out=out,
        person_column=person_column,
        unseen=unseen,
        reading=reading,
        allow_drift=allow_drift,
        factory=factory,
        seed=seed,
    )
    show_personalised(model, out)
