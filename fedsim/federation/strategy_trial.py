"""Asks a copy of a user's strategy for a round's requests, before the run spends anything."""

import copy
from collections.abc import Sequence

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.serverapp.strategy import Strategy

from fedsim.clients.messages import VALUES, pack
from fedsim.engines.grid import ExchangeGrid
from fedsim.plan.plan import Plan
from fedsim.strategies.choice import quiet_flower
from fedsim.strategies.requests import check_requests


class _SilentCohort(ExchangeGrid):
    def __init__(self, cohort: Sequence[int]) -> None:
        super().__init__()
        self._cohort = cohort

    def get_node_ids(self) -> Sequence[int]:
        return self._cohort

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        return []


def try_strategy(strategy: Strategy, plan: Plan) -> None:
    """Raises InputError if the first round's requests hold something that sites would ignore."""
    grid, arrays = _SilentCohort(plan.cohorts.eligible(1)), pack({VALUES: np.zeros(1, np.float32)})
    try:
        with quiet_flower():
            messages = list(
                copy.deepcopy(strategy).configure_train(1, arrays, ConfigRecord(), grid)
            )
    except Exception:  # it has no copy, or needs the real model: the round itself will check it
        return
    check_requests(messages, plan)
