"""Sites' ledgers on disk, for one run. Releases are only ever added, so spending never rewinds."""

import json
import os
import sqlite3
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim import durable
from fedsim.clients.ledger import EVERY_SITE, Booking, Entries, State
from fedsim.dp.events import Event, Neighbours, event_from_dict, merge, sized_for
from fedsim.dp.ledger_file import LedgerFile
from fedsim.errors import InputError, ProtocolError

if TYPE_CHECKING:
    from fedsim.dp.budget import Budget

FORMAT = 2

_FORMAT_1 = (
    "CREATE TABLE run (id TEXT NOT NULL, plan TEXT NOT NULL)",
    """CREATE TABLE releases (
        purpose TEXT, number INTEGER, site INTEGER, events TEXT NOT NULL,
        PRIMARY KEY (purpose, number, site)) WITHOUT ROWID""",
    """CREATE TABLE states (
        site INTEGER, number INTEGER, data BLOB NOT NULL, PRIMARY KEY (site, number))""",
    """CREATE TRIGGER no_edits BEFORE UPDATE ON releases
        BEGIN SELECT RAISE(ABORT, 'releases are append-only'); END""",
    """CREATE TRIGGER no_removals BEFORE DELETE ON releases
        BEGIN SELECT RAISE(ABORT, 'releases are append-only'); END""",
)
# The budgets that the run was charged to, each by its path from the ledger's folder; and what a
# site must remember of a stage's last sum.
_FORMAT_2 = (
    "CREATE TABLE IF NOT EXISTS budgets (path TEXT PRIMARY KEY)",
    "ALTER TABLE releases ADD COLUMN spent REAL NOT NULL DEFAULT 1",
    "ALTER TABLE releases ADD COLUMN receipt TEXT NOT NULL DEFAULT ''",
    "PRAGMA user_version = 2",
)
# In a deployment: the answers in the sums under way, and a site's secrets for masking them.
_SEALS = """CREATE TABLE IF NOT EXISTS seals (
    id INTEGER PRIMARY KEY AUTOINCREMENT, sum TEXT, part TEXT, data BLOB, UNIQUE (sum, part))"""
_MOST_FREE_PAGES = 256


