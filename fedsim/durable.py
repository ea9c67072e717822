"""Files that survive a crash or a power cut, and that show when they have lost entries."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedsim.errors import InputError

LOST = "What was spent cannot be told from it. Put its latest copy back"


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash at any moment, `path` holds all of the old bytes or all of the new."""
    draft = path.with_name(f".{path.name}.part")
    with writing(path):
        try:
            with draft.open("wb") as file:
                write_through(file, data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(path.parent)


def append(path: Path, data: bytes) -> None:
    """Adds to the end of a file, which is made if need be, and returns once that is on disk."""
    with writing(path):
        with path.open("ab") as file:
            write_through(file, data)
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """A new name in a folder is on disk only once the folder itself has been synced."""
    with suppress(OSError):  # some network file systems cannot, and do so of their own accord
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


class Tally:
    """How many entries the file `of` has held, kept in a hidden file beside it or at `path`.

    It holds no spending, and may lag. But a file with fewer entries than its tally has lost some.
    Read the tally first, since another process may add to both in between.
    """

    def __init__(self, of: Path, path: Path | None = None) -> None:
        self._of, real = of, of.resolve()
        self.path = path or real.with_name(f".{real.name}.tally")

    def read(self) -> int | None:
        """None if there is no tally. An unreadable one proves nothing, and so is 0."""
        try:
            return int(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            return 0

    def check(self, *, held: int, counted: int | None) -> None:
        if counted and held < counted:
            state = f"holds {held:,}" if self._of.exists() else "is missing"
            raise InputError(
                f"{self._of} once held {counted:,} {'entry' if counted == 1 else 'entries'}, and "
                f"now {state}. {LOST}; or, to give that record up, delete {self.path}."
            )

    def begin(self) -> None:
        """Call before making the file. Then an empty one with no tally has been emptied."""
        self.check(held=0, counted=None if self._of.exists() else self.read())
        with suppress(OSError):
            self.path.touch(exist_ok=False)

    def raise_to(self, count: int) -> None:
        """Call once the entries are on disk. They are what matters, so this never fails."""
        if count <= (self.read() or 0):
            return
        # In place, since a new file each time would slow the next sync.
        with (
            suppress(OSError),
            os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file,
        ):
            file.write(b"%020d\n" % count)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or any other failure to write, into one message that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def write_through(file: BinaryIO, data: bytes) -> None:
    """Returns once the data is on the disk itself."""
    file.write(data)
    file.flush()
    _sync(file.fileno())


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
