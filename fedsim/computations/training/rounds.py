"""The round loop."""

import math
import random
import threading
import time
from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import EVERY_SITE, Booking, Entries
from fedsim.clients.messages import BASIS, LEARNING_RATES, TRAIN, VALUES, pack, unpack
from fedsim.computations.training import OnRound
from fedsim.computations.training.calibration import Calibration
from fedsim.computations.training.checkpoint import Checkpoints
from fedsim.computations.training.checks import Checks
from fedsim.computations.training.dataset_scores import DatasetEvaluator
from fedsim.computations.training.evaluation import Evaluator
from fedsim.computations.training.progress import Progress
from fedsim.computations.training.spending import Spending
from fedsim.computations.training.surveys import server_stream
from fedsim.engines.ray_runtime import allowed_cores
from fedsim.engines.threads import torch_threads
from fedsim.errors import InputError, ProtocolError
from fedsim.federation.channel import Channel
from fedsim.federation.result import RoundRecord
from fedsim.federation.watched_grid import DivergedError
from fedsim.plan.plan import Plan
from fedsim.strategies.mean import senders_of
from fedsim.strategies.mean_only import needs_only_mean
from fedsim.strategies.requests import check_requests
from fedsim.strategies.reuse import end_run

# No working model has a weight this many times its largest at the start, or than 1.
DIVERGED_AT = 1e4

_SLOW_SCORING = 0.2  # seconds

_SEEDING = threading.RLock()  # runs in other threads share the `random` module


