"""A host: the sites that live in one process, whichever engine carries their messages."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from flwr.app import Message

from fedsim.clients.ledger import Entries, Ledger
from fedsim.clients.masking import Answer
from fedsim.clients.messages import Failure, failure
from fedsim.errors import ProtocolError


class Host:
    """A simulation's engine may `inspect` it for the analyst, which no message can do."""

    def __init__(
        self, answer: Answer, ledger: Ledger, inspect: Callable[[Any], list[Any]] = lambda _: []
    ) -> None:
        self.inspect = inspect
        self._answer = answer
        self._ledger = ledger

    def handle(self, messages: Sequence[Message]) -> tuple[list[Message], Entries]:
        """The replies, and the entries that the caller must make durable before any leaves."""
        try:
            replies = self._answer(messages)
        except ProtocolError as error:
            replies = [failure(message, Failure.REFUSED, str(error)) for message in messages]
        except Exception:
            trace = traceback.format_exc(limit=-4).rstrip()
            replies = [failure(message, Failure.CRASHED, trace) for message in messages]
        return replies, self._ledger.drain()


class Hostable(Protocol):
    """Sites' data and terms as a value, from which a host can be built in any process, again."""

    @property
    def ids(self) -> Sequence[int]: ...

    def work(self, site: int) -> float:
        """Roughly what the site costs a round, to balance workers by."""

    def only(self, ids: Sequence[int]) -> Self: ...

    def host(self, history: Entries) -> Host: ...
