"""The user's own metrics on a Dataset's held-out examples: exact for the analyst, or noised."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.training.datasets import Findings, Inspection
from fedsim.clients.training.metric_sums import MetricSums
from fedsim.dp.floats import Floats
from fedsim.federation.result import ItemScores
from fedsim.plan.plan import Plan

# In all the rounds of a run, and the fewest in one. The final model is scored on every example.
_EXAMPLES_A_RUN, _LEAST_A_ROUND = 4000, 64


class DatasetEvaluator:
    """The examples stay where their sites run, and `inspect` asks there."""

    def __init__(self, plan: Plan, inspect: Callable[[Inspection], Sequence[Findings]]) -> None:
        self._plan, self._inspect, self._names = plan, inspect, [*MetricSums.of(plan).bounds]
        scored = -(-plan.rounds // plan.scenario.report.evaluate_every)
        wanted = max(_LEAST_A_ROUND, _EXAMPLES_A_RUN / scored)
        self._share = min(1.0, wanted / max(1, sum(plan.metadata.held_out_rows)))

    def values(self, weights: NDArray[np.float32]) -> Floats:
        """[examples, metrics], with NaN where one fails."""
        return self._joined(self._inspect(Inspection(weights))).values

    def round_scores(self, weights: NDArray[np.float32]) -> dict[str, float]:
        return self._joined(self._inspect(Inspection(weights, self._share))).means()

    def final(self, weights: NDArray[np.float32]) -> tuple[ItemScores, list[str]]:
        """The scores of all held-out examples, and a note on any examples that failed."""
        found = self._inspect(Inspection(weights))
        notes = []
        if failed := [each for each in found if each.failures]:
            first = min(failed, key=lambda each: each.site)
            notes.append(
                f"{sum(each.failures for each in failed):,} times an example could not be used, "
                f"and counted as zero. The first, at {self._plan.metadata.names[first.site]}: "
                f"{first.first_failure:.300}"
            )
        return self._joined(found), notes

    def _joined(self, found: Sequence[Findings]) -> ItemScores:
        found = sorted(found, key=lambda each: each.site)
        values = np.concatenate([np.empty((0, len(self._names))), *(each.values for each in found)])
        sites = np.repeat([each.site for each in found], [len(each.values) for each in found])
        return ItemScores(tuple(self._names), values, sites)
