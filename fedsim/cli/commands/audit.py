from typing import Any

import click

from fedsim.cli.options import out_option, set_option, table_options


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SCENARIO | TABLE...")
@table_options
@set_option
@out_option
@click.option("--canaries", type=int, help="How many; up to 100,000 by default.")
@click.option("--shadows", type=int, help="Shadow models; up to 64 by default, and 0 for none.")
@click.option(
    "--quasi",
    "quasi_identifiers",
    multiple=True,
    metavar="COLUMN",
    help="A column that an outsider knows; by default every feature.",
)
@click.option("--reproducible", is_flag=True, help="Derive every coin and all noise from the seed.")
def command(sources: tuple[str, ...], assignments: tuple[str, ...], **settings: Any) -> None:
    """Attack a scenario's own pipeline, and test its privacy claim.

    The scenario may train a model, or run any other computation. Writes audit.json and audit.html.
    Exits 1 if the attack shows a larger epsilon than is claimed, or if any release's noise, bound
    or booking is measured to be wrong.
    """
    from fedsim.plan.files import parse_overrides
    from fedsim.workflows.audit import audit
    from fedsim.workflows.audit.wording import show_audit

    found = audit(
        sources if len(sources) > 1 else sources[0],
        overrides=parse_overrides(assignments),
        on_stage=lambda stage: click.echo(f"{stage}...", err=True),
        **settings,
    )
    show_audit(found)
    raise SystemExit(0 if found.passed else 1)
