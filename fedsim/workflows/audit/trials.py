"""What the audit's runs share: made-up federations, and reading the server's messages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.masking import stage_of
from fedsim.data.population import Layout, Population, Rows
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.settings import parse
from fedsim.workflows.preparation import Study, prepare


def trial(like: Plan, settings: Mapping[str, Any], rows: Rows, layout: Layout) -> Study:
    """A run in this process with none held out, planned by the planner as any other is."""
    engine = {"name": "local", "device": like.scenario.engine.device}
    shared = {"name": like.scenario.name, "seed": like.scenario.seed, "engine": engine}
    names = tuple(f"site-{site}" for site in range(int(rows.sites[-1]) + 1))
    population = Population(names, rows, rows.take(np.zeros(0, np.int64)), layout)
    scenario = parse(Scenario, {**shared, **settings}, source="the audit's own run")
    return prepare(scenario, population, reproducible=like.reproducible)


def asks_for_updates(messages: Sequence[Message]) -> bool:
    """Whether these requests carry a model to train, and are not steps of the masking protocol."""
    first = messages[0]
    return first.metadata.message_type == wire.TRAIN and stage_of(first) in (None, "input")


def values_in(message: Message, record: str = wire.ARRAYS) -> NDArray[Any]:
    return wire.unpack(message.content.array_records[record][wire.VALUES])
