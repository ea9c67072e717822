"""The label holder's line to the other parties."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients.journal import Journal
from fedsim.clients.messages import ARRAYS, pack
from fedsim.data.population import Indices
from fedsim.data.splits import Keys, Mask
from fedsim.dp.floats import Floats
from fedsim.engines.launch import open_engine
from fedsim.errors import BudgetExceededError, ProtocolError, TrainingError
from fedsim.federation.folder import LEDGER
from fedsim.plan.scenario import Engine
from fedsim.vertical import lenders as wire
from fedsim.vertical.intersection import POINT_BYTES, Aliases, HolderSecret, Join
from fedsim.vertical.lenders import Lenders, array_of
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT

logger = logging.getLogger(__name__)

FIT_NUMBER, FIRST_SCORE = 2, 3  # of the requests that parties book
MOST_JOINS = 4  # in one call: each lets a party match another list of keys


class JoinLostError(TrainingError):
    """A party was restarted, or its table was replaced."""


class PartyLine:
    """A mask is over the label holder's `keys`, and an answer has an entry for each of `ids`."""

    def __init__(
        self, grid: Grid, journal: Journal, names: Sequence[str], keys: Keys, join: Join
    ) -> None:
        self._grid, self._keys = grid, keys
        self.journal, self.names, self.join = journal, names, join
        self.ids, self.everyone = tuple(grid.get_node_ids()), np.ones(len(keys), bool)
        self._aliases = Aliases.plain(keys) if join == "plain" else None
        self._join_ids = [np.zeros(0, np.uint8)] * len(self.ids)
        self._joins = 0

    def headers(self) -> dict[str, list[str]]:
        replies = self._ask(wire.HEADER, [{}] * len(self.ids))
        return {self.names[each.metadata.src_node_id]: wire.header_of(each) for each in replies}

    def count(self, people: Mask) -> list[int]:
        """How many of these people each party holds, and not which."""
        replies = self._ask_about(wire.COUNT, people)[1]
        return [int(array_of(reply, "shared", np.int64, 1)[0]) for reply in replies]

    def fit(self, people: Mask, signal: Floats) -> None:
        """`signal` has a value a key. A party can read those of people whom it holds, no others."""
        self._ask_about(wire.FIT, people, FIT_NUMBER, signal=signal)

    def quote(self, number: int, wishes: wire.Wishes) -> int:
        """How many parties would draw new levels for everyone. If any would refuse, this does."""
        replies = self._ask_about(wire.QUOTE, self.everyone, number, wishes=np.array(wishes))[1]
        return sum(bool(array_of(reply, "due", np.bool_, 1)[0]) for reply in replies)

    def score(self, people: Mask, number: int, wishes: wire.Wishes, terms: PartyTerms) -> Indices:
        levels = np.full((len(people), len(self.ids)), ABSENT)
        rows, replies = self._ask_about(wire.SCORE, people, number, wishes=np.array(wishes))
        for column, reply in enumerate(replies):
            levels[rows, column] = array_of(reply, "levels", np.int8, len(rows))
        if ((levels < ABSENT) | (levels >= terms.score_levels)).any():
            raise ProtocolError("A party gave a score that is none of the agreed levels.")
        return levels

    def _ask_about(
        self,
        purpose: str,
        people: Mask,
        number: int = 0,
        *,
        signal: Floats | None = None,
        **arrays: NDArray[Any],
    ) -> tuple[Indices, list[Message]]:
        """The rows in the order that they were named, and the replies. Joins first if need be."""
        while True:
            try:
                aliases = self._aliases = self._aliases or self._intersect()
                # People travel in the order of their tags: a table's own may follow its target.
                rows = np.flatnonzero(people)[np.argsort(aliases.tags[people])]
                arrays["tags"] = aliases.tags[rows]
                if signal is not None:
                    arrays["signal"] = (signal.view(np.uint64) ^ aliases.pads)[rows]
                requests = [arrays | {"join": each} for each in self._join_ids]
                return rows, self._ask(purpose, requests, number)
            except JoinLostError as error:
                if self._joins >= MOST_JOINS:
                    raise
                logger.warning("%s Joining again.", error)
                self._aliases = None

    def _intersect(self) -> Aliases:
        self._joins += 1
        secret, replies = HolderSecret(), self._ask(wire.BLIND, [{}] * len(self.ids))
        blinded = [array_of(reply, "points", np.uint8) for reply in replies]
        self._join_ids = [each[:POINT_BYTES] for each in blinded]
        self._ask(
            wire.JOIN,
            [{"points": secret.evaluate(each), "join": each[:POINT_BYTES]} for each in blinded],
        )
        return secret.aliases(self._keys)

    def _ask(
        self, purpose: str, requests: Sequence[dict[str, NDArray[Any]]], number: int = 0
    ) -> list[Message]:
        replies = self._grid.send_and_receive(
            Message(RecordDict({ARRAYS: pack(arrays)}), site, purpose, group_id=str(number))
            for site, arrays in zip(self.ids, requests, strict=True)
        )
        by_site = {reply.metadata.src_node_id: reply for reply in replies}
        for site in self.ids:
            if by_site[site].has_error():
                reason = f"{self.names[site]} gave no answer. {by_site[site].error.reason}"
                if wire.PAST_CAP in reason:
                    raise BudgetExceededError(f"{reason} Pass --skip-spent to do without it.")
                raise (JoinLostError if wire.NOT_JOINED in reason else TrainingError)(reason)
        return [by_site[site] for site in self.ids]


@contextmanager
def open_line(
    folder: Path, names: Sequence[str], keys: Keys, lenders: Lenders, engine: Engine
) -> Iterator[PartyLine]:
    """The ledger is bound to the parties and the terms, so that a cap cannot be edited later."""
    plan = repr((tuple(names), lenders.terms.model_dump(), lenders.seed))
    with (
        closing(Journal(folder / LEDGER, plan=plan)) as journal,
        open_engine(engine, lenders, journal) as grid,
    ):
        yield PartyLine(grid, journal, names, keys, lenders.join)
