"""The local engine: every site in this process. It cannot interrupt a site that hangs."""

from collections.abc import Sequence
from typing import Any

from flwr.app import Message

from fedsim.clients.host import Hostable
from fedsim.clients.journal import Journal
from fedsim.engines.grid import ExchangeGrid


class LocalGrid(ExchangeGrid):
    def __init__(self, sites: Hostable, journal: Journal | None = None) -> None:
        super().__init__()
        self._ids = sites.ids
        self._journal = journal or Journal()
        self._host = sites.host(self._journal.history(sites.ids))

    def get_node_ids(self) -> Sequence[int]:
        return self._ids

    def inspect(self, question: object) -> list[Any]:
        return self._host.inspect(question)

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        replies, entries = self._host.handle(messages)
        self._journal.append(entries)
        return replies
