from pathlib import Path
from shlex import quote
from typing import Any

import click

from fedsim.cli.service import run_as_service

_PATH = click.Path(path_type=Path)


@click.group()
def command() -> None:
    """Take part in a deployment, in charge of your own rows and budget."""


@command.command()
@click.argument("folder", type=_PATH)
@click.option("--name", required=True, help="The site's public name.")
@click.option("--table", type=_PATH, help="Its rows, unless a data.factory loads them.")
@click.option("--epsilon", required=True, type=float, help="The most that all runs may cost.")
@click.option("--delta", default=1e-4, show_default=True, help="Likewise; a run takes up to 1e-5.")
@click.option(
    "--policy",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set a key of the policy, such as min_cohort=4. site.toml lists them all.",
)
@click.option("--node-folder", type=_PATH, help="For the SuperNode; by default FOLDER-node.")
@click.option("--node-group", help="The group of the user who will run the SuperNode.")
def init(folder: Path, policy: tuple[str, ...], **settings: Any) -> None:
    """Make the site's keys, budget and policy in a new FOLDER."""
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.plan.files import parse_overrides

    site = SiteFolder.create(folder, policy=parse_overrides(policy), **settings)
    click.echo(
        f"Review the policy in {site.path / 'site.toml'}.\n"
        f"Send {site.card_file} to the coordinator. It holds only public keys.\n"
        f"When federation.json comes back: fedsim site join {quote(str(folder))} federation.json"
    )


@command.command()
@click.argument("folder", type=_PATH)
@click.argument("file", type=_PATH, metavar="FEDERATION.JSON")
@click.option("--fingerprint", help="The one that the other sites have, in place of the prompt.")
def join(folder: Path, file: Path, fingerprint: str | None) -> None:
    """Check the site's table against a federation, and accept its roster."""
    from fedsim.deploy.federation import Federation
    from fedsim.deploy.files import read_json
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.review import review
    from fedsim.errors import InputError

    site, federation = SiteFolder(folder), read_json(Federation, file)
    if fingerprint is not None and fingerprint.strip().lower() != federation.fingerprint:
        raise InputError(
            f"{file} has the fingerprint {federation.fingerprint}. It is not the file that the "
            "other sites have: do not join."
        )
    click.echo(review(site, federation))
    if fingerprint is None:
        click.confirm("Has every other site told you that same fingerprint itself?", abort=True)
    site.join(federation)
    click.echo(
        "Joined. Keep these two running, the second as a user who cannot read the table:\n"
        f"  fedsim site serve {quote(str(folder))}\n"
        f"  fedsim site node {quote(str(site.node.path))}"
    )


@command.command()
@click.argument("folder", type=_PATH)
def serve(folder: Path) -> None:
    """Answer the coordinator's requests, within the site's policy and budget."""
    from fedsim.deploy.site.folder import SiteFolder

    site = SiteFolder(folder)
    site.place_in(site.federation())  # before the slow imports
    from fedsim.deploy.site.server import serve

    run_as_service(lambda: serve(site))


@command.command()
@click.argument("node_folder", type=_PATH)
@click.option(
    "--stock",
    is_flag=True,
    help="Run Flower's own flower-supernode, which is slower and runs the coordinator's code.",
)
def node(node_folder: Path, stock: bool) -> None:
    """Run the SuperNode, which relays between the SuperLink and the site's process."""
    from fedsim.deploy.flower.node import run_resident, run_stock
    from fedsim.deploy.site.node_folder import NodeFolder

    run_as_service(lambda: (run_stock if stock else run_resident)(NodeFolder(node_folder)))


@command.command()
@click.argument("folder", type=_PATH)
def status(folder: Path) -> None:
    """Show what the site has been charged, and what each run has released."""
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.review import spending

    click.echo(spending(SiteFolder(folder)))
