from pathlib import Path

import click

from fedsim.cli.model_options import site_option


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="A .onnx file, or a .csv file for a points scorecard.",
)
@click.option(
    "--schema",
    type=click.Path(path_type=Path),
    help="A TOML file whose [columns] lists categories that the model has no names for.",
)
@site_option
def command(run: Path, out: Path, schema: Path | None, site: str | Path | None) -> None:
    """Write a trained model as ONNX, or as a scorecard.

    RUN is a run's folder, or its model/. The file works without fedsim, and costs no privacy.
    """
    from fedsim.federation.model_loading import load_model
    from fedsim.report.terminal import printable
    from fedsim.workflows.export import export

    for note in export(load_model(run, site=site), out, schema=schema):
        click.echo(f"Note: {printable(note)}", err=True)
    click.echo(f"Wrote {out}")
