"""Decides which attacks apply to a scenario, runs them, and says why not of the others."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedsim.data.reading import find_column
from fedsim.dp.attacks.anonymity import k_anonymity
from fedsim.dp.attacks.arguments import generator
from fedsim.dp.randomness import SecretStream
from fedsim.errors import TrainingError
from fedsim.federation.result import Result
from fedsim.plan.files import load_scenario
from fedsim.plan.scenario import Scenario
from fedsim.workflows.audit import sums
from fedsim.workflows.audit.canaries import CanaryRun
from fedsim.workflows.audit.correlated import CorrelatedCanaryRun
from fedsim.workflows.audit.files import check_files
from fedsim.workflows.audit.membership import Suspects, affordable_shadows
from fedsim.workflows.audit.probes import Probes
from fedsim.workflows.audit.record import Audit, InversionFinding, LinkageFinding, MembershipFinding
from fedsim.workflows.audit.runs import Prepared, tap
from fedsim.workflows.computation import prepare_job, release
from fedsim.workflows.preparation import Study, prepare
from fedsim.workflows.simulation import Simulation
from fedsim.workflows.study import execute

LEAST_SUSPECTS = 10
MOST_WEIGHTS_INVERTED = 5_000_000

_BOUND = "Lower bound on epsilon"
_NEVER_APPLY = {
    "Floating point": "A run has no textbook sampler: what leaves a site is rounded to a grid, or "
    "has exact discrete noise. `fedsim study floating-point` runs the attack.",
    "Reconstruction": "A run answers no sums over subsets that an attacker chooses. "
    "`fedsim study reconstruction` runs the attack.",
}


def _prepared(scenario: Scenario, data: Any, *, reproducible: bool) -> Prepared:
    """In this process, and with no effect outside it: no budget is charged and no callback run."""
    changes = {
        "callback": None,
        "privacy": scenario.privacy.model_copy(update={"budget": None}),
        "engine": scenario.engine.model_copy(update={"name": "local", "address": None}),
        "strategy": copy.deepcopy(scenario.strategy),  # a strategy object has state
    }
    planner = prepare if scenario.trains else prepare_job
    return planner(scenario.model_copy(update=changes), data, reproducible=reproducible)


class Auditor:
    """The `scenario` is as it was given, with its open settings still open."""

    def __init__(
        self,
        scenario: Scenario,
        data: Any,
        *,
        reproducible: bool,
        on_stage: Callable[[str], object],
    ) -> None:
        self._scenario, self._on_stage = scenario, on_stage
        self._run = _prepared(scenario, data, reproducible=reproducible)
        seeded = SecretStream.from_seed(scenario.seed, "audit")
        self._stream = seeded if reproducible else SecretStream()
        self._rng, self._asked = generator(self._stream), sums.Requests(self._run.plan)
        self._not_run: dict[str, str] = {}

    def run(self, canaries: int | None, shadows: int | None, known: Sequence[str]) -> Audit:
        run, plan, started = self._run, self._run.plan, time.perf_counter()
        found: dict[str, Any] = {"linkage": self._linkage(known), "checks": []}
        self._on_stage("Running the scenario")
        if isinstance(run, Study):
            result = execute(run, save=False, tap=tap(self._asked))
            epsilon, site = result.privacy.epsilon, _worst_off_site(run, result)
            found |= self._attack_training(run, result, site, canaries, shadows)
        else:
            simulation = Simulation(plan, run.population, tap=tap(self._asked))
            epsilon, site = release(simulation, None).privacy.epsilon, 0
            self._not_run[_BOUND] = "It needs training. The checks alone test the claim."
            self._not_run["Membership inference and inversion"] = "There is no model."
        if plan.noised:
            self._on_stage("Asking for its sums again")
            found["checks"] += [
                *sums.check_sums(run, self._asked),
                *sums.check_discovery(plan, self._stream),
                sums.check_spending(plan, self._asked, site, reported=epsilon),
            ]
        self._on_stage("Comparing neighbouring files")
        found["checks"] += check_files()
        white_box = found.get("white_box")
        return Audit(
            name=plan.scenario.name,
            epsilon_lower_bound=white_box.bound.epsilon_lower_bound if white_box else 0.0,
            epsilon_claimed=white_box.epsilon_claimed if white_box else epsilon,
            scenario_epsilon=epsilon,
            delta=plan.delta,
            unit=plan.scenario.privacy.unit,
            noise=plan.scenario.privacy.noise,
            reproducible=plan.reproducible,
            sums={stage.name: len(each) for stage, each in self._asked.sums.items()},
            not_run=self._not_run | _NEVER_APPLY,
            seconds=round(time.perf_counter() - started, 2),
            **found,
        )

    def _attack_training(
        self, study: Study, result: Result, site: int, canaries: int | None, shadows: int | None
    ) -> dict[str, Any]:
        plan, by_site = study.plan, result.privacy.unit == "site"
        allowed = result.privacy.attack_true_positive_rates | {1.0: 1.0} if plan.noised else {}
        if plan.mode.boosts:
            self._not_run[_BOUND] = "It needs DP-SGD. The checks of the sums test the claim."
            self._not_run["Gradient inversion"] = (
                "A boosted model's sums are no network's gradients."
            )
            self._on_stage("Inferring membership")
            membership = self._membership(study, result, shadows)
            return {"membership": membership, "true_positive_rates_allowed": allowed}
        self._on_stage("Training on canaries")
        run = CorrelatedCanaryRun if plan.is_correlated else CanaryRun
        white_box, checks = run(plan, site, canaries, self._rng).attack()
        if not white_box.bound.ceiling:
            self._not_run[_BOUND] = (
                "Each canary has to be a whole site, and too few sites take part in a sum."
                if by_site
                else "At this epsilon and delta, these canaries are too few to show anything."
            ) + " The bound is 0, and the checks alone test the claim."
        self._on_stage("Inverting updates")
        probes = Probes(study, self._rng)
        if plan.noised and not by_site and self._asked.last_round:
            checks.append(probes.clipping(self._asked.last_round))
        inversion = self._inversion(study, probes, result, site)
        self._on_stage("Inferring membership")
        return {
            "white_box": white_box,
            "checks": checks,
            "inversion": inversion,
            "membership": self._membership(study, result, shadows),
            "true_positive_rates_allowed": allowed,
        }

    def _linkage(self, known: Sequence[str]) -> LinkageFinding | None:
        rows, layout = self._run.population.train, self._run.population.layout
        if not known and (isinstance(rows.features, np.ndarray) or not layout.feature_columns):
            self._not_run["Linkage"] = "The rows are arrays, or have no column to know them by."
            return None
        table = rows.table(layout) if self._scenario.trains else rows.frame
        names = [find_column(name, list(table.columns), context="The table") for name in known]
        found = k_anonymity(table, names or layout.feature_columns)
        return LinkageFinding(**{key: getattr(found, key) for key in LinkageFinding.model_fields})

    def _inversion(
        self, study: Study, probes: Probes, result: Result, site: int
    ) -> list[InversionFinding]:
        plan, stream = study.plan, self._stream
        for refused, reason in (
            (probes.features.dtype.kind != "f", "The rows are tokens, which have no gradient."),
            (len(probes.features) < 2, "There is only one training row."),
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

    def _membership(
        self, study: Study, result: Result, shadows: int | None
    ) -> list[MembershipFinding]:
        suspects = Suspects(study.population, self._rng)
        if len(suspects.members) < LEAST_SUSPECTS:
            self._not_run["Membership inference"] = (
                "It needs held-out rows from the sites that train. Raise data.test_fraction."
            )
            return []
        found = self._infer(suspects, study, result, shadows)
        if study.plan.noised:
            no_dp = {"privacy.epsilon": math.inf, "privacy.site_epsilon": None}
            if study.plan.aggregation.noise != "shared":  # masks cost time, and change no sum
                no_dp["secure_aggregation.enabled"] = False
            scenario = load_scenario(self._scenario, no_dp)
            plain = _prepared(scenario, study.population, reproducible=study.plan.reproducible)
            assert isinstance(plain, Study)
            try:
                found += self._infer(suspects, plain, execute(plain, save=False), shadows)
            except TrainingError as error:
                self._not_run["Membership inference without DP"] = str(error)
        return found

    def _infer(
        self, suspects: Suspects, study: Study, result: Result, asked: int | None
    ) -> list[MembershipFinding]:
        plan, found = study.plan, [suspects.by_loss(study.plan, result)]
        reason = "Its shadow models would take long to train. Ask for them with --shadows 64."
        if asked == 0:
            reason = "No shadow models were asked for."
        elif plan.mode.boosts:
            reason = "Shadow models are trained by DP-SGD, which a boosted model is not."
        elif plan.noised and result.privacy.unit == "site":
            reason = "Shadow models cannot copy the noise of site-level privacy."
        elif shadows := asked or affordable_shadows(plan, result):
            try:
                return [*found, suspects.by_shadows(plan, result, shadows, self._stream)]
            except TrainingError as error:
                reason = str(error)
        self._not_run[f"Likelihood ratio {'with' if plan.noised else 'without'} DP"] = reason
        return found


def _worst_off_site(study: Study, result: Result) -> int:
    """Among those with about the largest epsilon, the one that an attack comes closest to."""
    sites, trainers = result.privacy.sites, study.plan.metadata.trainers
    worst = max(sites[site].epsilon for site in trainers)
    near = [site for site in trainers if sites[site].epsilon >= 0.98 * worst]
    return max(near, key=lambda site: sites[site].sampling_rate)
