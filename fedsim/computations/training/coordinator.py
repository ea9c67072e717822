"""One run over any Grid: agree on an encoder, play the rounds, and gather the result."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedsim.clients.training.halves import local_layers_of
from fedsim.clients.training.local_layers import LocalLayers
from fedsim.computations.training import ModelTraining, OnRound
from fedsim.computations.training.calibration import Calibration
from fedsim.computations.training.checkpoint import Checkpoints
from fedsim.computations.training.checks import Checks
from fedsim.computations.training.dataset_scores import DatasetEvaluator
from fedsim.computations.training.evaluation import Evaluator
from fedsim.computations.training.monitor import Monitor
from fedsim.computations.training.progress import Progress
from fedsim.computations.training.rounds import RoundLoop
from fedsim.computations.training.spending import Spending
from fedsim.computations.training.surveys import agree_on_encoder, noised_score
from fedsim.core.aggregator import Aggregator
from fedsim.data.encoding import Encoder
from fedsim.dp.sgd import get_weights, set_weights
from fedsim.dp.sgd.modules.preparation import layer_changes
from fedsim.errors import InputError, StopTraining
from fedsim.federation.metrics import final_scores, group_scores
from fedsim.federation.model import Model, ModelCard
from fedsim.federation.result import Decision, LiveRound, Result, RoundRecord, RunPrivacy
from fedsim.federation.watched_grid import DivergedError
from fedsim.plan import wording
from fedsim.plan.learner import module_of
from fedsim.plan.plan import Plan
from fedsim.settings import load_object
from fedsim.strategies.choice import describe, quiet_flower, strategy_of
from fedsim.strategies.noised_sum import NoisedSumStrategy


def coordinate(training: ModelTraining, aggregator: Aggregator) -> Result:
    """Trains, carrying on from the checkpoint in the aggregator's folder if there is one.

    If the model diverges, the result has the last good one.
    """
    plan, channel = aggregator.plan, aggregator.channel
    assert isinstance(plan, Plan)
    strategy, encoder = training.strategy or strategy_of(plan), training.encoder
    journal, folder, held_out_rows = aggregator.journal, aggregator.folder, training.held_out_rows
    booked = journal if plan.noised else None
    checkpoints = Checkpoints(folder, plan=plan.settings_digest, journal=booked) if folder else None
    spending = Spending(plan, journal)

    progress = checkpoints.load(strategy) if checkpoints else None
    encoder = progress.encoder if progress else encoder or agree_on_encoder(plan, aggregator)
    module = module_of(plan, encoder)
    first_weights = get_weights(module)
    if progress is None:
        progress = Progress(encoder, first_weights)
        if checkpoints:
            checkpoints.save(progress, strategy)
    elif progress.weights.shape != first_weights.shape:
        raise InputError(f"The checkpoint in {folder} is of another model than the scenario's.")
    if plan.deployed and plan.surveyed:
        channel.encoder_json = encoder.model_dump_json()
    evaluator: Evaluator | DatasetEvaluator | None = None
    if encoder.layout.is_dataset and training.inspect:
        evaluator = DatasetEvaluator(plan, training.inspect)
    elif held_out_rows:
        own_weights = None
        if local := LocalLayers.of(module, local_layers_of(plan)):
            own_weights = partial(local.in_journal, journal)
        evaluator = Evaluator(held_out_rows, encoder, module, own_weights)

    calibration, has_checks = Calibration(plan, aggregator, progress), plan.scenario.stopping.is_on
    loop = RoundLoop(
        plan=plan,
        channel=channel,
        strategy=strategy,
        journal=journal,
        spending=spending,
        evaluator=evaluator,
        checkpoints=checkpoints,
        calibration=calibration,
        checks=Checks(plan, aggregator, progress, spending.scorers() if has_checks else ()),
        first_weights=first_weights,
    )
    after_round = listener_for(
        training,
        aggregator,
        progress,
        evaluator,
        spending,
        module_now=lambda: partial(_module_with, plan, progress.encoder, progress.released_weights),
    )
    divergence = ""
    try:
        calibration.begin(first_weights)
        try:
            with quiet_flower():
                # Otherwise it has ended, perhaps early.
                if progress.noised_score is None and not calibration.has_ended_training:
                    loop.run(progress, after_round)
        except StopTraining:
            progress.stopped = True
        if len(progress.rounds) < plan.rounds:
            spending.note_early_stop()
        loop.finish(progress)
    except DivergedError as error:
        divergence = f"The model diverged in round {len(progress.rounds) + 1}: {error}."
    wanted = not divergence and progress.noised_score is None and (plan.noised or not evaluator)
    if wanted and (scorers := spending.scorers()):
        progress.noised_score = noised_score(plan, aggregator, progress, scorers)
    if checkpoints and not divergence:
        if isinstance(strategy, NoisedSumStrategy) and strategy.correlated:
            strategy.correlated.buffers = None  # they would let some noise be taken off the model
        checkpoints.save(progress, strategy)
    set_weights(module, progress.released_weights)
    return result_of(plan, progress, module, spending, evaluator, divergence, calibration.lost)


def listener_for(
    training: ModelTraining,
    aggregator: Aggregator,
    progress: Progress,
    evaluator: Evaluator | DatasetEvaluator | None,
    spending: Spending,
    *,
    module_now: Callable[[], Callable[[], nn.Module]],
) -> OnRound:
    """Tells the listeners of a round, and then the callback, which sees no exact score.

    `module_now` notes the model as it stands, and gives a call that builds it.
    """
    plan, callback, monitor = aggregator.plan, load_object(aggregator.plan.scenario.callback), None
    assert isinstance(plan, Plan)
    scores, rule = evaluator if training.held_out_rows else None, plan.scenario.stopping
    if callback and scores and plan.noised and not (plan.mode.protects_sites or rule.is_on):
        monitor = Monitor(plan, aggregator.journal, progress.encoder, scores)
    privacy = cache(lambda: spending.privacy(()))

    def after_round(record: RoundRecord) -> None:
        for listener in training.listeners:
            listener(record)
        if not callback:
            return
        if plan.noised:
            score = next((c.score for c in progress.checks[-1:] if c.round == record.round), None)
            found = {} if score is None else {rule.metric: score}
            record = record.model_copy(update={"loss": found.pop("loss", None), "metrics": found})
        record = monitor.scored(record, progress.released_weights) if monitor else record
        live, build, encoder = LiveRound(**dict(record)), module_now(), progress.released_encoder
        live._make_model = lambda: _model(plan, build(), encoder, privacy())
        callback(live)

    return after_round


def _module_with(plan: Plan, encoder: Encoder, weights: NDArray[np.float32]) -> nn.Module:
    set_weights(module := module_of(plan, encoder), weights)
    return module


def _model(plan: Plan, module: nn.Module, encoder: Encoder, privacy: RunPrivacy) -> Model:
    card = ModelCard.of(plan.scenario.model, privacy)
    if encoder.layout.is_dataset:
        card = card.for_dataset(module.eval(), plan.scenario)
    card = card.model_copy(update={"local_layers": local_layers_of(plan) or None})
    return Model(module, encoder, card)


def result_of(
    plan: Plan,
    progress: Progress,
    module: nn.Module,
    spending: Spending,
    evaluator: Evaluator | DatasetEvaluator | None,
    divergence: str,
    lost: int,
) -> Result:
    scenario, layout = plan.scenario, plan.metadata.layout
    privacy = spending.privacy(progress.rounds)
    weights = progress.released_weights
    held_out = evaluator.held_out(weights) if isinstance(evaluator, Evaluator) else None
    noised = progress.noised_score.metrics if progress.noised_score else {}
    completed = sum(record.status == "completed" for record in progress.rounds)
    notes = [divergence] if divergence else []
    if progress.stopped and len(progress.rounds) < plan.rounds:
        notes.append(f"Training stopped after round {len(progress.rounds)} of {plan.rounds}.")
    if progress.kept_round and not divergence:
        notes.append(
            f"The model is that of round {progress.kept_round}, after which the held-out "
            f"{scenario.stopping.metric} grew worse."
        )
    if unanswered := len(progress.checks) - len(progress.scored_checks):
        notes.append(
            f"{unanswered} of the {len(progress.checks)} checks for stopping gave no score, and "
            "were passed over. Training may have gone on past its best round."
        )
    idle = sum(not plan.sites[site].rounds for site in plan.metadata.trainers)
    if plan.cohorts.buffers and idle:
        notes.append(
            f"No update from {idle:,} of the {len(plan.metadata.trainers):,} sites reached a "
            "buffer, so the model has not learnt from their rows. Raise `rounds`."
        )
    if layers := local_layers_of(plan):
        notes.append(
            f"{', '.join(layers)} stayed at the sites. Each site's rows are scored with its own."
        )
    if lost:
        notes.append(
            f"{lost} of the sums that calibrate the model got no answer, "
            "and stay charged. Check its calibration before relying on its numbers."
        )
    if plan.noised and held_out and completed and not progress.noised_score and not divergence:
        notes.append(
            "The statement has no score: held-out rows could not give one within the guarantee."
        )
    metrics = final_scores(held_out.predictions, held_out.targets) if held_out else noised
    items = None
    if isinstance(evaluator, DatasetEvaluator):
        items, failures = evaluator.final(weights)
        metrics, notes = items.means(), notes + failures
    notes += [
        f"Many values of {name!r} lay beyond the bounds that its shared score is clipped to, so "
        "the statement leaves it out. Widen them in training.metric_bounds."
        for name in (progress.noised_score.clipped if progress.noised_score else ())
    ]
    if completed and held_out and metrics.get("r2", 0) < -1:
        notes.append(
            f"The predictions are far worse than a constant. If the values of {layout.target!r} "
            "lie close together, declare narrow bounds for it in [data.columns]."
        )
    decision = Decision.of(scenario.report, held_out if metrics else None, progress.noised_score)
    if scenario.report.review_share and not decision.review_share:
        notes.append("Too few rows were held out for report.review_share, so the threshold is 0.5.")
    groups = progress.noised_score.group_metrics() if progress.noised_score else {}
    if held_out and held_out.groups is not None:
        scored = (held_out.predictions, held_out.targets, held_out.groups)
        groups = group_scores(*scored, threshold=decision.threshold) if metrics else {}
    if scenario.data.group_column and noised and not (held_out or groups):
        notes.append(
            f"No group was scored, since no value of {scenario.data.group_column!r} is public. "
            "List its categories in [data.columns]."
        )
    baseline = progress.encoder.baseline
    result = Result(
        name=scenario.name,
        status="diverged" if divergence else "completed" if completed else "failed",
        task=layout.task,
        target=layout.target,
        classes=layout.classes,
        event=layout.event,
        horizon=baseline.horizon if baseline else None,
        test_after=str(layout.test_after or ""),
        columns=dict(layout.columns),
        declared_columns=tuple(
            name
            for name in layout.columns
            if (column := layout.declaration(name)).bounds or column.categories
        ),
        architecture=wording.architecture(plan),
        parameters=progress.weights.size,
        strategy=describe(plan),
        planned_rounds=plan.rounds,
        completed_rounds=completed,
        partition_reads_labels=bool(scenario.partition and scenario.partition.reads_labels),
        caveats=wording.caveats(plan, progress.encoder),
        privacy=privacy,
        noised_score=progress.noised_score,
        metrics=metrics,
        decision=decision,
        groups=groups,
        metrics_are_exact=evaluator is not None,
        rounds=tuple(progress.rounds),
        checks=tuple(progress.checks),
        kept_round=None if divergence else progress.kept_round,
        test_sites=tuple(site.name for site in plan.sites if not site.rows),
        notes=(*notes, *layer_changes(module)),
    )
    result.attach(_model(plan, module, progress.released_encoder, privacy), held_out or items)
    return result
