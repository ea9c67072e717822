"""Long-lived signing keys, which stop a server from speaking for a site."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedsim.errors import ProtocolError

SIGNATURE_BYTES = 64

Roster = Mapping[int, Ed25519PublicKey]


@dataclass(frozen=True)
class Identity:
    """What lets a site tell other sites from a server that speaks for them.

    Args:
        signing_key: The site's own Ed25519 key.
        roster: Every site's public key, by number. It must not come from the server.
    """

    signing_key: Ed25519PrivateKey
    roster: Roster


def key_statement(round_id: bytes, site: int, key: bytes) -> bytes:
    """What a site signs to claim a round key."""
    return b"fedsim round key" + _digest(round_id, site, key)


def survivors_statement(round_id: bytes, binding: bytes, keys: Mapping[int, bytes]) -> bytes:
    """What a site signs to agree on the survivors, whose round keys `keys` holds."""
    return b"fedsim survivors" + _digest(round_id, binding, sorted(keys.items()))


def has_signed(roster: Roster, site: int, signature: bytes, statement: bytes) -> bool:
    try:
        roster[site].verify(signature, statement)
    except (KeyError, InvalidSignature):
        return False
    return True


def check_key(roster: Roster, round_id: bytes, site: int, key: bytes, signature: bytes) -> None:
    if not has_signed(roster, site, signature, key_statement(round_id, site, key)):
        raise ProtocolError(f"Site {site}'s round key is not signed by it for this round.")


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(msgpack.packb(parts)).digest()
