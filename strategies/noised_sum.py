"""The base of strategies whose guarantee is about each round's sum, not each site's update."""

import math
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients.messages import VALUES, pack, unpack
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import OptimizerSettings
from fedsim.dp.sgd.noise import gaussian, round_to_noise_grid
from fedsim.dp.sgd.optimizers import descend
from fedsim.plan.plan import Plan
from fedsim.secagg.fixed_point import FRACTIONAL_BITS
from fedsim.strategies.fedprox import FedProx
from fedsim.strategies.mean import total_of


class NoisedSumStrategy(FedProx):
    """Takes the sites' sum, adds the noise if the server is trusted to, and descends."""

    def __init__(self, plan: Plan) -> None:
        chosen = plan.scenario.strategy
        super().__init__(mu=chosen.mu if chosen.name == "fedprox" else 0.0)
        self.plan = plan
        self.optimiser_state: dict[str, torch.Tensor] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._weights = torch.tensor(unpack(arrays[VALUES]))
        if not list(grid.get_node_ids()):  # a secret sample can be empty
            return []
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        total = total_of(replies)
        if total is None and self.plan.cohorts.secret_rate is None:
            return None, None
        # Skipping an empty secret sample would show that it was empty.
        values = np.zeros(len(self._weights) + 1) if total is None else total.values
        self.step(server_round, self._with_central_noise(server_round, values))
        return pack({VALUES: self._weights.numpy()}), None

    @property
    @abstractmethod
    def contribution_bound(self) -> float:
        """The most that one contribution adds to the sum, in the units that it travels in."""

    @abstractmethod
    def step(self, server_round: int, total: NDArray[np.float64]) -> None:
        """Moves the model by the noised sum, through `descend`."""

    def descend(
        self, gradient: NDArray[np.float64], settings: OptimizerSettings, learning_rate: float
    ) -> None:
        descend(
            self._weights,
            torch.from_numpy(gradient).float(),
            self.optimiser_state,
            settings=settings,
            learning_rate=learning_rate,
        )

    def _with_central_noise(self, number: int, total: NDArray[np.float64]) -> NDArray[np.float64]:
        plan = self.plan
        if not (plan.noised and plan.aggregation.server_share):
            return total
        # Masking rounds each exact sum before the noise, which can set neighbours further apart.
        bound = self.contribution_bound + math.sqrt(total.size) * 2.0**-FRACTIONAL_BITS
        deviation = plan.exposure.noise_multiplier(plan.sites[0].costs.round) * bound
        seed = plan.scenario.seed
        stream = (
            SecretStream.from_seed(seed, "server", number) if plan.reproducible else SecretStream()
        )
        noised = total + deviation * gaussian(stream, total.size).numpy().astype(np.float64)
        return np.asarray(round_to_noise_grid(noised, deviation), np.float64)
