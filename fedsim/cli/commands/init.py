from pathlib import Path
from typing import Any

import click

from fedsim.cli.options import table_options


@click.command()
@click.argument("tables", nargs=-1, required=True, metavar="TABLE...")
@table_options
def command(tables: tuple[str, ...], **table_settings: Any) -> None:
    """Print a commented scenario for your tables.

    It holds column names and kinds, the target's classes and the sizes, and no other value.
    """
    from fedsim.workflows.init import starter_scenario
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.run import assemble

    scenario, _ = assemble(None, data=tables, **table_settings)
    click.echo(starter_scenario(scenario, prepare(scenario).plan, folder=Path.cwd()), nl=False)
