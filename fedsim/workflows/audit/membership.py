"""Membership inference on a run's final model: its training rows against its held-out rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.population import Indices, Population, Rows
from fedsim.dp.attacks.membership import loss_threshold_attack
from fedsim.dp.attacks.shadow_models import LEAST_SHADOWS, train_shadows
from fedsim.dp.attacks.signals import losses
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Recipe, StepPlan
from fedsim.dp.sgd.batches import ranks
from fedsim.federation.result import Result
from fedsim.plan.learner import loss_of, module_of
from fedsim.plan.plan import Plan
from fedsim.workflows.audit.record import MembershipFinding
from fedsim.workflows.preparation import Study

MOST_A_SIDE = 5000
USUAL_SHADOWS = 64
# Multiplications in forward passes that one set of shadow models may take: some ten seconds.
_SHADOW_WORK = 1.6e10
_A_ROW, _A_STEP, _USES_OF_A_FILTER = 200, 20_000, 20


@dataclass(frozen=True, eq=False)
class Suspects:
    """Equally many training and held-out rows of each site, so that a site gives nothing away."""

    members: Indices
    others: Indices

    @classmethod
    def of(cls, population: Population, rng: np.random.Generator) -> "Suspects":
        sides, sites = (population.train, population.test), len(population.site_names)
        places = [_shuffled_within_sites(rows, rng) for rows in sides]
        counts = [
            np.bincount(rows.sites[own], minlength=sites)
            for rows, own in zip(sides, places, strict=True)
        ]
        paired = np.minimum(*counts)
        chosen = rng.permutation(int(paired.sum()))[:MOST_A_SIDE]
        members, others = (
            own[ranks(count) < paired.repeat(count)][chosen]
            for own, count in zip(places, counts, strict=True)
        )
        return cls(members, others)


def _shuffled_within_sites(rows: Rows, rng: np.random.Generator) -> Indices:
    """One row stands for a person, since their others are not independent of it."""
    places = np.arange(len(rows))
    if rows.persons is not None:
        places = np.unique(rows.persons, return_index=True)[1]
    return places[np.lexsort((rng.random(len(places)), rows.sites[places]))]


def affordable_shadows(plan: Plan, result: Result) -> int:
    """0 if too few for the attack could be trained in seconds."""
    steps, array = _pooled_steps(plan), plan.census.layout.array
    reuse = _USES_OF_A_FILTER if array and len(array.shape) > 1 else 1
    batch = steps.sampling_rate * sum(plan.census.rows)
    work = steps.steps * (_A_STEP + batch * (_A_ROW + reuse * result.parameters))
    count = min(USUAL_SHADOWS, int(_SHADOW_WORK / work))
    return count if count >= LEAST_SHADOWS else 0


def attack_membership(
    study: Study, result: Result, suspects: Suspects, *, shadows: int, stream: SecretStream
) -> list[MembershipFinding]:
    """The shadow attacker knows the settings, and every training row but the suspects."""
    plan, model, train = study.plan, result.model, study.population.train

    def encoded(rows: Rows, places: Indices) -> tuple[NDArray[Any], NDArray[Any]]:
        taken = rows.take(places)
        return model.encoder.features(taken.features), model.encoder.targets(taken.targets)

    sides = encoded(train, suspects.members), encoded(study.population.test, suspects.others)
    by_loss = loss_threshold_attack(*(losses(model.module, *x, loss=loss_of(plan)) for x in sides))
    findings = [MembershipFinding.of(by_loss, attack="loss threshold", with_dp=plan.noised)]
    if not shadows:
        return findings
    features, targets = (np.concatenate(parts) for parts in zip(*sides, strict=True))
    rest, training = np.delete(np.arange(len(train)), suspects.members), plan.scenario.training
    assert training.learning_rate and training.decay
    recipe = Recipe(
        learning_rate=training.learning_rate,
        optimiser=plan.optimiser,
        warmup=training.warmup,
        decay=training.decay,
    )
    trained = train_shadows(
        module_of(plan, model.encoder),
        features,
        targets,
        count=shadows,
        recipe=recipe,
        plan=_pooled_steps(plan),
        loss=loss_of(plan),
        known=encoded(train, rest) if rest.size else None,
        device=plan.scenario.engine.device,
        stream=stream,
    )
    members = np.arange(len(targets)) < len(suspects.members)
    by_ratio = trained.attack(model.module, features, targets, members)
    facts = {"attack": "likelihood ratio", "with_dp": plan.noised, "shadows": shadows}
    return [*findings, MembershipFinding.of(by_ratio, **facts)]


def _pooled_steps(plan: Plan) -> StepPlan:
    """Training on all the rows in one place, with as much noise a step as the sites' mean has."""
    sites = [plan.sites[site] for site in plan.census.trainers]
    typical, share = max(sites, key=lambda site: site.weight).steps, plan.cohorts.size / len(sites)
    rate, steps = typical.sampling_rate * share, typical.steps * plan.rounds
    if typical.clip_norm is None:
        return StepPlan(rate, steps)
    if not plan.mode.sends_models:
        booked = plan.exposure.noise_multiplier(sites[0].costs.round)
        noise = booked * plan.aggregation.noise_factor(plan.cohorts.size)
    else:
        each = [
            s.weight * s.steps.noise_multiplier / (s.steps.sampling_rate * s.rows) for s in sites
        ]
        in_mean = math.hypot(*each) / sum(site.weight for site in sites) / math.sqrt(share)
        noise = in_mean * rate * sum(plan.census.rows)
    return StepPlan(rate, steps, noise, typical.clip_norm)
