"""The frozen plan. Sites train by it and ledgers book by it, so what runs is what is accounted."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.boosting.schedule import SUMS_BEFORE
from fedsim.calibrated.method import Method
from fedsim.dp.correlated import Blt, best_blt
from fedsim.dp.events import Event, merge
from fedsim.dp.floats import Floats
from fedsim.dp.sgd.settings import OptimizerSettings, StepPlan, learning_rates
from fedsim.plan.clock import Clock
from fedsim.plan.cohorts import Cohorts
from fedsim.plan.costs import BOOSTING, CALIBRATION, DISCOVERY, Costs, Exposure
from fedsim.plan.modes import Mode, mode_of
from fedsim.plan.stages import Stage, StagedPlan


@dataclass(frozen=True, slots=True)
class SitePlan:
    name: str
    rows: int  # people, when the unit is a person
    held_out_rows: int
    weight: float
    rounds: int  # how many it is planned for
    steps: StepPlan  # what its trainer runs each round, with the noise that it adds itself
    costs: Costs


@dataclass(frozen=True, kw_only=True)
class Plan(StagedPlan):
    """A training run's plan, made by `fedsim.plan.planner.make_plan`, from public facts."""

    sites: tuple[SitePlan, ...]
    cohorts: Cohorts
    surveyed: frozenset[int]  # the sites whose rows column discovery reads, if there is any
    rounds: int
    method: Method | None = None  # if training is calibrated
    summed: frozenset[int] = frozenset()  # the sites that answer its sums

    @cached_property
    def noised(self) -> bool:
        return all(site.costs.round.noise_multiplier > 0 for site in self.sites)

    @property
    def exposure(self) -> Exposure:
        return Exposure.of(self.scenario.privacy)

    @cached_property
    def mode(self) -> Mode:
        return mode_of(self.scenario)

    @cached_property
    def optimizer(self) -> OptimizerSettings:
        training = self.scenario.training
        return OptimizerSettings(
            kind=training.optimizer or "sgd",
            momentum=training.momentum or 0.0,
            weight_decay=training.weight_decay,
        )

    @property
    def strategy_optimizer(self) -> OptimizerSettings:
        """What sites and strategies step by. Calibrated training adds its momentum afterwards."""
        return OptimizerSettings() if self.method else self.optimizer

    @cached_property
    def largest_weight(self) -> float:
        return max(site.weight for site in self.sites)

    @cached_property
    def most_rounds(self) -> int:
        return max(site.rounds for site in self.sites)

    @property
    def is_correlated(self) -> bool:
        return self.noised and self.sites[0].costs.once

    @cached_property
    def correlation(self) -> tuple[Blt, float]:
        """The mechanism for these cohorts, and the most that one site can move its release."""
        patterns = self.cohorts.patterns(self.rounds)
        blt = best_blt(patterns, self.rounds)
        return blt, blt.sensitivity(patterns, self.rounds)

    def simulated_seconds(self, number: int, *, before: float) -> float | None:
        """When a round ends that began at `before`, if the scenario keeps simulated time."""
        scenario, cohorts = self.scenario, self.cohorts
        if cohorts.buffers:
            return cohorts.buffers[number - 1].seconds
        if scenario.clock == Clock() or cohorts.secret_rate is not None:
            return None
        cohort = [*cohorts.eligible(number)]
        *_, delays = scenario.faults.draw(seed=scenario.seed, number=number, count=len(cohort))
        return before + float(max(self._durations[cohort] + delays.clip(0, scenario.round_timeout)))

    @cached_property
    def _durations(self) -> Floats:
        examples = [site.rows * site.steps.sampling_rate * site.steps.steps for site in self.sites]
        return self.scenario.clock.durations(self.metadata.names, examples, seed=self.scenario.seed)

    def learning_rates(self, number: int, steps: int) -> float | NDArray[np.float64]:
        """The rate for each of a site's `steps` in round `number`, or the one rate for all."""
        training = self.scenario.training
        assert training.learning_rate is not None and training.decay is not None
        if training.decay == "none" and not training.warmup:
            return training.learning_rate
        if steps not in self._schedules:
            self._schedules[steps] = learning_rates(
                peak=training.learning_rate,
                steps=steps * self.rounds,
                warmup=training.warmup,
                decay=training.decay,
            )
        return self._schedules[steps][(number - 1) * steps : number * steps]

    @cached_property
    def _schedules(self) -> dict[int, NDArray[np.float64]]:
        return {}

    def round_of(self, purpose: str, number: int) -> int:
        """The round that a request belongs to, or 0 if it is one of the sums beside them."""
        stage = self.stage(purpose)
        if stage and stage.name == BOOSTING and 0 < number + 1 - SUMS_BEFORE <= self.rounds:
            return number + 1 - SUMS_BEFORE
        return 0 if stage else number

    def row_sums(self, site: int) -> tuple[Event, ...]:
        """What calibrated training's sums cost the site."""
        return merge(self.sites[site].costs.row_sums) if site in self.summed else ()

    def planned_events(self, site: int) -> tuple[Event, ...]:
        """What the site's training rows will have cost if it misses no round."""
        plan = self.sites[site]
        events = plan.costs.training_events(plan.rounds, discovery=site in self.surveyed)
        return (*events, *self.row_sums(site))

    def preparation_costs(self) -> dict[int, tuple[Event, ...]]:
        return {site: self.sites[site].costs.discovery for site in sorted(self.surveyed)}

    def held_out_events(self, site: int) -> tuple[Event, ...]:
        scored = self.sites[site].held_out_rows and not self.mode.protects_sites
        return (self.sites[site].costs.score,) if scored else ()

    def unit_events(self) -> list[tuple[Event, ...]]:
        from fedsim.plan.units import planned_units  # which is written in terms of this class

        return [unit.events for unit in planned_units(self)]

    def sites_in(self, stage: Stage) -> Collection[int]:
        own = {DISCOVERY: self.surveyed, CALIBRATION: self.summed, BOOSTING: self._trainers}
        return own.get(stage.name, self._scored)

    def cost_at(self, stage: Stage, site: int) -> tuple[Event, ...]:
        return stage.cost if stage.name == BOOSTING else self.sites[site].costs.of_stage(stage.name)

    def may_repeat(self, stage: Stage) -> bool:
        """A user's model or Dataset may give another sum, and whether it did depends on rows."""
        runs_users_code = stage.name != DISCOVERY and self.scenario.model.factory is not None
        return super().may_repeat(stage) and not (self.deployed and runs_users_code)

    @property
    def rows_per_unit(self) -> int:
        return 1

    @property
    def noise_scale(self) -> float:
        return self.exposure.sensitivity

    @cached_property
    def _trainers(self) -> frozenset[int]:
        return frozenset(self.metadata.trainers)

    @cached_property
    def _scored(self) -> frozenset[int]:
        return frozenset(number for number, site in enumerate(self.sites) if site.held_out_rows)

    def _noises(self) -> list[float]:
        return [*{site.costs.round.noise_multiplier for site in self.sites}]
