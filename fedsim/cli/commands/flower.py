from pathlib import Path
from typing import Any

import click

from fedsim.cli.options import engine_option


@click.command()
@click.argument("app", type=click.Path(path_type=Path), default=".")
@click.option("--sites", type=int, required=True, help="How many nodes run the ClientApp.")
@click.option(
    "--run-config",
    "-c",
    multiple=True,
    metavar="'KEY=VALUE ...'",
    help="Override the app's run config, as for `flwr run`. Or a TOML file.",
)
@click.option(
    "--node-config",
    multiple=True,
    metavar="'KEY=VALUE ...'",
    help="Add to the nodes' config. Give it once for them all, or once for each in turn.",
)
@click.option("--masked", is_flag=True, help="Show the server only each round's weighted mean.")
@click.option(
    "--needs-only-mean",
    is_flag=True,
    help="Your word that this mean is enough for the app's own code that reads replies.",
)
@engine_option
@click.option("--workers", type=int, help="Ray workers; one a core by default.")
def command(app: Path, **options: Any) -> None:
    """Run an unchanged Flower app, with no noise added.

    APP is the folder that holds its pyproject.toml: this one by default. Its dependencies must be
    installed already.
    """
    from fedsim.workflows.flower import NO_NOISE, run_flower

    for kind, count in run_flower(app, **options).failures.items():
        click.echo(f"Errors in reply to {kind!r}: {count:,}.", err=True)
    click.echo(f"Finished. {NO_NOISE}")
