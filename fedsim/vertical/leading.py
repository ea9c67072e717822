"""Training and prediction as the label holder leads them, wherever the other parties are."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgpack
import numpy as np
import pandas as pd

from fedsim.clients.ledger import Booking, Entries, State
from fedsim.data.population import Layout
from fedsim.data.shuffling import Shuffle
from fedsim.data.splits import Keys, Mask, hold_out_persons
from fedsim.dp.budget.budget import Spendable
from fedsim.dp.events import ApproximateDP
from fedsim.dp.floats import Floats
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError
from fedsim.federation.metrics import scores
from fedsim.vertical.checks import charge, check_classes, check_columns, check_shared, notes_on
from fedsim.vertical.holder import HolderPart, evidence_of, fit_alone, make_signal, targets_of
from fedsim.vertical.lenders import FIT, SCORE, Wishes
from fedsim.vertical.line import FIRST_SCORE, PartyLine
from fedsim.vertical.parts import ABSENT, Party
from fedsim.vertical.result import PartyRecord, VerticalResult
from fedsim.vertical.study import VerticalStudy
from fedsim.vertical.tables import check_named, features_of

SIGNAL_SHARE = 0.65  # of the training people; the rest teach the label holder to use the scores


@dataclass(frozen=True)
class _Signal:
    """What the label holder drew for a run. It is stored before it leaves, and drawn only once."""

    keys: Keys
    test: Mask
    told: Mask
    values: Floats  # one a key, and zero outside `told`
    layout: Layout

    def to_bytes(self) -> bytes:
        arrays = (self.keys, self.test, self.told, self.values)
        return bytes(msgpack.packb([*(a.tobytes() for a in arrays), self.layout.model_dump_json()]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        keys, test, told, values, layout = msgpack.unpackb(data)
        groups = np.frombuffer(test, bool), np.frombuffer(told, bool)
        found = Layout.model_validate_json(layout)
        return cls(np.frombuffer(keys, "<u8"), *groups, np.frombuffer(values), found)


class Leader:
    """The label holder, checked and ready to train. With a `seed` the run is not private."""

    def __init__(
        self,
        name: str,
        holder: Party,
        study: VerticalStudy,
        *,
        parties: int,
        budget: Spendable | None,
        seed: int | None = None,
    ) -> None:
        self._name, self._holder, self._study = name, holder, study
        self._budget, self._seed = budget, seed
        self.terms = study.whole.at_each_of(parties)
        split = (Shuffle.fresh((seed or 0) + n, reproducible=seed is not None) for n in (0, 1))
        test, told = (
            hold_out_persons(holder.keys, fraction=share, shuffle=shuffle)
            for share, shuffle in zip((study.test_fraction, SIGNAL_SHARE), split, strict=True)
        )
        self._test, self.told = test, told & ~test
        self._exact = check_columns(name, holder, is_holder=True)
        check_classes(name, holder, self.terms, told=self.told)

    def charge(self, *, key: str | None = None, dry_run: bool = False) -> None:
        """Each party uses a person in its fit or for a level, never both, so the shares add up."""
        if (whole := self._study.whole).private:
            cost = ApproximateDP(epsilon=whole.epsilon, delta=whole.delta)
            purpose = f"Vertical training to predict {self._exact.target}"
            charge(self._budget, cost, purpose, key=key, dry_run=dry_run)

    def train(self, line: PartyLine, folder: Path) -> tuple[VerticalResult, HolderPart]:
        """Carries on from wherever an earlier call on this ledger stopped."""
        holder, terms, study, target = self._holder, self.terms, self._study, self._exact.target
        headers = {self._name: holder.header, **line.headers()}
        check_named(study.data, headers)
        signal = self._stored_signal(line)
        told = signal.told if signal else self.told
        shared = dict(zip(line.ids, line.count(line.everyone), strict=True))
        for site, fitted in zip(line.ids, line.count(told), strict=True):
            check_shared(line.names[site], self._name, shared=shared[site], fitted=fitted)
        self.charge(key=line.journal.run_id)
        signal = signal or self._draw_signal(line)
        line.fit(signal.told, signal.values)
        levels = line.score(~signal.told, FIRST_SCORE, Wishes(skip_spent=True), terms)
        evidence = evidence_of(levels, terms)
        table, targets = holder.table(signal.layout), targets_of(holder.pool, signal.layout)
        test, rest = signal.test, ~signal.test & ~signal.told
        part = fit_alone(signal.layout, table[~test], targets[~test])
        part = part.blended(table[rest], targets[rest], evidence[rest])
        known = test & ~np.isnan(targets)
        parties = tuple(
            PartyRecord(
                name=name,
                columns=features_of(headers[name], (target, *study.ignore)),
                people=shared.get(site, len(holder.keys)),
                fit_events=[each.to_dict() for each in line.journal.events(site, FIT)],
                level_events=[each.to_dict() for each in line.journal.events(site, SCORE)],
            )
            for site, name in enumerate(line.names)
        )
        result = VerticalResult(
            folder=folder,
            key=study.key,
            target=target,
            label_holder=self._name,
            terms=terms,
            reproducible_seed=self._seed,
            join=line.join,
            parties=parties,
            test_people=int(known.sum()),
            metrics=scores(part.predict(table[known], evidence[known]), targets[known]),
            alone=scores(part.predict(table[known]), targets[known]),
            notes=notes_on(self._name, holder, self._exact, part.encoder.layout),
        )
        return result, part

    def _stored_signal(self, line: PartyLine) -> _Signal | None:
        holder, home = self._holder, line.names.index(self._name)
        for state in line.journal.history([home]).states:
            signal = _Signal.from_bytes(state.data)
            if not np.array_equal(signal.keys, holder.keys):
                raise InputError(
                    f"{self._name}'s table has other people, or another order, than when the run "
                    "began. Restore it, or start a new run."
                )
            return signal
        if line.journal.count(home, FIT):
            raise InputError(
                f"{self._name}'s private fit failed in this run, which stays charged and draws no "
                "noise twice. Start a new run."
            )
        return None

    def _draw_signal(self, line: PartyLine) -> _Signal:
        holder, terms, home = self._holder, self.terms, line.names.index(self._name)
        fit = Booking(home, FIT, 0, terms.fit_events())
        seed, test, told = self._seed, self._test, self.told
        stream = SecretStream() if seed is None else SecretStream.from_seed(seed, "signal")
        values = np.zeros(len(told))
        try:
            layout, values[told] = make_signal(
                holder, fitted=~test & ~told, told=told, terms=terms, stream=stream
            )
        except InputError:  # the other parties see the run stop, and the rows had a say in that
            line.journal.append(Entries([fit]))
            raise
        signal = _Signal(holder.keys, test, told, values, layout)
        bookings = [fit, Booking(home, SCORE, 0, (terms.level_event(),))]
        line.journal.append(Entries(bookings, [State(home, 0, signal.to_bytes())]))
        return signal


def lead_prediction(
    line: PartyLine,
    result: VerticalResult,
    part: HolderPart,
    holder: Party,
    wishes: Wishes,
    budget: Spendable | None,
) -> pd.DataFrame:
    terms, layout, number = result.terms, part.encoder.layout, line.journal.last(SCORE) + 1
    if scoring := line.quote(number, wishes):
        cost = replace(terms.level_event(), count=scoring)
        charge(budget, cost, f"Vertical prediction of {result.target}")
    levels, rows = line.score(line.everyone, number, wishes, terms), holder.table(layout)
    predicted = part.predict(rows, evidence_of(levels, terms))
    columns = {"prediction": predicted}
    if classes := layout.classes:
        columns = {"prediction": np.array(classes)[predicted.argmax(axis=1)]}
        columns |= {f"probability_{c}": p for c, p in zip(classes, predicted.T, strict=True)}
    table = pd.DataFrame({**columns, "scores_used": (levels != ABSENT).sum(axis=1)})
    table.insert(0, result.key, rows.index, allow_duplicates=True)
    return table
