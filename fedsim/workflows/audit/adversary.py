"""The strongest server that a guarantee allows for, placed between coordinator and engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.masking import Guard, Masking
from fedsim.engines.grid import WrappedGrid
from fedsim.plan.plan import Plan
from fedsim.report.wording import counted
from fedsim.workflows.audit.trials import asks_for_updates, values_in

# Masking's cost grows with the square of the cohort, and larger ones test nothing new.
MOST_MASKED_SITES = 8
FEW_SITES = 3
CANARY_SITES = 400


@dataclass(frozen=True, kw_only=True)
class SiteRoles:
    """Sites are numbered in this order: honest ones, accomplices, then those that are cut off.

    Accomplices follow the masking protocol but add zeros, which is the same as telling the server
    their updates and noise. Each canary has rows at the first `homes` sites.
    """

    honest: int
    accomplices: int = 0
    cut_off: int = 0
    homes: int = 1
    masked: bool

    @classmethod
    def against(cls, plan: Plan) -> Self:
        privacy, cohort, masked = plan.scenario.privacy, plan.cohorts.size, plan.aggregation.masked
        homes = min(privacy.max_sites_per_person, len(plan.census.trainers), MOST_MASKED_SITES)
        if privacy.noise == "local":
            others = max(0, min(cohort, FEW_SITES) - homes) if masked else 0
            return cls(honest=homes, accomplices=others, homes=homes, masked=masked)
        if privacy.noise == "central":
            if privacy.unit == "site":
                return cls(honest=CANARY_SITES, masked=False)
            return cls(honest=max(homes, min(cohort, FEW_SITES)), homes=homes, masked=masked)
        sites = min(cohort, MOST_MASKED_SITES)
        threshold = -(-plan.aggregation.threshold_for(cohort) * sites // cohort)
        colluders = min(threshold - 1, -(-privacy.colluders * sites // cohort))
        return cls(
            honest=threshold - colluders,
            accomplices=colluders,
            cut_off=sites - threshold,
            homes=min(homes, threshold - colluders),
            masked=True,
        )

    @property
    def survivors(self) -> int:
        return self.honest + self.accomplices

    @property
    def sites(self) -> int:
        return self.survivors + self.cut_off

    def describe(self, noise: str) -> str:
        if noise == "central":
            return "Anyone but the trusted server, who sees the model after every round."
        if noise == "local":
            helped = "with which every other site colludes, so that it sees through the masks"
            return f"A server {helped if self.accomplices else 'that sees each update'}."
        return (
            f"A server that colludes with {counted(self.accomplices, 'site')} of {self.sites} and "
            f"cuts off {self.cut_off}, so that each sum has the least noise that masking allows."
        )


class Adversary(WrappedGrid):
    """Plays the accomplices, cuts sites off, and shows `on_model` each round's starting weights."""

    def __init__(
        self,
        inner: Grid,
        plan: Plan,
        cast: SiteRoles,
        on_model: Callable[[int, NDArray[Any]], None],
    ) -> None:
        super().__init__(inner)
        self._plan, self._cast, self._on_model = plan, cast, on_model
        self._accomplices = Masking(lambda asked: list(map(self._nothing, asked)), Guard())

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        cast = self._cast
        if asks_for_updates(messages):
            self._on_model(wire.number_of(messages[0]), values_in(messages[0]))
            messages = [each for each in messages if _site(each) < cast.survivors]
        ours = range(cast.honest, cast.survivors)
        replies = self.forward([each for each in messages if _site(each) not in ours], timeout)
        return replies + self._accomplices([each for each in messages if _site(each) in ours])

    def _nothing(self, message: Message) -> Message:
        size = values_in(message).size
        if self._plan.mode.sends_models:
            return wire.weighted_reply(message, {wire.VALUES: np.zeros(size, np.float32)}, 0.0)
        votes = self._plan.scenario.privacy.unit == "site"
        return wire.weighted_reply(message, {wire.VALUES: np.zeros(size + votes)}, 1.0)


def _site(message: Message) -> int:
    return message.metadata.dst_node_id
