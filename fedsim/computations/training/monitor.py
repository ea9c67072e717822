"""The scores that a user's callback sees. It can steer the run, so they are noised and charged."""

import numpy as np
from numpy.typing import NDArray

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import EVERY_SITE, Booking, Entries
from fedsim.clients.messages import MONITOR
from fedsim.clients.training.metric_sums import LossSum, MetricSums
from fedsim.clients.training.scorecard import scorecard_for
from fedsim.computations.training.dataset_scores import DatasetEvaluator
from fedsim.computations.training.evaluation import Evaluator
from fedsim.computations.training.surveys import server_stream
from fedsim.data.encoding import Encoder
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.federation.result import RoundRecord
from fedsim.plan.costs import SCORE_SHARE
from fedsim.plan.plan import Plan
from fedsim.plan.units import planned_epsilon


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
        self._every = plan.scenario.report.evaluate_every
        releases = 2 * -(-plan.rounds // self._every)
        noise = accounting.calibrate(
            target_epsilon=max(SCORE_SHARE * min(targets), 1e-3),
            delta=plan.delta,
            steps=releases * plan.exposure.copies,
        )
        self._event = Gaussian(noise_multiplier=noise, count=releases, neighbours="blank")
        booked = journal.events(EVERY_SITE, MONITOR)
        # A run that is resumed with another report.evaluate_every has not paid for these scores.
        self._is_paid = not booked or booked[0].count == releases

    def scored(self, record: RoundRecord, weights: NDArray[np.float32]) -> RoundRecord:
        """The record with noised scores of these weights in place of its exact ones."""
        plan, encoder = self._plan, self._encoder
        if not self._is_paid or (record.round % self._every and record.round < plan.rounds):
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
        losses, scorecard = LossSum(encoder), scorecard_for(encoder, bins=8)
        exact = np.r_[losses.steps(predictions, targets), scorecard.steps(predictions, targets)]
        noised = add_noise(exact, deviation=deviation, stream=stream)
        loss, _ = losses.read(noised[:2], deviation=deviation)
        metrics = scorecard.metrics(noised[2:], deviation=deviation)
        return record.model_copy(update={"loss": loss, "metrics": metrics})
