"""A scenario's [faults], played out in a rehearsal on the sites that a simulation picks."""

import math
from collections.abc import Callable, Sequence

from flwr.app import Message

from fedsim.clients.masking import stage_of
from fedsim.clients.messages import number_of
from fedsim.deploy.sums import asks_for_data, sum_name_of
from fedsim.plan.faults import Faults
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

# An unmasked round is only its input stage, and signing the survivors is part of unmasking.
_DROPPED_AT: dict[object, tuple[str, ...]] = {
    None: ("keys", "shares", "input"),
    "confirm": ("unmask",),
}
_LATE_BY = 1.0  # seconds past the timeout, beyond which a longer wait would show nothing more


class RehearsedFaults:
    """A dropped site is cut off from that stage. A slow one gets a `pause` of so many seconds."""

    def __init__(self, faults: Faults, pause: Callable[[int, float], None]) -> None:
        self._faults, self._pause = faults, pause
        self._attempts, self._attempt_at = 0, dict[str, int]()

    def __call__(self, plan: StagedPlan, messages: Sequence[Message]) -> Sequence[Message]:
        first, names, scenario = messages[0], plan.metadata.names, plan.scenario
        stage = stage_of(first)
        if not isinstance(plan, Plan):  # each attempt at a sum is a round
            if stage in ("keys", None):
                self._attempt_at[sum_name_of(first)] = self._attempts = self._attempts + 1
            number, cohort = self._attempt_at[sum_name_of(first)], tuple(range(len(names)))
        elif number := plan.round_of(first.metadata.message_type, number_of(first)):
            cohort = tuple(plan.cohorts.eligible(number))
        else:
            return messages
        drawn = {"seed": scenario.seed, "number": number}
        fates = self._faults.fates(**drawn, cohort=cohort, names=names, timeout=math.inf)
        silent = _DROPPED_AT.get(stage, (stage,))
        through = [each for each in messages if fates.get(each.metadata.dst_node_id) not in silent]
        if asks_for_data(first):
            delays = dict(
                zip(cohort, self._faults.draw(**drawn, count=len(cohort))[2], strict=True)
            )
            for site in (each.metadata.dst_node_id for each in through):
                if delays[site]:
                    self._pause(site, min(delays[site], scenario.round_timeout + _LATE_BY))
        return through
