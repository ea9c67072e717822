"""From a scenario's [strategy] to a Flower strategy that may run under its plan."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy

from fedsim.clients.training.algorithm import ClientAlgorithm, Proximal
from fedsim.clients.training.halves import BUILT_IN, declared_by, own_half
from fedsim.errors import InputError, suggest
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.settings import load_object
from fedsim.strategies.algorithm import ServerAlgorithm
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.fedbuff import FedBuff
from fedsim.strategies.feddyn import FedDyn
from fedsim.strategies.fednova import FedNova
from fedsim.strategies.fedprox import FedProx
from fedsim.strategies.mean_only import needs_only_mean
from fedsim.strategies.reuse import begin_run
from fedsim.strategies.scaffold import Scaffold

# FedDyn's alpha times the length of a round's steps. With much less, noise builds up.
FEDDYN_PULL = 1.0

BY_NAME: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "feddyn": FedDyn,
    "fedbuff": FedBuff,
    "fedavgm": flower.FedAvgM,
    "fedadam": flower.FedAdam,
    "fedyogi": flower.FedYogi,
    "median": flower.FedMedian,
    "trimmed_mean": flower.FedTrimmedAvg,
    "krum": flower.Krum,
}


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Flower's strategies log several lines a round."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def strategy_of(plan: Plan) -> Strategy:
    """A fresh strategy. Raises InputError if it cannot work with the plan."""
    strategy = None
    if plan.mode.sends_models or plan.scenario.strategy.built_in != "fedavg":
        with quiet_flower():
            strategy = _build(plan)
        _check(strategy, plan)
    if plan.mode.protects_sites:
        from fedsim.strategies.dp_fedavg import DpFedAvg

        return DpFedAvg(plan, strategy)
    if plan.mode.pools_batches:
        from fedsim.strategies.pooled_sgd import PooledSgd

        return PooledSgd(plan, strategy)
    return strategy or FedAvg()


def with_client(scenario: Scenario) -> Scenario:
    """The scenario with its strategy's own client half named, so that the sites know of it."""
    settings = scenario.strategy
    if settings.client or (isinstance(settings.name, str) and ":" not in settings.name):
        return scenario
    chosen = load_object(settings.name)
    is_half = issubclass(chosen if isinstance(chosen, type) else type(chosen), ServerAlgorithm)
    if not is_half or chosen.client in (ClientAlgorithm, *BUILT_IN):
        return scenario
    named = settings.model_copy(update={"client": chosen.client})
    return scenario.model_copy(update={"strategy": named})


def describe(plan: Plan) -> str:
    if plan.mode.boosts:
        return "noisy sums over all sites"
    settings = plan.scenario.strategy
    chosen = BY_NAME.get(settings.built_in, settings.name)
    name = chosen if isinstance(chosen, str) else getattr(chosen, "__name__", type(chosen).__name__)
    if plan.mode.sends_models:
        return name
    own = "DP-FedAvg" if plan.mode.protects_sites else "DP-SGD over all sites"
    own = "DP-FTRL" if plan.is_correlated else own
    return own if settings.built_in in ("fedavg", "fedprox") else f"{own}, with {name}"


def _build(plan: Plan) -> Strategy:
    settings = plan.scenario.strategy
    name = settings.name
    if isinstance(name, str) and name.lower() not in BY_NAME and ":" not in name:
        raise InputError(
            f"strategy.name is one of {', '.join(BY_NAME)}, or module:Class, not {name!r}."
            + suggest(name, BY_NAME)
        )
    chosen = (BY_NAME.get(name.lower()) or load_object(name)) if isinstance(name, str) else name
    if chosen is FedAvg and settings.client:
        chosen = partial(ServerAlgorithm, client=own_half(settings.client))
    if isinstance(chosen, Strategy):
        begin_run(chosen)
        return chosen
    try:
        strategy = chosen(**{**_options(chosen, plan), **settings.options})
    except (TypeError, ValueError) as error:
        raise InputError(f"strategy: cannot make {describe(plan)}: {error}") from None
    if not isinstance(strategy, Strategy):
        raise InputError(f"strategy.name must give a Flower Strategy, not {strategy!r:.80}.")
    return strategy


