"""The Unix socket between a site's process and its node. One connection carries one envelope."""

import socket
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from os import fsencode
from pathlib import Path

LONGEST_PATH = 100  # systems take 104 or 108 bytes

_MOVING = threading.Lock()


@contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name by which to bind or reach the socket, however deep its folder lies."""
    if len(fsencode(path)) <= LONGEST_PATH:
        yield str(path)
        return
    with _MOVING, chdir(path.parent):
        yield path.name


def ask(path: Path, envelope: bytes) -> bytes:
    """Raises OSError if no reply comes."""
    with socket.socket(socket.AF_UNIX) as connection:
        with short_name(path) as name:
            connection.connect(name)
        connection.sendall(envelope)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            reply = stream.read()
    if not reply:
        raise ConnectionResetError("it stopped before it replied")
    return reply


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            with short_name(path) as name:
                connection.connect(name)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # it is busy
    return True
