"""A network that fails as a scenario's [faults] say."""

import math
from collections.abc import Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.clients.masking import stage_of
from fedsim.clients.messages import number_of
from fedsim.engines.grid import WrappedGrid
from fedsim.plan.faults import Fate
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

# The stages that never reach a site with each fate. An unmasked round is only its input stage, so
# the same seed counts the same updates with masking on and off.
_SILENT_AT: dict[Fate | None, tuple[object, ...]] = {
    "keys": ("keys", None),
    "shares": ("shares", None),
    "input": ("input", None),
    "unmask": ("confirm", "unmask"),
}


class FaultyGrid(WrappedGrid):
    def __init__(self, inner: Grid, plan: StagedPlan) -> None:
        super().__init__(inner)
        self._plan, self._attempts = plan, 0
        self._last_stage: object = None

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        plan, stage = self._plan, stage_of(messages[0])
        if not isinstance(plan, Plan):  # each attempt at a sum, or at its shares, is a round
            self._attempts += stage in ("keys", None) or stage == self._last_stage == "unmask"
            self._last_stage = stage
            number, cohort = self._attempts, tuple(range(len(plan.metadata.names)))
        elif number := plan.round_of(messages[0].metadata.message_type, number_of(messages[0])):
            cohort = plan.cohorts.eligible(number)
        else:
            return self.forward(messages, timeout)
        scenario = plan.scenario
        fates = scenario.faults.fates(
            seed=scenario.seed,
            number=number,
            cohort=cohort,
            names=plan.metadata.names,
            # Among buffered updates a straggler's is stale, and never too late.
            timeout=math.inf if scenario.strategy.built_in == "fedbuff" else scenario.round_timeout,
        )
        delivered = [
            message
            for message in messages
            if stage not in _SILENT_AT.get(fates.get(message.metadata.dst_node_id), ())
        ]
        late = {site for site, fate in fates.items() if fate == "late" and stage in ("input", None)}
        # A straggler trains and is charged, but the round has closed. It is asked apart, since a
        # host may add its sites' replies together.
        self.forward([each for each in delivered if each.metadata.dst_node_id in late], timeout)
        on_time = [each for each in delivered if each.metadata.dst_node_id not in late]
        return self.forward(on_time, timeout)
