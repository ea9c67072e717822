"""Asks a copy of a user's strategy for a round's requests, before the run spends anything."""

import copy

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from fedsim.clients.messages import VALUES, pack
from fedsim.engines.flower_internals import adopt_run
from fedsim.plan.plan import Plan
from fedsim.strategies.choice import quiet_flower
from fedsim.strategies.requests import check_requests
from fedsim.strategies.silent_grid import SilentGrid


def try_strategy(strategy: Strategy, plan: Plan) -> None:
    """Raises InputError if the first round's requests hold something that sites would ignore."""
    adopt_run()  # which a message needs
    grid, arrays = SilentGrid(plan.cohorts.eligible(1)), pack({VALUES: np.zeros(1, np.float32)})
    try:
        with quiet_flower():
            messages = list(
                copy.deepcopy(strategy).configure_train(1, arrays, ConfigRecord(), grid)
            )
    except Exception:  # it has no copy, or needs the real model: the round itself will check it
        return
    check_requests(messages, plan)
