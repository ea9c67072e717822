"""Fills in what a scenario leaves open, and refuses settings that do not go together."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from fedsim.data.population import Layout
from fedsim.dp.schema import EVERY_OTHER_NUMBER
from fedsim.errors import InputError, suggest
from fedsim.plan import boosted
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.calibrated import is_calibrated, method_of, schedule
from fedsim.plan.defaults import (
    DEFAULT_DELTA,
    Recommendation,
    StudyFacts,
    recommend,
    recommend_for_datasets,
    rounded,
)
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.modes import mode_of
from fedsim.plan.scenario import Scenario
from fedsim.plan.stopping import NOISED_CHECKS, Stopping
from fedsim.settings import Settings

Section = TypeVar("Section", bound=Settings)

DEFAULT_EPSILON = 3.0
# Their corrections are reckoned from the length of plain steps.
_OF_PLAIN_SGD = ("scaffold", "fednova", "feddyn")


def sites_at_work(scenario: Scenario, metadata: PublicMetadata) -> int:
    return max(1, round(scenario.strategy.fraction * len(metadata.trainers)))


def cohort_size_of(scenario: Scenario, metadata: PublicMetadata) -> int:
    strategy, at_work = scenario.strategy, sites_at_work(scenario, metadata)
    if strategy.built_in != "fedbuff":
        if strategy.buffer:
            raise InputError('strategy.buffer is for strategy.name = "fedbuff".')
        return at_work
    if (strategy.buffer or 0) > at_work or strategy.sampling:
        raise InputError(
            f"fedbuff takes updates as they arrive from the {at_work:,} sites at work, so it has "
            "no strategy.sampling, and strategy.buffer must be at most that many."
        )
    return strategy.buffer or min(at_work, 10, max(3, at_work // 4))


def aggregation_of(scenario: Scenario, metadata: PublicMetadata, *, deployed: bool) -> Aggregation:
    masking, cohort_size = scenario.secure_aggregation, cohort_size_of(scenario, metadata)
    is_secret = mode_of(scenario).secret_rate is not None
    if is_secret and masking.enabled:
        raise InputError(
            "A masked round aborts or not by who is in it, which would give a secret cohort away. "
            "Central noise trusts the server anyway: remove secure_aggregation.enabled."
        )
    can_mask = cohort_size > 1 and not is_secret
    aggregation = Aggregation(
        masked=can_mask if masking.enabled is None else masking.enabled,
        threshold=masking.threshold,
        neighbours=masking.neighbours,
        cohort_size=cohort_size,
        complete=deployed,
        noise=scenario.privacy.noise,
        colluders=scenario.privacy.colluders,
    )
    aggregation.check(cohort_size)
    return aggregation


def resolve(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> Scenario:
    """The scenario with every open training and privacy setting decided."""
    return _with_checks(_resolved(scenario, metadata, aggregation), metadata)


def _with_checks(scenario: Scenario, metadata: PublicMetadata) -> Scenario:
    rule, privacy, layout = scenario.stopping, scenario.privacy, metadata.layout
    if not rule.is_on:
        if rule.model_copy(update={"keep_best": None}) != Stopping():
            raise InputError("[stopping] does nothing without `patience` or `keep_best`.")
        return scenario
    if privacy.unit == "site":
        raise InputError(
            'With privacy.unit = "site" no row is apart from training, so [stopping] has nothing '
            "to score. Choose `rounds`, or stop from a callback by public data of your own."
        )
    if not any(metadata.held_out_rows):
        raise InputError("[stopping] needs held-out rows. Raise data.test_fraction.")
    of_tables = {"regression": ["r2", "rmse"], "survival": ["c_index"]}.get(
        layout.task, ["accuracy", "auc"] if len(layout.classes) == 2 else ["accuracy"]
    )
    known = scenario.training.metrics or ["accuracy"] if layout.is_dataset else of_tables
    check_known("stopping.metric", [rule.metric], ["loss", *known], noun="score")
    is_exact = privacy.epsilon == math.inf or privacy.noise_multiplier == 0
    every = 1 if is_exact else math.ceil((scenario.rounds or 1) / NOISED_CHECKS)
    return scenario.model_copy(update={"stopping": _fill(rule, keep_best=True, every=every)})


def _resolved(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> Scenario:
    if not metadata.trainers:
        raise InputError("No site has a training row. Lower data.test_fraction or data.test_sites.")
    _check_datasets(scenario, metadata)
    _check_names(scenario, metadata)
    _check_privacy(scenario)
    mode_of(scenario).check()
    facts = _facts(scenario, metadata, aggregation)
    masking = _fill(scenario.secure_aggregation, enabled=aggregation.masked)
    scenario = scenario.model_copy(update={"secure_aggregation": masking})
    if mode_of(scenario).boosts:
        check_known(
            "model.monotone",
            scenario.model.monotone,
            metadata.layout.feature_columns,
            noun="column",
        )
        privacy = _fill(scenario.privacy, epsilon=DEFAULT_EPSILON, delta=DEFAULT_DELTA)
        return boosted.resolve(
            scenario.model_copy(update={"privacy": privacy}), metadata, aggregation
        )
    if is_calibrated(scenario, metadata):
        return _calibrated(scenario, metadata, aggregation, facts)
    if "classes" in metadata.discovered:
        # Events that are composed as a whole must be fixed before the first of them answers.
        fixed = recommend(replace(facts, outputs=2))
        timing = {key: getattr(fixed, key) for key in ("rounds", "local_steps", "sampling_rate")}
        facts = replace(facts, **timing)
    recipe = (
        _for_datasets(scenario, metadata, facts) if metadata.layout.is_dataset else recommend(facts)
    )
    return scenario.model_copy(
        update={
            "rounds": scenario.rounds or round(recipe.rounds * _buffers_a_turn(scenario, metadata)),
            "training": _training(scenario, recipe),
            "privacy": _privacy(scenario, recipe),
        }
    )


def _buffers_a_turn(scenario: Scenario, metadata: PublicMetadata) -> float:
    """How many rounds hear from as many sites as are at work: more than 1 only for fedbuff."""
    return sites_at_work(scenario, metadata) / cohort_size_of(scenario, metadata)


def _for_datasets(
    scenario: Scenario, metadata: PublicMetadata, facts: StudyFacts
) -> Recommendation:
    training, weights = scenario.training, None
    needs_sgd = training.optimizer == "sgd" or training.momentum
    if training.learning_rate is None and not (
        needs_sgd or scenario.strategy.built_in in _OF_PLAIN_SGD
    ):
        from fedsim.dp.sgd import get_weights  # which needs torch
        from fedsim.models import build_model

        weights = get_weights(
            build_model(
                scenario.model,
                input_shape=None,
                outputs=metadata.layout.outputs,
                seed=0,
                private=False,
            )
        ).size
    return recommend_for_datasets(facts, adam_on=weights)


def _check_datasets(scenario: Scenario, metadata: PublicMetadata) -> None:
    training = scenario.training
    if not metadata.layout.is_dataset:
        if training.metrics or training.metric_bounds or training.collate:
            raise InputError(
                "metrics and collate are for a Dataset. Wrap arrays in a TensorDataset, or score "
                "result.held_out yourself."
            )
        return
    if scenario.model.factory is None:
        raise InputError(
            "A built-in model needs the examples' shape, and a Dataset's is not read for free. "
            "Give your own as `model` (model.factory): an nn.Module, or a function for one."
        )
    for key, refused in {
        "training.class_weights": training.class_weights,
        'training.gradients = "opacus"': training.gradients == "opacus",
        "flip_labels in faults.poison": any(each.flip_labels for each in scenario.faults.poison),
    }.items():
        if refused:
            raise InputError(f"{key} needs a table or arrays, and cannot apply to a Dataset.")


def _calibrated(
    scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation, facts: StudyFacts
) -> Scenario:
    (rounds, open_settings), recipe = schedule(scenario, facts), recommend(facts)
    training = _fill(scenario.training, **open_settings)
    timed = scenario.model_copy(
        update={"rounds": rounds, "training": training, "privacy": _privacy(scenario, recipe)}
    )
    clip_norm, rate = method_of(timed, metadata, aggregation).nominal
    return timed.model_copy(
        update={
            "training": _fill(training, learning_rate=rounded(rate / (training.local_steps or 1))),
            "privacy": _privacy(scenario, replace(recipe, clip_norm=rounded(clip_norm))),
        }
    )


def _fill(section: Section, **defaults: object) -> Section:
    unset = {key: value for key, value in defaults.items() if getattr(section, key) is None}
    return section.model_copy(update=unset)


def _facts(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> StudyFacts:
    privacy, cohort = scenario.privacy, sites_at_work(scenario, metadata)
    training, rate = scenario.training, scenario.training.sampling_rate
    if training.batch_size is not None:
        sites_a_batch = cohort if mode_of(scenario).pools_batches else 1
        rate = min(
            1.0, training.batch_size * len(metadata.trainers) / sites_a_batch / sum(metadata.rows)
        )
    # Correlation leaves about this share of the sites to the power 0.4 of the last model's noise.
    # Each single round has more than before, so the defaults count on only part of that gain.
    left = (cohort / len(metadata.trainers)) ** 0.25 if privacy.correlation else 1.0
    return StudyFacts(
        rows=sum(metadata.rows),
        sites=len(metadata.trainers),
        cohort=cohort,
        features=metadata.layout.feature_count,
        undeclared=0
        if EVERY_OTHER_NUMBER in metadata.layout.declared
        else len(metadata.layout.columns.keys() - _described(metadata.layout)),
        outputs=2
        if metadata.layout.event
        else metadata.layout.outputs,  # its gradients are bounded
        model="factory" if scenario.model.factory else str(scenario.model.kind),
        epsilon=privacy.epsilon or DEFAULT_EPSILON,
        unit=privacy.unit,
        noise=privacy.noise,
        noise_factor=aggregation.noise_factor(cohort) * left,
        one_step_a_round=mode_of(scenario).pools_batches,
        masked=aggregation.masked,
        rounds=scenario.rounds and math.ceil(scenario.rounds / _buffers_a_turn(scenario, metadata)),
        local_steps=training.local_steps,
        local_epochs=training.local_epochs,
        sampling_rate=rate,
        clip_norm=privacy.clip_norm,
        survival=bool(metadata.layout.event),
        fixed_noise=privacy.noise_multiplier is not None,
    )


def _described(layout: Layout) -> set[str]:
    return {name for name, each in layout.declared.items() if each.bounds or each.categories}


def _training(scenario: Scenario, recipe: Recommendation) -> Settings:
    training = scenario.training
    own_batches = training.batch_size is not None or training.sampling_rate is not None
    if not own_batches:
        training = _fill(training, sampling_rate=recipe.sampling_rate)
    if mode_of(scenario).pools_batches:
        training = _fill(training, local_steps=1)
    elif training.local_epochs is None and training.local_steps is None:
        length = {"local_epochs": 1.0} if own_batches else {"local_steps": recipe.local_steps}
        training = _fill(training, **length)
    if training.learning_rate is None and training.optimizer is None:
        training = _fill(
            training,
            learning_rate=recipe.learning_rate,
            decay=recipe.decay,
            average_last=recipe.average_last,
        )
        name = scenario.strategy.built_in
        has_own_momentum = mode_of(scenario).pools_batches and name != "fedavg"
        if name not in _OF_PLAIN_SGD and not has_own_momentum:
            training = _fill(training, optimizer=recipe.optimizer, momentum=recipe.momentum)
    # The recipe's rate suits its own optimizer; this is about as large a step for another.
    plain_rate = recipe.learning_rate / (1 - recipe.momentum) * (1 - (training.momentum or 0))
    adam_rate = recipe.learning_rate if recipe.optimizer == "adam" else 0.01
    return _fill(
        training,
        learning_rate=adam_rate if training.optimizer == "adam" else plain_rate,
        optimizer="sgd",
        momentum=0.0,
        decay="none",
        average_last=0.0,
    )


def _privacy(scenario: Scenario, recipe: Recommendation) -> Settings:
    privacy = scenario.privacy
    if privacy.noise_multiplier is None:
        privacy = _fill(privacy, epsilon=DEFAULT_EPSILON)
    privacy = _fill(
        privacy,
        delta=DEFAULT_DELTA,
        clip_norm=recipe.clip_norm,
        preprocessing_share=recipe.preprocessing_share,
    )
    if privacy.epsilon == math.inf:
        return privacy.model_copy(update={"clip_norm": None, "clip_quantile": None})
    return privacy


def check_known(key: str, given: Iterable[str], known: Iterable[str], *, noun: str) -> None:
    options = dict.fromkeys(known)
    for name in given:
        if name not in options:
            hint = suggest(name, options) or f" The first are: {', '.join(list(options)[:8])}."
            raise InputError(f"{key}: there is no {noun} named {name!r}.{hint}")


def _check_names(scenario: Scenario, metadata: PublicMetadata) -> None:
    for key, sites in {
        "faults.drop": [drop.site for drop in scenario.faults.drop],
        "faults.poison": [poison.site for poison in scenario.faults.poison],
        "clock.speeds": list(scenario.clock.speeds),
        "privacy.site_epsilon": list(scenario.privacy.site_epsilon),
    }.items():
        check_known(key, sites, metadata.names, noun="site")
    classes = metadata.layout.classes
    check_known("training.class_weights", scenario.training.class_weights, classes, noun="class")
    if len(classes) != 2 and (scenario.report.miss_cost or scenario.report.review_share):
        raise InputError(
            "report.miss_cost and report.review_share need a target of two classes. Leave them "
            "out, or choose a class with data.positive."
        )


def _check_privacy(scenario: Scenario) -> None:
    privacy = scenario.privacy
    several_sites = privacy.max_sites_per_person > 1
    if several_sites and privacy.unit != "person":
        raise InputError('privacy.max_sites_per_person is for privacy.unit = "person".')
    model = scenario.model
    if (model.monotone or model.trees is not None) and not model.is_boosted:
        raise InputError('model.monotone and model.trees are for model.kind = "boosted".')
    if privacy.clip_quantile is not None and privacy.unit != "site":
        raise InputError('privacy.clip_quantile is for privacy.unit = "site".')
    if privacy.correlation and (privacy.unit, privacy.noise) != ("site", "central"):
        raise InputError(
            'privacy.correlation needs privacy.unit = "site" and privacy.noise = "central": only a '
            "trusted server is in every round, to cancel the noise that it added before."
        )
    if privacy.site_epsilon and (
        privacy.noise != "local" or several_sites or privacy.noise_multiplier is not None
    ):
        raise InputError(
            "privacy.site_epsilon needs local noise, a target epsilon, and each person at one "
            "site: otherwise one noise level covers every site."
        )
    if scenario.training.class_weights and scenario.training.loss is not None:
        raise InputError("training.class_weights are for the built-in loss: put them in yours.")
    if scenario.training.optimizer == "adam" and scenario.training.momentum:
        raise InputError('training.momentum is for optimizer = "sgd". Remove one of the two.')
