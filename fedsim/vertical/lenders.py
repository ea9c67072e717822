"""A party that lends its columns to a vertical federation, and answers the label holder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from flwr.app import Array, Message, RecordDict
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from fedsim.clients.host import Host
from fedsim.clients.ledger import Entries, Ledger, State
from fedsim.clients.masking import field_of
from fedsim.clients.messages import ARRAYS, Failure, failure, number_of, pack, secret_stream, unpack
from fedsim.data.population import Indices
from fedsim.data.splits import Mask
from fedsim.errors import InputError, ProtocolError
from fedsim.vertical import mechanisms
from fedsim.vertical.intersection import POINT_BYTES, Aliases, Blinding, Join
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import ABSENT, Party, PartyModel, fit_part, places_of, unit_rows

HEADER, BLIND, JOIN, COUNT = "query.header", "query.blind", "query.join", "query.count"
FIT, QUOTE, SCORE = "train.fit", "query.quote", "query.level"
PART, ACCOUNTS = 0, 1  # the numbers of a party's two states, each of which keeps the other
PAST_CAP, NOT_JOINED = "would pass the cap", "has no join under way"

_ACCOUNT = np.dtype([("key", "<u8"), ("uses", "<i4"), ("level", "i1")])
_NAMES = TypeAdapter(list[str])


class Wishes(NamedTuple):
    """Whether known people get new scores, and whether those past the cap are passed over."""

    afresh: bool = False
    skip_spent: bool = False


def array_of(message: Message, name: str, dtype: type, length: int | None = None) -> NDArray[Any]:
    values = unpack(field_of(message, name, Array, record=ARRAYS))
    if values.dtype != dtype or values.ndim != 1 or length not in (None, len(values)):
        raise ProtocolError(f"The message's {name!r} has the wrong type or length.")
    return values


def header_of(reply: Message) -> list[str]:
    try:
        return _NAMES.validate_json(array_of(reply, "names", np.uint8).tobytes())
    except ValidationError:
        raise ProtocolError("A party's header is malformed.") from None


@dataclass(frozen=True, kw_only=True)
class Lenders:
    """The parties other than the label holder, by site. `parts` are those of a saved model."""

    parties: dict[int, Party]
    parts: dict[int, PartyModel]
    terms: PartyTerms
    seed: int | None = None
    join: Join = "private"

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
    """Keeps an account for each person, and trusts nothing in a request to protect them.

    A join lives only in memory. Every step may be asked for again, and then releases nothing new.
    """

    def __init__(self, site: int, lenders: Lenders, ledger: Ledger) -> None:
        self._site, self._ledger, self._terms = site, ledger, lenders.terms
        self._party, self._part = lenders.parties[site], lenders.parts.get(site)
        if self._part is None and (stored := ledger.state(site, PART)):
            self._part = PartyModel.model_validate_json(stored)
        self._seed, self._join_id = lenders.seed, b""
        self._blinding: Blinding | None = None
        self._aliases = Aliases.plain(self._party.keys) if lenders.join == "plain" else None

    def answer(self, message: Message) -> Message:
        """Only a refusal's reason is made from no value in the table."""
        steps = {HEADER: self._header, BLIND: self._blind, JOIN: self._join, COUNT: self._count}
        steps |= {FIT: self._fit, QUOTE: self._quote, SCORE: self._score}
        try:
            if message.metadata.message_type not in steps:
                raise ProtocolError("A party only joins, fits and scores.")
            arrays = steps[message.metadata.message_type](message)
        except ProtocolError as error:
            return failure(message, Failure.REFUSED, str(error))
        except InputError as error:
            return failure(message, Failure.CRASHED, str(error))
        return Message(RecordDict({ARRAYS: pack(arrays)}), reply_to=message)

    def _header(self, message: Message) -> dict[str, NDArray[Any]]:
        return {"names": np.frombuffer(_NAMES.dump_json(list(self._party.header)), np.uint8)}

    def _blind(self, message: Message) -> dict[str, NDArray[Any]]:
        self._blinding, self._aliases = Blinding(self._party.keys), None
        self._join_id = self._blinding.points[:POINT_BYTES].tobytes()
        return {"points": self._blinding.points}

    def _join(self, message: Message) -> dict[str, NDArray[Any]]:
        if self._blinding is None or not self._is_current(message):
            raise ProtocolError(f"The party {NOT_JOINED}.")
        self._aliases = self._blinding.aliases(array_of(message, "points", np.uint8))
        self._blinding = None
        return {}

    def _count(self, message: Message) -> dict[str, NDArray[Any]]:
        return {"shared": np.array([len(self._people(message)[1])], np.int64)}

    def _fit(self, message: Message) -> dict[str, NDArray[Any]]:
        if self._part and self._repeats(message):
            return {}
        named, people = self._people(message)
        padded = array_of(message, "signal", np.uint64, len(_tags(message)))[named]
        assert self._aliases is not None
        signal = (padded ^ self._aliases.pads[people]).view(np.float64)
        if self._ledger.state(self._site, ACCOUNTS) is not None:
            raise ProtocolError("The party has fitted its part already, and fits only once.")
        if not len(people):
            raise ProtocolError("The party holds none of the people whom it is to fit on.")
        accounts = np.zeros(len(people), _ACCOUNT)
        accounts["key"], accounts["uses"], accounts["level"] = self._party.keys[people], 1, ABSENT
        self._ledger.book(self._site, FIT, number_of(message), self._terms.fit_events())
        self._ledger.keep(State(self._site, ACCOUNTS, accounts.tobytes(), PART))
        stream = secret_stream(self._seed, message)
        self._part = fit_part(self._party, people, signal, self._terms, stream)
        self._ledger.keep(State(self._site, PART, self._part.model_dump_json().encode(), ACCOUNTS))
        return {}

    def _quote(self, message: Message) -> dict[str, NDArray[Any]]:
        """Whether anyone would be scored anew. It follows from who was asked about, and is free."""
        due = self._accounts(message, self._people(message)[1])[2]
        return {"due": np.array([due.any()])}

    def _score(self, message: Message) -> dict[str, NDArray[Any]]:
        """A level that was told before is told again for nothing, unless asked for afresh."""
        named, people = self._people(message)
        accounts, places, due = self._accounts(message, people)
        accounts["uses"][places[due]] += 1
        if due.any() or not self._repeats(message):
            events = [self._terms.level_event()] if due.any() else []
            self._ledger.book(self._site, SCORE, number_of(message), events)
        if due.any():
            part = self._part
            assert part is not None
            rows = unit_rows(part.encoder, self._party.table(part.encoder.layout).take(people[due]))
            levels = np.array(part.levels)[mechanisms.score_bins(rows, np.array(part.weights))]
            accounts["level"][places[due]] = mechanisms.randomise(
                levels, self._terms.score_levels, self._terms, secret_stream(self._seed, message)
            )
            self._ledger.keep(State(self._site, ACCOUNTS, accounts.tobytes(), PART))
        told = np.full(len(_tags(message)), ABSENT, np.int8)
        told[named] = accounts["level"][places]
        return {"levels": told}

    def _accounts(self, message: Message, people: Indices) -> tuple[NDArray[Any], Indices, Mask]:
        """A copy of the accounts, each person's place in it, and who is due a new level."""
        keys, wishes = (
            self._party.keys[people],
            Wishes(*array_of(message, "wishes", np.bool_, 2)),
        )
        stored = self._ledger.state(self._site, ACCOUNTS)
        if self._part is None or stored is None:
            raise ProtocolError("The party has no fitted part on its ledger.")
        accounts = np.frombuffer(stored, _ACCOUNT)
        unseen = keys[places_of(keys, accounts["key"]) == ABSENT]
        opened = np.zeros(len(unseen), _ACCOUNT)
        opened["key"], opened["level"] = unseen, ABSENT
        accounts = np.concatenate([accounts, opened])
        places = places_of(keys, accounts["key"])
        repeats = self._repeats(message)
        wanted = (wishes.afresh and not repeats) | (accounts["level"][places] == ABSENT)
        if repeats and wishes.skip_spent:  # the request is spent, though the table may have grown
            wanted[:] = False
        allowed = self._terms.allows(accounts["uses"][places] + 1)
        if not wishes.skip_spent and (over := (wanted & ~allowed).sum()):
            raise ProtocolError(
                f"A new score for {over:,} of these {len(keys):,} people {PAST_CAP} of epsilon "
                f"{self._terms.cap:g}: they were used in the fit, or scored before."
            )
        return accounts, places, wanted & allowed

    def _is_current(self, message: Message) -> bool:
        """A late message of an earlier join would match nobody, and seem to have worked."""
        return array_of(message, "join", np.uint8).tobytes() == self._join_id

    def _repeats(self, message: Message) -> bool:
        purpose = FIT if message.metadata.message_type == FIT else SCORE
        last = self._ledger.last(self._site, purpose)
        return last is not None and last.number == number_of(message)

    def _people(self, message: Message) -> tuple[Indices, Indices]:
        """For each person who is named and held: their place in the request, and their row.

        They come in the order of their keys, so that no result depends on the join's secrets.
        """
        if self._aliases is None or not self._is_current(message):
            raise ProtocolError(f"The party {NOT_JOINED}.")
        named = places_of(self._aliases.tags, _tags(message))
        people = np.flatnonzero(named != ABSENT)
        people = people[np.argsort(self._party.keys[people])]
        return named[people], people


def _tags(message: Message) -> NDArray[np.uint64]:
    tags = array_of(message, "tags", np.uint64)
    if not (tags[1:] > tags[:-1]).all():
        raise ProtocolError("A request must name people in order, each once.")
    return tags
