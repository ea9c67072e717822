"""Which sites each round asks. Cohorts drawn from the seed are public, and amplify nothing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.randomness import SecretStream
from fedsim.plan.clock import Buffer

# Column scales and held-out scores gain little from more sites than this.
MOST_SITES_SURVEYED = 1000

_COHORT_STREAM, _TURN_STREAM = 0xC0, 0xC3


@dataclass(frozen=True, kw_only=True)
class Cohorts:
    """`size` of the `candidates` a round: at random, in turn if `cyclic`, or as in `buffers`.

    If `secret_rate` is set, a round has a Poisson sample.
    """

    candidates: tuple[int, ...]
    size: int
    seed: int
    secret_rate: float | None = None
    cyclic: bool = False
    buffers: tuple[Buffer, ...] = ()

    @cached_property
    def _candidates(self) -> NDArray[np.int64]:
        return np.array(self.candidates)

    @cached_property
    def _turns(self) -> NDArray[np.int64]:
        return np.random.default_rng([self.seed, _TURN_STREAM]).permutation(self._candidates)

    def eligible(self, number: int) -> tuple[int, ...]:
        """The sites that round `number` may ask."""
        if self.secret_rate is not None or self.size == len(self.candidates):
            return self.candidates
        if self.buffers:
            return tuple(self.buffers[number - 1].starts)
        if self.cyclic:
            places = np.arange((number - 1) * self.size, number * self.size) % len(self._turns)
            return tuple(np.sort(self._turns[places]).tolist())
        return _sample(self._candidates, self.size, seed=self.seed, number=number)

    def draw(self, number: int, stream: SecretStream) -> tuple[int, ...]:
        if self.secret_rate is None:
            return self.eligible(number)
        # Strictly below the rate, even after the uniform values' rounding.
        chosen = stream.uniform(len(self.candidates)) + 2.0**-53 <= self.secret_rate
        return tuple(self._candidates[chosen].tolist())

    def rounds_by_site(self, rounds: int) -> Counter[int]:
        if self.secret_rate is not None or self.size == len(self.candidates):
            return Counter(dict.fromkeys(self.candidates, rounds))
        return Counter(site for number in range(rounds) for site in self.eligible(number + 1))

    def patterns(self, rounds: int) -> set[tuple[int, ...]]:
        """Each set of rounds, counted from 0, that some site is planned for."""
        if self.size == len(self.candidates):
            return {tuple(range(rounds))}
        by_site = defaultdict(list)
        for number in range(rounds):
            for site in self.eligible(number + 1):
                by_site[site].append(number)
        return {*map(tuple, by_site.values())}


def survey(sites: Sequence[int], *, seed: int) -> tuple[int, ...]:
    """The sites that a one-off query goes to."""
    return _sample(np.array(sites, np.int64), MOST_SITES_SURVEYED, seed=seed, number=0)


def _sample(sites: NDArray[np.int64], size: int, *, seed: int, number: int) -> tuple[int, ...]:
    rng = np.random.default_rng([seed, _COHORT_STREAM, number])
    return tuple(np.sort(rng.choice(sites, min(size, len(sites)), replace=False)).tolist())
