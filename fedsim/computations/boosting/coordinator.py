"""One boosted run. It keeps no checkpoint: a resumed run replays the logged answers."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from fedsim.boosting.booster import Booster
from fedsim.boosting.ensemble import Ensemble
from fedsim.boosting.queries import BoostingSum, ScoreSum
from fedsim.boosting.schedule import SUMS_BEFORE
from fedsim.calibrated.row_sums import Mean
from fedsim.computations.training import ModelTraining, OnRound
from fedsim.computations.training.checkpoint import Checkpoints
from fedsim.computations.training.coordinator import listener_for, result_of
from fedsim.computations.training.evaluation import Evaluator
from fedsim.computations.training.progress import Progress
from fedsim.computations.training.spending import Spending
from fedsim.computations.training.surveys import agree_on_encoder, noised_score
from fedsim.core.aggregator import Aggregator
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.queries import Arrays
from fedsim.dp.sgd import get_weights
from fedsim.errors import ProtocolError, StopTraining
from fedsim.federation.result import Result, RoundRecord
from fedsim.models import BoostedModel
from fedsim.plan.boosted import public_facts
from fedsim.plan.costs import BOOSTING
from fedsim.plan.model_queries import STATE
from fedsim.plan.plan import Plan


def coordinate(training: ModelTraining, aggregator: Aggregator) -> Result:
    plan = aggregator.plan
    assert isinstance(plan, Plan)
    encoder = training.encoder or agree_on_encoder(plan, aggregator)
    if plan.deployed:
        aggregator.channel.encoder_json = encoder.model_dump_json()
    run = _Run(plan, aggregator, encoder, training.held_out_rows)
    progress, evaluator, spending = run.progress, run.evaluator, run.spending
    with suppress(StopTraining):
        run.play(
            listener_for(
                training, aggregator, progress, evaluator, spending, module_now=run.module_now
            )
        )
    run.finish()
    module = run.release()
    progress.state = {STATE + name: each.numpy() for name, each in module.state_dict().items()}
    if (plan.noised or not evaluator) and (scorers := spending.scorers()):
        progress.noised_score = noised_score(plan, aggregator, progress, scorers)
    return result_of(plan, progress, module, spending, evaluator, "", run.sums.lost)


class _Run:
    """Plays the booster's rounds, and keeps their records."""

    def __init__(
        self, plan: Plan, aggregator: Aggregator, encoder: Encoder, held_out: Rows | None
    ) -> None:
        self._plan, self._aggregator, self._is_finished = plan, aggregator, False
        self.sums, self.spending = _Sums(plan, aggregator), Spending(plan, aggregator.journal)
        monotone, folder = plan.scenario.model.monotone, aggregator.folder
        self._log = Checkpoints(folder, plan=plan.settings_digest) if folder else None
        self._booster = Booster(
            encoder,
            public_facts(plan.scenario, plan.metadata, plan.aggregation),
            self.sums,
            directions={name: 1 if way == "increasing" else -1 for name, way in monotone.items()},
            random=np.random.default_rng(aggregator.stream.words(4)),
            trees=plan.scenario.model.trees is not False,
        )
        module = module_from(self._booster.model, encoder)
        self.progress = Progress(encoder, get_weights(module))
        self.evaluator = Evaluator(held_out, encoder, module) if held_out else None

    def play(self, after_round: OnRound) -> None:
        """Rounds that an earlier process played are replayed in silence."""
        plan, aggregator, rounds = self._plan, self._aggregator, self.progress.rounds
        logged = self._log.logged() if self._log else {}
        has_ended = aggregator.has_answer(BOOSTING, SUMS_BEFORE + plan.rounds)  # perhaps early
        aggregator.skip(BOOSTING, SUMS_BEFORE)
        for number in range(1, plan.rounds + 1):
            is_replayed = aggregator.has_answer(BOOSTING, SUMS_BEFORE + number - 1)
            if has_ended and not is_replayed:
                return
            started = time.perf_counter()
            self._booster.play()
            if is_replayed:
                rounds.append(logged.get(number) or self._scored(self.sums.record(number)))
                continue
            record, sent = self._scored(self.sums.record(number)), aggregator.channel.watch.bytes
            seconds = round(time.perf_counter() - started, 6)
            rounds.append(record.model_copy(update={"seconds": seconds, "bytes": sent}))
            if self._log:
                self._log.log(rounds[-1])
            if number == plan.rounds:
                self.finish()
            after_round(rounds[-1])

    def finish(self) -> None:
        """Takes the last step if it is still due, as part of the last round."""
        rounds = self.progress.rounds
        if self._is_finished or not any(record.status == "completed" for record in rounds):
            return
        self._aggregator.skip(BOOSTING, SUMS_BEFORE + self._plan.rounds)
        self._booster.finish()
        self._is_finished = True
        rounds[-1] = self._scored(rounds[-1])
        if self._log:
            self._log.rewrite_log(rounds)

    def module_now(self) -> Callable[[], BoostedModel]:
        module = copy.deepcopy(module_from(self._booster.model, self.progress.encoder))
        return lambda: module

    def release(self) -> BoostedModel:
        """The model so far, which the progress and the evaluator are then of."""
        module = module_from(self._booster.model, self.progress.encoder)
        self.progress.weights = get_weights(module)
        if self.evaluator:
            self.evaluator.module = module
        return module

    def _scored(self, record: RoundRecord) -> RoundRecord:
        plan, metrics = self._plan, {}
        is_due = record.round % plan.scenario.report.evaluate_every == 0
        if self.evaluator and (is_due or record.round == plan.rounds):
            self.release()
            metrics = self.evaluator.round_scores(self.progress.weights)
        # What is left unused at the end is charged all the same.
        epsilon = self.spending.after_share(1.0 if self._is_finished else self.sums.spent)
        changes = {"epsilon": epsilon, "loss": metrics.pop("loss", None), "metrics": metrics}
        return record.model_copy(update=changes)


