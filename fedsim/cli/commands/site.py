import os
from pathlib import Path
from shlex import quote
from typing import Any

import click

from fedsim.cli.service import report, run_as_service, starting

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
@click.option("--proxy", metavar="URL", help="The node's way out; by default HTTPS_PROXY.")
@click.option("--systemd", is_flag=True, help="Also write units for the site and its node.")
@click.option("--node-user", help="For the node's unit; by default named as --node-group.")
def init(
    folder: Path, policy: tuple[str, ...], systemd: bool, node_user: str | None, **settings: Any
) -> None:
    """Make the site's keys, budget and policy in a new FOLDER."""
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.plan.files import parse_overrides

    site = SiteFolder.create(folder, policy=parse_overrides(policy), **settings)
    units = (
        site.write_units(node_user or settings["node_group"] or str(os.getuid())) if systemd else []
    )
    click.echo(
        f"Review the policy in {site.path / 'site.toml'}.\n"
        f"Send {site.card_file} to the coordinator. It holds only public keys.\n"
        f"When federation.json comes back: fedsim site join {quote(str(folder))} federation.json"
    )
    if units:
        click.echo(f"Once it has joined:\n{starting(units)}")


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
        f"  fedsim site node {quote(str(site.node.path))}\n"
        f"Then `fedsim site doctor {quote(str(folder))}` checks that all is well."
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
    from fedsim.deploy.flower.stock import run_stock
    from fedsim.deploy.mail.node import ResidentNode
    from fedsim.deploy.site.node_folder import NodeFolder

    folder = NodeFolder(node_folder)
    run_as_service(lambda: run_stock(folder) if stock else ResidentNode(folder).run())


@command.command()
@click.argument("folder", type=_PATH)
def status(folder: Path) -> None:
    """Show what the site has been charged and has released, and any runs that wait."""
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.review import spending

    click.echo(spending(SiteFolder(folder)))


@command.command()
@click.argument("folder", type=_PATH)
@click.argument("code", required=False)
def approve(folder: Path, code: str | None) -> None:
    """Let a waiting run go ahead, once. Without its CODE, it is shown and you are asked."""
    _decide(folder, code, approve=True)


@command.command()
@click.argument("folder", type=_PATH)
@click.argument("code", required=False)
@click.option("--reason", default="", help="What the coordinator is told.")
def reject(folder: Path, code: str | None, reason: str) -> None:
    """Refuse a waiting run. Without its CODE, it is shown and you are asked."""
    _decide(folder, code, approve=False, reason=reason)


@command.command()
@click.argument("folder", type=_PATH)
@click.option("--run", default="", metavar="ID", help="Only the run whose id starts so.")
@click.option("--json", "as_json", is_flag=True, help="An object a line, with whole digests.")
def log(folder: Path, run: str, as_json: bool) -> None:
    """List all that has ever left the site, and each approval, oldest first."""
    import json

    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.review import logged

    for entry in SiteFolder(folder).log().entries():
        if entry.run.startswith(run):
            click.echo(json.dumps(entry._asdict()) if as_json else logged(entry))


@command.command()
@click.argument("folder", type=_PATH)
def doctor(folder: Path) -> None:
    """Check the permissions, budget, table, certificate, link and clock, and name each remedy.

    FOLDER is the site's, or its node's to check as the node's user.
    """
    from fedsim.deploy.site.doctor import examine

    report(examine(folder))


def _decide(folder: Path, code: str | None, *, approve: bool, reason: str = "") -> None:
    from fedsim.deploy.site.approvals import Approvals
    from fedsim.deploy.site.folder import SiteFolder
    from fedsim.deploy.site.review import proposed

    site = SiteFolder(folder)
    approvals = Approvals(site.log())
    proposal = approvals.find(code)
    click.echo(proposed(site, proposal))
    if code is None:
        click.confirm("Approve this run?" if approve else "Reject this run?", abort=True)
    approvals.decide(proposal, approve=approve, reason=reason)
    click.echo("Approved, for one run." if approve else "Rejected.")
