"""A budget's SQLite file: its terms, and a table of entries that can only grow.

Each entry carries the running totals after it, so a spend reads one row however long the trail.
"""

import sqlite3

from fedsim.dp.ledger_file import LedgerFile
from fedsim.errors import InputError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"FSdp")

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


class Store(LedgerFile):
    noun = "budget"

    def _lay_out(self, db: sqlite3.Connection) -> None:
        for statement in _TABLES:
            db.execute(statement)
        for number, change in enumerate(_FORBIDDEN):
            db.execute(
                f"CREATE TRIGGER append_only_{number} BEFORE {change} "
                "BEGIN SELECT RAISE(ABORT, 'a budget is append-only'); END"
            )
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")

    def _check(self, db: sqlite3.Connection) -> None:
        db.row_factory = sqlite3.Row
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise InputError(f"{self.path} is not a fedsim budget. Name another file.")
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            raise InputError(
                f"The budget {self.path} has format {found}, and this fedsim reads {FORMAT}. "
                "Use the version of fedsim that made it."
            )

    def _entries(self, db: sqlite3.Connection) -> int:
        return int(db.execute("SELECT ifnull(max(number), 0) FROM entries").fetchone()[0])

    def _if_absent(self) -> str:
        return "Make one with `fedsim budget create`"
