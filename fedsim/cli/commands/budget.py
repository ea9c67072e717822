import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Budget, Rule
    from fedsim.dp.events import Event, Neighbours

_file = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
_analyst = click.option("--analyst", help="Who is acting.  [default: your login name]")
_epsilon = click.option("--epsilon", type=float)
_delta = click.option("--delta", type=float, default=0.0, show_default=True)
_rho = click.option("--rho", type=float, help="A zCDP cost, in place of --epsilon.")
_RELATIONS = click.Choice(["add_remove", "blank", "replace"])
_UNITS = click.Choice(["record", "person", "site"])


@click.group()
def command() -> None:
    """Make, divide and audit a privacy budget."""


@command.command()
@_file
@click.option("--epsilon", type=float, required=True)
@_delta
@click.option(
    "--rule",
    type=click.Choice(["basic", "zcdp"]),
    default="basic",
    show_default=True,
    help="Add epsilons, or add rho, which goes further over many small releases.",
)
@click.option(
    "--neighbours",
    type=_RELATIONS,
    help="add_remove keeps row counts private, so refuses runs.  [default: from its charges]",
)
@click.option("--unit", type=_UNITS, help="[default: that of the first charge]")
def create(
    file: Path,
    epsilon: float,
    delta: float,
    rule: "Rule",
    neighbours: "Neighbours | None",
    unit: str | None,
) -> None:
    """Make a budget. Its terms never change afterwards."""
    from fedsim.dp.budget import Budget

    budget = Budget(epsilon, delta, rule=rule, path=file, neighbours=neighbours, unit=unit)
    click.echo(budget.report())


@command.command()
@_file
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every event.")
def show(file: Path, as_json: bool) -> None:
    """Print the totals, the reservations and the audit trail."""
    statement = _open(file, None).statement()
    click.echo(json.dumps(statement.to_dict(), indent=2) if as_json else statement)


@command.command()
@_file
@_epsilon
@_delta
@_rho
@click.option("--description", required=True, help="What is released.")
@click.option("--reservation", help="Draw on this reservation.")
@click.option("--neighbours", type=_RELATIONS, default="add_remove", show_default=True)
@click.option("--unit", type=_UNITS, default="record", show_default=True)
@_analyst
def spend(
    file: Path,
    epsilon: float | None,
    delta: float,
    rho: float | None,
    description: str,
    reservation: str | None,
    neighbours: "Neighbours",
    unit: str,
    analyst: str | None,
) -> None:
    """Charge a release that is made outside fedsim."""
    budget = _open(file, analyst)
    source = budget if reservation is None else budget.reservation(reservation)
    event = _event(epsilon, delta, rho)
    charge = source.spend(
        event, description=description, delta=delta, neighbours=neighbours, unit=unit
    )
    click.echo(f"Charged {charge.cost}; {source.remaining} left.")


@command.command()
@_file
@click.argument("name")
@_epsilon
@_delta
@_rho
@click.option("--description", help="What it is for.")
@_analyst
def reserve(
    file: Path,
    name: str,
    epsilon: float | None,
    delta: float,
    rho: float | None,
    description: str | None,
    analyst: str | None,
) -> None:
    """Set an amount aside that no other analyst can spend."""
    budget = _open(file, analyst)
    held = budget.reserve(name, epsilon=epsilon, delta=delta, rho=rho, description=description)
    click.echo(f"Reserved {held.remaining} as {name!r}; {budget.remaining} left.")


@command.command()
@_file
@click.argument("shares", nargs=-1, required=True, metavar="NAME=WEIGHT...")
@_analyst
def allocate(file: Path, shares: tuple[str, ...], analyst: str | None) -> None:
    """Split all that remains into reservations, by weight."""
    weights: dict[str, float] = {}
    for share in shares:
        name, _, weight = share.rpartition("=")
        if name in weights:
            raise InputError(f"{name!r} is named twice. Give each stage one weight.")
        try:
            weights[name] = float(weight)
        except ValueError:
            raise InputError(f"Write {share!r} as NAME=WEIGHT, such as training=3.") from None
    for name, held in _open(file, analyst).allocate(weights).items():
        click.echo(f"Reserved {held.remaining} as {name!r}.")


@command.command()
@_file
@click.argument("name")
@_analyst
def release(file: Path, name: str, analyst: str | None) -> None:
    """Return a reservation's unspent part to the budget."""
    budget = _open(file, analyst)
    budget.reservation(name).release()
    click.echo(f"Released {name!r}; {budget.remaining} left.")


def _open(file: Path, analyst: str | None) -> "Budget":
    from fedsim.dp.budget import Budget

    return Budget.open(file, analyst=analyst)


def _event(epsilon: float | None, delta: float, rho: float | None) -> "Event":
    from fedsim.dp.events import ZCDP, ApproximateDP, PureDP

    if epsilon is None and rho is not None:
        return ZCDP(rho=rho)
    if epsilon is None or rho is not None:
        raise InputError("Give either --epsilon or --rho.")
    return ApproximateDP(epsilon=epsilon, delta=delta) if delta else PureDP(epsilon=epsilon)
