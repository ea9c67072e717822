"""From a computation's stages to the plan that sites hold it to."""

from collections.abc import Callable

from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError
from fedsim.plan.costs import DISCOVERY
from fedsim.plan.defaults import DEFAULT_DELTA
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.resolve import DEFAULT_EPSILON, aggregation_of
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import PrivacyTarget, Stage, StagedPlan

LAYOUT_SHARE = 0.1  # for a simulation to find undeclared kinds and classes by
_HELD_BACK = 1e-6  # so that rounding never takes the stages past their target


def staged_plan(
    stages: Callable[[PublicMetadata, PrivacyTarget], tuple[Stage, ...]],
    scenario: Scenario,
    metadata: PublicMetadata,
    *,
    reproducible: bool,
    deployed: bool,
) -> StagedPlan:
    """Raises InputError unless the `stages` are plain sums, within the scenario's target."""
    metadata, given = metadata.unsplit(), scenario.privacy
    target = target_of(scenario, metadata)
    privacy = given.model_copy(update={"epsilon": target.epsilon, "delta": target.delta})
    plan = StagedPlan(
        scenario=scenario.model_copy(update={"privacy": privacy}),
        metadata=metadata,
        aggregation=aggregation_of(scenario, metadata, deployed=deployed),
        stages=tuple(stages(metadata, target)),
        delta=target.delta,
        reproducible=reproducible,
        deployed=deployed,
        central=layout_cost(scenario, metadata),
    )
    _check_stages(plan.stages)
    if (spent := accounting.epsilon(plan.planned_events(0), delta=plan.delta)) > target.epsilon:
        raise InputError(
            f"The computation's stages cost epsilon {spent:.4g}, past the {target.epsilon:g} of "
            "privacy.epsilon. Their shares may add up to 1 at most."
        )
    return plan


def target_of(scenario: Scenario, metadata: PublicMetadata) -> PrivacyTarget:
    privacy, left = scenario.privacy, 1 - LAYOUT_SHARE * bool(metadata.discovered) - _HELD_BACK
    return PrivacyTarget(privacy.epsilon or DEFAULT_EPSILON, privacy.delta or DEFAULT_DELTA, left)


def layout_cost(scenario: Scenario, metadata: PublicMetadata) -> tuple[Gaussian, ...]:
    target = target_of(scenario, metadata)
    return target.cost(LAYOUT_SHARE / target.left) if metadata.discovered else ()


def _check_stages(stages: tuple[Stage, ...]) -> None:
    names = [DISCOVERY, *(stage.name.casefold() for stage in stages)]
    if not stages or len(set(names)) < len(names):
        raise InputError(f"A computation needs stages of distinct names, other than {DISCOVERY!r}.")
    for stage in stages:
        is_plain = all(
            isinstance(each, Gaussian) and each.sampling_rate == 1 and each.neighbours == "blank"
            for each in stage.cost
        )
        if not (stage.cost and is_plain and stage.split == "train"):
            raise InputError(
                f"The stage {stage.name!r} must read all rows, at a cost from `privacy.cost`."
            )
        if len({kind.__name__ for kind in stage.queries}) < len(stage.queries):
            raise InputError(f"The stage {stage.name!r} has two kinds of query of one name.")
