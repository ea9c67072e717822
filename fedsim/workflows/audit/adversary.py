"""The strongest server that a guarantee allows for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Message

from fedsim.clients.flattening import form_from_text, length_of, mean_reply
from fedsim.clients.masking import Guard, Masking, field_of
from fedsim.clients.messages import METRICS, WEIGHT
from fedsim.plan.aggregation import Aggregation
from fedsim.report.wording import counted
from fedsim.workflows.audit.runs import Send, is_request

# Masking's cost grows with the square of the cohort, and larger ones test nothing new.
MOST_MASKED_SITES = 8
FEW_SITES = 3


@dataclass(frozen=True)
class Roles:
    """A cohort's sites in order: honest ones, accomplices, then those that are cut off."""

    honest: int
    accomplices: int = 0
    cut_off: int = 0

    @classmethod
    def against(cls, terms: Aggregation, cohort: int, *, most: int, homes: int = 1) -> Self:
        """For a unit at `homes` sites. A cohort past `most` is scaled down, with its threshold."""
        few = max(homes, min(cohort, FEW_SITES))
        if terms.noise != "shared":
            return (
                cls(few) if terms.noise == "central" else cls(homes, (few - homes) * terms.masked)
            )
        sites = min(cohort, most)
        threshold = -(-terms.threshold_for(cohort) * sites // cohort)
        colluders = min(threshold - 1, -(-terms.colluders * sites // cohort))
        return cls(threshold - colluders, colluders, sites - threshold)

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


class Adversary:
    """An `Intercept` that cuts sites off, and plays the accomplices.

    They follow the masking protocol but add nothing, which is the same as telling the server their
    sums and noise.
    """

    def __init__(self, roles: Roles, cohort: Sequence[int]) -> None:
        self._honest, self._ours = cohort[: roles.honest], cohort[roles.honest : roles.survivors]
        self._accomplices = Masking(lambda asked: list(map(self._nothing, asked)), Guard())

    def __call__(self, messages: Sequence[Message], send: Send) -> list[Message]:
        ours = [each for each in messages if each.metadata.dst_node_id in self._ours]
        others = [each for each in messages if each.metadata.dst_node_id not in self._ours]
        if is_request(messages[0]):
            others = [each for each in others if each.metadata.dst_node_id in self._honest]
        self._replies = send(others)
        answered = any(not reply.has_error() for reply in self._replies)
        return self._replies + self._accomplices(ours if answered else [])

    def _nothing(self, message: Message) -> Message:
        """A reply of no weight, in the form that an honest site has just given."""
        honest = next(reply for reply in self._replies if not reply.has_error())
        form = form_from_text(field_of(honest, "form", str))
        content = mean_reply(form, np.ones(length_of(form)), weight_key=WEIGHT)
        content.metric_records[METRICS][WEIGHT] = 0.0
        return Message(content, reply_to=message)
