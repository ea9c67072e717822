"""The scores that a user's callback sees. It can steer the run, so they are noised and charged."""

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import EVERY_SITE, Booking, Entries
from fedsim.clients.messages import MONITOR
from fedsim.clients.training.metric_sums import MetricSums
from fedsim.clients.training.scorecard import scorecard_for
from fedsim.computations.training.dataset_scores import DatasetEvaluator
from fedsim.computations.training.evaluation import Evaluator
from fedsim.computations.training.surveys import server_stream
from fedsim.data.encoding import Encoder
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.federation.metrics import losses as row_losses
from fedsim.federation.result import RoundRecord
from fedsim.plan.costs import SCORE_SHARE
from fedsim.plan.plan import Plan
from fedsim.plan.units import planned_epsilon

MOST_LOSS = 4.0  # that one row counts for: in nats, or in squared deviations of the target


class Monitor:
    """Scores a simulation's held-out units, which with the final score cost less than training."""

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        encoder: Encoder,
        evaluator: Evaluator | DatasetEvaluator,
    ):
        self._plan, self._journal = plan, journal
        self._encoder, self._evaluator = encoder, evaluator
        targets = [planned_epsilon(plan), *plan.scenario.privacy.site_epsilon.values()]
        releases = 2 * -(-plan.rounds // plan.scenario.report.evaluate_every)
        noise = accounting.calibrate(
            target_epsilon=max(SCORE_SHARE * min(targets), 1e-3),
            delta=plan.delta,
            steps=releases * plan.exposure.copies,
        )
        self._event = Gaussian(noise_multiplier=noise, count=releases, neighbours="blank")

    def scored(self, record: RoundRecord, weights: NDArray[np.float32]) -> RoundRecord:
        """The record with noised scores of these weights in place of its exact ones."""
        plan, encoder = self._plan, self._encoder
        every = plan.scenario.report.evaluate_every
        if record.round % every and record.round < plan.rounds:
            return record
        if not self._journal.count(EVERY_SITE, MONITOR):
            self._journal.append(Entries([Booking(EVERY_SITE, MONITOR, 0, (self._event,))]))
        deviation, stream = self._event.noise_multiplier, server_stream(plan, MONITOR, record.round)
        if isinstance(self._evaluator, DatasetEvaluator):
            sums = MetricSums.of(plan)
            steps = sums.steps(self._evaluator.values(weights))
            means, *_ = sums.read(
                add_noise(steps, deviation=deviation, stream=stream), deviation=deviation
            )
            return record.model_copy(update={"loss": means.pop("loss", None), "metrics": means})
        unit, apart = plan.scenario.privacy.unit, plan.scenario.model.factory is not None
        predictions, targets = self._evaluator.of_units(weights, unit, apart=apart)
        scale = encoder.target.deviation
        with np.errstate(all="ignore"):
            losses = row_losses(predictions, targets) / scale**2
        # Each unit splits its one count between the loss and the rest, which also counts the units.
        parts = np.rint(np.nan_to_num(losses / MOST_LOSS, nan=1).clip(0, 1) * STEPS_PER_UNIT)
        lost = int(parts.astype(np.int64).sum())
        scorecard = scorecard_for(encoder, bins=8)
        exact = [lost, len(parts) * STEPS_PER_UNIT - lost, *scorecard.steps(predictions, targets)]
        noised = add_noise(np.array(exact), deviation=deviation, stream=stream)
        loss = MOST_LOSS * float(np.clip(noised[0] / max(noised[:2].sum(), 1), 0, 1)) * scale**2
        metrics = scorecard.metrics(noised[2:], deviation=deviation)
        return record.model_copy(update={"loss": loss, "metrics": metrics})
