"""The randomness that deals rows to sites and holds some out."""

import os
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.randomness import SecretStream


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """Follows from `secret` and the seed together, or with no secret from the public seed alone.

    In a sorted file one changed value shifts the place of many rows. A public permutation would
    then move them all between sites and splits, where under a secret one every order is alike.
    """

    seed: int
    secret: bytes | None = field(default=None, repr=False)

    @classmethod
    def fresh(cls, seed: int, *, reproducible: bool = False) -> Self:
        return cls(seed=seed, secret=None if reproducible else os.urandom(32))

    def lots(self, purpose: str, count: int) -> NDArray[np.uint64] | None:
        """Independent secret numbers, the same for the same purpose; None if there is no secret."""
        if self.secret is None:
            return None
        return SecretStream(self.secret).derive(self.seed, purpose).words(count)
