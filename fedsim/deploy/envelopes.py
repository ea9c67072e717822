"""What passes between the coordinator and a site's process.

A request is signed by the coordinator for one site of one federation, so that neither the
SuperLink nor anything else that can reach a site's socket can spend its budget.
"""

import hashlib
from typing import Annotated, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import RecordDict
from pydantic import Field

from fedsim.clients.masking import ROUNDS_AT_ONCE
from fedsim.clients.messages import Failure
from fedsim.deploy.federation import Federation
from fedsim.deploy.flower.records import records_from_bytes
from fedsim.deploy.keys import verifying_key
from fedsim.deploy.packing import Packed, pack, unpack
from fedsim.deploy.proposal import MAX_ROWS
from fedsim.errors import ProtocolError
from fedsim.secagg.identity import SIGNATURE_BYTES

MAX_PROPOSAL = 1 << 22
MAX_REASON = 1000

Count = Annotated[int, Field(ge=0, le=MAX_ROWS)]
Reason = Annotated[str, Field(max_length=MAX_REASON)]


class SiteQuestion(Packed):
    """One Flower message, without the addresses that a site would have to take on trust."""

    purpose: str = Field(pattern=r"^(train|(train|query)\.[A-Za-z][A-Za-z0-9_]{0,63})$")
    number: int = Field(ge=0, lt=10**9)
    content: bytes

    @property
    def sum_name(self) -> str:
        return f"{self.purpose} {self.number}"


class SiteAnswer(Packed):
    """Has `content`, or else a `failure` code and its reason."""

    content: bytes = b""
    failure: int = Field(default=0, ge=0, lt=1000)
    reason: Reason = ""


class SiteRequest(Packed):
    """With no proposal it asks for the site's counts; with no questions, for its consent.

    The proposal comes every time, so that a site that was restarted needs nothing else.
    """

    format: Literal[1] = 1
    proposal: str = Field(default="", max_length=MAX_PROPOSAL)
    questions: tuple[SiteQuestion, ...] = Field(default=(), max_length=ROUNDS_AT_ONCE)
    status: bool = False  # asks for that alone


class SiteStatus(Packed):
    version: str = Field(max_length=40)
    epsilon_left: float
    delta_left: float
    waiting: Count  # runs, for approval


class Reply(Packed):
    format: Literal[1] = 1
    refusal: Reason = ""
    waiting: str = Field(default="", pattern=r"^[0-9a-f]{0,64}$")  # for approval, under this code
    status: SiteStatus | None = None
    counts: tuple[Count, Count] | None = None  # of training and held-out units
    answers: tuple[SiteAnswer, ...] = Field(default=(), max_length=ROUNDS_AT_ONCE)

    def answer(self, place: int) -> SiteAnswer:
        """To the question in that place, or else a failure that says why there is none."""
        if not self.refusal and place < len(self.answers):
            return self.answers[place]
        why = "The run waits for its operator's approval." if self.waiting else "It gave no answer."
        return SiteAnswer(failure=Failure.REFUSED.value, reason=self.refusal or why)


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


def content_of(part: SiteQuestion | SiteAnswer) -> RecordDict:
    try:
        return records_from_bytes(part.content)
    except ValueError:
        raise ProtocolError("The message's records are malformed.") from None


def _statement(body: bytes, federation: Federation, site: int) -> bytes:
    return (
        f"fedsim request {federation.fingerprint} {site} ".encode() + hashlib.sha256(body).digest()
    )
