"""How the audit drives the pipeline: its made-up federations, and its tap on their messages.

It has no site, noise or loop of its own. It sees only the messages that a coordinator sees.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.masking import stage_of
from fedsim.core.aggregator import Aggregator
from fedsim.core.execution import opened
from fedsim.data.population import Layout, Population, Rows
from fedsim.engines.grid import WrappedGrid
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.settings import parse
from fedsim.workflows.computation import PreparedComputation
from fedsim.workflows.preparation import Study, prepare
from fedsim.workflows.simulation import Simulation

Prepared = Study | PreparedComputation
Send = Callable[[Sequence[Message]], list[Message]]
# Given messages on their way to the sites, and the means to deliver them, gives the replies.
Intercept = Callable[[Sequence[Message], Send], list[Message]]

NO_ROWS = np.zeros(0, np.int64)


class _Tap(WrappedGrid):
    def __init__(self, inner: Grid, intercept: Intercept) -> None:
        super().__init__(inner)
        self._intercept = intercept

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        return self._intercept(messages, partial(self.forward, timeout=timeout))


def tap(intercept: Intercept) -> Callable[[Grid], Grid]:
    return partial(_Tap, intercept=intercept)


def is_request(message: Message) -> bool:
    """Whether it asks for an update or a sum, and is not another step of masking."""
    return stage_of(message) in (None, "input")


def values_in(message: Message, record: str = wire.ARRAYS) -> NDArray[Any]:
    return wire.unpack(message.content.array_records[record][wire.VALUES])


def trial(like: Plan, settings: Mapping[str, Any], rows: Rows, layout: Layout) -> Study:
    """A run in this process with none held out, planned by the planner as any other is."""
    engine = {"name": "local", "device": like.scenario.engine.device}
    shared = {"name": like.scenario.name, "seed": like.scenario.seed, "engine": engine}
    names = tuple(f"site-{site}" for site in range(int(rows.sites[-1]) + 1))
    scenario = parse(Scenario, {**shared, **settings}, source="the audit's own run")
    population = Population(names, rows, rows.take(NO_ROWS), layout)
    return prepare(scenario, population, reproducible=like.reproducible)


def reopened(
    run: Prepared, plan: StagedPlan, rows: Rows, intercept: Intercept = lambda m, send: send(m)
) -> AbstractContextManager[Aggregator]:
    """The run's sites with a new ledger, and these rows as both training and held-out rows."""
    population = Population(plan.metadata.names, rows, rows, plan.metadata.layout)
    encoder = run.encoder if isinstance(run, Study) else None
    return opened(Simulation(plan, population, encoder, tap(intercept)), folder=None)
