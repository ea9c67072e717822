from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from fedsim.cli.options import reading_options
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.synthetic.settings import Method
    from fedsim.workflows.synthesis import SynthesisResult

_FILE = click.Path(path_type=Path)
_SAMPLING_OPTIONS = {"generator", "out", "rows", "seed"}


@click.command()
@click.argument("tables", metavar="TABLE...", nargs=-1, type=_FILE)
@click.option("--out", type=_FILE, required=True, help="The synthetic table: CSV or Parquet.")
@click.option("--epsilon", type=float, help="The whole cost. inf turns privacy off.")
@click.option("--delta", type=float, default=1e-9, show_default=True)
@click.option("--schema", type=_FILE, help="A TOML file of public bounds and categories.")
@click.option(
    "--method", default="aim", help="aim (default), mst, copula, independent, tvae or ctgan."
)
@click.option("--set", "changes", metavar="KEY=VALUE", multiple=True, help="A method's setting.")
@click.option("--rows", type=int, help="How many rows to write.  [default: a noisy count]")
@click.option("--public-rows", type=int, help="Declare the real number of rows to be public.")
@click.option("--target", help="A column that users will predict: favoured by AIM, and scored.")
@click.option("--ignore", metavar="COLUMN", multiple=True, help="Leave this column out.")
@click.option("--budget", type=_FILE, help="Charge this budget first (see `fedsim budget`).")
@click.option("--reservation", help="Draw on this reservation in the budget.")
@click.option("--analyst", help="Who is asking.  [default: your login name]")
@click.option("--save", type=_FILE, help="Also save the generator.")
@click.option("--from", "generator", type=_FILE, help="Draw from a saved generator, at no cost.")
@click.option(
    "--report",
    type=_FILE,
    help="Write a page, and JSON, that compare the result with the real rows. "
    "Keeps a fifth of them out of the fit unless --holdout is given.",
)
@click.option("--holdout", type=_FILE, help="Other real rows, for the report.")
@click.option("--site-column", help="Treat each value of this column as a site.")
@click.option("--sites", type=int, help="Deal the rows among this many sites.")
@click.option(
    "--noise",
    type=click.Choice(["local", "shared", "central"]),
    help="Who adds the noise across sites.  [default: local]",
)
@click.option("--engine", type=click.Choice(["local", "ray"]), help="[default: local]")
@click.option("--seed", type=click.IntRange(min=0), help="Fixes public choices, never the noise.")
@click.option("--reproducible", is_flag=True, help="Seed the noise too. The result is not private.")
@reading_options
def command(**given: Any) -> None:
    """Make a private synthetic copy of a table, or of several sites' tables without pooling them.

    \b
    fedsim synth patients.csv --epsilon 1 --out synthetic.csv
    fedsim synth north.csv south.csv east.csv --epsilon 1 --noise shared --out synthetic.csv
    """
    if given["generator"]:
        context, defaults = click.get_current_context(), ParameterSource.DEFAULT
        chosen = {
            name for name in context.params if context.get_parameter_source(name) is not defaults
        }
        if chosen - _SAMPLING_OPTIONS:
            raise InputError(
                "--from reads no real rows, so it takes only --out, --rows and --seed."
            )
        _resample(given["generator"], given["out"], rows=given["rows"], seed=given["seed"])
    elif not given["tables"] or given["epsilon"] is None:
        raise InputError("Give a TABLE and --epsilon, or --from and a saved generator.")
    elif given["holdout"] and not given["report"]:
        raise InputError("--holdout is used only by --report. Give both.")
    else:
        _describe(_synthesise(given), given)


def _resample(saved: Path, out: Path, *, rows: int | None, seed: int | None) -> None:
    from fedsim.data.writing import write_table
    from fedsim.dp.synthetic.generator import load
    from fedsim.workflows.synthesis import Outputs

    Outputs(table=out).check([saved])
    generator = load(saved)
    write_table(table := generator.sample(rows, seed=seed), out)
    click.echo(f"Wrote {len(table):,} rows to {out}\nPrivacy: {generator.privacy}")


def _synthesise(given: dict[str, Any]) -> "SynthesisResult":
    from fedsim.dp.budget.budget import open_spendable
    from fedsim.workflows.synthesis import Outputs, RealTables, synthesise

    source = RealTables(
        files=given["tables"],
        reading=given["reading"],
        **{key: given[key] for key in ("schema", "ignore", "site_column", "sites", "holdout")},
    )
    outputs = Outputs(table=given["out"], generator=given["save"], report=given["report"])
    outputs.check([given["budget"]])
    budget = open_spendable(
        given["budget"], reservation=given["reservation"], analyst=given["analyst"]
    )
    passed = ("epsilon", "delta", "rows", "target", "public_rows", "seed", "reproducible")
    with _progress() as progress:
        return synthesise(
            source,
            outputs,
            method=_method(given["method"], given["changes"]),
            budget=budget,
            federation={key: given[key] for key in ("noise", "engine") if given[key]},
            progress=progress,
            **{key: given[key] for key in passed},
        )


def _method(name: str, changes: tuple[str, ...]) -> "Method":
    import tomllib

    from fedsim.dp.synthetic.settings import method_of
    from fedsim.settings import parse

    values: dict[str, Any] = {}
    for change in changes:
        try:
            values |= tomllib.loads(change)
        except tomllib.TOMLDecodeError:
            raise InputError(
                f"--set takes KEY=VALUE as in TOML, such as steps=500, not {change!r}."
            ) from None
    return parse(type(method_of(name.lower())), values, source=f"--set for {name}")


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, and a line for each stage anywhere else."""
    from rich.console import Console
    from rich.progress import Progress

    console, stages = Console(stderr=True), set()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=1.0)

        def show(stage: str, done: float) -> None:
            bar.update(task, description=stage, completed=done)
            if not console.is_terminal and stage not in stages:
                click.echo(f"{stage}...", err=True)
            stages.add(stage)

        yield show


def _describe(result: "SynthesisResult", given: dict[str, Any]) -> None:
    from fedsim.report.terminal import printable

    for note in result.notes:
        click.echo(f"Note: {printable(note)}", err=True)
    card, lines = result.generator.card, []
    lines.append(f"Wrote {len(result.table):,} rows by {card.method.name} to {given['out']}")
    lines.append(f"Privacy: {card.privacy}")
    if given["save"]:
        lines.append(f"Generator: {given['save']}")
    if evaluation := result.evaluation:
        lines.append(
            f"Report: {given['report']} (not private; {evaluation.holdout_rows:,} rows held out)"
        )
        if evaluation.two_way_tvd is not None:
            lines.append(f"Two-way TVD: {evaluation.two_way_tvd:.3f}")
    click.echo("\n".join(lines))
