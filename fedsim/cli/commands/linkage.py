import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsim.cli.options import reading_options
from fedsim.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from fedsim.data.options import ReadingOptions
    from fedsim.dp.attacks import Anonymity, Linkage

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.argument("table", type=_FILE)
@click.option(
    "--quasi",
    multiple=True,
    required=True,
    metavar="COLUMN",
    help="A column that an outsider knows, such as a birth date. Repeat it for each.",
)
@click.option("--sensitive", metavar="COLUMN", help="The column to measure l-diversity in.")
@click.option("--outside", type=_FILE, help="A table that names people, to join to.")
@click.option(
    "--identifier",
    "identifiers",
    multiple=True,
    metavar="COLUMN",
    help="A column to drop before the join. If both tables have it, it checks the matches.",
)
@click.option("--k", type=click.IntRange(1), default=5, help="The class size wanted (default 5).")
@click.option("--found", "found_file", type=_FILE, help="A new file for the people found.")
@click.option("--page", type=_FILE, help="A new HTML file for the figures and charts.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@reading_options
def command(
    table: Path,
    quasi: tuple[str, ...],
    sensitive: str | None,
    outside: Path | None,
    identifiers: tuple[str, ...],
    k: int,
    found_file: Path | None,
    page: Path | None,
    as_json: bool,
    reading: "ReadingOptions",
) -> None:
    """Measure how easily a table's rows can be tied to people.

    Gives k-anonymity, class sizes and l-diversity and, with --outside, who is uniquely found. The
    reading options apply to both tables.
    """
    from fedsim.data.reading import find_column, read_table
    from fedsim.data.writing import write_table
    from fedsim.dp.attacks import k_anonymity, link, unique_without_each
    from fedsim.report.linkage import linkage_blocks, linkage_facts
    from fedsim.report.page import write_page
    from fedsim.report.terminal import printable
    from fedsim.workflows.destinations import check_destinations

    if outside is None and (found_file or identifiers):
        raise InputError("--found and --identifier are for a join. Give its table with --outside.")
    for path in filter(None, (found_file, page)):
        if path.exists() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: name a new file in a folder that exists.")
    check_destinations([found_file, page], [table, outside])
    rows = read_table(table, expected=quasi, verbatim=identifiers, **reading.given())

    def column(name: str) -> str:
        return find_column(name, list(rows.columns), context=str(table))

    names, dropped = list(map(column, quasi)), list(map(column, identifiers))
    found = k_anonymity(rows, names, sensitive=column(sensitive) if sensitive else None)
    without = unique_without_each(rows, names) if len(found.quasi_identifiers) > 1 else {}
    linked = None
    if outside:
        linked = link(
            rows, _outside(outside, names, dropped, reading), on=names, identifiers=dropped
        )
        if found_file:
            write_table(linked.people.reset_index(drop=True), found_file)
    if page:
        blocks = linkage_blocks(found, linked, without, k=k)
        write_page(page, kind="Linkage risk", title=table.name, blocks=blocks)
    if as_json:
        click.echo(json.dumps(_figures(found, linked) | {"unique_without": without}, indent=1))
        return
    facts = linkage_facts(found, linked, k=k)
    facts |= {f"Unique without {name}": f"{count:,}" for name, count in without.items()}
    for name, fact in facts.items():
        click.echo(printable(f"{name:27} {fact}"))


def _outside(
    path: Path, names: list[str], identifiers: list[str], reading: "ReadingOptions"
) -> "pd.DataFrame":
    """With the shared columns spelt as in the first table."""
    from fedsim.data.reading import find_column, read_table
    from fedsim.data.reading.names import match_column

    rows = read_table(path, expected=names, verbatim=identifiers, **reading.given())
    header = list(rows.columns)
    spelt = {find_column(name, header, context=str(path)): name for name in names}
    spelt |= {match_column(name, header) or name: name for name in identifiers}
    return rows.rename(columns=spelt)


def _figures(found: "Anonymity", linked: "Linkage | None") -> dict[str, object]:
    own = ("quasi_identifiers", "k", "rows", "classes", "unique_rows", "class_sizes")
    joined = ("matched", "found", "correct")
    return {
        "format": 1,
        **{name: getattr(found, name) for name in own},
        "diversity": asdict(found.diversity) if found.diversity else None,
        "linkage": {name: getattr(linked, name) for name in joined} if linked else None,
    }
