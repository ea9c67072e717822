"""Private set intersection, by an oblivious pseudorandom function on libsodium's Ed25519 group.

The label holder draws a secret `a`, and names the person with key x by a hash of x and a H(x). A
lending party draws `b` and sends b H(y) for each key y of its own. It gets back a b H(y), removes
`b`, and so has the names of its own people and of nobody else. Without `a` a name cannot be tied to
a guessed key, nor without `b` a point, if Diffie-Hellman is hard to decide and H acts at random.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from joblib import cpu_count
from nacl import bindings as sodium
from nacl.exceptions import CryptoError
from numpy.typing import NDArray

from fedsim.data.splits import Keys
from fedsim.errors import ProtocolError

Join = Literal["private", "plain"]
Points = NDArray[np.uint8]  # one after another

POINT_BYTES = sodium.crypto_core_ed25519_BYTES
_POINTS_A_TASK = 1000


@dataclass(frozen=True)
class Aliases:
    """For each person, the `tags` that name them in one join, and `pads` to hide one value with."""

    tags: Keys
    pads: Keys

    @classmethod
    def plain(cls, keys: Keys) -> Self:
        """Hides nothing from anyone who can guess a key."""
        return cls(keys, np.zeros_like(keys))

    @classmethod
    def of(cls, keys: Keys, points: Sequence[bytes]) -> Self:
        digests = (
            hashlib.blake2b(key + point, digest_size=16, person=b"fedsim alias").digest()
            for key, point in zip(_spelt(keys), points, strict=True)
        )
        return cls(*np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2).T)


class HolderSecret:
    """The label holder's half of one join."""

    def __init__(self) -> None:
        self._scalar = _fresh_scalar()

    def aliases(self, keys: Keys) -> Aliases:
        return Aliases.of(keys, _multiply(self._scalar, _spelt(keys), _hash_to_group))

    def evaluate(self, blinded: Points) -> Points:
        return _joined(_multiply(self._scalar, _split(blinded)))


class Blinding:
    """A lending party's half of one join. `points` are sorted, so their order tells nothing."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._scalar = keys, _fresh_scalar()
        points = _multiply(self._scalar, _spelt(keys), _hash_to_group)
        order = sorted(range(len(points)), key=points.__getitem__)
        self._places = np.argsort(order)
        self.points = _joined([points[each] for each in order])

    def aliases(self, evaluated: Points) -> Aliases:
        if evaluated.shape != self.points.shape:
            raise ProtocolError("The join must return one point for each that it was sent.")
        inverse = sodium.crypto_core_ed25519_scalar_invert(self._scalar)
        points = _multiply(inverse, _split(evaluated))
        return Aliases.of(self._keys, [points[each] for each in self._places])


def _fresh_scalar() -> bytes:
    """Never from a run's seed: no result depends on it."""
    wide = os.urandom(sodium.crypto_core_ed25519_NONREDUCEDSCALARBYTES)
    return sodium.crypto_core_ed25519_scalar_reduce(wide)


def _hash_to_group(key: bytes) -> bytes:
    """Elligator 2, with the cofactor cleared: every key lands in the one group of prime order.

    One map is not uniform on the group, and a second would cost a sixth more. The join does not
    need it: a point has at most a few preimages, which are easy to find, so a proof can turn
    uniform Diffie-Hellman challenges into hash values by rejection sampling.
    """
    digest = hashlib.blake2b(key, digest_size=POINT_BYTES, person=b"fedsim join").digest()
    return sodium.crypto_core_ed25519_from_uniform(digest)


def _multiply(
    scalar: bytes, items: Sequence[bytes], to_point: Callable[[bytes], bytes] = bytes
) -> list[bytes]:
    """libsodium refuses a point that is not canonical, in the group and other than the identity."""

    def task(start: int) -> list[bytes]:
        points = map(to_point, items[start : start + _POINTS_A_TASK])
        return [sodium.crypto_scalarmult_ed25519_noclamp(scalar, each) for each in points]

    try:
        with ThreadPoolExecutor(cpu_count()) as threads:  # the library releases the GIL
            done = threads.map(task, range(0, len(items), _POINTS_A_TASK))
            return [point for points in done for point in points]
    except CryptoError:
        raise ProtocolError("The join was sent a value that is not a point of its group.") from None


def _spelt(keys: Keys) -> list[bytes]:
    return [key.to_bytes(8, "little") for key in keys.tolist()]


def _split(points: Points) -> list[bytes]:
    data = points.tobytes()
    return [data[start : start + POINT_BYTES] for start in range(0, len(data), POINT_BYTES)]


def _joined(points: Sequence[bytes]) -> Points:
    return np.frombuffer(b"".join(points), np.uint8)
