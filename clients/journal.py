"""Sites' ledgers on disk, for one run. Releases are only ever added, so spending never rewinds."""

import json
import sqlite3
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from fedsim.clients.ledger import EVERY_SITE, Entries, Release, State
from fedsim.dp.events import Event, Neighbours, event_from_dict, merge, sized_for
from fedsim.errors import InputError, ProtocolError

FORMAT = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS run (id TEXT NOT NULL, plan TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS releases (
    purpose TEXT, number INTEGER, site INTEGER, events TEXT NOT NULL,
    PRIMARY KEY (purpose, number, site)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS states (
    site INTEGER, number INTEGER, data BLOB NOT NULL, PRIMARY KEY (site, number));
CREATE TRIGGER IF NOT EXISTS no_edits BEFORE UPDATE ON releases
    BEGIN SELECT RAISE(ABORT, 'releases are append-only'); END;
CREATE TRIGGER IF NOT EXISTS no_removals BEFORE DELETE ON releases
    BEGIN SELECT RAISE(ABORT, 'releases are append-only'); END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Journal:
    """A SQLite file, or memory if `path` is None, bound to the plan with the digest `plan`.

    With `replays`, a release that is already there is not charged again. Otherwise it is refused.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        plan: str = "",
        replays: bool = False,
        neighbours: Neighbours = "add_remove",
    ) -> None:
        self._replays, self._neighbours = replays, neighbours
        self._counts: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
        try:
            self._db = sqlite3.connect(path or ":memory:")
            self.run_id = self._open(path, plan)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot use the ledger {path}: {error}.") from None
        query = "SELECT site, purpose, events, count(*) FROM releases GROUP BY 1, 2, 3"
        for site, purpose, events, count in self._db.execute(query):
            self._counts[site][purpose, events] = count

    def _open(self, path: Path | None, plan: str) -> str:
        if self._db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise InputError(f"{path} was written by a newer fedsim. Upgrade to open it.")
        self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {_SCHEMA}")
        with self._db:
            insert = "INSERT INTO run SELECT ?, ? WHERE NOT EXISTS (SELECT * FROM run)"
            self._db.execute(insert, (uuid.uuid4().hex, plan))
        run_id, booked_plan = self._db.execute("SELECT id, plan FROM run").fetchone()
        if booked_plan != plan:
            self.close()
            raise InputError(
                f"{path} belongs to a run with other settings or rows. Resume it with the same "
                "ones (its scenario.toml has them), or start a new run in another folder."
            )
        return str(run_id)

    def append(self, entries: Entries) -> None:
        """Returns once the entries are durable. Nothing is written if one is refused."""
        if not entries.releases and not entries.states:
            return
        added = []
        with self._db:
            for site, purpose, number, events in entries.releases:
                row = (purpose, number, site, _to_text(events, self._neighbours))
                if self._db.execute(
                    "INSERT OR IGNORE INTO releases VALUES (?,?,?,?)", row
                ).rowcount:
                    added.append(row)
                elif not self._replays:
                    raise ProtocolError(f"The ledger already holds {purpose} request {number}.")
            for site, number, data, builds_on in entries.states:
                self._db.execute("DELETE FROM states WHERE site=? AND number!=?", (site, builds_on))
                self._db.execute("REPLACE INTO states VALUES (?,?,?)", (site, number, data))
        for purpose, _, site, text in added:
            self._counts[site][purpose, text] += 1

    def history(self, sites: Collection[int]) -> Entries:
        """Each of these sites' last release for each purpose, and its states."""
        wanted = set(sites)
        last = self._db.execute("SELECT site, purpose, max(number) FROM releases GROUP BY 1, 2")
        releases = [
            Release(site, purpose, number, ()) for site, purpose, number in last if site in wanted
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

    def close(self) -> None:
        self._db.close()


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
