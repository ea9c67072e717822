"""What passes between the coordinator and a site's process: bounded, strictly typed MessagePack.

A request is signed by the coordinator for one site of one federation, so that neither the
SuperLink nor anything else that can reach a site's socket can spend its budget.
"""

import hashlib
from typing import Annotated, Literal, TypeVar

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import RecordDict
from pydantic import BaseModel, ConfigDict, Field

from fedsim.clients.masking import ROUNDS_AT_ONCE
from fedsim.deploy.federation import Federation
from fedsim.deploy.flower.records import records_from_bytes
from fedsim.deploy.keys import verifying_key
from fedsim.deploy.proposal import MAX_ROWS
from fedsim.errors import ProtocolError
from fedsim.secagg.identity import SIGNATURE_BYTES

MAX_PROPOSAL = 1 << 22
MAX_REASON = 1000

Count = Annotated[int, Field(ge=0, le=MAX_ROWS)]
Reason = Annotated[str, Field(max_length=MAX_REASON)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


Body = TypeVar("Body", bound=_Strict)


class SiteQuestion(_Strict):
    """One Flower message, without the addresses that a site would have to take on trust."""

    purpose: str = Field(pattern=r"^(train|query\.[A-Za-z][A-Za-z0-9_]{0,63})$")
    number: int = Field(ge=0, lt=10**9)
    content: bytes


class SiteAnswer(_Strict):
    """Has `content`, or else a `failure` code and its reason."""

    content: bytes = b""
    failure: int = Field(default=0, ge=0, lt=1000)
    reason: Reason = ""


class SiteRequest(_Strict):
    """With no proposal it asks for the site's counts; with no questions, for its consent.

    The proposal comes every time, so that a site that was restarted needs nothing else.
    """

    format: Literal[1] = 1
    proposal: str = Field(default="", max_length=MAX_PROPOSAL)
    questions: tuple[SiteQuestion, ...] = Field(default=(), max_length=ROUNDS_AT_ONCE)


class Reply(_Strict):
    format: Literal[1] = 1
    refusal: Reason = ""
    counts: tuple[Count, Count] | None = None  # of training and held-out units
    answers: tuple[SiteAnswer, ...] = Field(default=(), max_length=ROUNDS_AT_ONCE)


def sign_request(
    request: SiteRequest, key: Ed25519PrivateKey, *, federation: Federation, site: int
) -> bytes:
    body = pack(request)
    return key.sign(_statement(body, federation, site)) + body


def open_request(data: bytes, *, federation: Federation, site: int) -> SiteRequest:
    signature, body = data[:SIGNATURE_BYTES], data[SIGNATURE_BYTES:]
    key = verifying_key(federation.coordinator_key)
    try:
        key.verify(signature, _statement(body, federation, site))
    except InvalidSignature:
        raise ProtocolError(
            "The request is not signed for this site by the coordinator of the federation that "
            "it joined. Check that both have the same federation.json."
        ) from None
    return unpack(SiteRequest, body)


def pack(body: _Strict) -> bytes:
    packed: bytes = msgpack.packb(body.model_dump())
    return packed


def unpack(kind: type[Body], data: bytes) -> Body:
    try:
        values = msgpack.unpackb(data, use_list=False, max_array_len=8, max_map_len=8)
        return kind.model_validate(values)
    except (ValueError, msgpack.UnpackException):
        raise ProtocolError(
            "The message is malformed, or from another version of fedsim."
        ) from None


def content_of(part: SiteQuestion | SiteAnswer) -> RecordDict:
    try:
        return records_from_bytes(part.content)
    except ValueError:
        raise ProtocolError("The message's records are malformed.") from None


def plain(text: str) -> str:
    """Another party's words, made safe for a terminal or a log."""
    return "".join(character if character.isprintable() else " " for character in text)


def _statement(body: bytes, federation: Federation, site: int) -> bytes:
    return (
        f"fedsim request {federation.fingerprint} {site} ".encode() + hashlib.sha256(body).digest()
    )
