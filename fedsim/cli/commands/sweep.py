"""`fedsim sweep`."""

import sys
from pathlib import Path
from typing import Any, Literal

import click

from fedsim.cli.options import engine_option, set_option, table_options


@click.command("sweep", short_help="Run a grid of settings over seeds, beside baselines.")
@click.argument("sources", nargs=-1, required=True, metavar="SCENARIO | TABLE...")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B,C",
    help="A scenario key, or train_fraction, and its values. Several make a grid.",
)
@click.option(
    "--seeds",
    type=click.IntRange(min=1),
    help="How many.  [default: 3, or 1 with --leave-sites-out]",
)
@click.option(
    "--leave-sites-out", is_flag=True, help="Score each site in turn by a model of the other sites."
)
@click.option(
    "--baselines",
    is_flag=False,
    flag_value="all",
    metavar="[NAMES]",
    help="Also run pooled, pooled_dp, federated_no_dp and alone; or those named, with commas.",
)
@click.option(
    "--personalise/--no-personalise",
    default=True,
    help="Whether a site that joins personalises the model, when it is set against staying alone.",
)
@table_options
@set_option
@engine_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the tables and the report.  [default: runs/NAME-sweep]",
)
@click.option("--reproducible", is_flag=True, help="Derive the noise from the seeds: not private.")
@click.option(
    "--resume/--restart",
    default=True,
    help="Keep the runs that the folder already has (the default), or run them all again.",
)
def command(
    sources: tuple[str, ...],
    vary: tuple[str, ...],
    seeds: int | None,
    leave_sites_out: bool,
    baselines: str | None,
    personalise: bool,
    assignments: tuple[str, ...],
    engine: Literal["ray", "local"] | None,
    out: Path | None,
    reproducible: bool,
    resume: bool,
    **table_settings: Any,
) -> None:
    """Run a scenario, or tables with a --target, for every setting and seed.

    \b
    fedsim sweep hospitals --vary privacy.epsilon=0.5,1,3,inf --baselines
    fedsim sweep heart --leave-sites-out
    """
    from fedsim.plan.files import parse_overrides
    from fedsim.report.terminal import printable
    from fedsim.workflows.run import assemble
    from fedsim.workflows.sweep import sweep
    from fedsim.workflows.sweep.grid import parse_vary
    from fedsim.workflows.sweep.report.left_out import site_table
    from fedsim.workflows.sweep.report.page import cost_in_words
    from fedsim.workflows.sweep.report.sections import summary_table
    from fedsim.workflows.sweep.tables import federated

    source = sources if len(sources) > 1 else sources[0]
    scenario, _ = assemble(source, overrides=parse_overrides(assignments), **table_settings)
    named = [name.strip() for name in (baselines or "").split(",") if name.strip()]
    found = sweep(
        scenario,
        vary=parse_vary(vary),
        seeds=seeds,
        leave_sites_out=leave_sites_out,
        baselines=baselines == "all" or named,
        personalise=personalise,
        engine=engine,
        out=out,
        reproducible=reproducible,
        resume=resume,
        progress=sys.stderr.isatty(),
    )
    by_site = not found.by_left_out_site().empty
    table = (site_table if by_site else summary_table)(found)
    lines = [[printable(str(cell)) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    click.echo(f"\n{cost_in_words(found)}")
    if found.reused:
        click.echo(f"Runs kept from before: {found.reused:,}. Use --restart to run them again.")
    listed = found.folder / ("left_out.csv" if by_site else "runs.csv")
    click.echo(f"Report: {found.report}\nTable:  {listed}")
    if len(errors := found.runs["error"][found.runs["status"] == "failed"]):
        message = f"{len(errors):,} of {len(found.runs):,} runs failed. The first: {errors.iloc[0]}"
        # A rate that diverges is one of a sweep's findings, unless no setting trained.
        if federated(found.runs)["status"].eq("failed").all():
            raise click.ClickException(message)
        click.echo(message, err=True)
