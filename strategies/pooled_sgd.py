"""DP-SGD over all sites' rows at once, one step a round, with the optimizer on the server."""

from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients.messages import LEARNING_RATES
from fedsim.plan.modes import PooledStep
from fedsim.strategies.noised_sum import NoisedSumStrategy


class PooledSgd(NoisedSumStrategy):
    """For shared and central noise. The divisor is public, whoever dropped out."""

    server_state = ("optimiser_state",)

    @property
    def _unit(self) -> float:
        return PooledStep(self.plan.scenario).gradient_unit

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        rate = config.get(LEARNING_RATES[0]) or self.plan.learning_rates(server_round, 1)
        self._rate = float(np.sum(rate))
        return super().configure_train(server_round, arrays, config, grid)

    @property
    def contribution_bound(self) -> float:
        return (self.plan.scenario.privacy.clip_norm or 1.0) / self._unit

    def step(self, server_round: int, total: NDArray[np.float64]) -> None:
        plan = self.plan
        cohort = [plan.sites[site] for site in plan.cohorts.eligible(server_round)]
        expected_batch = sum(site.rows * site.steps.sampling_rate for site in cohort)
        self.descend(total * (self._unit / expected_batch), plan.strategy_optimizer, self._rate)
