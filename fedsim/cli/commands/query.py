import csv
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedsim.cli.options import reading_options
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.computations.questions import Question

_FILE = click.Path(path_type=Path)
_FOR_SITES = (
    "sites", "site_column", "noise", "colluders", "max_sites_per_person", "engine", "ledger",
)  # fmt: skip


@click.command()
@click.argument("statistic")
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True, type=_FILE)
@click.option("--column", "columns", multiple=True, help="What the statistic is of. May repeat.")
@click.option("--epsilon", type=float, required=True, help="The whole cost of this query.")
@click.option("--delta", type=float, help="[default: 0 for one table, 1e-9 across sites]")
@click.option(
    "--bounds", type=float, nargs=2, metavar="LOW HIGH", help="[default: found privately]"
)
@click.option("--categories", metavar="A,B,C", help="A histogram's public categories.")
@click.option("--bins", metavar="N|EDGES", help="A number of equal bins, or edges such as 0,18,65.")
@click.option("--q", metavar="Q,Q", help="Which quantiles.  [default: 0.25,0.5,0.75]")
@click.option("--rows", type=int, help="The number of rows, if public: for mean and fraction.")
@click.option("--time", help="The column of times to the event, or to censoring.")
@click.option("--event", help="The column that says whether the event happened.")
@click.option("--horizon", type=float, help="The end of follow-up, in the time's units.")
@click.option("--times", metavar="N|TIMES", help="A curve's steps, or its times.  [default: 20]")
@click.option("--outcome", help="What a glm explains.")
@click.option("--features", metavar="A,B,C", help="The columns that a regression explains it by.")
@click.option("--family", type=click.Choice(["logistic", "linear", "poisson"]), help="For glm.")
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN[=A,B]",
    help="A result for each group. Unlisted keys are found privately, which takes a --delta.",
)
@click.option(
    "--where", multiple=True, metavar="COLUMN=A,B", help="Use only rows with these values."
)
@click.option("--schema", type=_FILE, help="A TOML file of public bounds and categories.")
@click.option(
    "--neighbours", type=click.Choice(["add_remove", "replace"]), help="[default: add_remove]"
)
@click.option("--person-column", help="Protect all the rows of each person.")
@click.option("--max-rows-per-person", type=click.IntRange(min=1), help="[default: 1]")
@click.option("--budget", type=_FILE, help="Charge this budget first (see `fedsim budget`).")
@click.option("--reservation", help="Draw on this reservation in the budget.")
@click.option("--analyst", help="Who is asking.  [default: your login name]")
@click.option("--site-column", help="Treat each value of this column as a site.")
@click.option("--sites", type=int, help="Deal the rows among this many sites.")
@click.option(
    "--noise",
    type=click.Choice(["local", "shared", "central"]),
    help="Who adds the noise across sites.  [default: local]",
)
@click.option("--colluders", type=click.IntRange(min=0), help="For shared noise.  [default: 1]")
@click.option("--max-sites-per-person", type=click.IntRange(min=1), help="[default: 1]")
@click.option("--engine", type=click.Choice(["local", "ray"]), help="[default: local]")
@click.option("--ledger", type=_FILE, help="Keep the sites' ledgers in this file.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@reading_options
def command(**given: Any) -> None:
    """Release one private statistic of a table, or of several sites' tables.

    STATISTIC is count, fraction, histogram, proportions, sum, mean, variance, standard-deviation,
    median, quantiles or bounds; or, with confidence intervals, describe, compare, kaplan-meier, glm
    or proportional-hazards.

    \b
    fedsim query count adult.csv --where education=Bachelors --epsilon 0.1 --budget study.db
    fedsim query mean adult.csv --column age --bounds 17 90 --by sex=Female,Male --epsilon 0.5
    fedsim query median north.csv south.csv east.csv --column age --noise shared --epsilon 1
    fedsim query compare trial.csv --column died --categories 0,1 --by arm=placebo,drug --epsilon 1
    """
    from fedsim.dp.budget.budget import open_spendable
    from fedsim.dp.schema import read_schema
    from fedsim.workflows.destinations import check_destinations
    from fedsim.workflows.query import query, summary_of

    for option in ("max_rows_per_person", "max_sites_per_person"):
        if given[option] is not None and given["person_column"] is None:
            raise InputError(f"--{option.replace('_', '-')} needs --person-column.")
    question = _question(given)
    inputs = [*given["tables"], given["schema"], given["budget"]]
    check_destinations([given["ledger"]], inputs, replaced=False)
    budget = open_spendable(
        given["budget"], reservation=given["reservation"], analyst=given["analyst"]
    )
    release = query(
        question,
        given["tables"],
        schema=given["schema"] and read_schema(given["schema"]),
        reading=given["reading"],
        person_column=given["person_column"],
        max_rows_per_person=given["max_rows_per_person"] or 1,
        federation={key: given[key] for key in _FOR_SITES if given[key] is not None},
        budget=budget,
    )
    summary = summary_of(release)
    if given["as_json"]:
        click.echo(json.dumps(summary, indent=2))
        return
    if question.covers_sampling:
        lines = [each if each.isprintable() else ascii(each) for each in str(release).splitlines()]
    else:
        lines = [*_table(given["statistic"], summary), f"± is a {summary['error_covers']}."]
        lines += [*release.notes, f"Privacy: {release.guarantee}"]
    lines.append("Not charged to any budget." if budget is None else f"Left: {budget.remaining}")
    click.echo("\n".join(lines))


def _question(given: dict[str, Any]) -> "Question":
    from fedsim.computations.questions import Question

    plain = ["epsilon", "delta", "bounds", "rows", "neighbours"]
    plain += ["time", "event", "horizon", "outcome", "family"]
    arguments = {key: given[key] for key in plain if given[key] is not None}
    for key in ("categories", "features"):
        if given[key] is not None:
            arguments[key] = _values(given[key])
    if given["q"] is not None:
        arguments["q"] = _numbers("q", given["q"])
    for key in ("bins", "times"):
        if (steps := given[key]) is not None:
            arguments[key] = int(steps) if steps.isdecimal() else _numbers(key, steps)
    where = _listings("where", given["where"])
    if not all(where.values()):
        raise InputError("Write --where as COLUMN=VALUE, or COLUMN=A,B for either.")
    return Question(
        statistic=given["statistic"].replace("_", "-"),
        columns=given["columns"],
        by={column: keys or None for column, keys in _listings("by", given["by"]).items()},
        where=where,
        arguments=arguments,
    )


def _values(text: str) -> list[str]:
    """Values between commas. One that holds a comma goes in double quotes."""
    rows = csv.reader(text.splitlines(keepends=True), skipinitialspace=True)
    return [value.strip() for row in rows for value in row]


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [float(value) for value in _values(text)]
    except ValueError:
        raise InputError(f"--{option} takes numbers between commas, not {text!r}.") from None


def _listings(option: str, texts: tuple[str, ...]) -> dict[str, list[str]]:
    listings = {column: _values(values) for column, _, values in (t.partition("=") for t in texts)}
    if len(listings) < len(texts):
        raise InputError(f"--{option} names a column twice. List its values once, as COLUMN=A,B.")
    return listings


def _table(statistic: str, summary: dict[str, Any]) -> list[str]:
    results = summary["results"]
    if not results:
        return ["No group is large enough to show."]
    unit = summary["error_unit"]
    rows = [[*map(_shown, results[0]["key"]), statistic, f"± {unit} (95%)" if unit else "± (95%)"]]
    rows += [
        [*map(_shown, each["key"].values()), _shown(each["value"]), _shown(each["error"], 3)]
        for each in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * (len(widths) - 2) + ">>"
    return ["  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows]


def _shown(value: Any, digits: int = 6) -> str:
    if isinstance(value, list):
        return f"[{_shown(value[0])}, {_shown(value[1])})"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"
    text = "-" if value is None else str(value)
    return text if text.isprintable() else ascii(text)
