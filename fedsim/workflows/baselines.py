"""What a federated run is measured against: its scenario and its rows, arranged otherwise."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.data.dealing import Dealing
from fedsim.data.population import Indices, Population, Rows
from fedsim.errors import InputError, suggest
from fedsim.plan.calibrated import is_calibrated
from fedsim.plan.files import load_scenario
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.modes import SERVER_OPTIMISERS, mode_of
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario, Training
from fedsim.plan.units import planned_epsilon

BASELINES = ("pooled", "pooled_dp", "federated_no_dp", "alone")
MOST_SITES_ALONE = 5000
_EPOCHS, _BATCH = 20, 256

_NO_DP = {
    "privacy.epsilon": math.inf,
    "privacy.delta": None,
    "privacy.noise": None,
    "privacy.clip_norm": None,
    "privacy.clip_quantile": None,
    "privacy.site_epsilon": None,
    "privacy.preprocessing_share": None,
}
_OF_THE_TASK = ("loss", "collate", "metrics", "metric_bounds")
_TUNING = [f"training.{key}" for key in Training.model_fields if key not in _OF_THE_TASK]
_UNTUNED = dict.fromkeys(["rounds", "stopping", *_TUNING])
# These only optimise in other ways. A robust rule, or the user's own, is part of the federation.
_OPTIMIZERS = ("fedavg", "fedprox", "scaffold", "fednova", "feddyn", "fedbuff", *SERVER_OPTIMISERS)
_AVERAGING = dict.fromkeys(
    f"strategy.{key}"
    for key in ("name", "mu", "server_learning_rate", "server_momentum", "options", "buffer")
)
_ONE_SITE = {
    "strategy": None,
    "faults": None,
    "clock": None,
    "secure_aggregation": None,
    "training.correction": None,
    "privacy.colluders": None,
    "privacy.clip_quantile": None,
    "privacy.site_epsilon": None,
    "privacy.max_sites_per_person": None,
}


def chosen(baselines: bool | Iterable[str]) -> tuple[str, ...]:
    if isinstance(baselines, bool):
        return BASELINES if baselines else ()
    names = [baselines] if isinstance(baselines, str) else list(baselines)
    for name in names:
        if name not in BASELINES:
            hint = suggest(name, BASELINES) or f" They are: {', '.join(BASELINES)}."
            raise InputError(f"There is no baseline named {name!r}.{hint}")
    return tuple(name for name in BASELINES if name in names)


def baseline_scenario(name: str, scenario: Scenario, plan: Plan) -> Scenario:
    """The scenario less whatever the baseline has no use for, so that like baselines are equal.

    One without DP keeps the model, its loss and metrics, and nothing of how it is trained.
    """
    if name != "pooled_dp" and scenario.privacy.budget:
        raise InputError(
            f"The {name} baseline has no DP, so privacy.budget cannot pay for it. Ask for "
            "pooled_dp alone, or sweep without the budget."
        )
    if name == "alone" and len(plan.metadata.trainers) > MOST_SITES_ALONE:
        raise InputError(
            f"Training each of {len(plan.metadata.trainers):,} sites alone is past the limit of "
            f"{MOST_SITES_ALONE:,}. Name the other baselines."
        )
    epsilon = math.inf
    if name == "pooled_dp":
        epsilon = plan.scenario.privacy.epsilon or planned_epsilon(plan)
    changes: dict[str, Any] = {"callback": None}
    if name != "federated_no_dp":
        changes |= _ONE_SITE
    elif str(scenario.strategy.name).lower() in _OPTIMIZERS:
        changes |= _AVERAGING
    if name == "alone" and scenario.model.is_boosted:  # it would choose among the usual models
        changes["model"] = None
    if scenario.privacy.unit == "site":
        changes |= dict.fromkeys(["privacy.unit", "privacy.clip_norm", "privacy.correlation"])
    if math.isinf(epsilon):
        changes |= _NO_DP | _UNTUNED
    else:
        # Rounds that were set for one step each must not become whole epochs.
        stepwise = mode_of(scenario).pools_batches and scenario.rounds is not None
        changes |= {"privacy.epsilon": epsilon, "privacy.noise": "central" if stepwise else None}
    baseline = load_scenario(scenario, changes)
    return _converging(baseline, plan.metadata) if name == "federated_no_dp" else baseline


def _converging(scenario: Scenario, metadata: PublicMetadata) -> Scenario:
    """Where the defaults take local steps, which drift, Adam on the server takes their place."""
    strategy = scenario.strategy
    is_one_sum = strategy.name == "fedavg" and strategy.weighting in (None, "size")
    # A Dataset's examples may be costly, and its model pretrained, so it keeps its defaults.
    is_settled = (
        scenario.model.is_boosted or metadata.layout.is_dataset or is_calibrated(scenario, metadata)
    )
    if is_settled or not is_one_sum or scenario.faults.poison:
        return scenario
    rounds = min(10_000, max(500, _EPOCHS * sum(metadata.rows) // _BATCH))
    training = {"optimizer": "adam", "learning_rate": 0.01, "decay": "cosine", "batch_size": _BATCH}
    changes = {f"training.{key}": value for key, value in training.items()}
    timing = {"rounds": rounds, "report.evaluate_every": rounds // 50}
    return load_scenario(scenario, changes | timing | {"privacy.noise": "central"})


def pooled(population: Population) -> tuple[Population, Indices]:
    """All rows at one site, and where each of its held-out rows stood before."""
    train, _ = _at_one_site(population.train)
    test, order = _at_one_site(population.test)
    return Population(("pooled",), train, test, population.layout), order


def pooled_dealing(dealing: Dealing) -> Dealing:
    """All rows at one site, with their blanks and unread, so that a plan has only public facts."""
    sites = np.zeros(len(dealing.pool), np.int64)
    pool = replace(dealing.pool, site_names=("pooled",), sites=sites)
    train, test = (_at_one_site(rows)[0] for rows in (dealing.train, dealing.test))
    return replace(dealing, pool=pool, train=train, test=test)


def alone(population: Population, site: int) -> Population:
    train, test = (
        _at_one_site(rows.take(np.arange(*rows.sites.searchsorted([site, site + 1]))))[0]
        for rows in (population.train, population.test)
    )
    return Population((population.site_names[site],), train, test, population.layout)


def _at_one_site(rows: Rows) -> tuple[Rows, Indices]:
    order = np.arange(len(rows))
    if rows.persons is not None and len(rows) and rows.sites[0] != rows.sites[-1]:
        order = np.argsort(rows.persons, kind="stable")  # one person's rows must be adjacent
        rows = rows.take(order)
    return replace(rows, sites=np.zeros(len(rows), np.int64)), order


def thinned(dealing: Dealing, fraction: float) -> Dealing:
    """That share of each site's training rows, or people, and at least one; the same held out.

    A smaller share is part of a larger one, and the choice reads no value.
    """
    if fraction == 1:
        return dealing
    rows, shuffle = dealing.train, dealing.shuffle
    starts = np.ones(len(rows), bool)
    if rows.persons is not None:
        starts[1:] = (np.diff(rows.sites) != 0) | (np.diff(rows.persons) != 0)
    sites = rows.sites[starts]
    public = np.random.default_rng([shuffle.seed, *b"thin"]).random(len(sites))
    lots = shuffle.lots("thin", len(sites))
    order = np.lexsort((public if lots is None else lots, sites))
    ranks = np.empty(len(sites), np.int64)
    ranks[order] = np.arange(len(sites)) - sites.searchsorted(sites)
    kept = ranks < np.maximum(1, np.round(fraction * np.bincount(sites)))[sites]
    return replace(dealing, train=rows.take(np.flatnonzero(kept[np.cumsum(starts) - 1])))
