"""FedBuff (Nguyen et al. 2022): a round is a buffer of updates, made from models of any age."""

import math
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedsim.clients.messages import ARRAYS, CONFIG, TRAIN, VALUES, pack, unpack
from fedsim.clients.training.algorithm import Discounted
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.plan.resolve import sites_at_work
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.mean import Total


class FedBuff(FedAvg):
    """Plays the plan's buffers. A site is asked for its update when the clock says it arrives.

    Each site discounts its own update by (1 + staleness) to the minus `staleness_power`, so the
    server needs only their masked mean. By default the rate is such that hearing once from all
    the sites at work moves the model as far as a round of FedAvg. Much further overshoots.
    """

    needs_only_mean = True
    server_state = ("models",)

    def __init__(
        self, plan: Plan, *, server_learning_rate: float | None = None, staleness_power: float = 0.5
    ) -> None:
        if not 0 <= staleness_power < math.inf:
            raise InputError(f"staleness_power must not be negative, but is {staleness_power}.")
        super().__init__()
        self._plan, self._power = plan, staleness_power
        self.models: dict[int, ArrayRecord] = {}  # each round's first, while a site trains from it
        uses = [
            (start, number)
            for number, buffer in enumerate(plan.cohorts.buffers, start=1)
            for start in buffer.starts.values()
        ]
        self._last_use = dict(uses)
        discount = np.average(
            [(1.0 + number - start) ** -staleness_power for start, number in uses],
            weights=[plan.sites[s].weight for each in plan.cohorts.buffers for s in each.starts],
        )
        share = plan.cohorts.size / sites_at_work(plan.scenario, plan.metadata)
        self._rate = server_learning_rate or min(1.0, share / float(discount))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        wanted = (each for each in self.models if self._last_use.get(each, 0) >= server_round)
        self.models = {each: self.models[each] for each in wanted} | {server_round: arrays}
        starts, (key,) = self._plan.cohorts.buffers[server_round - 1].starts, Discounted.numbers
        contents = {}
        for start in {*starts.values()}:
            own = ConfigRecord({**config, key: (1.0 + server_round - start) ** -self._power})
            contents[start] = RecordDict({ARRAYS: self.models[start], CONFIG: own})
        return [Message(contents[start], site, TRAIN) for site, start in starts.items()]

    def next_model(self, server_round: int, mean: ArrayRecord, total: Total) -> ArrayRecord:
        starts = self._plan.cohorts.buffers[server_round - 1].starts
        update = unpack(mean[VALUES]).astype(np.float64)
        whole = sum(self._plan.sites[site].weight for site in total.sites)
        for site in total.sites:
            share = np.float64(self._plan.sites[site].weight / whole)
            update -= share * unpack(self.models[starts[site]][VALUES])
        return pack({VALUES: unpack(self.models[server_round][VALUES]) + self._rate * update})
