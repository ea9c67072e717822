"""A budget's SQLite file: its terms, and a table of entries that can only grow.

Each entry carries the running totals after it, so a spend reads one row however long the trail.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedsim import durable
from fedsim.errors import FedsimError, InputError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"FSdp")
LOCK_WAIT_SECONDS = 60

# Amounts are text, "loss delta", each an exact fraction.
_TABLES = (
    """CREATE TABLE terms (
        epsilon REAL NOT NULL, delta REAL NOT NULL, rule TEXT NOT NULL, neighbours TEXT,
        unit TEXT, total TEXT NOT NULL) STRICT""",
    """CREATE TABLE entries (
        number INTEGER PRIMARY KEY, time TEXT NOT NULL, action TEXT NOT NULL,
        analyst TEXT NOT NULL, description TEXT NOT NULL, amount TEXT NOT NULL,
        events TEXT, neighbours TEXT, unit TEXT, key TEXT, reservation TEXT,
        left_in_reservation TEXT, spent TEXT NOT NULL, reserved TEXT NOT NULL) STRICT""",
    "CREATE INDEX by_key ON entries (key) WHERE key IS NOT NULL",
    "CREATE INDEX by_reservation ON entries (reservation) WHERE reservation IS NOT NULL",
    "CREATE INDEX by_action ON entries (action)",
)
_FORBIDDEN = (
    "UPDATE ON terms",
    "DELETE ON terms",
    "INSERT ON terms WHEN EXISTS (SELECT 1 FROM terms)",
    "UPDATE ON entries",
    "DELETE ON entries",
    "INSERT ON entries WHEN EXISTS (SELECT 1 FROM entries WHERE number = NEW.number)",
)


class Store:
    """Hands out transactions on a file, or on memory when there is no path."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._memory = None if path else _Memory()
        self._tally = durable.Tally(path) if path else None

    @contextmanager
    def transaction(
        self, *, write: bool = False, create: bool = False, keep: bool = True
    ) -> Iterator[sqlite3.Connection]:
        """All or nothing, alone among writers, and on disk before the block is left."""
        tally = self._tally
        counted = tally.read() if tally else None
        try:
            with self._connection(create) as db, db:
                db.row_factory = sqlite3.Row
                db.execute("BEGIN IMMEDIATE" if write or create else "BEGIN")
                if durable.is_blank(db):
                    self._begin(db, create=create)
                self._check_format(db)
                if self.path and tally:
                    durable.check_length(db, self.path)
                    tally.check(held=_entries(db), counted=counted)
                yield db
                if not keep:
                    db.execute("ROLLBACK")
                    return
                held = _entries(db)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise FedsimError(
                    f"Another process has kept the budget {self.path} locked for "
                    f"{LOCK_WAIT_SECONDS} s. Nothing was charged; try again."
                ) from None
            raise InputError(f"Cannot use {self.path} as a budget: {error}.") from None
        if tally:
            tally.raise_to(held)

    @contextmanager
    def _connection(self, create: bool) -> Iterator[sqlite3.Connection]:
        if self._memory:
            with self._memory.lock:
                yield self._memory.connection()
            return
        assert self.path and self._tally
        if not self.path.exists():
            if not create:
                remedy = (
                    "Put it back" if self._tally.read() else "Make one with `fedsim budget create`"
                )
                raise InputError(f"There is no budget at {self.path}. {remedy}.")
            self._tally.begin()
        # A connection for each transaction is safe across threads and forks, and sees a lost file.
        with closing(durable.connect(self.path, create=create, timeout=LOCK_WAIT_SECONDS)) as db:
            yield db

    def _begin(self, db: sqlite3.Connection, *, create: bool) -> None:
        if not create or (self._tally and self._tally.read() != 0):
            raise InputError(f"The budget {self.path} is empty. {durable.LOST}, or name another.")
        _lay_out(db)

    def _check_format(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise InputError(f"{self.path} is not a fedsim budget. Name another file.")
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found != FORMAT:
            raise InputError(
                f"The budget {self.path} has format {found}, and this fedsim reads {FORMAT}. "
                "Use the version of fedsim that made it."
            )


class _Memory:
    """A database that must stay in one process, since each copy could spend it all."""

    _REMEDY = "A budget in memory cannot be copied or sent to another process. Give it a path."

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._owner = os.getpid()
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)

    def connection(self) -> sqlite3.Connection:
        if os.getpid() != self._owner:
            raise InputError(self._REMEDY)
        return self._db

    def __getstate__(self) -> object:
        raise InputError(self._REMEDY)


def _entries(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT ifnull(max(number), 0) FROM entries").fetchone()[0])


def _lay_out(db: sqlite3.Connection) -> None:
    for statement in _TABLES:
        db.execute(statement)
    for number, change in enumerate(_FORBIDDEN):
        db.execute(
            f"CREATE TRIGGER append_only_{number} BEFORE {change} "
            "BEGIN SELECT RAISE(ABORT, 'a budget is append-only'); END"
        )
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
