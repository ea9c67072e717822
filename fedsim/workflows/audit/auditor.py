"""Decides which attacks apply to a scenario, runs them, and says why not of the others."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedsim.dp.attacks.arguments import generator
from fedsim.dp.randomness import SecretStream
from fedsim.errors import TrainingError
from fedsim.federation.result import Result
from fedsim.plan.scenario import Scenario
from fedsim.workflows.audit.canary_run import canary_run
from fedsim.workflows.audit.files import check_files
from fedsim.workflows.audit.membership import Suspects, affordable_shadows, attack_membership
from fedsim.workflows.audit.probes import MOST_WEIGHTS_INVERTED, Probes
from fedsim.workflows.audit.record import (
    Audit,
    InversionFinding,
    LinkageFinding,
    MembershipFinding,
    WhiteBox,
)
from fedsim.workflows.audit.white_box import attack_white_box
from fedsim.workflows.preparation import Study, prepare
from fedsim.workflows.study import execute

CONFIDENCE = 0.95
LEAST_SUSPECTS = 10

_NEVER_APPLY = {
    "Floating point": "A run has no textbook sampler: what leaves a site is rounded to a grid, or "
    "has exact discrete noise. `fedsim study floating-point` runs the attack.",
    "Reconstruction": "A run answers no sums over subsets that an attacker chooses. "
    "`fedsim study reconstruction` runs the attack.",
    "The noise on column counts and on the score": "The canaries are in training alone, so the "
    "size of this noise is not measured.",
}


def for_audit(scenario: Scenario) -> Scenario:
    """In this process, and with no effect outside it: no budget is charged and no callback run."""
    return scenario.model_copy(
        update={
            "callback": None,
            "privacy": scenario.privacy.model_copy(update={"budget": None}),
            "engine": scenario.engine.model_copy(update={"name": "local", "address": None}),
            "strategy": copy.deepcopy(scenario.strategy),  # a strategy object has state
        }
    )


@dataclass(kw_only=True)
class Auditor:
    scenario: Scenario  # as it was given, with its open settings still open
    study: Study
    canaries: int | None
    shadows: int | None
    quasi_identifiers: Sequence[str]
    on_stage: Callable[[str], object]
    _not_run: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        seeded = SecretStream.from_seed(self.scenario.seed, "audit")
        self._stream = seeded if self.study.plan.reproducible else SecretStream()
        self._rng = generator(self._stream)

    def run(self) -> Audit:
        started, plan = time.perf_counter(), self.study.plan
        linkage = self._linkage()
        self.on_stage("Training the scenario")
        result = execute(self.study, save=False)
        site = self._worst_off_site(result)
        self.on_stage("Training on canaries")
        run = canary_run(plan, site, canaries=self.canaries, rng=self._rng)
        white_box, checks = attack_white_box(run, site=plan.sites[site].name, confidence=CONFIDENCE)
        self._explain_no_guesses(white_box)
        self.on_stage("Inverting updates")
        probes = Probes.of(self.study, result.model.encoder, self._rng)
        if plan.noised and result.privacy.unit != "site":
            checks.append(probes.clipping())
        inversion = self._inversion(probes, result, site)
        self.on_stage("Comparing neighbouring files")
        checks += check_files()

        self.on_stage("Inferring membership")
        membership = self._membership(result)
        allowed = result.privacy.attack_true_positive_rates | {1.0: 1.0} if plan.noised else {}
        return Audit(
            name=plan.scenario.name,
            epsilon_lower_bound=white_box.bound.epsilon_lower_bound,
            epsilon_claimed=white_box.epsilon_claimed,
            scenario_epsilon=result.privacy.epsilon,
            delta=plan.delta,
            confidence=CONFIDENCE,
            unit=result.privacy.unit,
            noise=result.privacy.noise,
            reproducible=plan.reproducible,
            white_box=white_box,
            checks=tuple(checks),
            membership=tuple(membership),
            true_positive_rates_allowed=allowed,
            inversion=tuple(inversion),
            linkage=linkage,
            not_run=self._not_run | _NEVER_APPLY,
            seconds=round(time.perf_counter() - started, 2),
        )

    def _worst_off_site(self, result: Result) -> int:
        """Among those with about the largest epsilon, the one that an attack comes closest to."""
        sites, trainers = result.privacy.sites, self.study.plan.census.trainers
        worst = max(sites[site].epsilon for site in trainers)
        near = [site for site in trainers if sites[site].epsilon >= 0.98 * worst]
        return max(near, key=lambda site: sites[site].sampling_rate)

    def _explain_no_guesses(self, found: WhiteBox) -> None:
        if found.bound.ceiling > 0:
            return
        self._not_run["Lower bound on epsilon"] = (
            "Each canary has to be a whole site, and too few sites take part in a sum."
            if self.study.plan.scenario.privacy.unit == "site"
            else "At this epsilon and delta, these canaries are too few to show anything."
        ) + " The bound is 0, and the checks alone test the claim."

    def _linkage(self) -> LinkageFinding | None:
        population = self.study.population
        if isinstance(population.train.features, np.ndarray) and not self.quasi_identifiers:
            self._not_run["Linkage"] = (
                "The rows are arrays, with no columns that an outsider knows."
            )
            return None
        from fedsim.data.reading import find_column
        from fedsim.dp.attacks.anonymity import k_anonymity

        table = population.train.table(population.layout)
        names = [
            find_column(name, list(table.columns), context="The training table")
            for name in self.quasi_identifiers
        ]
        found = k_anonymity(table, names or population.layout.feature_columns)
        return LinkageFinding(**{key: getattr(found, key) for key in LinkageFinding.model_fields})

    def _inversion(self, probes: Probes, result: Result, site: int) -> list[InversionFinding]:
        plan, stream = self.study.plan, self._stream
        for refused, reason in (
            (probes.features.dtype.kind != "f", "The rows are tokens, which have no gradient."),
            (len(probes.targets) < 2, "There is only one training row."),
            (result.parameters > MOST_WEIGHTS_INVERTED, "The model is too large to do it quickly."),
        ):
            if refused:
                self._not_run["Gradient inversion"] = reason
                return []
        found = [probes.invert("bare", stream=stream)]
        if plan.aggregation.masked:
            found.append(probes.invert("masked", stream=stream))
        else:
            self._not_run["Inversion of a masked update"] = "The scenario does not mask updates."
        booked = plan.exposure.noise_multiplier(plan.sites[site].costs.round)
        if noise := booked * plan.aggregation.site_share(plan.cohorts.size):
            found.append(probes.invert("noised", noise_multiplier=noise, stream=stream))
        else:
            self._not_run["Inversion of a noised update"] = (
                "Sites add no noise: the server adds it, and is trusted with what they send."
                if plan.noised
                else "The scenario adds no noise."
            )
        return found

    def _membership(self, result: Result) -> list[MembershipFinding]:
        suspects = Suspects.of(self.study.population, self._rng)
        if len(suspects.members) < LEAST_SUSPECTS:
            self._not_run["Membership inference"] = (
                "It needs held-out rows from the sites that train. Raise data.test_fraction."
            )
            return []
        found = self._attack(self.study, result, suspects)
        if self.study.plan.noised:
            no_dp: dict[str, object] = {
                "epsilon": math.inf,
                "noise_multiplier": None,
                "site_epsilon": {},
            }
            privacy = self.scenario.privacy.model_copy(update=no_dp)
            scenario = for_audit(self.scenario.model_copy(update={"privacy": privacy}))
            plain = prepare(
                scenario, self.study.population, reproducible=self.study.plan.reproducible
            )
            try:
                found += self._attack(plain, execute(plain, save=False), suspects)
            except TrainingError as error:
                self._not_run["Membership inference without DP"] = str(error)
        return found

    def _attack(self, study: Study, result: Result, suspects: Suspects) -> list[MembershipFinding]:
        plan = study.plan
        shadows = affordable_shadows(plan, result) if self.shadows is None else self.shadows
        reason = "Its shadow models would take long to train. Ask for them with --shadows 64."
        if self.shadows == 0:
            reason = "No shadow models were asked for."
        elif plan.noised and result.privacy.unit == "site":
            shadows, reason = 0, "Shadow models cannot copy the noise of site-level privacy."
        name = f"Likelihood ratio {'with' if plan.noised else 'without'} DP"
        try:
            found = attack_membership(study, result, suspects, shadows=shadows, stream=self._stream)
        except TrainingError as error:
            shadows, reason = 0, str(error)
            found = attack_membership(study, result, suspects, shadows=0, stream=self._stream)
        if not shadows:
            self._not_run[name] = reason
        return found
