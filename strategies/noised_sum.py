"""The base of strategies whose guarantee is about each round's sum, not each site's update."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsim.clients.messages import ARRAYS, CONFIG, VALUES, pack, unpack, weighted_reply
from fedsim.dp.correlated import Blt
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import OptimizerSettings
from fedsim.dp.sgd.noise import gaussian, round_to_noise_grid
from fedsim.dp.sgd.optimizers import descend
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.secagg.fixed_point import FRACTIONAL_BITS
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.mean import total_of
from fedsim.strategies.requests import check_requests
from fedsim.strategies.silent_grid import SilentGrid


class NoisedSumStrategy(FedAvg):
    """Takes the sites' sum, adds the noise if the server is trusted to, and descends.

    An `optimiser` is any strategy that needs only a mean. It is shown one made-up site, whose reply
    is the model after that step. So it sees no cohort, and nothing before its noise.
    """

    server_state: ClassVar[tuple[str, ...]] = ("optimiser", "optimiser_state", "correlated")

    def __init__(self, plan: Plan, optimiser: Strategy | None = None) -> None:
        super().__init__()
        self.plan, self.optimiser = plan, optimiser
        self.optimiser_state: dict[str, torch.Tensor] = {}
        self.correlated = CorrelatedNoise(plan) if plan.is_correlated else None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.optimiser:
            asked = [*self.optimiser.configure_train(server_round, arrays, config, SilentGrid([0]))]
            if len(asked) != 1:
                raise InputError(
                    f"{type(self.optimiser).__name__} must ask every site that it is shown: the "
                    "plan has fixed the cohorts. Use strategy.fraction."
                )
            check_requests(asked, self.plan)
            self._asked, content = asked[0], asked[0].content
            # Copies, since what is done to them next depends on the cohort, which may be secret.
            arrays = pack({VALUES: unpack(content.array_records[ARRAYS][VALUES])})
            config = ConfigRecord(dict(content.config_records[CONFIG]))
        self._weights = torch.tensor(unpack(arrays[VALUES]), dtype=torch.float32)
        self.begin(server_round, config)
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
        stepped = {VALUES: self._weights.numpy()}
        if self.optimiser:
            reply = weighted_reply(self._asked, stepped, 1.0)
            return self.optimiser.aggregate_train(server_round, [reply])[0], None
        return pack(stepped), None

    @property
    @abstractmethod
    def contribution_bound(self) -> float:
        """The most that one contribution adds to the sum, in the units that it travels in."""

    @abstractmethod
    def begin(self, server_round: int, config: ConfigRecord) -> None:
        """Reads, or adds to, what the round's sites are told."""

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
        if self.correlated:
            deviation *= self.correlated.sensitivity
            noise = self.correlated.up_to(number, total.size, stream)
        else:
            noise = gaussian(stream, total.size).numpy().astype(np.float64)
        return np.asarray(round_to_noise_grid(total + deviation * noise, deviation), np.float64)


class CorrelatedNoise:
    """A run's noise so far. A checkpoint keeps it whole, with its mechanism."""

    def __init__(self, plan: Plan) -> None:
        blt, self.sensitivity = plan.correlation
        self.decays, self.scales, self.drawn = blt.decays, blt.scales, 0
        self.buffers: NDArray[np.float32] | None = None

    def up_to(self, number: int, size: int, stream: SecretStream) -> NDArray[np.float64]:
        """The noise of this round and of any that aborted just before it, whose sums count as 0.

        Passing over those would bring a site's rounds closer together than was accounted.
        """
        if not self.drawn:
            self.buffers = np.zeros((len(self.decays), size), np.float32)
        if self.buffers is None:
            raise InputError("This run has ended, and has forgotten its correlated noise.")
        blt, noise = Blt(self.decays, self.scales), np.zeros(size)
        for _ in range(self.drawn, number):
            noise += blt.correlate(gaussian(stream, size).numpy(), self.buffers)
        self.drawn = number
        return noise
