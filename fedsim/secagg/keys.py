"""The round's keys and what is sealed under them, all on `cryptography`'s primitives.

A pair of sites makes one X25519 exchange, from which HKDF gives a channel key and a mask seed.
Each site also deals shares of two secrets. One gives the seed of its own mask. The other gives
the key of its escrow, which holds its pair seeds. Bonawitz et al. share a second private key
instead; an escrow discloses the same seeds, for half the exchanges and none at the server.
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.errors import ProtocolError

KEY_BYTES = 32
SECRET_LIMBS = 16
SHARE_BYTES = 2 * SECRET_LIMBS
TAG_BYTES = 16
BOX_BYTES = 2 * SHARE_BYTES + TAG_BYTES
FINGERPRINT_BYTES = 16

# A channel key and a mask seed.
Pair = tuple[bytes, bytes]

_HASH = SHA256()

_CURVE_PRIME = 2**255 - 19
_LOW_ORDER = {
    0,
    1,
    _CURVE_PRIME - 1,
    0xB8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}

# The sites of one process mostly parse the same public keys.
_public_key = lru_cache(maxsize=4096)(X25519PublicKey.from_public_bytes)


class PairCache:
    """Lets two sites that one process simulates make their key exchange once between them.

    Every message stays the same, bit for bit. The cache holds the latest round's pair secrets,
    so it is only for a process that already holds all those sites' secrets.

    Example:
        >>> from fedsim import secagg
        >>> cache = secagg.PairCache()  # pass it to a LocalRound, or to each Client.respond
        >>> cache.of_round(b"round 1")
        {}
    """

    def __init__(self) -> None:
        self._round_id = b""
        self._pairs: dict[bytes, Pair] = {}

    def of_round(self, round_id: bytes) -> dict[bytes, Pair]:
        """Forgets any other round.

        Args:
            round_id: The digest of the round's terms.

        Returns:
            The pair secrets that have been agreed in it so far.
        """
        if round_id != self._round_id:
            self._round_id, self._pairs = round_id, {}
        return self._pairs


def is_usable(key: bytes) -> bool:
    """Whether `agree` would take this key, at none of its cost. No secret rests on this."""
    point = int.from_bytes(key, "little") % 2**255 % _CURVE_PRIME
    return len(key) == KEY_BYTES and point not in _LOW_ORDER


def agree(
    private_key: X25519PrivateKey,
    *,
    site: int,
    round_keys: Mapping[int, bytes],
    round_id: bytes,
    cache: PairCache | None = None,
) -> dict[int, Pair]:
    """The secrets that `site` has with each other site, bound to the round and to both keys."""
    known = cache.of_round(round_id) if cache else {}
    own_key, pairs = round_keys[site], {}
    for peer, key in round_keys.items():
        if peer == site:
            continue
        label = b"pair" + (own_key + key if site < peer else key + own_key)
        pair = known.pop(label, None)
        if pair is None:
            try:
                shared = private_key.exchange(_public_key(key))
            except ValueError:
                raise ProtocolError(f"Site {peer}'s round key is of low order.") from None
            pair = known[label] = _two_keys(shared, round_id, label)
        pairs[peer] = pair
    return pairs


def key_and_commitment(secret: bytes, round_id: bytes) -> tuple[bytes, bytes]:
    """The key that a dealt secret stands for, and a public value to check a rebuilt one by."""
    return _two_keys(secret, round_id, b"dealt secret")


def fingerprint(seed: bytes) -> bytes:
    """A public value by which a pair seed from one site's escrow is checked against the other's."""
    return hashlib.sha256(b"pair seed" + seed).digest()[:FINGERPRINT_BYTES]


def seal(key: bytes, sender: int, plaintext: bytes) -> bytes:
    """The sender is the nonce, so each sender may seal once under a key."""
    return AESGCM(key).encrypt(sender.to_bytes(12), plaintext, None)


def unseal(key: bytes, sender: int, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sender.to_bytes(12), sealed, None)
    except InvalidTag:
        raise ProtocolError(f"What site {sender} sealed is forged or damaged.") from None


def _two_keys(secret: bytes, round_id: bytes, label: bytes) -> tuple[bytes, bytes]:
    derived = HKDF(_HASH, 2 * KEY_BYTES, round_id, label).derive(secret)
    return derived[:KEY_BYTES], derived[KEY_BYTES:]
