"""One round with one unit a site on the scenario's own model, and what the server makes of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from flwr.app import Message, RecordDict
from torch import nn

from fedsim.clients import messages as wire
from fedsim.clients.masking import MASKED
from fedsim.data.population import Rows
from fedsim.dp.attacks.inversion import inversion_error, invert_update
from fedsim.dp.randomness import SecretStream
from fedsim.errors import TrainingError
from fedsim.plan.learner import loss_of, module_of
from fedsim.secagg import decode
from fedsim.workflows.audit.record import Check, InversionFinding
from fedsim.workflows.audit.runs import Send, is_request, reopened, tap, trial, values_in
from fedsim.workflows.preparation import Study
from fedsim.workflows.study import execute

EXAMPLES, UNITS_CLIPPED, _ROWS_AVERAGED = 3, 16, 1000
TINY_CLIP_NORM = 1e-3  # so that every row is clipped
VAST_EPSILON = 1e12  # calibrated training needs a target, and this one leaves no noise to speak of


class Probes:
    """Works on a random sample of the training rows."""

    def __init__(self, study: Study, rng: np.random.Generator) -> None:
        train, self._study = study.population.train, study
        self._rows = train.take(rng.permutation(len(train))[:_ROWS_AVERAGED])
        self.features = study.encoder.features(self._rows.features)

    def clipping(self, request: Message) -> Check:
        """Sends the model and basis of the run's own `request` to sites of one unit.

        The canaries have a model and loss of their own. This covers the scenario's, and the
        label-free clipping of calibrated training, which only a row's worst label takes to 1.
        """
        scenario, classes = self._study.plan.scenario, len(self._study.population.layout.classes)
        sites = np.arange(UNITS_CLIPPED).repeat(2 if scenario.privacy.unit == "person" else 1)
        taken = self._rows.take(sites % len(self._rows))
        targets = sites % classes if classes else taken.targets
        rows = Rows(taken.features, targets, sites, persons=sites)
        privacy = {
            "epsilon": VAST_EPSILON,
            "clip_norm": TINY_CLIP_NORM,
            "unit": scenario.privacy.unit,
        }
        study = self._trial(rows, privacy, 1 / TINY_CLIP_NORM, scenario.training.calibrated)
        content = {k: each for k, each in request.content.items() if k in (wire.ARRAYS, wire.BASIS)}
        with reopened(study, study.plan, rows) as aggregator:
            aggregator.channel.open(1, cohort := range(UNITS_CLIPPED))
            asked = (Message(RecordDict(content), site, wire.TRAIN) for site in cohort)
            replies = aggregator.channel.send_and_receive(asked)
        if refused := [reply.error.reason for reply in replies if reply.has_error()]:
            raise TrainingError(f"A site of one unit gave no update: {refused[0]}")
        sent = values_in(request)
        return Check(
            name="model clipping",
            measures="A real unit's longest gradient in the scenario's model, over the clip norm",
            measured=max(float(np.linalg.norm(values_in(each) - sent)) for each in replies),
            high=1.01,
        )

    def invert(
        self,
        view: Literal["bare", "masked", "noised"],
        *,
        noise_multiplier: float = 0.0,
        stream: SecretStream,
    ) -> InversionFinding:
        """From the untrained model. The attacker is told each target, and the range of values."""
        plan, encoder, true = self._study.plan, self._study.encoder, self.features[:EXAMPLES]
        privacy, clip_norm = {"epsilon": math.inf}, plan.scenario.privacy.clip_norm or 1.0
        if view == "noised":
            privacy = {"noise_multiplier": noise_multiplier, "clip_norm": clip_norm}
        sites, updates = np.arange(len(true)), []
        rows = replace(self._rows.take(sites), sites=sites, persons=None)
        rate = 1 / (1 + noise_multiplier * clip_norm)

        def listen(messages: Sequence[Message], send: Send) -> list[Message]:
            replies = send(messages)
            trains = messages[0].metadata.message_type == wire.TRAIN  # survival has sums too
            for reply in sorted(replies, key=lambda each: each.metadata.src_node_id):
                if trains and is_request(messages[0]) and not reply.has_error():
                    sent = values_in(messages[0]).astype(np.float64)
                    masked = MASKED in reply.content
                    seen = decode(values_in(reply, MASKED)) if masked else values_in(reply)
                    updates.append(seen[-sent.size :] - sent)
            return replies

        try:
            study = self._trial(rows, privacy, rate, masked=view == "masked")
            execute(study, save=False, tap=tap(listen))
        except TrainingError:  # a step too long for the model does no harm to the replies
            if len(updates) < len(true):
                raise
        model, low, high = module_of(plan, encoder), self.features.min(), self.features.max()
        found = [
            invert_update(
                model,
                update,
                input_shape=true.shape[1:],
                targets=target,
                loss=loss_of(plan),
                bounds=(float(low), float(high if high - low > 1e-3 else low + 1)),
                stream=stream,
            )
            for update, target in zip(updates, encoder.targets(rows.targets), strict=True)
        ]
        rebuilt, average = np.concatenate([each.features for each in found]), self.features.mean(0)
        errors = [inversion_error(rebuilt[[at]], true[[at]], average=average) for at in sites]
        frozen = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())
        return InversionFinding(
            update=view,
            method=found[0].method,
            error=float(np.median(errors)),
            examples=len(found),
            batch_norm="frozen statistics" if frozen else "none",
            true=true,
            rebuilt=rebuilt,
        )

    def _trial(
        self,
        rows: Rows,
        privacy: dict[str, Any],
        rate: float,
        calibrated: bool | None = False,
        *,
        masked: bool = False,
    ) -> Study:
        """One plain step on all of a site's rows, as the run's own encoder reads them."""
        study, scenario = self._study, self._study.plan.scenario
        own = {k: getattr(scenario.training, k) for k in ("loss", "class_weights", "gradients")}
        step = {"sampling_rate": 1.0, "local_steps": 1, "learning_rate": rate}
        settings = {
            "rounds": 1,
            "model": scenario.model,
            "training": own | step | {"calibrated": calibrated},
            "privacy": privacy,
            "secure_aggregation": {"enabled": masked},
        }
        planned = trial(study.plan, settings, rows, study.population.layout)
        return replace(planned, find_encoder=lambda: study.encoder)
