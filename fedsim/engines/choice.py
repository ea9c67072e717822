"""What `engine.name = "auto"` stands for. The choice rests on the plan, and so reads no row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedsim.data.encoding import unmeasured_encoder
from fedsim.engines.ray_runtime import allowed_cores, callers_ray
from fedsim.plan.costs import BOOSTING, DISCOVERY
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import Stage, StagedPlan

AnyPlan = TypeVar("AnyPlan", bound=StagedPlan)

# Seconds on one core. They need only be right to a factor of two.
RAY_START = 3.0
_A_RUN = 0.4  # its planning, accounting and scores
_RAY_EXCHANGE = 1.5e-3
_MESSAGE, _NEIGHBOUR, _MASKED_VALUE = 1e-4, 6e-5, 1.2e-9
_PRODUCT = 6e-11  # one weight on one example, forwards and backwards
_NOISED_WEIGHT, _PLAIN_WEIGHT = 4e-9, 1e-9  # at each step
_OWN_STEP = 6e-5  # of a user's model, whose sites usually train stacked
_CELL = 2e-8  # of a table, in one sum

_USUAL_SUMS = 10  # of an analysis or a synthesis, whose stages allow far more than they use


def with_engine(plan: AnyPlan) -> AnyPlan:
    """The plan, with "ray" or "local" in place of "auto"."""
    scenario = plan.scenario
    if scenario.engine.name != "auto":
        return plan
    name = "ray" if _needs_ray(scenario) or _repays_ray(plan) else "local"
    engine = scenario.engine.model_copy(update={"name": name})
    return replace(plan, scenario=scenario.model_copy(update={"engine": engine}))


def _needs_ray(scenario: Scenario) -> bool:
    """A Dataset's cost is unknown, and only a worker can be interrupted when its time is up."""
    engine = scenario.engine
    is_timed = scenario.round_timeout != Scenario.model_fields["round_timeout"].default
    may_hang = any(each is not None for each in (*scenario.site_code, scenario.computation))
    is_asked_for = bool(engine.address or engine.workers) or callers_ray()
    return is_asked_for or scenario.data.factory is not None or (is_timed and may_hang)


def sweep_takes_ray(scenario: Scenario, runs: Sequence[tuple[Plan, int]]) -> bool:
    """Whether "auto" means Ray for whole runs side by side: each plan so many times."""
    if _needs_ray(scenario):
        return True
    work = sum(count * (_A_RUN + _site_seconds(plan)) for plan, count in runs)
    return _saves(work, parts=sum(count for _, count in runs), cost=RAY_START)


def _repays_ray(plan: StagedPlan) -> bool:
    if plan.scenario.engine.device != "cpu":  # workers would take turns on the one GPU
        return False
    rounds = sum(_sums_in(plan, stage) for stage in plan.stages)
    rounds += plan.rounds if isinstance(plan, Plan) and not plan.mode.boosts else 0
    cost = RAY_START + rounds * (4 if plan.aggregation.masked else 1) * _RAY_EXCHANGE
    return _saves(_site_seconds(plan), parts=len(plan.metadata.names), cost=cost)


def _saves(work: float, *, parts: int, cost: float) -> bool:
    """Whether sharing the work among the cores saves more than it costs."""
    return work > cost and work * (1 - 1 / min(allowed_cores(), parts)) > cost


def _site_seconds(plan: StagedPlan) -> float:
    sums = sum(_sums_in(plan, stage) * _sum_seconds(plan, stage) for stage in plan.stages)
    if isinstance(plan, Plan) and not plan.mode.boosts:
        return sums + _training_seconds(plan)
    return sums


def _sums_in(plan: StagedPlan, stage: Stage) -> int:
    if not isinstance(plan, Plan):
        is_own = plan.scenario.computation is not None
        return stage.max_calls if is_own else min(stage.max_calls, _USUAL_SUMS)
    if stage.name == DISCOVERY:  # which a simulation does itself
        return 0
    return plan.rounds if stage.name == BOOSTING else min(stage.max_calls, _USUAL_SUMS)


def _sum_seconds(plan: StagedPlan, stage: Stage) -> float:
    metadata, sites = plan.metadata, len(plan.sites_in(stage))
    rows = sum(metadata.rows if stage.split == "train" else metadata.held_out_rows)
    cells = rows * max(1, metadata.layout.feature_count)
    return cells * _CELL + sites * _reply_seconds(plan, sites=sites, values=0)


def _training_seconds(plan: Plan) -> float:
    weights, products = _model_size(plan)
    step = weights * (_NOISED_WEIGHT if plan.sites[0].steps.noise_multiplier else _PLAIN_WEIGHT)
    step += _OWN_STEP if plan.scenario.model.factory else 0.0
    example = products * _PRODUCT
    reply = _reply_seconds(plan, sites=plan.cohorts.size, values=weights)
    seconds = sum(
        site.rounds
        * (site.steps.steps * (step + site.rows * site.steps.sampling_rate * example) + reply)
        for site in plan.sites
    )
    return seconds * (plan.cohorts.secret_rate or 1)


def _reply_seconds(plan: StagedPlan, *, sites: int, values: int) -> float:
    if not plan.aggregation.masked or sites < 2:
        return _MESSAGE
    neighbours = min(sites - 1, 8 * math.log2(sites))
    return 4 * _MESSAGE + neighbours * (_NEIGHBOUR + values * _MASKED_VALUE)


def _model_size(plan: Plan) -> tuple[int, int]:
    """The trained weights, and the products of one example: a convolution uses each many times."""
    layout = plan.metadata.layout
    encoder = unmeasured_encoder(layout)
    if dense := plan.scenario.model.dense_weights(math.prod(encoder.input_shape), encoder.outputs):
        return dense, dense
    from torch import Tensor, nn

    from fedsim.models import outputs_of
    from fedsim.plan.learner import module_of

    module = module_of(plan, encoder)
    weights, uses = sum(each.numel() for each in module.parameters() if each.requires_grad), {}

    def note(layer: nn.Module, _: object, output: object) -> None:
        first = output[0] if isinstance(output, tuple) else output
        own = list(layer.parameters(recurse=False))
        if own and isinstance(first, Tensor) and first.ndim and not isinstance(layer, nn.Embedding):
            width = first.shape[1 if isinstance(layer, nn.modules.conv._ConvNd) else -1]
            uses[layer] = sum(each.numel() for each in own) * first.numel() // max(1, width)

    for layer in module.modules():
        layer.register_forward_hook(note)
    dtype = layout.array.dtype if layout.array else "float32"
    outputs_of(module, np.zeros((2, *encoder.input_shape), dtype))
    return weights, max(weights, sum(uses.values()) // 2)
