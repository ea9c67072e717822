"""Options of the commands that open a trained model."""

from pathlib import Path

import click


def _name_or_ledger(_: click.Context, __: click.Parameter, site: str | None) -> str | Path | None:
    return Path(site) if site and site.endswith(".sqlite") else site


site_option = click.option(
    "--site",
    metavar="NAME",
    callback=_name_or_ledger,
    help="Where layers stayed at the sites, whose to use. A deployed site gives its ledger.sqlite.",
)
factory_option = click.option(
    "--factory", metavar="MODULE:NAME", help="What built the model, if it is your own."
)
drift_option = click.option(
    "--allow-drift", is_flag=True, help="Go on if a column does not fit the model."
)
