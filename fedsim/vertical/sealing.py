"""Messages between the label holder and a deployed party, which a relay cannot read.

Each is a NaCl box between the two signing keys in the federation's file. A reply begins with the
digest of its request, so that no other message can pass for it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from flwr.app import Message
from nacl.exceptions import CryptoError
from nacl.public import Box
from nacl.signing import SigningKey, VerifyKey

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries
from fedsim.clients.messages import Failure, failure, number_of
from fedsim.deploy.envelopes import SiteAnswer, content_of
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.packing import plain, unpack
from fedsim.engines.grid import ExchangeGrid
from fedsim.errors import ProtocolError
from fedsim.vertical.lenders import FIT, SCORE
from fedsim.vertical.mechanisms import PartyTerms

Exchange = Callable[[str, int, Mapping[int, bytes]], Mapping[int, bytes]]


class PartyBox:
    def __init__(self, own: Ed25519PrivateKey, other: Ed25519PublicKey) -> None:
        self._box = Box(
            SigningKey(own.private_bytes_raw()).to_curve25519_private_key(),
            VerifyKey(other.public_bytes_raw()).to_curve25519_public_key(),
        )

    def seal(self, data: bytes, *, answering: bytes = b"") -> bytes:
        return bytes(self._box.encrypt(hashlib.sha256(answering).digest() + data))

    def open(self, sealed: bytes, *, answering: bytes = b"") -> bytes:
        try:
            data, digest = self._box.decrypt(sealed), hashlib.sha256(answering).digest()
        except CryptoError:
            raise ProtocolError("A message was altered, or sealed for another party.") from None
        if not data.startswith(digest):
            raise ProtocolError("A message answers another request.")
        return data[len(digest) :]


class SealedGrid(ExchangeGrid):
    """The label holder is party 0, so the federation's site `n` is party `n + 1`.

    Each release is booked in the label holder's `journal` before it is asked for, so that journal
    may overstate what a party has given. The party's own ledger is the one that refuses.
    """

    def __init__(
        self, exchange: Exchange, boxes: Sequence[PartyBox], journal: Journal, terms: PartyTerms
    ) -> None:
        super().__init__()
        self._exchange, self._boxes, self._journal = exchange, boxes, journal
        self._costs = {FIT: terms.fit_events(), SCORE: (terms.level_event(),)}

    def get_node_ids(self) -> Sequence[int]:
        return range(1, len(self._boxes) + 1)

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        purpose, number = messages[0].metadata.message_type, number_of(messages[0])
        asked = {each.metadata.dst_node_id - 1: each for each in messages}
        if events := self._costs.get(purpose):
            self._journal.append(Entries([Booking(s + 1, purpose, number, events) for s in asked]))
        sent = {s: self._boxes[s].seal(records_to_bytes(m.content)) for s, m in asked.items()}
        replies = []
        for site, sealed in self._exchange(purpose, number, sent).items():
            answer = unpack(SiteAnswer, self._boxes[site].open(sealed, answering=sent[site]))
            replies.append(
                failure(asked[site], Failure.REFUSED, plain(answer.reason))
                if answer.failure
                else Message(content_of(answer), reply_to=asked[site])
            )
        return replies
