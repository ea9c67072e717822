"""One round with one row a site on the scenario's own model, and what the server makes of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray
from torch import nn

from fedsim.clients.masking import MASKED
from fedsim.data.encoding import Encoder
from fedsim.data.population import ArrayForm, Layout, Rows
from fedsim.dp.attacks.inversion import inversion_error, invert_update
from fedsim.dp.randomness import SecretStream
from fedsim.dp.schema import Column
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import TrainingError
from fedsim.plan.learner import loss_of, module_of
from fedsim.plan.plan import Plan
from fedsim.secagg import decode
from fedsim.workflows.audit.record import Check, InversionFinding
from fedsim.workflows.audit.trials import asks_for_updates, trial, values_in
from fedsim.workflows.preparation import Study
from fedsim.workflows.study import execute

EXAMPLES = 3
ROWS_CLIPPED = 16
TINY_CLIP_NORM = 1e-3  # so that every row is clipped
MOST_WEIGHTS_INVERTED = 5_000_000
_ROWS_AVERAGED = 1000
_UNCHANGED = Column(bounds=(-2.5, 2.5))  # the bounds that give a scale of 1

View = Literal["bare", "masked", "noised"]


class _Wiretap(WrappedGrid):
    def __init__(self, inner: Grid, heard: list[tuple[Message, Message]]) -> None:
        super().__init__(inner)
        self._heard = heard

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        replies = self.forward(messages, timeout)
        if asks_for_updates(messages):
            self._heard += [(messages[0], reply) for reply in replies]
        return replies


@dataclass(frozen=True, eq=False)
class Probes:
    """A random sample of the training rows, as the model sees them, and the untrained model."""

    plan: Plan
    model: nn.Module
    features: NDArray[Any]
    targets: NDArray[Any]

    @classmethod
    def of(cls, study: Study, encoder: Encoder, rng: np.random.Generator) -> "Probes":
        train = study.population.train
        rows = train.take(rng.choice(len(train), min(len(train), _ROWS_AVERAGED), replace=False))
        features, targets = encoder.features(rows.features), encoder.targets(rows.targets)
        return cls(study.plan, module_of(study.plan, encoder), features, targets)

    def clipping(self) -> Check:
        """The canaries have a model of their own, so this covers the scenario's layers."""
        privacy = {"noise_multiplier": 0.0, "clip_norm": TINY_CLIP_NORM}
        updates = self._updates(ROWS_CLIPPED, privacy, learning_rate=1 / TINY_CLIP_NORM)
        return Check(
            name="model clipping",
            measures="A real row's longest gradient in the scenario's model, over the clip norm",
            measured=max(float(np.linalg.norm(update)) for update in updates),
            low=0.0,
            high=1.01,
        )

    def invert(
        self, view: View, *, noise_multiplier: float = 0.0, stream: SecretStream
    ) -> InversionFinding:
        """The attacker is told each example's target, and the range of its values."""
        privacy, clip_norm = {"epsilon": math.inf}, self.plan.scenario.privacy.clip_norm or 1.0
        if view == "noised":
            privacy = {"noise_multiplier": noise_multiplier, "clip_norm": clip_norm}
        rate = 1 / (1 + noise_multiplier * clip_norm)
        updates = self._updates(EXAMPLES, privacy, learning_rate=rate, masked=view == "masked")
        low, high = float(self.features.min()), float(self.features.max())
        found = [
            invert_update(
                self.model,
                update,
                input_shape=self.features.shape[1:],
                targets=target,
                loss=loss_of(self.plan),
                bounds=(low, high if high - low > 1e-3 else low + 1),
                stream=stream,
            )
            for update, target in zip(updates, self.targets, strict=False)
        ]
        true, average = self.features[: len(found)], self.features.mean(axis=0)
        errors = [
            inversion_error(each.features, row[None], average=average)
            for each, row in zip(found, true, strict=True)
        ]
        frozen = any(
            isinstance(each, nn.modules.batchnorm._BatchNorm) for each in self.model.modules()
        )
        return InversionFinding(
            update=view,
            method=found[0].method,
            error=float(np.median(errors)),
            examples=len(found),
            batch_norm="frozen statistics" if frozen else "none",
            true=true,
            rebuilt=np.concatenate([each.features for each in found]),
        )

    def _updates(
        self, sites: int, privacy: dict[str, float], *, learning_rate: float, masked: bool = False
    ) -> list[NDArray[np.float64]]:
        """What each site's reply says of its update."""
        scenario, sites = self.plan.scenario, min(sites, len(self.targets))
        settings = {
            "rounds": 1,
            "model": scenario.model,
            "training": {
                "sampling_rate": 1.0,
                "local_steps": 1,
                "learning_rate": learning_rate,
                "loss": scenario.training.loss,
                "class_weights": scenario.training.class_weights,
            },
            "privacy": privacy,
            "secure_aggregation": {"enabled": masked},
        }
        rows = Rows(self.features[:sites], self.targets[:sites], np.arange(sites))
        heard: list[tuple[Message, Message]] = []
        study = trial(self.plan, settings, rows, self._layout())
        try:
            execute(study, save=False, tap=lambda grid: _Wiretap(grid, heard))
        except TrainingError:  # a step too long for the model does no harm to the replies
            if not heard or any(reply.has_error() for _, reply in heard):
                raise
        sent = values_in(heard[0][0]).astype(np.float64)
        return [
            (decode(values_in(reply, MASKED))[1:] if masked else values_in(reply)) - sent
            for _, reply in sorted(heard, key=lambda pair: pair[1].metadata.src_node_id)
        ]

    def _layout(self) -> Layout:
        own, is_float = self.plan.census.layout, self.features.dtype.kind == "f"
        return Layout(
            array=ArrayForm(
                shape=self.features.shape[1:], dtype="float32" if is_float else "int64"
            ),
            target=own.target,
            task=own.task,
            classes=own.classes,
            declared={} if own.classes else {own.target: _UNCHANGED},
        )