class Journal(LedgerFile):
    """Each site's releases and states, in a file, or in memory if `path` is None.

    The file is bound to the plan with the digest `plan`; None opens it whatever its plan. With
    `replays`, a release that is already there is not charged again. Otherwise it is refused.
    Releases are booked for `neighbours`, unless their events name their own. A folder of `tallies`
    keeps count of them by `run_id`, so that a missing file may begin anew as another run.
    """

    noun = "ledger"

    def __init__(
        self,
        path: Path | None = None,
        *,
        plan: str | None = "",
        replays: bool = False,
        neighbours: Neighbours = "add_remove",
        tallies: Path | None = None,
    ) -> None:
        super().__init__(path)
        self._plan, self._replays, self._neighbours = plan, replays, neighbours
        self._tallies = tallies
        self._counts: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
        self.size = 0  # how many releases it holds
        self._sealings = 0
        with self.transaction(write=True, create=plan is not None):
            pass
        self.hold()

    def _lay_out(self, db: sqlite3.Connection) -> None:
        for statement in _FORMAT_1:
            db.execute(statement)
        db.execute("INSERT INTO run VALUES (?, ?)", (uuid.uuid4().hex, self._plan))

    def _check(self, db: sqlite3.Connection) -> None:
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise InputError(f"{self.path} was written by a newer fedsim. Upgrade to open it.")
        run = db.execute("SELECT id, plan FROM run").fetchone()
        if not run or db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise InputError(f"The ledger {self.path} is damaged. {durable.LOST}.")
        if self._plan not in (None, run[1]):
            raise InputError(
                f"{self.path} belongs to a run with other settings or rows. Resume it with the "
                "same ones (its scenario.toml has them), or start a new run in another folder."
            )
        for statement in _FORMAT_2 if found < 2 else ():
            db.execute(statement)
        self.run_id = str(run[0])
        self._sealings = _sealings_in(db)
        query = "SELECT site, purpose, events, count(*) FROM releases GROUP BY 1, 2, 3"
        for site, purpose, events, count in db.execute(query):
            self._counts[site][purpose, events] = count
            self.size += count
        if self.path and self._tallies:
            self.tally = durable.Tally(self.path, self._tallies / self.run_id)
            self.tally.check(held=self._entries(db), counted=self.tally.read())

    def _entries(self, db: sqlite3.Connection) -> int:
        """Sealings count too: from an older copy, a site would unmask a sum in a second way."""
        return self.size + self._sealings

    def append(self, entries: Entries) -> None:
        """Returns once the entries are durable. Nothing is written if one is refused."""
        if entries.releases or entries.states:
            with self._appending(entries):
                pass

    def seal(
        self, entries: Entries, name: str, parts: Mapping[str, bytes], *, forget: Collection[str]
    ) -> None:
        """As `append`, and in the same commit it forgets some sums and keeps parts of one."""
        with self._appending(entries) as db:
            # So that forgotten secrets stay neither in free pages nor in the rollback journal.
            db.execute("PRAGMA secure_delete = ON")
            db.execute("PRAGMA journal_size_limit = 0")
            db.execute(_SEALS)
            db.executemany("DELETE FROM seals WHERE sum = ?", [(each,) for each in forget])
            for part in parts.items():
                db.execute("REPLACE INTO seals VALUES (NULL,?,?,?)", (name, *part))
        self._sealings = _sealings_in(self._db)
        self._raise_tally()

    def sealed(self, name: str, part: str) -> bytes | None:
        query = "SELECT data FROM seals WHERE sum = ? AND part = ?"
        found = self._db.execute(query, (name, part)).fetchall() if self._sealings else []
        return found[0][0] if found else None

    def sealed_sums(self) -> list[str]:
        """In the order in which they were begun."""
        query = "SELECT sum FROM seals GROUP BY sum ORDER BY min(id)"
        return [name for (name,) in self._db.execute(query)] if self._sealings else []

    def shrink(self) -> None:
        """Gives back the room that forgotten answers took, if that can be done now."""
        with suppress(sqlite3.Error):
            if self._db.execute("PRAGMA freelist_count").fetchone()[0] > _MOST_FREE_PAGES:
                self._db.execute("VACUUM")

    @contextmanager
    def _appending(self, entries: Entries) -> Iterator[sqlite3.Connection]:
        added = []
        with self.transaction(write=True) as db:
            for site, purpose, number, events, *progress in entries.releases:
                row = (purpose, number, site, _to_text(events, self._neighbours))
                if db.execute(
                    "INSERT OR IGNORE INTO releases VALUES (?,?,?,?,?,?)", (*row, *progress)
                ).rowcount:
                    added.append(row)
                elif not self._replays:
                    raise ProtocolError(f"The ledger already holds {purpose} request {number}.")
            for site, number, data, builds_on in entries.states:
                db.execute("DELETE FROM states WHERE site=? AND number!=?", (site, builds_on))
                db.execute("REPLACE INTO states VALUES (?,?,?)", (site, number, data))
            yield db
        for purpose, _, site, text in added:
            self._counts[site][purpose, text] += 1
        self.size += len(added)
        self._raise_tally()

    def _raise_tally(self) -> None:
        if self.tally:
            self.tally.raise_to(self._entries(self._db))

    def note_charge(self, budget: "Budget") -> None:
        """Records that the budget has been charged for this run, under the key `run_id`."""
        with self.transaction(write=True) as db:
            db.execute("INSERT OR IGNORE INTO budgets VALUES (?)", (self._way_to(budget),))

    def check_charge(self, budget: "Budget", *, usual: bool = False) -> None:
        """Raises InputError if the budget was charged for this run, and has forgotten it.

        Format 1 noted no charges. Its releases are taken as charged to the `usual` budget.
        """
        noted = {path for (path,) in self._db.execute("SELECT path FROM budgets")}
        charged = self._way_to(budget) in noted if noted else usual and self.size
        if charged and not budget.paid(self.run_id):
            raise InputError(
                f"{budget.path} lacks the charge that {self.path} records, so it is an older copy "
                f"or was made anew. {durable.LOST}, or give a new budget another name."
            )

    def _way_to(self, budget: "Budget") -> str:
        ledger, target = (Path(each or "").resolve() for each in (self.path, budget.path))
        return ascii(os.path.relpath(target, ledger.parent))  # a file's name may not be Unicode

    def by_purpose(self) -> dict[str, int]:
        """How many releases it holds for each purpose, over all sites."""
        return dict(self._db.execute("SELECT purpose, count(*) FROM releases GROUP BY 1"))

    def last(self, purpose: str) -> int:
        """The highest number that any site has answered for this purpose, or -1."""
        query = "SELECT ifnull(max(number), -1) FROM releases WHERE purpose = ?"
        return int(self._db.execute(query, (purpose,)).fetchone()[0])

    def history(self, sites: Collection[int]) -> Entries:
        """Each of these sites' last release for each purpose, and its states."""
        wanted = set(sites)
        last = self._db.execute(
            "SELECT site, purpose, max(number), spent, receipt FROM releases GROUP BY 1, 2"
        )
        releases = [
            Booking(site, purpose, number, (), spent, receipt)
            for site, purpose, number, spent, receipt in last
            if site in wanted
        ]
        states = self._db.execute("SELECT site, number, data FROM states ORDER BY number")
        return Entries(releases, [State(*row) for row in states if row[0] in wanted])

    def count(self, site: int, purpose: str) -> int:
        return sum(count for _, count in self._booked(site, purpose))

    def events(self, site: int, *purposes: str) -> tuple[Event, ...]:
        """All that the site has spent for these purposes."""
        return _merged(tuple(each for purpose in purposes for each in self._booked(site, purpose)))

    def _booked(self, site: int, purpose: str) -> list[tuple[str, int]]:
        return [
            (events, count)
            for holder in (site, EVERY_SITE)
            for (booked_for, events), count in self._counts.get(holder, {}).items()
            if booked_for == purpose
        ]

    @property
    def _db(self) -> sqlite3.Connection:
        assert self._held is not None
        return self._held


def _sealings_in(db: sqlite3.Connection) -> int:
    """How many parts have ever been sealed."""
    if not db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'seals'").fetchall():
        return 0
    return int(db.execute("SELECT ifnull(max(seq), 0) FROM sqlite_sequence").fetchall()[0][0])


@lru_cache(maxsize=4096)
def _to_text(events: tuple[Event, ...], neighbours: Neighbours) -> str:
    return json.dumps([event.to_dict() for event in sized_for(neighbours, events)])


@lru_cache(maxsize=4096)
def _merged(booked: tuple[tuple[str, int], ...]) -> tuple[Event, ...]:
    return merge(
        replace(event, count=event.count * count)
        for text, count in booked
        for event in map(event_from_dict, json.loads(text))
    )
