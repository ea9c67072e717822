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
from fedsim.vertical.lenders import FIT, JOIN, PAST_CAP, QUOTE, SCORE, Lenders, array_of
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT, Party


class PartyLine:
    """A mask or a table of levels has a row for each key, and a column for each other party."""

    def __init__(
        self, grid: Grid, journal: Journal, names: Sequence[str], ids: Sequence[int]
    ) -> None:
        self._grid, self.journal, self._names, self._ids = grid, journal, names, ids
        self._number = max((each.number for each in journal.history(ids).releases), default=0)

    def join(self, keys: Keys) -> Mask:
        held = np.zeros((len(keys), len(self._ids)), bool)
        for column, rows, reply in self._ask(JOIN, keys, ~held):
            held[rows, column] = array_of(reply, "held", np.bool_, len(rows))
        return held

    def fit(self, keys: Keys, held: Mask, signal: Floats) -> None:
        self._ask(FIT, keys, held, signal=signal)

    def quote(self, keys: Keys, held: Mask, *, afresh: bool, skip_spent: bool) -> int:
        """How many parties `score` would draw new levels from. If any would refuse, this does."""
        replies = self._ask(QUOTE, keys, held, **_wishes(keys, afresh, skip_spent))
        return sum(bool(array_of(reply, "due", np.bool_).any()) for _, _, reply in replies)

    def score(
        self, keys: Keys, held: Mask, *, afresh: bool = False, skip_spent: bool = False
    ) -> Indices:
        levels = np.full(held.shape, ABSENT)
        wishes = _wishes(keys, afresh, skip_spent)
        for column, rows, reply in self._ask(SCORE, keys, held, **wishes):
            levels[rows, column] = array_of(reply, "levels", np.int8, len(rows))
        return levels

    def _ask(
        self, purpose: str, keys: Keys, wanted: Mask, **arrays: NDArray[Any]
    ) -> list[tuple[int, Indices, Message]]:
        """For each party that is asked about anyone: its column, those rows, and its reply."""
        self._number += 1
        # People travel in the order of their keys: a table's own order may follow its target.
        order = np.argsort(keys)
        asked = {site: order[rows[order]] for site, rows in zip(self._ids, wanted.T, strict=True)}
        arrays["keys"] = keys
        replies = self._grid.send_and_receive(
            Message(
                RecordDict({ARRAYS: pack({name: each[rows] for name, each in arrays.items()})}),
                site,
                purpose,
                group_id=str(self._number),
            )
            for site, rows in asked.items()
            if len(rows)
        )
        answers = []
        for reply in replies:
            site = reply.metadata.src_node_id
            if reply.has_error():
                reason = f"{self._names[site]} gave no answer. {reply.error.reason}"
                if PAST_CAP in reason:
                    raise BudgetExceededError(f"{reason} Pass --skip-spent to do without it.")
                raise TrainingError(reason)
            answers.append((self._ids.index(site), asked[site], reply))
        return answers


def _wishes(keys: Keys, afresh: bool, skip_spent: bool) -> dict[str, Mask]:
    return {"afresh": np.full(len(keys), afresh), "optional": np.full(len(keys), skip_spent)}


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
        yield PartyLine(grid, journal, names, lenders.ids)


def train_parts(
    line: PartyLine,
    home: int,
    holder: Party,
    held: Mask,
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
    line.fit(holder.keys[told], held[told], signal)
    evidence = evidence_of(line.score(holder.keys, held & ~told[:, None]), terms)
    return part.blended(table[rest], targets[rest], evidence[rest]), evidence
