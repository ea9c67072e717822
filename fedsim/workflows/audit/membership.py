"""Membership inference on a run's final model: its training rows against its held-out rows."""

import math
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
from fedsim.plan.tuning import gradient_noise
from fedsim.workflows.audit.record import MembershipFinding

MOST_A_SIDE = 5000
USUAL_SHADOWS = 64
# Multiplications in forward passes that one set of shadow models may take: some ten seconds.
_SHADOW_WORK = 1.6e10
_A_ROW, _A_STEP, _USES_OF_A_FILTER = 200, 20_000, 20


class Suspects:
    """Equally many training and held-out rows of each site, so that a site gives nothing away."""

    def __init__(self, population: Population, rng: np.random.Generator) -> None:
        self._train, self._test = sides = population.train, population.test
        places = [_shuffled_within_sites(rows, rng) for rows in sides]
        counts = [
            np.bincount(rows.sites[own], minlength=len(population.site_names))
            for rows, own in zip(sides, places, strict=True)
        ]
        paired = np.minimum(*counts)
        chosen = rng.permutation(int(paired.sum()))[:MOST_A_SIDE]
        self.members, self._others = (
            own[ranks(count) < paired.repeat(count)][chosen]
            for own, count in zip(places, counts, strict=True)
        )

    def by_loss(self, plan: Plan, result: Result) -> MembershipFinding:
        each = (losses(result.model.module, *x, loss=loss_of(plan)) for x in self._sides(result))
        found = loss_threshold_attack(*each)
        return MembershipFinding.of(found, attack="loss threshold", with_dp=plan.noised)

    def by_shadows(
        self, plan: Plan, result: Result, shadows: int, stream: SecretStream
    ) -> MembershipFinding:
        """The attacker knows the settings, and every training row but the suspects."""
        features, targets = map(np.concatenate, zip(*self._sides(result), strict=True))
        rest = np.delete(np.arange(len(self._train)), self.members)
        training = plan.scenario.training
        assert training.learning_rate and training.decay
        trained = train_shadows(
            module_of(plan, result.model.encoder),
            features,
            targets,
            count=shadows,
            recipe=Recipe(
                learning_rate=training.learning_rate,
                optimizer=plan.optimizer,
                warmup=training.warmup,
                decay=training.decay,
            ),
            plan=_pooled_steps(plan),
            loss=loss_of(plan),
            known=_encoded(self._train.take(rest), result) if rest.size else None,
            device=plan.scenario.engine.device,
            stream=stream,
        )
        members = np.arange(len(targets)) < len(self.members)
        found = trained.attack(result.model.module, features, targets, members)
        facts = {"attack": "likelihood ratio", "with_dp": plan.noised, "shadows": shadows}
        return MembershipFinding.of(found, **facts)

    def _sides(self, result: Result) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        sides = self._train.take(self.members), self._test.take(self._others)
        return [_encoded(rows, result) for rows in sides]


def _encoded(rows: Rows, result: Result) -> tuple[NDArray[Any], NDArray[Any]]:
    return result.model.encoder.features(rows.features), result.model.encoder.targets(rows.targets)


def _shuffled_within_sites(rows: Rows, rng: np.random.Generator) -> Indices:
    """One row stands for a person, since their others are not independent of it."""
    places = np.arange(len(rows))
    if rows.persons is not None:
        places = np.unique(rows.persons, return_index=True)[1]
    return places[np.lexsort((rng.random(len(places)), rows.sites[places]))]


def affordable_shadows(plan: Plan, result: Result) -> int:
    """0 if too few for the attack could be trained in seconds."""
    steps, array = _pooled_steps(plan), plan.metadata.layout.array
    reuse = _USES_OF_A_FILTER if array and len(array.shape) > 1 else 1
    batch = steps.sampling_rate * sum(plan.metadata.rows)
    work = steps.steps * (_A_STEP + batch * (_A_ROW + reuse * result.parameters))
    count = min(USUAL_SHADOWS, int(_SHADOW_WORK / work))
    return count if count >= LEAST_SHADOWS else 0


def _pooled_steps(plan: Plan) -> StepPlan:
    """Training on all the rows in one place, with as much noise a step as the sites' mean has."""
    sites = [plan.sites[site] for site in plan.metadata.trainers]
    typical, share = max(sites, key=lambda site: site.weight).steps, plan.cohorts.size / len(sites)
    rate, steps = typical.sampling_rate * share, typical.steps * plan.rounds
    if typical.clip_norm is None:
        return StepPlan(rate, steps)
    noise = gradient_noise(plan) * math.sqrt(steps) * rate * sum(plan.metadata.rows)
    return StepPlan(rate, steps, noise, typical.clip_norm)
