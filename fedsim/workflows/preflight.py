"""Checks that need more than the plan, made before any worker starts or anything is spent."""

from functools import partial

import numpy as np

from fedsim.data.encoding import fit_encoder
from fedsim.dp import accounting
from fedsim.engines.ray_runtime import worker_count
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.plan.units import RUN_NEIGHBOURS, planned_units
from fedsim.settings import load_object
from fedsim.strategies.choice import strategy_of


def preflight(plan: Plan) -> None:
    scenario, model = plan.scenario, plan.scenario.model
    strategy_of(plan)
    if scenario.engine.workers and scenario.engine.address is None:
        worker_count(scenario.engine.workers, most=len(plan.sites))
    for key, plugin in {
        "callback": scenario.callback,
        "training.loss": scenario.training.loss,
        "training.correction": scenario.training.correction,
    }.items():
        if plugin is not None and not callable(load_object(plugin)):
            raise InputError(f"{key} must name a function, not {plugin!r}.")
    if model.weights and plan.scale_queries:
        raise InputError(
            "model.weights fit one encoding of the columns, but undeclared columns are encoded "
            "anew in each run. Declare bounds or categories for all in [data.columns]."
        )
    own_parts = (model.factory, model.weights, model.frozen, scenario.training.loss)
    if any(own_parts) or model.kind == "cnn" or scenario.engine.device != "cpu":
        from fedsim.plan.learner import check_learner

        # The true encoder comes from noised sums. One from no rows has a plausible width.
        blank = [np.zeros(query.size) for query in plan.scale_queries]
        layout = plan.census.layout
        check_learner(plan, fit_encoder(layout, rows=1, answers=blank, deviation=1e6))


def charge_budget(plan: Plan, *, run_id: str) -> None:
    """Charges the whole plan to the scenario's budget, once however often the run is resumed."""
    path = plan.scenario.privacy.budget
    if path is None:
        return
    if not plan.noised or plan.reproducible:
        raise InputError("privacy.budget cannot cover a run with no noise, or a reproducible one.")
    from fedsim.dp.budget import Budget

    budget, description = Budget.open(path), f"fedsim run {plan.scenario.name}"
    price = (
        accounting.zcdp_cost
        if budget.rule == "zcdp"
        else partial(accounting.epsilon, delta=plan.delta)
    )
    dearest = max(sorted((unit.events for unit in planned_units(plan)), key=repr), key=price)
    unit = plan.scenario.privacy.unit
    budget.spend(
        dearest,
        description=description,
        delta=plan.delta,
        neighbours=RUN_NEIGHBOURS,
        unit=unit,
        key=run_id,
    )
