from pathlib import Path
from typing import Any

import click

from fedsim.cli.model_options import drift_option, factory_option, site_option
from fedsim.cli.options import reading_options


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("table", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--person-column", metavar="COLUMN", help="Keep each person's rows in one fold.")
@click.option("--unseen", is_flag=True, help="The shared model was trained on none of these rows.")
@click.option("--seed", default=0, type=click.IntRange(min=0), help="Chooses the folds.")
@site_option
@factory_option
@drift_option
@reading_options
def command(run: Path, table: Path, out: Path, **options: Any) -> None:
    """Fit a shared model to your own site's rows.

    RUN is a run's folder, or its model/. TABLE has your rows, with the target. This spends no
    privacy, and the result has none: it must stay at your site. `fedsim predict` opens it.
    """
    from fedsim.report.personalised import show_personalised
    from fedsim.workflows.personalising import personalise

    show_personalised(personalise(run, table, out=out, **options), out)
