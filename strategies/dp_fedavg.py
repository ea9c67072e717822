"""DP-FedAvg (McMahan et al. 2018), with the adaptive clipping of Andrew et al. 2021."""

import math
from functools import cached_property

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsim.clients.messages import CLIP_NORM
from fedsim.dp.sgd import OptimizerSettings
from fedsim.plan.modes import SERVER_OPTIMISERS, SiteContribution
from fedsim.plan.plan import Plan
from fedsim.strategies.noised_sum import NoisedSumStrategy

CLIP_LEARNING_RATE = 0.2


class DpFedAvg(NoisedSumStrategy):
    """For site-level privacy. The divisor is the cohort's expected weight, which is public."""

    contribution_bound = 1.0
    server_state = ("clip_norm",)

    def __init__(self, plan: Plan, optimiser: Strategy | None = None) -> None:
        super().__init__(plan, optimiser)
        self.clip_norm = plan.scenario.privacy.clip_norm

    def begin(self, server_round: int, config: ConfigRecord) -> None:
        if self.clip_norm is not None:
            config[CLIP_NORM] = self.clip_norm

    def step(self, server_round: int, total: NDArray[np.float64]) -> None:
        plan, chosen = self.plan, self.plan.scenario.strategy
        eligible, rate = plan.cohorts.eligible(server_round), plan.cohorts.secret_rate
        weight = self._whole_weight * rate if rate else sum(plan.sites[s].weight for s in eligible)
        updates, votes = SiteContribution.of(plan, self.clip_norm).read(total)
        if chosen.built_in in SERVER_OPTIMISERS:  # which has the rate and the momentum
            chosen = type(chosen)()
        self.descend(
            -updates * (plan.largest_weight / weight if weight else 0.0),
            OptimizerSettings(momentum=chosen.server_momentum or 0.0),
            chosen.server_learning_rate or 1.0,
        )
        quantile = plan.scenario.privacy.clip_quantile
        if quantile is not None and self.clip_norm is not None:
            within = min(1.0, max(0.0, 0.5 + votes / (len(eligible) * (rate or 1)) / 2))
            moved = self.clip_norm * math.exp(-CLIP_LEARNING_RATE * (within - quantile))
            self.clip_norm = min(1e6, max(1e-6, moved))

    @cached_property
    def _whole_weight(self) -> float:
        return sum(site.weight for site in self.plan.sites)
