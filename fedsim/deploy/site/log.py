"""The site's log: all that has left it, and each decision of its operator. It only grows."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

from fedsim.dp.ledger_file import LedgerFile
from fedsim.errors import InputError

FORMAT = 1

Happening = Literal["sent", "sent again", "proposed", "approved", "rejected", "began"]

_ADD = "INSERT INTO entries VALUES (NULL,?,?,?,?,?,?,?)"
_TABLES = (
    """CREATE TABLE entries (
        number INTEGER PRIMARY KEY, time TEXT, happening TEXT, run TEXT, what TEXT,
        size INTEGER, sha256 TEXT, plan TEXT)""",
    "CREATE INDEX plans ON entries (plan) WHERE plan != ''",
    *(
        f"""CREATE TRIGGER no_{change} BEFORE {change} ON entries
            BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END"""
        for change in ("update", "delete")
    ),
    f"PRAGMA user_version = {FORMAT}",
)


class LogEntry(NamedTuple):
    """What was sent has a `size` and a digest. A decision has the digest of its `plan`."""

    time: str
    happening: Happening
    run: str
    what: str
    size: int = 0
    sha256: str = ""
    plan: str = ""

    @classmethod
    def now(
        cls, happening: Happening, what: str, *, run: str = "", data: bytes = b"", plan: str = ""
    ) -> Self:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        digest = hashlib.sha256(data).hexdigest() if data else ""
        return cls(time, happening, run, what, len(data), digest, plan)


class SiteLog(LedgerFile):
    """A new one starts with what `earlier` gives."""

    noun = "log"

    def __init__(self, path: Path, earlier: Callable[[], Iterable[LogEntry]] = list) -> None:
        super().__init__(path)
        self._earlier = earlier
        with self.transaction(write=True, create=True):
            pass

    def add(self, entries: Iterable[LogEntry]) -> None:
        """Returns once they are on disk."""
        with self.transaction(write=True) as db:
            db.executemany(_ADD, entries)

    def entries(self) -> list[LogEntry]:
        return self._select("1")

    def decisions(self) -> list[LogEntry]:
        return self._select("plan != ''")

    def _select(self, condition: str) -> list[LogEntry]:
        with self.transaction() as db:
            rows = db.execute(f"SELECT * FROM entries WHERE {condition} ORDER BY number")
            return [LogEntry(*row[1:]) for row in rows]

    def _lay_out(self, db: sqlite3.Connection) -> None:
        for statement in _TABLES:
            db.execute(statement)
        db.executemany(_ADD, self._earlier())

    def _check(self, db: sqlite3.Connection) -> None:
        if db.execute("PRAGMA user_version").fetchone()[0] != FORMAT:
            raise InputError(f"{self.path} is not a site's log, or is from a newer fedsim.")

    def _entries(self, db: sqlite3.Connection) -> int:
        return int(db.execute("SELECT ifnull(max(number), 0) FROM entries").fetchone()[0])
