"""What a boosted run's plan takes from public facts, and the data that it cannot take."""

import math
from dataclasses import replace

from fedsim.boosting.schedule import Schedule
from fedsim.calibrated.method import Method
from fedsim.errors import InputError
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.calibrated import method_of
from fedsim.plan.defaults import rounded
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario

MOST_COLUMNS, MOST_CLASSES = 1000, 100


def resolve(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> Scenario:
    """Fills in the rounds and discovery's share. Neither depends on the task."""
    _check(scenario, metadata)
    method = public_facts(scenario.model_copy(update={"rounds": 1}), metadata, aggregation)
    # The bins come from discovery's counts, so it gets more than it does for other models.
    share = rounded(min(0.47, max(0.2, 1.3 * (method.noise * math.sqrt(method.columns)) ** 0.25)))
    privacy = scenario.privacy
    privacy = privacy.model_copy(
        update={"preprocessing_share": privacy.preprocessing_share or share}
    )
    rounds = scenario.rounds or schedule_of(scenario, method).usual_rounds
    return scenario.model_copy(update={"rounds": rounds, "privacy": privacy})


def schedule_of(scenario: Scenario, method: Method) -> Schedule:
    model = scenario.model
    return Schedule.of(method, constrained=len(model.monotone), allowed=model.trees is not False)


def public_facts(scenario: Scenario, metadata: PublicMetadata, aggregation: Aggregation) -> Method:
    """As calibrated training has them, with no whitening."""
    return replace(method_of(scenario, metadata, aggregation), network=True)


def _check(scenario: Scenario, metadata: PublicMetadata) -> None:
    layout, monotone = metadata.layout, scenario.model.monotone
    for what, stands in {
        "a survival target": layout.event,
        "images or tokens": not layout.feature_columns,
        f"more than {MOST_COLUMNS:,} columns": layout.feature_count > MOST_COLUMNS,
        f"more than {MOST_CLASSES} classes": layout.outputs > MOST_CLASSES,
    }.items():
        if stands:
            raise InputError(f'model.kind = "boosted" cannot take {what}. Use "linear" or "mlp".')
    if monotone and layout.outputs > 2:
        raise InputError("model.monotone needs two classes or an amount, or nothing rises alone.")
    for name in monotone:
        if layout.columns.get(name) == "text" or layout.declaration(name).categories:
            raise InputError(
                f"model.monotone: {name!r} holds categories, which have no order. Give it as "
                "numbers, or remove it."
            )
