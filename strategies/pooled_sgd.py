"""DP-SGD over all sites' rows at once, one step a round, with the optimizer on the server."""

import numpy as np
from flwr.app import ConfigRecord
from numpy.typing import NDArray

from fedsim.clients.messages import LEARNING_RATES
from fedsim.plan.modes import PooledStep
from fedsim.strategies.noised_sum import NoisedSumStrategy


class PooledSgd(NoisedSumStrategy):
    """For shared and central noise. The divisor is public, whoever dropped out."""

    server_state = ()  # beyond its base's

    @property
    def _unit(self) -> float:
        return PooledStep(self.plan.scenario).gradient_unit

    def begin(self, server_round: int, config: ConfigRecord) -> None:
        given = (config[key] for key in LEARNING_RATES if key in config)
        self._rate = float(np.sum(next(given, self.plan.learning_rates(server_round, 1))))

    @property
    def contribution_bound(self) -> float:
        return (self.plan.scenario.privacy.clip_norm or 1.0) / self._unit

    def step(self, server_round: int, total: NDArray[np.float64]) -> None:
        plan = self.plan
        cohort = [plan.sites[site] for site in plan.cohorts.eligible(server_round)]
        expected_batch = sum(site.rows * site.steps.sampling_rate for site in cohort)
        self.descend(total * (self._unit / expected_batch), plan.strategy_optimizer, self._rate)
