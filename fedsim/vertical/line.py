"""The label holder's line to the other parties, and the training that it leads over it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import ARRAYS, pack
from fedsim.data.population import Indices
from fedsim.data.splits import Keys, Mask
from fedsim.dp.floats import Floats
from fedsim.dp.randomness import SecretStream
from fedsim.engines.launch import open_engine
from fedsim.errors import BudgetExceededError, TrainingError
from fedsim.federation.folder import LEDGER
from fedsim.plan.scenario import Engine
from fedsim.vertical.holder import HolderPart, evidence_of, fit_alone, make_signal, targets_of
from fedsim.vertical.intersection import Aliases, HolderSecret, Join
from fedsim.vertical.lenders import (
    BLIND,
    COUNT,
    FIT,
    JOIN,
    PAST_CAP,
    QUOTE,
    SCORE,
    Lenders,
    array_of,
)
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT, Party

FIT_NUMBER, FIRST_SCORE = 2, 3  # of the requests that parties book


class PartyLine:
    """Once joined, a mask is over the label holder's rows, and levels have a column a party."""

    def __init__(
        self, grid: Grid, journal: Journal, names: Sequence[str], join: Join = "private"
    ) -> None:
        self._grid, self.journal, self._names, self._join = grid, journal, names, join
        self.ids = tuple(grid.get_node_ids())

    def join(self, keys: Keys) -> None:
        """Tells each party what its own people are called from now on. It reveals no key."""
        if self._join == "plain":
            self._aliases = Aliases.plain(keys)
        else:
            secret, replies = HolderSecret(), self._ask(BLIND, [{}] * len(self.ids))
            blinded = [array_of(reply, "points", np.uint8) for reply in replies]
            self._ask(JOIN, [{"points": secret.evaluate(each)} for each in blinded])
            self._aliases = secret.aliases(keys)
        # People travel in the order of their tags: a table's own order may follow its target.
        self._order = np.argsort(self._aliases.tags)

    def count(self, people: Mask) -> list[int]:
        """How many of these people each party holds, and not which."""
        replies = self._ask_about(COUNT, self._rows(people))
        return [int(array_of(reply, "shared", np.int64, 1)[0]) for reply in replies]

    def fit(self, people: Mask, signal: Floats) -> None:
        """A party can read the signal of a person whom it holds, and of no other."""
        padded, rows = self._aliases.pads.copy(), self._rows(people)
        padded[people] ^= signal.view(np.uint64)
        self._ask_about(FIT, rows, FIT_NUMBER, signal=padded[rows])

    def quote(self, number: int, *, afresh: bool, skip_spent: bool) -> int:
        """How many parties would draw new levels for everyone. If any would refuse, this does."""
        replies = self._ask_about(QUOTE, self._order, number, wishes=np.array([afresh, skip_spent]))
        return sum(bool(array_of(reply, "due", np.bool_, 1)[0]) for reply in replies)

    def score(
        self, people: Mask, number: int, *, afresh: bool = False, skip_spent: bool = False
    ) -> Indices:
        levels, rows = np.full((len(people), len(self.ids)), ABSENT), self._rows(people)
        replies = self._ask_about(SCORE, rows, number, wishes=np.array([afresh, skip_spent]))
        for column, reply in enumerate(replies):
            levels[rows, column] = array_of(reply, "levels", np.int8, len(rows))
        return levels

    def _rows(self, people: Mask) -> Indices:
        return self._order[people[self._order]]

    def _ask_about(
        self, purpose: str, rows: Indices, number: int = 0, **arrays: NDArray[Any]
    ) -> list[Message]:
        arrays["tags"] = self._aliases.tags[rows]
        return self._ask(purpose, [arrays] * len(self.ids), number)

    def _ask(
        self, purpose: str, requests: Sequence[dict[str, NDArray[Any]]], number: int = 0
    ) -> list[Message]:
        """A request and a reply for each party, in the order of `ids`."""
        replies = self._grid.send_and_receive(
            Message(RecordDict({ARRAYS: pack(arrays)}), site, purpose, group_id=str(number))
            for site, arrays in zip(self.ids, requests, strict=True)
        )
        by_site = {reply.metadata.src_node_id: reply for reply in replies}
        for site in self.ids:
            if by_site[site].has_error():
                reason = f"{self._names[site]} gave no answer. {by_site[site].error.reason}"
                if PAST_CAP in reason:
                    raise BudgetExceededError(f"{reason} Pass --skip-spent to do without it.")
                raise TrainingError(reason)
        return [by_site[site] for site in self.ids]


@contextmanager
def open_line(
    folder: Path, names: Sequence[str], lenders: Lenders, engine: Engine
) -> Iterator[PartyLine]:
    """The ledger is bound to the parties and the terms, so that a cap cannot be edited later."""
    plan = repr((tuple(names), lenders.terms.model_dump(), lenders.seed))
    with (
        closing(Journal(folder / LEDGER, plan=plan)) as journal,
        open_engine(engine, lenders, journal) as grid,
    ):
        yield PartyLine(grid, journal, names, lenders.join)


def train_parts(
    line: PartyLine,
    home: int,
    holder: Party,
    test: Mask,
    told: Mask,
    terms: PartyTerms,
    stream: SecretStream,
) -> tuple[HolderPart, Floats]:
    """Each party fits on one group and releases levels for the other, so a person pays once."""
    rest = ~test & ~told
    fit, signals = terms.fit_events(), (terms.level_event(),)
    line.journal.append(Entries([Booking(home, FIT, 0, fit), Booking(home, SCORE, 0, signals)]))
    layout, signal = make_signal(holder, fitted=rest, told=told, terms=terms, stream=stream)
    table, targets = holder.table(layout), targets_of(holder.pool, layout)
    part = fit_alone(layout, table[~test], targets[~test])
    line.fit(told, signal)
    evidence = evidence_of(line.score(~told, FIRST_SCORE), terms)
    return part.blended(table[rest], targets[rest], evidence[rest]), evidence
