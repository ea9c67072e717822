from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedsim.cli.options import Command, out_option, reading_options
from fedsim.cli.service import stop_on_termination
from fedsim.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.deploy.coordinator.folder import CoordinatorFolder
    from fedsim.vertical.result import VerticalResult
    from fedsim.vertical.study import StudyFile

_PATH = click.Path(path_type=Path)
tables_argument = click.argument("tables", nargs=-1, required=True, metavar="[NAME=]TABLE...")


def _by_party(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        party, _dot, option = name.rpartition(".")
        if not (party and equals):
            raise click.BadParameter(f"write it as cards.encoding=cp1251, not {text!r}.")
        listed = [each.strip() for each in value.split(",")] if option == "names" else value
        options.setdefault(party, {})[option.replace("-", "_")] = listed
    return options


def budget_options(command: Command) -> Command:
    for option in (
        click.option("--analyst", help="Who is asking: your login name by default."),
        click.option("--reservation", help="Draw on this reservation in the budget."),
        click.option(
            "--budget", type=_PATH, help="Charge this budget first (see `fedsim budget`)."
        ),
    ):
        command = option(command)
    return command


def shared_options(command: Command) -> Command:
    for option in (
        click.option(
            "--read",
            "party_reading",
            multiple=True,
            metavar="PARTY.OPTION=VALUE",
            callback=_by_party,
            help="A reading option for one party's table, such as cards.encoding=cp1251.",
        ),
        reading_options,
        budget_options,
        click.option(
            "--engine",
            type=click.Choice(["local", "ray"]),
            default="local",
            help="One process (the default), or Ray workers.",
        ),
        click.option(
            "--join",
            type=click.Choice(["private", "plain"]),
            default="private",
            help="Set intersection (the default), or hashed keys: quicker, but they hide nobody.",
        ),
    ):
        command = option(command)
    return command


def prediction_options(command: Command) -> Command:
    for option in (
        click.option(
            "--skip-spent", is_flag=True, help="Do without a score that would pass the cap."
        ),
        click.option("--afresh", is_flag=True, help="Score known people again, at a new cost."),
        click.option("--out", required=True, type=_PATH, help="CSV or Parquet."),
    ):
        command = option(command)
    return command


@click.group()
def command() -> None:
    """Learn from parties that hold different columns of the same people."""


@command.command()
@tables_argument
@click.option("--key", required=True, metavar="COLUMN", help="Names the person in every table.")
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@click.option("--epsilon", default=3.0, help="A person's cost at all parties: 3, or inf for none.")
@click.option("--delta", type=float, help="1e-5 by default.")
@click.option("--cap", type=float, help="The most with later predictions: epsilon by default.")
@click.option("--label-holder", metavar="NAME", help="Needed if several tables have the target.")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column not to learn from.")
@click.option("--schema", type=_PATH, help="Public bounds and categories.")
@click.option("--positive", multiple=True, metavar="CLASS", help="Set these against the rest.")
@click.option("--classes", nargs=2, metavar="NEGATIVE POSITIVE", help="Else found under noise.")
@click.option("--task", type=click.Choice(["classification", "regression"]))
@click.option("--test-fraction", default=0.2, help="The share of people held out: 0.2 by default.")
@click.option("--seed", default=0, help="With --reproducible, fixes the split and the noise.")
@click.option("--reproducible", is_flag=True, help="Take both from the seed. Not private.")
@shared_options
@out_option
def train(tables: tuple[str, ...], schema: Path | None, **given: Any) -> None:
    """Train on a table for each party. The one that has the target is the label holder."""
    from fedsim.dp.schema import read_schema
    from fedsim.workflows.vertical import train_vertical

    given["positive"] = given["positive"] or None
    columns = read_schema(schema).columns if schema else None
    _show(train_vertical(_named(tables), columns=columns, **_with_budget(given)))


@command.command()
@click.argument("run", type=_PATH)
@tables_argument
@prediction_options
@shared_options
def predict(run: Path, tables: tuple[str, ...], out: Path, **given: Any) -> None:
    """Predict for the people in the label holder's table. Each new score is charged.

    Name the tables as in training, or give them in the same order.
    """
    from fedsim.workflows.synthesis import Outputs
    from fedsim.workflows.vertical import predict_vertical

    Outputs(table=out).check([given["budget"], *(_split(each)[1] for each in tables)])
    _write(predict_vertical(run, _named(tables), **_with_budget(given)), out)


@click.command("predict")
@click.argument("federation", type=_PATH)
@click.argument("run", type=_PATH)
@click.argument("table", type=_PATH)
@prediction_options
@click.option(
    "--patience",
    type=click.FloatRange(min=0, max=1e6),
    default=600,
    help="Seconds to wait for the link or a party: 600 by default.",
)
@budget_options
@reading_options
def predict_at_sites(federation: Path, run: Path, table: Path, out: Path, **given: Any) -> None:
    """Predict with a deployed vertical RUN, for the people in the label holder's TABLE."""
    from fedsim.workflows.synthesis import Outputs
    from fedsim.workflows.vertical import predict_deployed

    Outputs(table=out).check([given["budget"], table])
    with stop_on_termination():
        _write(predict_deployed(federation, run, table, **_with_budget(given)), out)


def study_in(scenario: str, assignments: tuple[str, ...]) -> "StudyFile | None":
    """The vertical study, if a `fedsim deploy` command was given one for its scenario."""
    from fedsim.plan.files import parse_overrides
    from fedsim.vertical.study import is_study, load_study

    return load_study(scenario, parse_overrides(assignments)) if is_study(scenario) else None


def coordinate_study(
    folder: "CoordinatorFolder",
    study: "StudyFile",
    *,
    out: Path | None,
    patience: float,
    resume: bool = False,
    dry_run: bool = False,
) -> None:
    from fedsim.workflows.vertical.deployment import DeployedTraining

    training = DeployedTraining(folder, study, out=out, resume=resume)
    if not dry_run:
        _show(training.run(patience=patience))
        return
    training.propose(patience=patience)
    terms = training.terms
    click.echo(
        f"Every party's policy and budget allow the study. Training costs a person epsilon "
        f"{terms.epsilon:g} at each. A site is charged epsilon {terms.cap:g} at delta "
        f"{terms.delta:g}, predictions included. Nothing was joined or spent."
    )


def rehearse_study(study: "StudyFile", *, out: Path | None, stock: bool) -> None:
    from fedsim.workflows.deployment_rehearsal import staged
    from fedsim.workflows.vertical.rehearsal import vertical_cast

    click.echo("Starting a SuperLink, and two processes for each other party.", err=True)
    with stop_on_termination(), staged(partial(vertical_cast, study), stock=stock) as stage:
        coordinate_study(stage.cast.coordinator, study, out=out, patience=120)
    click.echo("The other parties' parts went with the rehearsal, so this run cannot predict.")


def _show(result: "VerticalResult") -> None:
    from fedsim.report.terminal import printable
    from fedsim.vertical.result import JOIN_NOTICES, SCORE_NAMES

    lines, notice = [f"Note: {note}" for note in result.notes], JOIN_NOTICES[result.join]
    lines += [
        f"{SCORE_NAMES[name]}: {score:.3f}, against {result.alone[name]:.3f} for "
        f"{result.label_holder} alone"
        for name, score in result.metrics.items()
    ]
    lines += [f"{title}: {text}" for title, text in result.guarantee().items()]
    for line in (*lines, f"{notice.title} {notice.text}", f"Report: {result.report}"):
        click.echo(printable(line))


def _write(predictions: "pd.DataFrame", out: Path) -> None:
    from fedsim.data.writing import write_table

    write_table(predictions, out)
    if unmatched := (predictions["scores_used"] == 0).sum():
        click.echo(f"Note: no other party scored {unmatched:,} of these people.", err=True)
    click.echo(f"Wrote {len(predictions):,} predictions to {out}")


def _with_budget(given: dict[str, Any]) -> dict[str, Any]:
    from fedsim.dp.budget.budget import open_spendable

    who = {name: given.pop(name) for name in ("reservation", "analyst")}
    return given | {"budget": open_spendable(given["budget"], **who)}


def _split(argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    return (name, Path(path)) if path and not Path(argument).exists() else ("", Path(argument))


def _named(arguments: tuple[str, ...]) -> dict[str, Path] | list[Path]:
    pairs = list(map(_split, arguments))
    if not any(name for name, _ in pairs):
        return [path for _, path in pairs]
    named = {name or path.stem: path for name, path in pairs}
    if len(named) < len(pairs):
        raise InputError("Two tables have the same name. Give each party its own.")
    return named
