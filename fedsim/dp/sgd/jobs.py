"""What the trainer is given: one party's rows, and the steps to take on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.datasets import DatasetShard
from fedsim.dp.sgd.settings import StepPlan
from fedsim.errors import InputError
from fedsim.reprs import abridged


@dataclass(frozen=True, eq=False)
class Shard:
    """One party's rows. Contiguous float32 and int64 arrays are used without a copy.

    Args:
        features: [rows, ...] of numbers or tokens.
        targets: One for each row: whole numbers for classes, or floats.
        units: Each row's person, numbered from 0, with one person's rows adjacent. A person is
            sampled as a whole, and the mean of their rows' gradients is clipped. Without it, each
            row is a unit.

    Example:
        >>> import numpy as np
        >>> from fedsim.dp import sgd
        >>> sgd.Shard(np.eye(3), np.array([0, 1, 1]), units=np.array([0, 0, 1])).unit_count
        2
    """

    features: NDArray[np.number]
    targets: NDArray[np.number]
    units: NDArray[np.integer] | None = None

    __repr__ = abridged

    def __post_init__(self) -> None:
        for name in ("features", "targets"):
            object.__setattr__(self, name, _numbers(getattr(self, name), name))
        rows = len(self.features)
        if len(self.targets) != rows:
            raise InputError(f"There are {rows} rows of features but {len(self.targets)} targets.")
        if self.units is not None:
            rises = np.diff(self.units, prepend=-1)
            if len(rises) != rows or (rises[:1] != 1).any() or ((rises != 0) & (rises != 1)).any():
                raise InputError(
                    "units must give every row's person, numbered from 0 in order of appearance, "
                    "with each person's rows adjacent."
                )

    def __len__(self) -> int:
        return len(self.features)

    @property
    def unit_count(self) -> int:
        """How many records or persons there are."""
        return len(self.features) if self.units is None else len(self.unit_starts) - 1

    @cached_property
    def unit_starts(self) -> NDArray[np.intp]:
        """The first row of each unit, then the number of rows."""
        if self.units is None:
            return np.arange(len(self.features) + 1)
        return np.flatnonzero(np.diff(self.units, prepend=-1, append=-2))


def _numbers(values: Any, name: str) -> NDArray[Any]:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise InputError(f"The {name} must be numbers, not {array.dtype}. Encode them first.")
    if array.dtype.kind != "f":
        return np.ascontiguousarray(array, np.int64)
    if array.dtype != np.float32:
        with np.errstate(over="ignore"):  # a warning would tell of a private value
            array = array.astype(np.float32)
    return np.ascontiguousarray(array)


@dataclass(frozen=True, eq=False)
class Job:
    """One party's work for a `Trainer`.

    Args:
        shard: The examples, as arrays or as a Dataset.
        plan: The steps to take on them.
        stream: The only source of the job's samples and noise.
        learning_rate: One number, or one for each step.
        offset: Added to every gradient after clipping and noise, so it must not depend on private
            data except through earlier releases.
        public_size: Stands for the number of units, where that is not public.

    Example:
        >>> import numpy as np
        >>> from fedsim import dp
        >>> from fedsim.dp import sgd
        >>> shard, plan = sgd.Shard(np.eye(8), np.zeros(8)), sgd.StepPlan(0.25, steps=10)
        >>> sgd.Job(shard, plan, dp.SecretStream(), learning_rate=0.1).expected_batch
        2.0
    """

    shard: Shard | DatasetShard
    plan: StepPlan
    stream: SecretStream
    learning_rate: float | NDArray[np.floating] = 1.0
    offset: NDArray[np.floating] | None = None
    public_size: int | None = None

    __repr__ = abridged

    def __post_init__(self) -> None:
        rates, steps = self.learning_rate, self.plan.steps
        if isinstance(rates, np.ndarray) and rates.shape != (steps,):
            raise InputError(f"There are {rates.size} learning rates for {steps} steps.")

    @property
    def expected_batch(self) -> float:
        """In units. It is public, and divides every step's sum."""
        return self.plan.sampling_rate * (self.public_size or self.shard.unit_count or 1)
