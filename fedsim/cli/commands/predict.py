from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsim.cli.model_options import drift_option, factory_option, site_option
from fedsim.cli.options import reading_options

if TYPE_CHECKING:
    from fedsim.data.options import ReadingOptions


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("table", type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), help="A CSV or Parquet file."
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an ID.")
@click.option(
    "--time",
    "times",
    multiple=True,
    type=float,
    help="A time to give survival at; repeat it for more.  [default: each tenth of the horizon]",
)
@click.option(
    "--explain",
    type=click.IntRange(min=1),
    metavar="N",
    help="Add each row's N main reasons, which with the rest add up to its score.",
)
@click.option("--threshold", type=float, help="Call a row positive from this probability up.")
@click.option("--miss-cost", type=float, help="Or by cost: a miss equals so many false alarms.")
@click.option("--review-share", type=float, help="Or flag this share of the rows, such as 0.05.")
@site_option
@factory_option
@drift_option
@reading_options
def command(
    run: Path,
    table: Path,
    out: Path,
    keep: tuple[str, ...],
    times: tuple[float, ...],
    explain: int | None,
    site: str | Path | None,
    factory: str | None,
    allow_drift: bool,
    reading: "ReadingOptions",
    **threshold: float | None,
) -> None:
    """Apply a trained model to new rows.

    RUN is a run's folder, its model/, or a personalised model's folder. The output has a row for
    each of TABLE's, in order.
    """
    from fedsim.federation.model_loading import load_model
    from fedsim.federation.thresholds import rule_of
    from fedsim.report.terminal import printable
    from fedsim.workflows.destinations import check_destinations
    from fedsim.workflows.predict import write_predictions

    check_destinations([out], [table])
    model = load_model(run, factory=factory, site=site)
    rule = rule_of(classes=len(model.classes), **threshold)
    count, notes = write_predictions(
        model,
        table,
        out,
        keep=keep,
        explain=explain,
        times=times or None,
        rule=rule,
        reading=reading,
        allow_drift=allow_drift,
    )
    for note in notes:
        click.echo(f"Note: {printable(note)}", err=True)
    if not model.card.private:
        click.echo(
            f"This model is NOT PRIVATE. {printable(model.card.not_private_because)}", err=True
        )
    click.echo(f"Wrote {count:,} predictions to {out}")
