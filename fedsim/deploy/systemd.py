"""systemd units for the processes that must keep running."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedsim.deploy.files import create_file
from fedsim.errors import InputError

_EVERY_SERVICE = {
    "Restart": "always",
    "RestartSec": "3",
    "SuccessExitStatus": "143",
    "UMask": "0077",
    "NoNewPrivileges": "yes",
    "ProtectSystem": "full",
}


def write_unit(
    folder: Path, role: str, arguments: Sequence[object], settings: Mapping[str, str]
) -> Path:
    """A unit in `folder`, and named after it, that keeps `fedsim ARGUMENTS` running."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.resolve().name)
    # -P, or any file in the working folder could stand in for a module.
    words = (quoted(each).replace("$", "$$") for each in ("-P", "-m", "fedsim", *arguments))
    command = (quoted(sys.executable), *words)  # systemd finds no variable in a program's path
    service = {"ExecStart": " ".join(command), **_EVERY_SERVICE, **settings}
    lines = [
        *("[Unit]", f"Description=fedsim {role} of {name}"),
        *("Wants=network-online.target", "After=network-online.target time-sync.target"),
        *("StartLimitIntervalSec=0", "", "[Service]"),
        *(f"{key}={value}" for key, value in service.items()),
        *("", "[Install]", "WantedBy=multi-user.target", ""),
    ]
    path = folder / f"fedsim-{name}-{role}.service"
    create_file(path, "\n".join(lines).encode(), mode=0o644)
    return path


def literal(value: object) -> str:
    """For a setting that takes the rest of its line."""
    text = str(value)
    if not text.isprintable() or text.endswith((" ", "\\")):
        raise InputError(f"A systemd unit cannot name {text!r}. Give it a plainer name.")
    return text.replace("%", "%%")


def quoted(value: object) -> str:
    """For one word of a setting that takes several."""
    return '"{}"'.format(literal(value).replace("\\", "\\\\").replace('"', '\\"'))
