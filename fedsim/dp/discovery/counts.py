"""Noisy counts of rows, each paid for through a privacy filter."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries.axes import Axis, Fingerprints, numbers_of, texts_of
from fedsim.dp.queries.noisy_sum import Answer, Measurement, NoisySum, TableNoisySum
from fedsim.dp.queries.sums import Counts
from fedsim.dp.randomness import SecretStream

if TYPE_CHECKING:
    import pandas as pd

MOST_FREQUENT_VALUES = 2000
CELLS_A_CALL = 2**23  # over all sites


class NoisyCounts:
    """Reads rows through `noisy_sum` alone, which adds up `sites` parties' answers."""

    def __init__(self, noisy_sum: NoisySum, privacy_filter: PrivacyFilter, *, sites: int = 1):
        self.filter = privacy_filter
        self._noisy_sum = noisy_sum
        self._most_cells = CELLS_A_CALL // sites

    def deviation(self, share: float) -> float:
        """The noise to expect on counts that are bought with this share."""
        return self.filter.noise_multiplier(share) * self._noisy_sum.noise_factor

    def share_for(self, deviation: float) -> float:
        """The share that buys counts with this much noise."""
        return self.filter.share_for(deviation / self._noisy_sum.noise_factor)

    def __call__(self, requests: Sequence[tuple[Sequence[Axis], float]]) -> list[Answer]:
        """A noisy table of counts for each request: its axes, and the share to pay for it."""
        self.filter.pay([share for _, share in requests])
        answers: list[Answer] = []
        call: list[Measurement] = []
        cells = 0
        for axes, share in requests:
            query = Counts(axes=tuple(axes))
            if call and cells + query.size > self._most_cells:
                answers += self._noisy_sum(call)
                call, cells = [], 0
            noise = self.filter.noise_multiplier(share)
            call.append(Measurement(query=query, noise_multiplier=noise))
            cells += query.size
        return answers + self._noisy_sum(call) if call else answers


class TableCounts(NoisyCounts):
    """Reads one table, so it can also count just the values that are present."""

    def __init__(self, table: "pd.DataFrame", privacy_filter: PrivacyFilter, stream: SecretStream):
        super().__init__(TableNoisySum(table, stream=stream), privacy_filter)
        self.table, self.stream = table, stream

    @property
    def can_threshold(self) -> bool:
        return bool(self.filter.threshold_delta) or math.isinf(self.filter.rho)

    def threshold(self, share: float) -> float:
        """The noisy count that a value which one row holds reaches only by the booked chance."""
        chance = self.filter.threshold_delta * share
        deviations = -NormalDist().inv_cdf(chance) if chance else 0.0
        # The extra half covers the noise's discreteness, and hides lone values without noise too.
        return 1.5 + deviations * self.deviation(share)

    def above_threshold(self, axis: Fingerprints, share: float) -> dict[Any, float]:
        """The values whose noisy counts pass the threshold (Wilkins et al. 2024), largest first."""
        assert self.can_threshold
        column = self.table[axis.column]
        if axis.numeric:
            numbers = numbers_of(column) + 0.0
            values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        else:
            positions, texts = texts_of(column)
            values, counts = np.array(texts, object), np.bincount(positions[positions >= 0])
        noisy = self.filter.perturb(counts[None], share=share, stream=self.stream).values[0]
        kept = np.flatnonzero(noisy > self.threshold(share))
        # Ties fall in the values' own order: the order of the rows is private.
        ranked = sorted(zip((-noisy[kept]).tolist(), values[kept].tolist(), strict=True))
        return {value: -count for count, value in ranked[:MOST_FREQUENT_VALUES]}
