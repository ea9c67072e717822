"""Checks on where a command is to write, made while no privacy has been spent."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedsim.errors import InputError

_DATABASE = b"SQLite format 3\0"


def check_destinations(
    outputs: Iterable[Path | None], inputs: Iterable[Path | None], *, replaced: bool = True
) -> None:
    """Refuses an output that is an input or another output, or that cannot be written.

    Outputs that are `replaced`, and not added to, may not be any budget or ledger either.
    """
    taken = [path.resolve() for path in inputs if path]
    for given in filter(None, outputs):
        path = given.resolve()
        if path in taken or any(path.exists() and t.exists() and path.samefile(t) for t in taken):
            raise InputError(f"{given} is also an input or another output. Choose another name.")
        taken.append(path)
        folder = next(each for each in path.parents if each.exists())
        if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"Cannot write {given}. Name a file in a folder you may write to.")
        if replaced and path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if file.read(len(_DATABASE)) == _DATABASE:
                    raise InputError(f"{given} is a budget or a ledger. Choose another name.")
