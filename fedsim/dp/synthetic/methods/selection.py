"""Choosing the marginals that the model gets most wrong, on one table or across sites."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.discovery import NoisyCounts, TableCounts
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.exponential_sampler import race
from fedsim.dp.mechanisms.selection import rate_for
from fedsim.dp.queries.axes import Axis
from fedsim.dp.synthetic.columns.domain import Domain
from fedsim.dp.synthetic.graphical.bayesian_network import tabulate
from fedsim.dp.synthetic.graphical.junction_tree import Clique
from fedsim.dp.synthetic.graphical.private_pgm import NoisyMarginal

MEAN_ABSOLUTE = math.sqrt(2 / math.pi)  # of a standard normal variable


@dataclass(frozen=True)
class Candidate:
    """A marginal that might be measured: the model's estimate of it, and the error to forgive."""

    clique: Clique
    estimate: Floats
    penalty: float
    weight: int = 1


def measure(
    counts: NoisyCounts, domain: Domain, shares: Mapping[Clique, float]
) -> dict[Clique, NoisyMarginal]:
    axes = domain.axes
    answers = counts([([axes[c] for c in clique], share) for clique, share in shares.items()])
    return {
        clique: NoisyMarginal(clique, answer.values.ravel(), answer.deviation**2)
        for clique, answer in zip(shares, answers, strict=True)
    }


def differs(
    observation: NoisyMarginal, estimate: Floats, sizes: Sequence[int], *, slack: float = 0.0
) -> bool:
    """Whether a measurement ties its columns together otherwise than the estimate does.

    One that does not would only copy noise into the model, as a dependence that the data lacks.
    `slack` is the estimate's own variance, for each row that it expects.
    """
    deviations = np.sqrt(observation.variance + slack * estimate + 0.01)
    residuals, freedom = (observation.counts - estimate) / deviations, len(estimate)
    shape = [sizes[column] for column in observation.clique]
    if len(shape) > 1:
        # The estimate's one-way totals are noisy too, so first let them move as they like.
        cells = np.indices(shape).reshape(len(shape), -1)
        members = np.hstack([np.eye(size)[own] for size, own in zip(shape, cells, strict=True)])
        moves = members * ((estimate + 1) / deviations)[:, None]
        moves /= np.linalg.norm(moves, axis=0)
        amounts, _, rank, _ = np.linalg.lstsq(moves.T @ moves, moves.T @ residuals, rcond=1e-10)
        residuals, freedom = residuals - moves @ amounts, max(freedom - int(rank), 1)
    # Three deviations of the chi-squared statistic's cube root (Wilson and Hilferty 1931).
    spread = 2 / (9 * freedom)
    return bool(np.cbrt(residuals @ residuals / freedom) > 1 - spread + 3 * math.sqrt(spread))


class Selector(Protocol):
    observations: dict[Clique, NoisyMarginal]
    """What has been measured so far, by the selector or by its caller."""

    def choose(self, candidates: Sequence[Candidate], *, picks: int, share: float) -> list[Clique]:
        """Up to `picks` candidates with no column in common, spending at most `share` on each."""


class ExponentialSelector:
    """Scores candidates on the table itself, and picks by the exponential mechanism.

    At epsilon that mechanism is epsilon^2 / 8 zCDP (Cesar and Rogers 2021). Scores are whole
    numbers, so one row moves each by exactly its weight at most.
    """

    def __init__(self, counts: TableCounts, axes: Sequence[Axis]) -> None:
        self.observations: dict[Clique, NoisyMarginal] = {}
        self._filter, self._stream = counts.filter, counts.stream
        self._cells = np.stack([axis.codes(counts.table).astype(np.int32) for axis in axes])
        self._sizes = [axis.size for axis in axes]
        self._exact: dict[Clique, NDArray[np.int64]] = {}

    def choose(self, candidates: Sequence[Candidate], *, picks: int, share: float) -> list[Clique]:
        scores = np.array([self._score(candidate) for candidate in candidates], float)
        sensitivity = max(candidate.weight for candidate in candidates)
        epsilon = math.sqrt(8 * self._filter.rho * share)
        chosen: list[Clique] = []
        left = list(range(len(candidates)))
        while left and len(chosen) < picks:
            self._filter.pay([share])
            if math.isinf(epsilon):
                index = int(scores[left].argmax())
            else:
                rate = rate_for(epsilon, sensitivity)
                index = int(race(self._stream, scores[left], rate=rate)[0])
            chosen.append(candidates[left[index]].clique)
            taken = set(chosen[-1])
            left = [each for each in left if taken.isdisjoint(candidates[each].clique)]
        return chosen

    def _score(self, candidate: Candidate) -> int:
        clique = candidate.clique
        if clique not in self._exact:
            self._exact[clique] = tabulate(self._cells, clique, self._sizes)
        error = np.abs(self._exact[clique] - np.rint(candidate.estimate).astype(np.int64)).sum()
        return candidate.weight * (int(error) - round(candidate.penalty))


class SurveySelector:
    """Measures every candidate once, cheaply, and from then on reads only those noisy sums.

    No one holds an exact pooled marginal, so there is nothing to score on. The survey is not
    lost: it is pooled with the later measurement of whatever is chosen.
    """

    def __init__(
        self, counts: NoisyCounts, domain: Domain, cliques: Sequence[Clique], *, share: float
    ) -> None:
        self.observations = measure(counts, domain, {c: share / len(cliques) for c in cliques})

    def choose(self, candidates: Sequence[Candidate], *, picks: int, share: float) -> list[Clique]:
        chosen: list[Clique] = []
        for candidate in sorted(candidates, key=self._score, reverse=True):
            if len(chosen) < picks and not any(set(candidate.clique) & set(c) for c in chosen):
                chosen.append(candidate.clique)
        return chosen

    def _score(self, candidate: Candidate) -> float:
        """A cautious estimate of the model's L1 error, less the penalty.

        A cell's true error is taken to have a variance in proportion to its size. The constant
        is fitted by moments, and lowered by its standard error so that noise alone scores little.
        """
        seen = self.observations[candidate.clique]
        squares = np.square(seen.counts - candidate.estimate) - seen.variance
        sizes = candidate.estimate + 1
        doubt = math.sqrt(2 * np.square(sizes * seen.variance).sum())
        scale = max(float(sizes @ squares) - doubt, 0.0) / float(sizes @ sizes)
        error = MEAN_ABSOLUTE * float(np.sqrt(scale * sizes).sum())
        return candidate.weight * (error - candidate.penalty)


def selector_for(
    counts: NoisyCounts, domain: Domain, cliques: Sequence[Clique], *, survey_share: float
) -> Selector:
    if isinstance(counts, TableCounts):
        return ExponentialSelector(counts, domain.axes)
    return SurveySelector(counts, domain, cliques, share=survey_share * counts.filter.left)
