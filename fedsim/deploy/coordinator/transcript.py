"""What the sites answered in the sums under way, kept in the coordinator's ledger.

A stage is on disk before the next one is asked. So a resumed coordinator makes the very requests
that it made before, and the sites give their sealed answers to any that it had not yet heard.
"""

import hashlib
from collections.abc import Mapping

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion
from fedsim.deploy.packing import pack, unpack

_CONTEXT = "context"


class Transcript:
    """A sum is named by `SiteQuestion.sum_name`. An answer of None is a site's silence."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._interrupted = set(journal.sealed_sums())
        self._unresumed = set(self._interrupted)
        self._contexts: dict[str, bytes] = {}
        self._replayed: set[str] = set()

    def can_replay(self, name: str) -> bool:
        return name in self._unresumed

    def context(self, name: str, fresh: bytes) -> bytes:
        """For a new attempt at a masked sum: the interrupted one's, once, and else `fresh`."""
        earlier = self._journal.sealed(name, _CONTEXT) if self.can_replay(name) else None
        self._unresumed.discard(name)
        self._contexts[name] = earlier or fresh
        return self._contexts[name]

    def replay(self, asked: Mapping[int, SiteQuestion]) -> dict[int, SiteAnswer | None]:
        """What an earlier process heard. Each is given once, since a second asking is a retry."""
        heard = {}
        for site, question in asked.items():
            if question.sum_name in self._interrupted:
                part = _part(site, question)
                found = self._journal.sealed(question.sum_name, part)
                if found is not None and part not in self._replayed:
                    self._replayed.add(part)
                    heard[site] = unpack(SiteAnswer, found) if found else None
        return heard

    def record(
        self, asked: Mapping[int, SiteQuestion], heard: Mapping[int, SiteAnswer], stage: object
    ) -> None:
        """One stage of one sum. Once its data comes, every earlier sum has been saved."""
        if not asked or self._journal.path is None:
            return
        name, sums = next(iter(asked.values())).sum_name, self._journal.sealed_sums()
        parts = {_part(s, each): pack(heard[s]) if s in heard else b"" for s, each in asked.items()}
        forget = []
        if stage == "keys" and name in self._contexts:
            parts[_CONTEXT], forget = self._contexts.pop(name), [name]
        elif stage in (None, "input"):
            forget = sums[: sums.index(name)] if name in sums else sums
        self._journal.seal(Entries(), name, parts, forget=forget)

    def end(self) -> None:
        if sums := self._journal.sealed_sums():
            self._journal.seal(Entries(), "", {}, forget=sums)
            self._journal.shrink()


def _part(site: int, question: SiteQuestion) -> str:
    return f"{question.sum_name} {site} {hashlib.sha256(question.content).hexdigest()}"
