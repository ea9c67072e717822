"""A party that lends its columns to a vertical federation, and answers the label holder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from flwr.app import Array, Message, RecordDict
from numpy.typing import NDArray

from fedsim.clients.host import Host
from fedsim.clients.ledger import Entries, Ledger, State
from fedsim.clients.masking import field_of
from fedsim.clients.messages import ARRAYS, Failure, failure, number_of, pack, secret_stream, unpack
from fedsim.data.population import Indices
from fedsim.data.splits import Keys, Mask
from fedsim.errors import InputError, ProtocolError
from fedsim.vertical import mechanisms
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT, Party, PartyModel, fit_part, places_of, unit_rows

JOIN, FIT, QUOTE, SCORE = "query.join", "train.fit", "query.quote", "query.level"
PART, ACCOUNTS = 0, 1  # the numbers of a party's two states, each of which keeps the other
PAST_CAP = "would pass the cap"

_ACCOUNT = np.dtype([("key", "<u8"), ("uses", "<i4"), ("level", "i1")])


def array_of(message: Message, name: str, dtype: type, length: int | None = None) -> NDArray[Any]:
    values = unpack(field_of(message, name, Array, record=ARRAYS))
    if values.dtype != dtype or values.ndim != 1 or length not in (None, len(values)):
        raise ProtocolError(f"The message's {name!r} has the wrong type or length.")
    return values


@dataclass(frozen=True, kw_only=True)
class Lenders:
    """The parties other than the label holder, by site. `parts` are those of a saved model."""

    parties: dict[int, Party]
    parts: dict[int, PartyModel]
    terms: PartyTerms
    seed: int | None = None

    @property
    def ids(self) -> Sequence[int]:
        return tuple(self.parties)

    def work(self, site: int) -> float:
        return float(len(self.parties[site].keys))

    def only(self, ids: Sequence[int]) -> Self:
        parts = {site: part for site, part in self.parts.items() if site in ids}
        return replace(self, parties={site: self.parties[site] for site in ids}, parts=parts)

    def host(self, history: Entries) -> Host:
        ledger = Ledger(history)
        lenders = {site: _Lender(site, self, ledger) for site in self.parties}
        return Host(
            lambda messages: [lenders[m.metadata.dst_node_id].answer(m) for m in messages], ledger
        )


class _Lender:
    """Keeps an account for each person, and trusts nothing in a request to protect them."""

    def __init__(self, site: int, lenders: Lenders, ledger: Ledger) -> None:
        self._site, self._ledger, self._terms = site, ledger, lenders.terms
        self._party, self._part = lenders.parties[site], lenders.parts.get(site)
        self._seed = lenders.seed

    def answer(self, message: Message) -> Message:
        steps = {JOIN: self._join, FIT: self._fit, QUOTE: self._quote, SCORE: self._score}
        try:
            if message.metadata.message_type not in steps:
                raise ProtocolError("A party only joins, fits and scores.")
            arrays = steps[message.metadata.message_type](message)
        except (InputError, ProtocolError) as error:
            return failure(message, Failure.REFUSED, str(error))
        return Message(RecordDict({ARRAYS: pack(arrays)}), reply_to=message)

    def _join(self, message: Message) -> dict[str, NDArray[Any]]:
        return {"held": places_of(array_of(message, "keys", np.uint64), self._party.keys) != ABSENT}

    def _fit(self, message: Message) -> dict[str, NDArray[Any]]:
        keys, people = self._people(message)
        signal = array_of(message, "signal", np.float64, len(keys))
        if self._ledger.state(self._site, ACCOUNTS) is not None:
            raise ProtocolError("The party has fitted its part already, and fits only once.")
        accounts = np.zeros(len(keys), _ACCOUNT)
        accounts["key"], accounts["uses"], accounts["level"] = keys, 1, ABSENT
        self._ledger.book(self._site, FIT, number_of(message), self._terms.fit_events())
        self._ledger.keep(State(self._site, ACCOUNTS, accounts.tobytes(), PART))
        stream = secret_stream(self._seed, message)
        self._part = fit_part(self._party, people, signal, self._terms, stream)
        self._ledger.keep(State(self._site, PART, self._part.model_dump_json().encode(), ACCOUNTS))
        return {}

    def _quote(self, message: Message) -> dict[str, NDArray[Any]]:
        """Who would be scored anew. It follows from the keys asked about so far, and is free."""
        return {"due": self._accounts(message)[2]}

    def _score(self, message: Message) -> dict[str, NDArray[Any]]:
        """A level that was told before is told again for nothing, unless asked for afresh."""
        accounts, places, due = self._accounts(message)
        accounts["uses"][places[due]] += 1
        events = [self._terms.level_event()] if due.any() else []
        self._ledger.book(self._site, SCORE, number_of(message), events)
        if due.any():
            part, people = self._part, self._people(message)[1]
            assert part is not None
            rows = unit_rows(part.encoder, self._party.table(part.encoder.layout).take(people[due]))
            levels = np.array(part.levels)[mechanisms.score_bins(rows, np.array(part.weights))]
            accounts["level"][places[due]] = mechanisms.randomise(
                levels, self._terms.score_levels, self._terms, secret_stream(self._seed, message)
            )
            self._ledger.keep(State(self._site, ACCOUNTS, accounts.tobytes(), PART))
        return {"levels": accounts["level"][places]}

    def _accounts(self, message: Message) -> tuple[NDArray[Any], Indices, Mask]:
        """A copy of the accounts, each named person's place in it, and who is due a new level."""
        keys, _ = self._people(message)
        afresh = array_of(message, "afresh", np.bool_, len(keys))
        optional = array_of(message, "optional", np.bool_, len(keys))
        stored = self._ledger.state(self._site, ACCOUNTS)
        if self._part is None or stored is None:
            raise ProtocolError("The party has no fitted part on its ledger.")
        accounts = np.frombuffer(stored, _ACCOUNT)
        unseen = keys[places_of(keys, accounts["key"]) == ABSENT]
        opened = np.zeros(len(unseen), _ACCOUNT)
        opened["key"], opened["level"] = unseen, ABSENT
        accounts = np.concatenate([accounts, opened])
        places = places_of(keys, accounts["key"])
        wanted = afresh | (accounts["level"][places] == ABSENT)
        allowed = self._terms.allows(accounts["uses"][places] + 1)
        if over := (wanted & ~allowed & ~optional).sum():
            raise ProtocolError(
                f"A new score for {over:,} of these {len(keys):,} people {PAST_CAP} of epsilon "
                f"{self._terms.cap:g}: they were used in the fit, or scored before."
            )
        return accounts, places, wanted & allowed

    def _people(self, message: Message) -> tuple[Keys, Indices]:
        keys = array_of(message, "keys", np.uint64)
        places = places_of(keys, self._party.keys)
        if not len(keys) or (places == ABSENT).any() or not pd.Index(keys).is_unique:
            raise ProtocolError("A request must name people whom the party holds, each once.")
        return keys, places