def _options(chosen: object, plan: Plan) -> dict[str, Any]:
    settings = plan.scenario.strategy
    rate, momentum = settings.server_learning_rate, settings.server_momentum
    options: dict[str, Any] = {}
    if chosen is flower.FedAvgM:
        options = {
            "server_learning_rate": rate,
            "server_momentum": 0.9 if momentum is None else momentum,
        }
    elif chosen in (flower.FedAdam, flower.FedYogi):
        options = {"eta": rate or 0.1, "beta_1": momentum}
    elif chosen is FedBuff and momentum is None:
        return {"plan": plan, "server_learning_rate": rate}
    elif chosen is FedProx and plan.mode.protects_sites:  # DP-FedAvg has the rate and momentum
        options = {"mu": settings.mu}
    elif rate is not None or momentum is not None:
        raise InputError(
            "strategy.server_learning_rate and server_momentum are for fedavgm, fedadam and "
            "fedyogi. Choose one as strategy.name."
        )
    elif chosen is FedProx:
        options = {"mu": settings.mu}
    elif chosen in (Scaffold, FedDyn):
        options = {"total_weight": sum(site.weight for site in plan.sites)}
        if chosen is FedDyn:
            longest = max(site.steps.steps for site in plan.sites)
            peak = plan.scenario.training.learning_rate or 1.0
            options["alpha"] = FEDDYN_PULL / (longest * peak)
    elif chosen is flower.Krum:
        options = {"num_malicious_nodes": max(0, (plan.cohorts.size - 3) // 2)}
    if chosen in BY_NAME.values():
        options |= {"min_train_nodes": 1, "min_available_nodes": 1}
    return {key: value for key, value in options.items() if value is not None}


def _check(strategy: Strategy, plan: Plan) -> None:
    scenario, name = plan.scenario, type(strategy).__name__
    if scenario.strategy.needs_only_mean:
        vars(strategy)["needs_only_mean"] = True  # where `SecureGrid` finds it too
    if not plan.mode.sends_models:
        has_half = getattr(strategy, "client", Proximal) not in (ClientAlgorithm, Proximal)
        if has_half or not needs_only_mean(strategy):
            raise InputError(
                f"Here the server gets one noised sum a round, so {name} can only be its "
                "optimiser, with no client half. If the mean is all that it needs, set "
                "strategy.needs_only_mean = true."
            )
        for key in {"min_train_nodes", "min_available_nodes"} & vars(strategy).keys():
            vars(strategy)[key] = 1  # it is shown one site
    if plan.aggregation.masked and not needs_only_mean(strategy):
        own = (
            ""
            if type(strategy) in BY_NAME.values()
            else (
                " If the weighted mean is all that it needs, set strategy.needs_only_mean = true."
            )
        )
        raise InputError(
            f"{name} reads each site's own update, which masking hides. Set "
            f"secure_aggregation.enabled = false.{own}"
        )
    half = own_half(scenario.strategy.client) if scenario.strategy.client else ClientAlgorithm
    is_served = getattr(strategy, "client", None) is half
    if any(declared_by(half)) and not is_served:
        raise InputError(
            f"{half.__name__} keeps or exchanges values, so it needs a ServerAlgorithm whose "
            f"client it is, not {name}."
        )
    if half.local_layers and scenario.stopping.keep_best:
        raise InputError(
            "Layers that stay at the sites cannot go back to an earlier round. Set "
            "stopping.keep_best = false."
        )
    if half.local_layers and any(site.held_out_rows and not site.rounds for site in plan.sites):
        raise InputError(
            "A site that never trains has no layers of its own to be scored with. Remove "
            "data.test_sites, or raise strategy.fraction or the rounds."
        )
    for key in ("min_train_nodes", "min_available_nodes"):
        if getattr(strategy, key, 0) > plan.cohorts.size:
            raise InputError(
                f"{name} would wait for ever: its {key} is {getattr(strategy, key)}, but a round "
                f"has {plan.cohorts.size} sites."
            )
    optimizer = plan.strategy_optimizer
    if isinstance(strategy, FedNova) and optimizer.kind != "sgd":
        raise InputError("FedNova measures steps of SGD. Remove training.optimizer.")
    if isinstance(strategy, Scaffold) and (optimizer.momentum or optimizer.kind != "sgd"):
        raise InputError(
            "SCAFFOLD's control variates assume plain SGD. Remove training.momentum and "
            "training.optimizer."
        )
