"""The noisy-sum callback: the only way in which an algorithm built on queries reads rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.dp.events import Gaussian
from fedsim.dp.noise import discrete_gaussian, smoothed_sigma
from fedsim.dp.queries.query import STEPS_PER_UNIT, Query
from fedsim.dp.queries.rows import CodedTable
from fedsim.dp.randomness import SecretStream
from fedsim.settings import Settings

if TYPE_CHECKING:
    import pandas as pd


class Measurement(Settings):
    """A query, and the deviation of the noise on each cell. Zero is exact, and not private."""

    query: Query
    noise_multiplier: float = Field(ge=0)

    def event(self) -> Gaussian:
        return Gaussian(noise_multiplier=self.noise_multiplier)


@dataclass(frozen=True)
class Answer:
    """A noisy sum.

    Args:
        values: The totals, in the query's shape.
        deviation: That of the noise which each really has.
        sites: The numbers of the sites whose rows are in it, if it is a sum across sites.
    """

    values: NDArray[np.float64]
    deviation: float
    sites: tuple[int, ...] = ()


class NoisySum(Protocol):
    """Answers measurements over all rows, each at the privacy cost of its `event()`.

    The caller books that cost before asking. Across sites a call is one secure sum, so ask for
    many measurements at once, and expect a deviation above the multiplier. Where the unit of
    privacy is a person, it caps each person's rows and raises the noise to match.
    """

    @property
    def noise_factor(self) -> float:
        """The expected ratio of an answer's deviation to its noise multiplier."""

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]: ...


def add_noise(
    steps: NDArray[np.int64], *, deviation: float, stream: SecretStream
) -> NDArray[np.float64]:
    """One party's exact answer plus exact discrete Gaussian noise, in the query's units."""
    if deviation > 0:
        sigma = smoothed_sigma(deviation * STEPS_PER_UNIT)
        steps = steps + discrete_gaussian(stream, sigma=sigma, size=steps.size).reshape(steps.shape)
    return steps / STEPS_PER_UNIT


class TableNoisySum:
    """The noisy sum over one table, held by whoever calls it."""

    noise_factor = 1.0

    def __init__(self, table: "pd.DataFrame", *, stream: SecretStream | None = None) -> None:
        self._rows = CodedTable(table)
        self._stream = stream or SecretStream()

    def __call__(self, measurements: Sequence[Measurement]) -> list[Answer]:
        return [self._answer(each.query, each.noise_multiplier) for each in measurements]

    def _answer(self, query: Query, deviation: float) -> Answer:
        values = add_noise(query.steps(self._rows)[0], deviation=deviation, stream=self._stream)
        return Answer(values.reshape(query.shape), deviation)
