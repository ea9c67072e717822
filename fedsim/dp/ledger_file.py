"""The store of spending, under a budget and a run's ledger alike: a SQLite file that only grows.

A commit is on disk when it returns. A file that was emptied, cut short or rolled back is refused.
"""

import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from fedsim.durable import LOST, Tally
from fedsim.errors import FedsimError, InputError

LOCK_WAIT_SECONDS = 60


class LedgerFile(ABC):
    """Hands out transactions on a file, or on memory when there is no `path`.

    Each has a connection of its own, which is safe across threads and forks and sees a lost file.
    One writer that commits often may `hold` a connection instead.
    """

    noun: ClassVar[str]

    def __init__(self, path: Path | None) -> None:
        self.path, self.tally = path, Tally(path) if path else None
        self._memory = None if path else _Memory(self.noun)
        self._held: sqlite3.Connection | None = None

    @abstractmethod
    def _lay_out(self, db: sqlite3.Connection) -> None:
        """Makes the tables of a new file."""

    @abstractmethod
    def _check(self, db: sqlite3.Connection) -> None:
        """Refuses a file of another kind or a later format, and migrates an earlier one."""

    @abstractmethod
    def _entries(self, db: sqlite3.Connection) -> int: ...

    @contextmanager
    def transaction(
        self, *, write: bool = False, create: bool = False, keep: bool = True
    ) -> Iterator[sqlite3.Connection]:
        """All or nothing, alone among writers, and on disk before the block is left."""
        checks = self._held is None
        counted = self.tally.read() if self.tally and checks else None
        with self._plain_errors(), self._connection(create) as db, db:
            db.execute("BEGIN IMMEDIATE" if write or create else "BEGIN")
            if checks:
                self._open(db, create=create, counted=counted)
            yield db
            if not keep:
                db.execute("ROLLBACK")
                return
            held = self._entries(db)
        if self.tally:
            self.tally.raise_to(held)

    def hold(self) -> None:
        """Keeps a connection until `close`, to a file that a transaction has just checked."""
        with self._plain_errors():
            self._held = self._memory.connection() if self._memory else self._connect(create=False)
            # This also ends the write-ahead log of a file from 0.1.0, which network file systems
            # cannot keep. The rollback journal holds no commit, and keeping it spares syncs.
            self._held.execute("PRAGMA journal_mode = PERSIST")

    def close(self) -> None:
        if self._held:
            with suppress(sqlite3.Error):
                self._held.execute("PRAGMA journal_mode = DELETE")
            self._held.close()

    def _open(self, db: sqlite3.Connection, *, create: bool, counted: int | None) -> None:
        if db.execute("SELECT 1 FROM sqlite_schema").fetchone() is None:
            if not create or (self.tally and self.tally.read() != 0):
                raise InputError(f"The {self.noun} {self.path} is empty. {LOST}.")
            self._lay_out(db)
        # SQLite notices missing pages, but reads the missing end of a last page as zeros.
        if self.path and self.path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
            raise InputError(f"{self.path} has been cut short. {LOST}.")
        self._check(db)
        if self.tally:
            self.tally.check(held=self._entries(db), counted=counted)

    @contextmanager
    def _connection(self, create: bool) -> Iterator[sqlite3.Connection]:
        with ExitStack() as stack:
            if self._memory:
                stack.enter_context(self._memory.lock)
                yield self._memory.connection()
            else:
                yield self._held or stack.enter_context(closing(self._connect(create=create)))

    def _connect(self, *, create: bool) -> sqlite3.Connection:
        assert self.path and self.tally
        if not self.path.exists():
            if not create:
                remedy = "Put it back" if self.tally.read() else self._if_absent()
                raise InputError(f"There is no {self.noun} at {self.path}. {remedy}.")
            self.tally.begin()
        uri = f"{self.path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
        db = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None)
        try:
            db.execute("PRAGMA synchronous = EXTRA")  # FULL could undo a commit on power loss
            db.execute("PRAGMA fullfsync = ON")
        except sqlite3.Error:
            db.close()
            raise
        return db

    def _if_absent(self) -> str:
        return LOST

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind == "SQLITE_BUSY":
                raise FedsimError(
                    f"Another process has kept the {self.noun} {self.path} locked for "
                    f"{LOCK_WAIT_SECONDS} s. Nothing was charged; try again."
                ) from None
            is_damaged = kind in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            remedy = LOST if is_damaged else "Check that its disk has room and can be written"
            raise InputError(
                f"Cannot use the {self.noun} {self.path}: {error}. {remedy}."
            ) from None


class _Memory:
    """A database that must stay in one process, since each copy could spend it all."""

    def __init__(self, noun: str) -> None:
        self.lock, self._owner = threading.RLock(), os.getpid()
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._remedy = (
            f"A {noun} in memory cannot be copied or sent to another process. Give it a path."
        )

    def connection(self) -> sqlite3.Connection:
        if os.getpid() != self._owner:
            raise InputError(self._remedy)
        return self._db

    def __getstate__(self) -> object:
        raise InputError(self._remedy)
