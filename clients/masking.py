"""A site's side of secure aggregation, over Flower messages."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedsim.clients.flattening import flatten, form_to_text
from fedsim.clients.messages import MASKING, SUMMED, VALUES, Failure, failure, pack
from fedsim.errors import InputError, ProtocolError
from fedsim.secagg import Client, Identity, PairCache, RoundTerms, encode

MASKED = "fedsim.masked"

# A round's keys and shares may be exchanged while the round before it is still being summed.
ROUNDS_AT_ONCE = 2

Answer = Callable[[Sequence[Message]], list[Message]]


class Guard:
    """A site's say over what it is asked. This one only insists on masking."""

    identity: Identity | None = None

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        """Raises ProtocolError to refuse a request. `terms` is None if it is not to be masked.

        A masked request is seen twice: when its terms arrive, and when its content does.
        """
        if terms is None:
            raise ProtocolError("This site answers only under secure aggregation.")

    def binding(self, message: Message) -> bytes:
        """What sites must agree that they were asked, before they give out shares."""
        return b""


class Masking:
    """Answers the protocol's stages for some sites, and masks what `answer` replies for them."""

    def __init__(self, answer: Answer, guard: Guard) -> None:
        self._answer = answer
        self._guard = guard
        self._rounds: dict[tuple[str, str], dict[int, Client]] = {}
        # A site with an identity is alone in its process, and has nobody to share a cache with.
        self._pairs = None if guard.identity else PairCache()

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        replies, admitted = [], []
        for message in messages:
            try:
                if stage_of(message) in (None, "input"):
                    self._admit(message)
                    admitted.append(message)
                else:
                    replies.append(self._respond(message))
            except ProtocolError as error:
                replies.append(failure(message, Failure.REFUSED, str(error)))
        answers = self._answer([_unwrapped(message) for message in admitted]) if admitted else []
        if not any(MASKING in message.content for message in admitted):
            return replies + answers  # of which one may be the sum of several
        for message in reversed(admitted):
            answer = answers.pop()  # so that only one is ever held in both forms
            masked = MASKING in message.content and not answer.has_error()
            replies.append(self._mask(message, answer) if masked else answer)
        return replies

    def held(self, message: Message) -> Client | None:
        """The state of this message's site in this message's round."""
        return self._rounds.get(_round_of(message), {}).get(message.metadata.dst_node_id)

    def hold(self, message: Message, client: Client) -> None:
        """Keeps that state, and forgets the secrets left over from older rounds."""
        clients = self._rounds.pop(_round_of(message), {})
        clients[message.metadata.dst_node_id] = client
        self._rounds[_round_of(message)] = clients
        if len(self._rounds) > ROUNDS_AT_ONCE:
            del self._rounds[next(iter(self._rounds))]

    def _client(self, message: Message) -> Client:
        client = self.held(message)
        if client is None or client.stage != stage_of(message):
            raise ProtocolError("The site is not at this stage of the round, and repeats none.")
        return client

    def _admit(self, message: Message) -> None:
        masked = MASKING in message.content
        self._guard.admit(message, self._client(message).terms if masked else None)

    def _respond(self, message: Message) -> Message:
        site, request = message.metadata.dst_node_id, field_of(message, "request", bytes)
        if stage_of(message) == "keys":
            client = Client(site=site, identity=self._guard.identity)
            reply = client.respond(request)
            self._guard.admit(message, client.terms)
            self.hold(message, client)
        else:
            reply = self._client(message).respond(request, pair_cache=self._pairs)
        return Message(RecordDict({MASKING: ConfigRecord({"reply": reply})}), reply_to=message)

    def _mask(self, message: Message, answer: Message) -> Message:
        try:
            client = self._client(message)
            form, vector = flatten(answer.content, weight_key=field_of(message, "weight-key", str))
            words = client.mask(
                field_of(message, "request", bytes),
                encode(vector, cohort_size=client.terms.cohort_size),
                binding=self._guard.binding(message),
            )
        except ProtocolError as error:
            return failure(message, Failure.REFUSED, str(error))
        except InputError as error:
            return failure(message, Failure.DIVERGED, str(error))
        terms = ConfigRecord(
            {"reply": b"", "form": form_to_text(form), "receipt": receipt_for(message)}
        )
        masked = pack({VALUES: np.asarray(words)})
        return Message(RecordDict({MASKING: terms, MASKED: masked}), reply_to=message)


def masking_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A Flower client mod: the app's arrays and metrics leave only masked, for a `SecureGrid`."""
    masking = Masking(lambda requests: [call_next(requests[0], context)], Guard())
    if MASKING in context.state:
        stored = context.state.config_records[MASKING]["client"]
        assert isinstance(stored, bytes)
        masking.hold(message, Client.from_bytes(stored))
    (reply,) = masking([message])
    if client := masking.held(message):
        context.state[MASKING] = ConfigRecord({"client": client.to_bytes()})
    return reply


def stage_of(message: Message) -> object:
    """The protocol stage that a request belongs to, or None if it is not masked."""
    record = message.content.get(MASKING)
    return None if record is None else record.get("stage", "")


def receipt_for(request: Message) -> bytes:
    """Ties a masked vector, which has no header, to the one request that it answers."""
    return hashlib.sha256(field_of(request, "request", bytes)).digest()


def field_of(message: Message, key: str, kind: type, *, record: str = MASKING) -> Any:
    found = message.content.get(record)
    value = None if found is None else found.get(key)
    if not isinstance(value, kind):
        raise ProtocolError(f"The message lacks a valid {key!r}.")
    return value


def _round_of(message: Message) -> tuple[str, str]:
    return message.metadata.message_type, message.metadata.group_id


def _unwrapped(message: Message) -> Message:
    if MASKING not in message.content:
        return message
    records = {
        name: each for name, each in message.content.items() if name not in (MASKING, SUMMED)
    }
    return Message(content=RecordDict(records), metadata=message.metadata)  # type: ignore[call-overload,no-any-return]
