"""The one source of secret randomness: noise, Poisson samples and keys."""

import builtins
import hmac
import json
import os
from typing import NoReturn

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

Label = str | int

_ZEROS = memoryview(bytes(1 << 18))


class SecretStream:
    """Secret random bits, by AES-256 in counter mode. A stream cannot be copied or pickled.

    Args:
        key: 32 secret bytes. By default they come from the operating system.

    Example:
        >>> from fedsim import dp
        >>> dp.SecretStream().uniform(3).shape
        (3,)
        >>> dp.SecretStream.from_seed(0).bytes(8) == dp.SecretStream.from_seed(0).bytes(8)
        True
    """

    def __init__(self, key: builtins.bytes | None = None) -> None:
        self._key = os.urandom(32) if key is None else key
        self._cipher: CipherContext | None = None

    @classmethod
    def from_seed(cls, seed: int, *labels: Label) -> "SecretStream":
        """A repeatable stream. Whoever knows the seed knows the noise: this is not private.

        Args:
            seed: Any whole number.
            labels: Words or numbers that tell one seed's streams apart.

        Returns:
            The stream, at its start.
        """
        return cls(b"fedsim reproducible stream").derive(seed, *labels)

    def derive(self, *labels: Label) -> "SecretStream":
        """An independent stream. The same labels give the same stream, so use them once.

        Args:
            labels: Words or numbers that name one use.

        Returns:
            The new stream. This one does not advance.
        """
        return SecretStream(hmac.digest(self._key, json.dumps(labels).encode(), "sha256"))

    def fill(self, array: NDArray[np.number]) -> None:
        """Overwrites an array with random bits.

        Args:
            array: A C-contiguous array of numbers.
        """
        if not array.size:
            return
        if self._cipher is None:
            self._cipher = Cipher(algorithms.AES(self._key), modes.CTR(bytes(16))).encryptor()
        target = array.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            piece = target[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)

    def words(self, count: int) -> NDArray[np.uint64]:
        """Draws uniform 64-bit words.

        Args:
            count: How many.

        Returns:
            A flat array.
        """
        words = np.empty(count, np.uint64)
        self.fill(words)
        return words

    def bytes(self, count: int) -> builtins.bytes:
        """Draws bytes, as for a key.

        Args:
            count: How many.

        Returns:
            The bytes.
        """
        octets = np.empty(count, np.uint8)
        self.fill(octets)
        return octets.tobytes()

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Draws uniform numbers.

        Args:
            count: How many.

        Returns:
            Multiples of 2^-53 in [0, 1).
        """
        return (self.words(count) >> np.uint64(11)) * 2.0**-53

    def __reduce__(self) -> NoReturn:
        raise TypeError("A SecretStream cannot be copied: the copy would repeat its noise.")
