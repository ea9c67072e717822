"""Checks that need more than the plan, made before any worker starts or anything is spent."""

import math
import socket
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from fedsim.clients.journal import Journal
from fedsim.core.execution import budget_of, spend
from fedsim.data.encoding import undeclared_columns, unmeasured_encoder
from fedsim.dp.budget.rules import Amount
from fedsim.engines.ray_runtime import worker_count
from fedsim.errors import BudgetExceededError, InputError
from fedsim.federation.folder import LEDGER, check_folder
from fedsim.federation.strategy_trial import try_strategy
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.settings import load_object
from fedsim.strategies.choice import strategy_of

CONNECT_SECONDS = 10


def preflight(plan: Plan) -> None:
    scenario, model = plan.scenario, plan.scenario.model
    strategy = strategy_of(plan)
    if scenario.privacy.budget and plan.mode.sends_models:
        try_strategy(strategy, plan)
    if scenario.engine.workers and scenario.engine.address is None:
        worker_count(scenario.engine.workers, most=len(plan.sites))
    for key, plugin in {
        "callback": scenario.callback,
        "training.loss": scenario.training.loss,
        "training.correction": scenario.training.correction,
        "training.collate": scenario.training.collate,
        **{
            f"training.metrics.{name}": each for name, each in scenario.training.own_metrics.items()
        },
    }.items():
        if plugin is not None and not callable(load_object(plugin)):
            raise InputError(f"{key} must name a function, not {plugin!r}.")
    layout = plan.metadata.layout
    if model.weights and {*undeclared_columns(layout)} - {layout.event and layout.target}:
        raise InputError(
            "model.weights fit one encoding of the columns, but undeclared columns are encoded "
            "anew in each run. Declare bounds or categories for all in [data.columns]."
        )
    widest = unmeasured_encoder(plan.metadata.layout, rows=sum(plan.metadata.rows))
    model.dense_weights(math.prod(widest.input_shape), widest.outputs)
    unusual = scenario.engine.device != "cpu" or scenario.training.gradients == "opacus"
    own_parts = (model.factory, model.weights, model.frozen, scenario.training.loss)
    if any(own_parts) or model.kind == "cnn" or unusual:
        from fedsim.plan.learner import check_learner

        check_learner(plan, widest)


def check_start(plan: StagedPlan, *, out: Path | None, resume: bool, save: bool = True) -> None:
    """Refuses a run that its folder, its budget or its cluster would. It changes nothing."""
    scenario = plan.scenario
    earlier = check_folder(out, name=scenario.name, resume=resume) if save else None
    if budget := budget_of(plan):
        with closing(
            Journal(earlier and earlier / LEDGER, plan=None if earlier else "")
        ) as journal:
            journal.check_charge(budget)
            spend(plan, budget, key=journal.run_id, dry_run=True)
    if scenario.engine.name != "local" and scenario.engine.address:
        check_cluster(scenario.engine.address)


def check_room(plans: Iterable[Plan]) -> None:
    """Refuses runs that their budgets could not all pay for. It charges nothing."""
    totals: dict[Path | None, Amount] = {}
    for plan in plans:
        if budget := budget_of(plan):
            cost, left = spend(plan, budget, key=None, dry_run=True).cost, budget.remaining
            totals[budget.path] = totals.get(budget.path, Amount()) + Amount.of(cost)
            if not Amount.of(left).covers(totals[budget.path]):
                raise BudgetExceededError(
                    f"These runs together need more than the {left} that {budget.path} has left. "
                    f"One costs {cost}. Run fewer settings or seeds. Nothing was charged."
                )


def check_cluster(address: str) -> None:
    """Ray itself tries a dead address for minutes. It alone can judge "auto" and "local"."""
    if address in ("auto", "local"):
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), timeout=CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"engine.address: cannot join a Ray cluster at {address}: {error}. Nothing was charged."
        ) from None
