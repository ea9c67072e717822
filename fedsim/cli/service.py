"""For commands that run until they are stopped, and those that look after them."""

import logging
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fedsim.deploy.diagnoses import Diagnosis


@contextmanager
def stop_on_termination() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, as Ctrl-C does, so that everything is cleaned up."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _LogFormat(logging.Formatter):
    """A record may quote a table or another party, which must not steer a terminal or pass for a
    record of its own."""

    def format(self, record: logging.LogRecord) -> str:
        from fedsim.deploy.packing import plain

        return "\n  ".join(map(plain, super().format(record).splitlines()))


def run_as_service(serve: Callable[[], object]) -> None:
    """With fedsim's own log on standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("fedsim")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with stop_on_termination():
        serve()


def starting(units: Sequence[Path]) -> str:
    """The commands that hand these units to systemd."""
    return (
        f"  sudo install -m 644 {shlex.join(map(str, units))} /etc/systemd/system/\n"
        f"  sudo systemctl enable --now {' '.join(unit.stem for unit in units)}"
    )


def report(diagnoses: Iterable["Diagnosis"]) -> None:
    """Prints each as it is found, and exits with 1 if any is a fault."""
    faulty = False
    for diagnosis in diagnoses:
        click.echo(str(diagnosis))
        faulty |= diagnosis.verdict == "FAULT"
    if faulty:
        sys.exit(1)
