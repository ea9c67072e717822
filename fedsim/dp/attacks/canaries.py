"""Canaries: mislabelled rows that a model can get right only by memorising them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedsim.dp.attacks.arguments import Flags, generator
from fedsim.dp.attacks.one_run import OneRunBound, audit_one_run
from fedsim.dp.attacks.signals import confidences
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError
from fedsim.reprs import abridged


@dataclass(frozen=True, kw_only=True, eq=False)
class Canaries:
    """A training set with canaries in it, and what is needed to audit a model trained on it.

    Attributes:
        features: The rows to train on, which hold the canaries that are members.
        targets: Their classes.
        public_size: Give this to `train_private`, since the number of rows varies with the coins.
        canary_features: Every canary, kept or not.
        canary_targets: Their wrong classes.
        members: Whether each canary was kept.
    """

    features: NDArray[np.number]
    targets: NDArray[np.number]
    public_size: int
    canary_features: NDArray[np.number]
    canary_targets: NDArray[np.number]
    members: Flags

    __repr__ = abridged

    def scores(self, model: nn.Module) -> Floats:
        """Measures how well a model knows the canaries.

        Args:
            model: The trained model.

        Returns:
            Its log odds of each canary's wrong class.
        """
        return confidences(model, self.canary_features, self.canary_targets)

    def audit(
        self,
        model: nn.Module,
        *,
        delta: float,
        guesses: int | None = None,
        confidence: float = 0.95,
    ) -> OneRunBound:
        """Guesses which canaries were kept, from the trained model alone.

        Args:
            model: The trained model.
            delta: The delta of the guarantee that is tested.
            guesses: How many canaries to guess, fixed beforehand. By default half.
            confidence: The least probability with which the result's bounds hold.

        Returns:
            A lower bound on epsilon.
        """
        guesses = len(self.members) // 2 if guesses is None else guesses
        return audit_one_run(
            self.scores(model), self.members, guesses=guesses, delta=delta, confidence=confidence
        )


def plant_canaries(
    features: ArrayLike, targets: ArrayLike, *, count: int, stream: SecretStream | None = None
) -> Canaries:
    """Gives `count` random rows a wrong class, and keeps each of them on the toss of a coin.

    Args:
        features: The rows, as an array, a tensor or a numeric table.
        targets: A whole-number class for each row.
        count: How many canaries to make.
        stream: The experiment's randomness. Give a seeded one to repeat it.

    Returns:
        The training set, and the canaries.

    Example:
        >>> import numpy as np
        >>> from fedsim.dp import attacks
        >>> canaries = attacks.plant_canaries(np.eye(100), np.arange(100) % 2, count=20)
        >>> canaries.members.shape, canaries.public_size
        ((20,), 90)
    """
    rows, labels = np.asarray(features), np.array(targets)
    if labels.dtype.kind not in "iu" or labels.shape != rows.shape[:1] or not labels.any():
        raise InputError(
            "Canaries need a whole-number class for each row, and two classes or more."
        )
    rng, classes = generator(stream), int(labels.max()) + 1
    count = checked_whole("count", count, at_most=len(labels))
    chosen = rng.choice(len(labels), count, replace=False)
    labels[chosen] = (labels[chosen] + rng.integers(1, classes, count)) % classes
    members, kept = rng.random(count) < 0.5, np.ones(len(labels), bool)
    kept[chosen] = members
    return Canaries(
        features=rows[kept],
        targets=labels[kept],
        public_size=len(labels) - count // 2,
        canary_features=rows[chosen],
        canary_targets=labels[chosen],
        members=members,
    )