def module_from(model: Ensemble, encoder: Encoder) -> BoostedModel:
    """With two classes, the one score becomes the second's."""
    arrays = model.arrays()
    for name in ("intercept", "tables", "leaves") if encoder.outputs == 2 else ():
        arrays[name] = np.concatenate([np.zeros_like(arrays[name]), arrays[name]], axis=-1)
    return BoostedModel.from_arrays(arrays)


class _Sums:
    """An `AskMean`. It keeps the share `spent`, and how many sums beside the rounds were `lost`."""

    def __init__(self, plan: Plan, aggregator: Aggregator) -> None:
        self._plan, self._aggregator = plan, aggregator
        self._counted: tuple[int, ...] = ()
        self.spent, self.lost, self._why = 0.0, 0, ""

    def __call__(self, query: BoostingSum, public: Arrays, share: float) -> Mean | None:
        self.spent += share
        try:
            (total,) = self._aggregator.sum(
                BOOSTING, [query], public=public, shares=[share], optional=True
            )
        except ProtocolError as error:
            self._counted, self._why = (), str(error)
            self.lost += isinstance(query, ScoreSum)
            return None
        self._counted, self._why = total.sites, ""
        rows = sum(self._plan.sites[site].rows for site in total.sites)
        return Mean(total.values / rows, total.deviation / rows)

    def record(self, number: int) -> RoundRecord:
        """Of the round that the last sum was, less its time, bytes, epsilon and scores."""
        metadata, counted = self._plan.metadata, set(self._counted)
        silent = set(metadata.trainers) if counted else self._aggregator.channel.watch.silent
        dropped = tuple(metadata.names[site] for site in sorted(silent - counted))
        return RoundRecord(
            round=number,
            status="completed" if counted else "aborted",
            seconds=None,
            participants=len(counted),
            dropped=len(dropped),
            dropped_sites=dropped,
            bytes=None,
            epsilon=0.0,
            reason=self._why,
        )
