"""Checks on where a command is to write, made while no privacy has been spent."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedsim.errors import InputError
from fedsim.federation.folder import CHECKPOINT, LEDGER, PREPARATION, SCENARIO

_DATABASE = b"SQLite format 3\0"
_MODEL = ("model.json", "encoder.json", "weights.safetensors", "statement.html")
# The files of each kind of folder that fedsim keeps. The first tells that a folder is of the kind.
_KEPT = (
    _MODEL,
    (
        *(LEDGER, f"{LEDGER}-wal", f"{LEDGER}-shm", f"{LEDGER}-journal", f".{LEDGER}.tally"),
        *(CHECKPOINT, PREPARATION, SCENARIO, "rounds.jsonl", "proposal.json", ".lock"),
        *("result.json", "report.html", "parts", "answers", "release"),
    ),
    ("result.json", "report.html", SCENARIO),  # a run that was copied without its ledger
    (
        *("journal.jsonl", "report.html", "runs.csv", "rounds.csv"),
        *("sites.csv", "groups.csv", "joining.csv", "left_out.csv"),
        *("spending.jsonl", ".spending.jsonl.tally", "split.secret"),
    ),
    ("own-encoder.json", "own-weights.safetensors", "not-private.txt"),
    ("audit.json", "audit.html"),
    ("node.key", "authority.crt", "address"),
    ("signing.key", "federation.json", "card.json", "site.toml"),
    ("link.json", "link.key", "link.crt"),
)


def check_destinations(
    outputs: Iterable[Path | None], inputs: Iterable[Path | None], *, replaced: bool = True
) -> None:
    """Refuses an output that is an input or another output, or that cannot be written.

    Outputs that are `replaced`, and not added to, may not be any budget or ledger either, nor
    part of any run, sweep, audit, model or site.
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
        if replaced and (owner := _owner(path)):
            raise InputError(
                f"{given} is part of the run or model in {owner}. Choose another name."
            )


def _owner(path: Path) -> Path | None:
    """The folder of fedsim's that `path` is part of. Nothing may be added to a shared `model/`."""
    for part in (path, path.parent):
        folder = part.parent
        if part.name == "model" and (part / _MODEL[0]).is_file():
            return part
        if any(part.name.casefold() in names and (folder / names[0]).is_file() for names in _KEPT):
            return folder
    return None
