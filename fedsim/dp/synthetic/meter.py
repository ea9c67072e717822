"""Every read of the private rows, each paid from a zCDP budget that was booked beforehand.

Later reads are chosen from earlier answers. That costs nothing more so long as the costs never
add up to more than was booked (the Renyi filter of Feldman and Zrnic 2021), which is enforced here.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.discovery.heavy_hitters import spell_frequent_values
from fedsim.dp.mechanisms.race import race
from fedsim.dp.mechanisms.selection import rate_for
from fedsim.dp.queries.axes import Axis, Fingerprints, numbers_of, texts_of
from fedsim.dp.queries.noisy_sum import Answer, Measurement, NoisySum, TableNoisySum, add_noise
from fedsim.dp.queries.sums import STEPS_PER_UNIT, Counts
from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic.junction import Clique
from fedsim.dp.synthetic.network import Floats, tabulate
from fedsim.errors import BudgetExceededError

MOST_FREQUENT_VALUES = 2000
_CELLS_A_CALL = 2**23  # over all sites
_ROUNDING = 1e-9  # held back, so that rounding in the shares cannot overspend


@dataclass(frozen=True)
class Candidate:
    """A marginal that might be measured: the model's estimate of it, and the error to forgive."""

    clique: Clique
    estimate: Floats
    penalty: float
    weight: int = 1


class Meter:
    """Reads rows through a noisy sum alone. Costs are shares of `rho`; infinite `rho` is exact."""

    def __init__(self, noisy_sum: NoisySum, *, rho: float, sites: int = 1) -> None:
        self._noisy_sum = noisy_sum
        self._most_cells = _CELLS_A_CALL // sites
        self._rho = rho * (1 - 2 * _ROUNDING)
        self.left = 1.0

    def deviation(self, share: float) -> float:
        """The noise to expect on counts that are bought with this share."""
        return self._multiplier(share) * self._noisy_sum.noise_factor

    def counts(self, requests: Sequence[tuple[Sequence[Axis], float]]) -> list[Answer]:
        """A noisy table of counts for each request: its axes, and the share to pay for it."""
        self._pay([share for _, share in requests])
        answers: list[Answer] = []
        call: list[Measurement] = []
        cells = 0
        for axes, share in requests:
            query = Counts(axes=tuple(axes))
            if call and cells + query.size > self._most_cells:
                answers += self._noisy_sum(call)
                call, cells = [], 0
            call.append(Measurement(query=query, noise_multiplier=self._multiplier(share)))
            cells += query.size
        return answers + self._noisy_sum(call) if call else answers

    def frequent_values(
        self, shares: Mapping[Fingerprints, float]
    ) -> dict[Fingerprints, list[Any]]:
        """The texts or numbers that many rows hold in each column, commonest first."""
        return {a: list(found) for a, found in spell_frequent_values(self.counts, shares).items()}

    def _multiplier(self, share: float) -> float:
        return 1 / math.sqrt(2 * self._rho * share)

    def _pay(self, shares: Sequence[float]) -> None:
        cost = math.fsum(shares)
        if not (all(share > 0 for share in shares) and cost <= self.left + _ROUNDING):
            raise BudgetExceededError(
                f"A synthesiser asked for {cost:.3g} of its budget with {self.left:.3g} left."
            )
        self.left -= cost


class TableMeter(Meter):
    """Reads one table, which allows two mechanisms that need exact counts inside.

    `threshold_delta` is the chance, booked beside `rho`, that a value held by one row is listed.
    """

    def __init__(
        self, table: pd.DataFrame, *, rho: float, threshold_delta: float, stream: SecretStream
    ) -> None:
        super().__init__(TableNoisySum(table, stream=stream), rho=rho)
        self._table = table
        self._threshold_delta = threshold_delta
        self._stream = stream
        self._axes: tuple[Axis, ...] | None = None
        self._exact: dict[Clique, NDArray[np.int64]] = {}

    def frequent_values(
        self, shares: Mapping[Fingerprints, float]
    ) -> dict[Fingerprints, list[Any]]:
        """Noisy counts of the values present, kept above a threshold (Wilkins et al. 2024)."""
        if not shares or not (self._threshold_delta or math.isinf(self._rho)):
            return super().frequent_values(shares)
        self._pay(list(shares.values()))
        chance, self._threshold_delta = self._threshold_delta / len(shares), 0.0
        deviations = -NormalDist().inv_cdf(chance) if chance else 0.0
        return {
            axis: self._above_threshold(axis, self._multiplier(share), deviations)
            for axis, share in shares.items()
        }

    def _above_threshold(self, axis: Fingerprints, sigma: float, deviations: float) -> list[Any]:
        column = self._table[axis.column]
        if axis.numeric:
            numbers = numbers_of(column) + 0.0
            values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        else:
            positions, texts = texts_of(column)
            values, counts = np.array(texts, object), np.bincount(positions[positions >= 0])
        noisy = add_noise(counts * STEPS_PER_UNIT, deviation=sigma, stream=self._stream)
        # The extra half covers the noise's discreteness, and hides lone values without noise too.
        kept = np.flatnonzero(noisy > 1.5 + deviations * sigma)
        # Ties fall in the values' own order: the order of the rows is private.
        ranked = sorted(zip((-noisy[kept]).tolist(), values[kept].tolist(), strict=True))
        return [value for _, value in ranked[:MOST_FREQUENT_VALUES]]

    def worst_estimated(
        self, axes: tuple[Axis, ...], candidates: Sequence[Candidate], *, picks: int, share: float
    ) -> list[Clique]:
        """Up to `picks` marginals with no column in common, by the exponential mechanism.

        Each pick costs `share`: at epsilon that mechanism is epsilon^2 / 8 zCDP (Cesar and Rogers
        2021). Scores are whole numbers, so one row moves each by exactly its weight at most.
        """
        scores = np.array([self._score(axes, candidate) for candidate in candidates], float)
        sensitivity = max(candidate.weight for candidate in candidates)
        epsilon = math.sqrt(8 * self._rho * share)
        chosen: list[Clique] = []
        left = list(range(len(candidates)))
        while left and len(chosen) < picks:
            self._pay([share])
            if math.isinf(epsilon):
                index = int(scores[left].argmax())
            else:
                rate = rate_for(epsilon, sensitivity)
                index = int(race(self._stream, scores[left], rate=rate)[0])
            chosen.append(candidates[left[index]].clique)
            taken = set(chosen[-1])
            left = [each for each in left if taken.isdisjoint(candidates[each].clique)]
        return chosen

    def _score(self, axes: tuple[Axis, ...], candidate: Candidate) -> int:
        if axes is not self._axes:
            codes = [axis.codes(self._table).astype(np.int32) for axis in axes]
            self._axes, self._cells, self._exact = axes, np.stack(codes), {}
            self._sizes = [axis.size for axis in axes]
        clique = candidate.clique
        if clique not in self._exact:
            self._exact[clique] = tabulate(self._cells, clique, self._sizes)
        error = np.abs(self._exact[clique] - np.rint(candidate.estimate).astype(np.int64)).sum()
        return candidate.weight * (int(error) - round(candidate.penalty))
