from pathlib import Path
from typing import Any

import click

from fedsim.cli.options import out_option
from fedsim.errors import InputError

tables_argument = click.argument("tables", nargs=-1, required=True, metavar="[NAME=]TABLE...")
engine_option = click.option(
    "--engine",
    type=click.Choice(["local", "ray"]),
    default="local",
    help="One process (the default), or Ray workers.",
)


@click.group()
def command() -> None:
    """Learn from parties that hold different columns of the same people."""


@command.command()
@tables_argument
@click.option("--key", required=True, metavar="COLUMN", help="Names the person in every table.")
@click.option("--target", required=True, metavar="COLUMN", help="The column to predict.")
@click.option("--epsilon", default=3.0, help="A person's cost at all parties: 3, or inf for none.")
@click.option("--delta", type=float, help="By default 1e-5, or less for over 10,000 people.")
@click.option("--cap", type=float, help="The most with later predictions: epsilon by default.")
@click.option("--label-holder", metavar="NAME", help="Needed if several tables have the target.")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column not to learn from.")
@click.option("--schema", type=click.Path(path_type=Path), help="Public bounds and categories.")
@click.option("--positive", multiple=True, metavar="CLASS", help="Set these against the rest.")
@click.option("--task", type=click.Choice(["classification", "regression"]))
@click.option("--test-fraction", default=0.2, help="The share of people held out: 0.2 by default.")
@click.option("--seed", default=0, help="Fixes who is held out, and who is in which group.")
@click.option("--reproducible", is_flag=True, help="Take noise from the seed too. Not private.")
@engine_option
@out_option
def train(tables: tuple[str, ...], schema: Path | None, **given: Any) -> None:
    """Train on a table for each party. The one that has the target is the label holder."""
    from fedsim.dp.schema import read_schema
    from fedsim.report.terminal import printable
    from fedsim.vertical.result import JOIN_NOTICE, SCORE_NAMES
    from fedsim.workflows.vertical import train_vertical

    given["positive"] = given["positive"] or None
    columns = read_schema(schema).columns if schema else None
    result = train_vertical(_named(tables), columns=columns, **given)
    lines = [f"Note: {note}" for note in result.notes]
    lines += [
        f"{SCORE_NAMES[name]}: {score:.3f}, against {result.alone[name]:.3f} for "
        f"{result.label_holder} alone"
        for name, score in result.metrics.items()
    ]
    lines += [f"{title}: {text}" for title, text in result.guarantee().items()]
    for line in (*lines, f"{JOIN_NOTICE.title} {JOIN_NOTICE.text}", f"Report: {result.report}"):
        click.echo(printable(line))


@command.command()
@click.argument("run", type=click.Path(path_type=Path))
@tables_argument
@click.option("--out", required=True, type=click.Path(path_type=Path), help="CSV or Parquet.")
@click.option("--afresh", is_flag=True, help="Score known people again, at a new cost.")
@click.option("--skip-spent", is_flag=True, help="Do without a score that would pass the cap.")
@engine_option
def predict(run: Path, tables: tuple[str, ...], out: Path, **given: Any) -> None:
    """Predict for the people in the label holder's table. Each new score is charged.

    Name the tables as in training, or give them in the same order.
    """
    from fedsim.data.writing import write_table
    from fedsim.workflows.vertical import predict_vertical

    if out.resolve() in [_split(each)[1].resolve() for each in tables]:
        raise InputError(f"--out would replace {out}. Choose another file.")
    predictions = predict_vertical(run, _named(tables), **given)
    write_table(predictions, out)
    if unmatched := (predictions["scores_used"] == 0).sum():
        click.echo(f"Note: no other party scored {unmatched:,} of these people.", err=True)
    click.echo(f"Wrote {len(predictions):,} predictions to {out}")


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
