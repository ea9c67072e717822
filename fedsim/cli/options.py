"""Options that several commands share."""

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import click

Command = TypeVar("Command", bound=Callable[..., Any])

set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a scenario key, such as training.batch_size=32. KEY= unsets it.",
)
engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "ray", "local"]),
    help="Ray workers, or one process. By default, whichever suits the work.",
)
out_option = click.option(
    "--out", type=click.Path(path_type=Path), help="A new folder; by default one under runs/."
)


def _split_names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


_READING_OPTIONS = (
    click.option(
        "--names",
        metavar="A,B,C",
        callback=_split_names,
        help="Column names, if there is no header.",
    ),
    click.option("--header/--no-header", default=None, help="Whether the table has a header."),
    click.option("--sheet", metavar="NAME", help="A workbook's sheet."),
    click.option("--separator", metavar="CHARACTER", help="What parts the cells of a line."),
    click.option("--encoding", metavar="NAME", help="The text's encoding, such as cp1251."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--day-first/--month-first", default=None, help="How to read 01/02/2024."),
    click.option("--skip-rows", type=int, help="Rows below the header that are not data."),
    click.option("--skip-footer", type=int, help="Rows at the end that are not data."),
)


def reading_options(command: Command) -> Command:
    """The options that say how to read a table, handed over as one `reading: ReadingOptions`."""

    @wraps(command)
    def with_reading(*arguments: Any, **values: Any) -> Any:
        from fedsim.data.options import ReadingOptions
        from fedsim.settings import parse

        given = {key: values.pop(key) for key in ReadingOptions.model_fields}
        reading = parse(ReadingOptions, given, source="The reading options")
        return command(*arguments, reading=reading, **values)

    for option in reversed(_READING_OPTIONS):
        option(with_reading)
    return cast(Command, with_reading)


def _reading_as_keys(command: Command) -> Command:
    """Hands the reading options over as keys of [data]: among `--set`'s, or as `overrides`."""

    @wraps(command)
    def with_keys(*arguments: Any, reading: Any, **values: Any) -> Any:
        keys = {f"data.{key}": value for key, value in reading.given().items()}
        if "assignments" in values:
            texts = (f"{key}={json.dumps(each, ensure_ascii=False)}" for key, each in keys.items())
            values["assignments"] = (*texts, *values["assignments"])
        elif keys:
            values["overrides"] = keys
        return command(*arguments, **values)

    return reading_options(cast(Command, with_keys))


def table_options(command: Command) -> Command:
    """The settings that are enough to train from tables with no scenario."""
    command = _reading_as_keys(command)
    for option in (
        click.option(
            "--epsilon", type=float, help="The privacy target: 3 by default; inf for none."
        ),
        click.option(
            "--ignore", multiple=True, metavar="COLUMN", help="A column not to learn from."
        ),
        click.option(
            "--site-column", metavar="COLUMN", help="The column that names each row's site."
        ),
        click.option(
            "--sites", type=int, help="Deal one table out to this many sites (default 5)."
        ),
        click.option("--target", metavar="COLUMN", help="The column to predict."),
    ):
        command = option(command)
    return command
