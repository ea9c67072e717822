"""What nodes and the coordinator say to the link, and how a node proves who it is."""

import base64
import time
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from pydantic import Field

from fedsim.deploy.packing import MAX_ENVELOPE, Packed

PREFIX = "/v1/mail/"
KEY_HEADER, PROOF_HEADER = "fedsim-node", "fedsim-proof"

HOLD_SECONDS = 10  # for which the link holds a call that it has no news for
BEAT_SECONDS = 4  # between heartbeats, and for each to be answered
SILENT_SECONDS = 3 * BEAT_SECONDS  # after which a node is offline
CLOCK_SECONDS = 300  # by which a node's clock may be off
LARGEST_PIECE = 1 << 23

Name = Annotated[bytes, Field(max_length=32)]
Size = Annotated[int, Field(ge=0, le=MAX_ENVELOPE)]


class NodeCall(Packed):
    """The node holds `held` bytes of this `letter`, and can take `most` more.

    Once it has a `reply`, named by its digest, `piece` is the part of it that starts at `offset`.
    """

    letter: Name = b""
    held: Size = 0
    most: int = Field(ge=1, le=LARGEST_PIECE)
    reply: Name = b""
    size: Size = 0
    offset: Size = 0
    piece: bytes = b""


class Handover(Packed):
    """The `letter` that wants an answer, if any: its next `piece`, and how much of that is in."""

    letter: Name = b""
    size: Size = 0
    piece: bytes = b""
    received: Size = 0


class Heartbeat(Packed):
    serving: bool  # whether the site's own process is there


class Presence(Packed):
    """A site as the link sees it. Its `clock` is so many seconds ahead of the link's."""

    online: bool
    serving: bool
    stock: bool
    clock: float | None


class Presences(Packed):
    sites: tuple[Presence, ...]


class Wanted(Packed):
    """The letters that the coordinator waits for, by site. The link drops all others."""

    letters: tuple[tuple[int, bytes], ...]


class Collected(Packed):
    """Some replies; the letters that the link `lacks`; and for how long sites have been `away`."""

    replies: tuple[tuple[int, bytes], ...]
    lacks: tuple[int, ...]
    away: tuple[tuple[int, float], ...]


def proof_by(key: ec.EllipticCurvePrivateKey) -> str:
    """The time, signed. As with Flower's own nodes, only TLS ever carries it."""
    now = f"{time.time():.3f}"
    signature = key.sign(_statement(now), ec.ECDSA(SHA384()))
    return f"{now} {base64.b64encode(signature).decode()}"


def clock_in(proof: str, key: ec.EllipticCurvePublicKey) -> float | None:
    """How far the signer's clock is ahead, or None if this key did not sign it."""
    try:
        then, signature = proof.split()
        key.verify(base64.b64decode(signature), _statement(then), ec.ECDSA(SHA384()))
        return float(then) - time.time()
    except (ValueError, InvalidSignature):
        return None


def _statement(now: str) -> bytes:
    return f"fedsim node at {now}".encode()
