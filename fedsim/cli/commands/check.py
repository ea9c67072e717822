from pathlib import Path

import click

from fedsim.cli.options import set_option


@click.command()
@click.argument("scenarios", nargs=-1, metavar="[SCENARIO]...")
@set_option
@click.option("--engine", type=click.Choice(["ray", "local"]), default="local", show_default=True)
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write JUnit XML.")
def command(
    scenarios: tuple[str, ...], assignments: tuple[str, ...], engine: str, junit: Path | None
) -> None:
    """Run scenarios reproducibly against their [expect].

    Checks every bundled scenario if none is named, and skips those whose data is not fetched.
    Exits 1 if an expectation fails.
    """
    from rich.table import Table

    from fedsim.errors import InputError
    from fedsim.plan.files import bundled_names, parse_overrides
    from fedsim.report.terminal import plain_console, printable
    from fedsim.workflows.check import check, load_checkable, write_junit
    from fedsim.workflows.destinations import check_destinations

    overrides = {"engine.name": engine, **parse_overrides(assignments)}
    loaded = [load_checkable(source, overrides)[0] for source in scenarios or bundled_names()]
    tables = [path for scenario in loaded for path in scenario.data.files]
    check_destinations([junit], [*map(Path, scenarios), *tables])
    outcomes, table = [], Table(box=None, pad_edge=False)
    for heading in ("scenario", "measure", "found", "expected", "result"):
        table.add_column(heading, overflow="fold")
    for scenario in loaded:
        name = printable(scenario.name)
        click.echo(f"Running {name}", err=True)
        outcomes.append(outcome := check(scenario, overrides))
        if outcome.skipped and scenarios:  # asked for by name, it must not pass unrun
            raise InputError(outcome.skipped)
        if outcome.skipped or outcome.error:
            verdict = "skipped" if outcome.skipped else "FAILED"
            table.add_row(name, "", outcome.skipped or outcome.error, "", verdict)
        for each in outcome.findings:
            found = "none" if each.value is None else f"{each.value:.4g}"
            table.add_row(name, each.measure, found, each.range, "ok" if each.passed else "FAILED")
    failed = sum(bool(outcome.failures) for outcome in outcomes)
    skipped = sum(bool(outcome.skipped) for outcome in outcomes)
    summary = f"{len(outcomes) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    plain_console().print(table, summary, sep="\n")
    if junit:
        write_junit(outcomes, junit)
    raise SystemExit(1 if failed else 0)
