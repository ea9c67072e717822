from contextlib import nullcontext
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

import click

from fedsim.cli.commands import vertical
from fedsim.cli.options import out_option, set_option
from fedsim.cli.service import report, run_as_service, starting, stop_on_termination

if TYPE_CHECKING:
    from fedsim.deploy.coordinator.folder import CoordinatorFolder
    from fedsim.plan.scenario import Scenario

_PATH = click.Path(path_type=Path)


@click.group()
def command() -> None:
    """Run a scenario across real machines, as their coordinator.

    \b
    1. Each site:    fedsim site init FOLDER --name NAME --table FILE --epsilon CAP
    2. Coordinator:  fedsim deploy init SCENARIO CARD... --address HOST:PORT
    It prints the rest. To try it all here first: fedsim deploy rehearse SCENARIO
    """


command.add_command(vertical.predict_at_sites)


@command.command()
@click.argument("scenario")
@click.argument("cards", nargs=-1, required=True, type=_PATH)
@click.option("--address", required=True, metavar="HOST:PORT", help="Where sites reach the link.")
@click.option("--listen", metavar="HOST:PORT", help="Where it listens; by default that port.")
@click.option("--out", type=_PATH, default="federation", show_default=True, help="A new folder.")
@click.option("--systemd", is_flag=True, help="Also write a unit for the link.")
@set_option
def init(
    scenario: str,
    cards: tuple[Path, ...],
    address: str,
    listen: str | None,
    out: Path,
    systemd: bool,
    assignments: tuple[str, ...],
) -> None:
    """Make the certificates and the roster, from each site's card.json.

    SCENARIO fixes the columns and the split. A later run may predict any of those columns.
    """
    from fedsim.deploy.coordinator.folder import CoordinatorFolder
    from fedsim.deploy.federation import SiteCard
    from fedsim.deploy.files import read_json
    from fedsim.deploy.terms import DataTerms
    from fedsim.workflows.vertical.deployment import agreement_of

    roster = [read_json(SiteCard, path) for path in cards]
    study, names = vertical.study_in(scenario, assignments), [card.name for card in roster]
    terms = agreement_of(study, names) if study else DataTerms.of(_load(scenario, assignments))
    folder = CoordinatorFolder.create(out, terms, roster, address=address, listen=listen)
    settings = "".join(f" --set {quote(assignment)}" for assignment in assignments)
    click.echo(
        f"Prepared a federation of {len(roster)} sites in {out}. Its fingerprint is\n"
        f"  {folder.federation.fingerprint}\n\n"
        f"Send {folder.public_file} to every site, and nothing else from that folder.\n"
        "The sites compare the fingerprint with each other. Then each runs:\n"
        f"  fedsim site join SITE {folder.public_file.name}\n"
        "  fedsim site serve SITE\n"
        "  fedsim site node SITE-node\n\n"
        f"On this machine, with {folder.listen} open to the sites:\n"
        f"  fedsim deploy link {quote(str(out))}\n"
        f"  fedsim deploy run {quote(str(out))} {quote(scenario)}{settings}"
    )
    if systemd:
        click.echo(f"Or, to keep the link running:\n{starting([folder.write_unit()])}")


@command.command()
@click.argument("federation", type=_PATH)
def link(federation: Path) -> None:
    """Serve the SuperLink, to the federation's own nodes alone."""
    from fedsim.deploy.coordinator.folder import CoordinatorFolder

    folder = CoordinatorFolder(federation)
    click.echo(f"Starting the SuperLink on {folder.listen}.", err=True)
    run_as_service(folder.serve_link)


@command.command()
@click.argument("federation", type=_PATH)
def status(federation: Path) -> None:
    """Show which sites are online and what they have left, and name the remedy for any fault."""
    from fedsim.deploy.coordinator.folder import CoordinatorFolder
    from fedsim.deploy.coordinator.status import survey

    report(survey(CoordinatorFolder(federation)))


@command.command()
@click.argument("federation", type=_PATH)
@click.argument("scenario")
@set_option
@out_option
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the latest one.")
@click.option("--dry-run", is_flag=True, help="Get the sites' consent, show the plan, and stop.")
@click.option(
    "--patience",
    type=click.FloatRange(min=0, max=1e6),
    default=600,
    show_default=True,
    help="Seconds to wait for the link, an approval, or sites that the run cannot do without.",
)
def run(federation: Path, scenario: str, assignments: tuple[str, ...], **options: Any) -> None:
    """Run a scenario, or a vertical study, at the federation's sites."""
    from fedsim.deploy.coordinator.folder import CoordinatorFolder

    with stop_on_termination():
        if study := vertical.study_in(scenario, assignments):
            vertical.coordinate_study(CoordinatorFolder(federation), study, **options)
        else:
            _coordinate(CoordinatorFolder(federation), _load(scenario, assignments), **options)


@command.command()
@click.argument("scenario")
@set_option
@out_option
@click.option("--stock", is_flag=True, help="Use Flower's own flower-supernode at each site.")
def rehearse(scenario: str, assignments: tuple[str, ...], out: Path | None, stock: bool) -> None:
    """Run the whole deployment as separate processes on this machine, then clean up.

    Sites drop out and are slow as the scenario's [faults] say.
    """
    from fedsim.workflows.deployment_rehearsal import rehearsal

    if study := vertical.study_in(scenario, assignments):
        vertical.rehearse_study(study, out=out, stock=stock)
        return
    loaded = _load(scenario, assignments)
    click.echo("Starting a SuperLink, and two processes for each site.", err=True)
    with stop_on_termination(), rehearsal(loaded, stock=stock) as stage:
        mishaps = stage.mishaps(loaded.faults)
        _coordinate(
            stage.cast.coordinator, stage.cast.scenario, out=out, patience=120, mishaps=mishaps
        )


def _load(scenario: str, assignments: tuple[str, ...]) -> "Scenario":
    from fedsim.plan.files import load_scenario, parse_overrides

    return load_scenario(scenario, parse_overrides(assignments))


def _coordinate(
    folder: "CoordinatorFolder", scenario: "Scenario", *, dry_run: bool = False, **options: Any
) -> None:
    from fedsim.cli.dry_run import show_dry_run
    from fedsim.federation.result import Result
    from fedsim.plan.plan import Plan
    from fedsim.report.computation import show_release, show_stages
    from fedsim.report.terminal import live_progress, show_result
    from fedsim.workflows.deployment import propose

    with propose(folder, scenario, dry_run=dry_run, **options) as deployment:
        plan = deployment.plan
        if dry_run:
            show_dry_run(plan)
            return
        if not isinstance(plan, Plan):
            show_stages(plan, in_full=False)
        with live_progress(plan) if isinstance(plan, Plan) else nullcontext() as on_round:
            result = deployment.execute(on_round)
    if isinstance(result, Result):
        show_result(result)
    else:
        show_release(result)
