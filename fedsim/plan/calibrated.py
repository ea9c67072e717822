"""When training is calibrated, and the settings that it then takes from public facts."""

import math
from dataclasses import replace

from fedsim.calibrated import survival
from fedsim.calibrated.method import Method
from fedsim.dp.accounting.analytic_gaussian import gaussian_noise_for
from fedsim.errors import InputError
from fedsim.plan import defaults
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.cohorts import survey
from fedsim.plan.costs import Exposure
from fedsim.plan.defaults import StudyFacts
from fedsim.plan.faults import Faults
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario, Strategy, Training

LINEAR_ROUNDS, NETWORK_ROUNDS, PLAIN_ROUNDS, PLAIN_MULTICLASS_ROUNDS = 30, 80, 120, 250
LEAST_ROUNDS = 20  # in fewer, single steps do not get far enough
LOCAL_STEPS = 5  # for a strategy that is about local steps
MOST_COLUMNS = 1000
MANY_SITES = 20

_NOT_A_METHOD = {"class_weights", "gradients", "precision"}
_TAKES_LOCAL_STEPS = ("fedprox", "scaffold")
# By how much the strategies that have a server optimizer of their own lengthen a step.
_OWN_MOMENTUM_GAIN = {"fedavgm": 10.0, "fedadam": 5.0, "fedyogi": 5.0}


def is_calibrated(scenario: Scenario, metadata: PublicMetadata) -> bool:
    """By default, wherever it can be and the scenario does not say how to train."""
    asked, obstacle = scenario.training.calibrated, _obstacle(scenario, metadata)
    if asked and obstacle:
        raise InputError(
            f"Calibrated training cannot go with {obstacle}. Set training.calibrated = false."
        )
    if asked is not None:
        return asked
    strategy = scenario.strategy
    return (
        not obstacle
        and scenario.training == Training(**scenario.training.model_dump(include=_NOT_A_METHOD))
        and scenario.privacy.clip_norm is None
        and (scenario.rounds or LEAST_ROUNDS) >= LEAST_ROUNDS
        and strategy.mu == Strategy().mu
        and (strategy.server_learning_rate, strategy.server_momentum) == (None, None)
    )


def _obstacle(scenario: Scenario, metadata: PublicMetadata) -> str:
    model, training, privacy = scenario.model, scenario.training, scenario.privacy
    layout, name = metadata.layout, scenario.strategy.built_in
    # A robust strategy must not rest on sums, which one bad site can move at will.
    strategies = ["fedavg", *_TAKES_LOCAL_STEPS]
    strategies += _OWN_MOMENTUM_GAIN if privacy.epsilon != math.inf else ()
    obstacles = {
        "images or tokens": not layout.feature_columns,
        f"more than {MOST_COLUMNS:,} columns": layout.feature_count > MOST_COLUMNS,
        "this model": model.kind == "cnn" or model.factory or model.weights or model.frozen,
        "this strategy": name not in strategies or scenario.strategy.options,
        'privacy.unit = "site"': privacy.unit == "site",
        "privacy.noise_multiplier": privacy.noise_multiplier is not None,
        "privacy.site_epsilon": privacy.site_epsilon,
        "strategy.client": scenario.strategy.client is not None,
        "training.loss": training.loss is not None,
        "training.gradients": training.gradients == "opacus",
        "training.correction": training.correction is not None,
        "training.local_epochs": training.local_epochs is not None,
        "training.optimizer": training.optimizer == "adam",
        "training.weight_decay": training.weight_decay,
    }
    return next((what for what, stands in obstacles.items() if stands), "")


def schedule(scenario: Scenario, facts: StudyFacts) -> tuple[int, dict[str, object]]:
    """The rounds, and [training] but for its rate. No cost among them depends on the task."""
    private, network = facts.epsilon < math.inf, facts.model == "mlp"
    wanted = NETWORK_ROUNDS if network else LINEAR_ROUNDS if private else PLAIN_ROUNDS
    name, steps = scenario.strategy.built_in, 1
    if name in _TAKES_LOCAL_STEPS and private:
        steps = defaults.local_steps(facts, LOCAL_STEPS)
    rounds = facts.rounds or defaults.affordable_rounds(facts, wanted)
    steps = facts.local_steps or steps
    rate = facts.sampling_rate or defaults.sampling_rate(replace(facts, outputs=2), rounds * steps)
    momentum, average = defaults.SERVER_MOMENTUM, 0.5 if network else 0.75
    if facts.survival and not network:  # events are few, so every round's gradient must count alike
        momentum, average = 0.6, 0.2
    if not (private or network):
        if facts.outputs > 2:
            rounds = facts.rounds or defaults.affordable_rounds(facts, PLAIN_MULTICLASS_ROUNDS)
        is_exact = rate == 1 and facts.cohort == facts.sites and scenario.faults == Faults()
        momentum, average = round(max(0.0, 1 - 5 / rounds), 3), 0.0 if is_exact else 0.5
    batches = {} if scenario.training.batch_size else {"sampling_rate": defaults.rounded(rate)}
    return rounds, {
        **batches,
        "calibrated": True,
        "local_steps": steps,
        "optimizer": "sgd",
        "momentum": 0.0 if name in _OWN_MOMENTUM_GAIN else momentum,
        "decay": "none",
        "average_last": average,
    }


def summed_sites(scenario: Scenario, metadata: PublicMetadata) -> tuple[int, ...]:
    """The sites that answer the method's sums."""
    return survey(metadata.trainers, seed=scenario.seed)


def sum_shares(metadata: PublicMetadata, method: Method | None) -> tuple[float, ...]:
    """Of the sums beside training, in order. Survival has its own, however it is trained."""
    return (*(method.shares if method else ()), *(survival.SHARES if metadata.layout.event else ()))


def method_of(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> Method:
    """For a scenario whose schedule and guarantee are filled in."""
    privacy, sites, noise = scenario.privacy, summed_sites(scenario, metadata), 0.0
    assert scenario.rounds and privacy.epsilon and privacy.delta
    if privacy.epsilon < math.inf:
        exposure = Exposure.of(privacy)
        noise = gaussian_noise_for(epsilon=privacy.epsilon, delta=privacy.delta)
        noise *= math.sqrt(exposure.copies) * exposure.sensitivity
        noise *= aggregation.noise_factor(len(sites)) / metadata.units(sites, unit=privacy.unit)
    own_gain = _OWN_MOMENTUM_GAIN.get(scenario.strategy.built_in, 1.0)
    layout = metadata.layout
    bounded = {name for name, column in layout.declared.items() if column.bounds}
    return Method(
        rows=sum(metadata.rows),
        columns=layout.feature_count,
        noise=noise,
        network=scenario.model.kind == "mlp",
        amount=layout.task == "regression",
        survival=layout.task == "survival",
        declared_bounds=layout.declaration(layout.target).bounds is not None,
        scaled=not layout.array and bounded <= {layout.target},
        crowded=noise > 0 and privacy.noise == "local" and len(metadata.trainers) >= MANY_SITES,
        rounds=scenario.rounds,
        momentum_gain=own_gain / (1 - (scenario.training.momentum or 0.0)),
    )