class RoundLoop:
    def __init__(
        self,
        *,
        plan: Plan,
        channel: Channel,
        strategy: Strategy,
        journal: Journal,
        spending: Spending,
        evaluator: Evaluator | DatasetEvaluator | None,
        checkpoints: Checkpoints | None,
        calibration: Calibration,
        checks: Checks,
        first_weights: NDArray[np.float32],
    ) -> None:
        self._plan, self._channel, self._strategy = plan, channel, strategy
        self._journal, self._spending = journal, spending
        self._evaluator, self._checkpoints = evaluator, checkpoints
        self._calibration, self._checks = calibration, checks
        self._mean_only = not plan.mode.sends_models or needs_only_mean(strategy)
        self._scoring_threads: int | None = None
        self._weight_limit = DIVERGED_AT * max(1.0, float(np.abs(first_weights).max()))

    def run(self, progress: Progress, on_round: OnRound) -> None:
        """Plays the rounds left. After a DivergedError, `progress` is the last good one."""
        try:
            self._run(progress, on_round)
        finally:
            end_run(self._strategy)

    def _run(self, progress: Progress, on_round: OnRound) -> None:
        plan = self._plan
        self._basis = pack(progress.tuning.basis.arrays()) if progress.tuning else None
        self._checks.judge()  # a checkpoint comes before its round's check
        while len(progress.rounds) < plan.rounds and not progress.stopped:
            number, started = len(progress.rounds) + 1, time.perf_counter()
            try:
                record = self._play(number, progress)
            except DivergedError:
                if self._plan.cohorts.secret_rate is None:
                    raise
                raise DivergedError("its weights blew up") from None  # naming no site of the cohort
            progress.rounds.append(_timed(record, started))
            if self._checkpoints:
                self._checkpoints.save(progress, self._strategy)
            self._checks.judge()
            if number == plan.rounds or progress.stopped:
                self.finish(progress)
            if self._checkpoints:
                progress.rounds[-1] = _timed(progress.rounds[-1], started)
                self._checkpoints.log(progress.rounds[-1])
            on_round(progress.rounds[-1])

    def finish(self, progress: Progress) -> None:
        """Goes back to the best round, and takes calibrated training's last step, if those are due.

        That step counts as part of the last round.
        """
        self._checks.judge()
        if progress.kept_round and progress.best is not None:
            progress.weights, progress.average = progress.best, None
        if not self._calibration.finish():
            return
        changes: dict[str, object] = {
            "epsilon": self._spending.so_far(self._plan.metadata.trainers)
        }
        if isinstance(self._evaluator, Evaluator):
            self._evaluator.encoder = progress.released_encoder
            if not progress.kept_round:
                metrics = self._evaluator.round_scores(progress.released_weights)
                changes |= {"loss": metrics.pop("loss", None), "metrics": metrics}
        progress.rounds[-1] = progress.rounds[-1].model_copy(update=changes)

    def _play(self, number: int, progress: Progress) -> RoundRecord:
        plan, watch = self._plan, self._channel.watch
        cohort = plan.cohorts.draw(number, server_stream(plan, "cohort", number))
        self._channel.open(number, cohort, mean_only=self._mean_only)
        tuning, config = progress.tuning, ConfigRecord()
        if tuning:
            steps = plan.scenario.training.local_steps or 1
            rate = float(np.mean(plan.learning_rates(number, steps))) * tuning.rate_factor
            config[LEARNING_RATES[0]] = rate
        replies, arrays = self._ask(number, progress.weights, config)
        if arrays is not None:
            weights = self._checked(arrays, progress.weights)
            if tuning:
                weights, progress.velocity = tuning.step(
                    progress.weights, weights, progress.velocity, distance=rate * steps
                )
            progress.weights = weights
        if number > plan.rounds - math.ceil(
            (plan.scenario.training.average_last or 0) * plan.rounds
        ):
            progress.add_to_average()

        metrics = {}
        due = number % plan.scenario.report.evaluate_every == 0 or number == plan.rounds
        if self._evaluator and due:
            metrics = self._scores(self._evaluator, progress.released_weights)
        counted = {site for reply in replies for site in senders_of(reply)}
        dropped = [plan.metadata.names[site] for site in sorted(watch.silent - counted)]
        public = plan.cohorts.secret_rate is None
        began = progress.rounds[-1].simulated_seconds if progress.rounds else None
        return RoundRecord(
            simulated_seconds=plan.simulated_seconds(number, before=began or 0.0),
            round=number,
            status="aborted" if arrays is None else "completed",
            seconds=0.0 if public else None,
            participants=(0 if arrays is None else len(counted)) if public else None,
            dropped=len(dropped) if public else None,
            dropped_sites=tuple(dropped) if public else (),
            bytes=watch.bytes if public else None,
            epsilon=self._spending.so_far(cohort if public else ()),
            loss=metrics.pop("loss", None),
            metrics=metrics,
            reason=self._channel.why_empty(replies) if arrays is None else "",
        )

    def _scores(
        self, evaluator: Evaluator | DatasetEvaluator, weights: NDArray[np.float32]
    ) -> dict[str, float]:
        """Ray's workers wait meanwhile, so scoring that has proved slow takes their cores."""
        engine, started = self._plan.scenario.engine, time.perf_counter()
        with torch_threads(self._scoring_threads):
            metrics = evaluator.round_scores(weights)
        is_slow = time.perf_counter() - started > _SLOW_SCORING and not self._scoring_threads
        if is_slow and engine.name == "ray" and not (self._plan.reproducible or engine.workers):
            self._scoring_threads = allowed_cores()
        return metrics

    def _ask(
        self, number: int, weights: NDArray[np.float32], config: ConfigRecord
    ) -> tuple[Sequence[Message], ArrayRecord | None]:
        plan = self._plan
        if plan.cohorts.secret_rate is not None and plan.noised:
            # No site's own ledger may show whether it was drawn, so the server books all alike.
            release = Booking(EVERY_SITE, TRAIN, number, (plan.sites[0].costs.round,))
            try:
                self._journal.append(Entries([release]))
            except ProtocolError:  # it was played before a crash, and its noise is gone
                return [], None
        with _SEEDING:
            generator_state = random.getstate()
            random.seed(f"{plan.scenario.seed} {number}")  # Flower's strategies sample with this
            try:
                arrays = pack({VALUES: weights})
                asked = self._strategy.configure_train(number, arrays, config, self._channel)
                messages = list(asked)
            finally:
                random.setstate(generator_state)
        check_requests(messages, plan)
        if self._basis is not None:  # sent every time, so that a restarted site has it too
            for message in messages:
                message.content[BASIS] = self._basis
        replies = self._channel.send_and_receive(messages)
        return replies, self._strategy.aggregate_train(number, list(replies))[0]

    def _checked(self, arrays: ArrayRecord, before: NDArray[np.float32]) -> NDArray[np.float32]:
        if len(arrays) != 1 or (found := next(iter(arrays.values()))).shape != before.shape:
            raise InputError(f"The strategy must return one array of {before.size} weights.")
        weights = unpack(found)
        if not (-self._weight_limit < weights.min() and weights.max() < self._weight_limit):
            raise DivergedError("its weights blew up")
        return weights.astype(np.float32)


def _timed(record: RoundRecord, started: float) -> RoundRecord:
    if record.seconds is None:  # a round's time would tell the size of its secret cohort
        return record
    return record.model_copy(update={"seconds": round(time.perf_counter() - started, 6)})
