"""The frozen plan. Sites train by it and ledgers book by it, so what runs is what is accounted."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsim.calibrated.method import Method
from fedsim.dp.events import Event, Gaussian, merge
from fedsim.dp.sgd.settings import OptimiserSettings, StepPlan, learning_rates
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.census import Census
from fedsim.plan.cohorts import Cohorts
from fedsim.plan.costs import Costs, Exposure
from fedsim.plan.files import plain_values
from fedsim.plan.scenario import Scenario

_NO_BEARING_ON_THE_MODEL = {
    "": ("name", "description", "round_timeout", "callback", "engine", "report", "expect"),
    "data": ("files",),
    "model": ("weights",),
    "privacy": ("budget",),
}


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
class Plan:
    """Made by `fedsim.plan.planner.make_plan`, from public facts alone."""

    scenario: Scenario  # with every default filled in
    census: Census
    sites: tuple[SitePlan, ...]
    cohorts: Cohorts
    aggregation: Aggregation
    surveyed: frozenset[int]  # the sites whose rows column discovery reads, if there is any
    deployed: bool  # so that the sites answer discovery's sums, where a simulation has all the rows
    rounds: int
    delta: float
    reproducible: bool
    method: Method | None = None  # if training is calibrated
    summed: frozenset[int] = frozenset()  # the sites that answer its sums

    @cached_property
    def noised(self) -> bool:
        return all(site.costs.round.noise_multiplier > 0 for site in self.sites)

    @property
    def exposure(self) -> Exposure:
        return Exposure.of(self.scenario.privacy)

    @property
    def sums_only(self) -> bool:
        """Whether sites send unweighted sums, of which the server makes a step."""
        return self.scenario.one_step_a_round or self.scenario.privacy.unit == "site"

    @cached_property
    def optimiser(self) -> OptimiserSettings:
        training = self.scenario.training
        return OptimiserSettings(
            kind=training.optimizer or "sgd",
            momentum=training.momentum or 0.0,
            weight_decay=training.weight_decay,
        )

    @property
    def strategy_optimiser(self) -> OptimiserSettings:
        """What sites and strategies step by. Calibrated training adds its momentum afterwards."""
        return OptimiserSettings() if self.method else self.optimiser

    @cached_property
    def largest_weight(self) -> float:
        return max(site.weight for site in self.sites)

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

    def discovery_noise(self, site: int) -> float:
        """The noise that a deployed site adds to a count which takes its whole allowance."""
        booked = self.sites[site].costs.discovery[0]
        assert isinstance(booked, Gaussian)
        return self.exposure.noise_multiplier(booked)

    def row_sums(self, site: int) -> tuple[Event, ...]:
        """What calibrated training's sums cost the site."""
        return merge(self.sites[site].costs.row_sums) if site in self.summed else ()

    def row_sum_noise(self, site: int, number: int) -> float:
        return self.exposure.noise_multiplier(self.sites[site].costs.row_sums[number])

    def planned_events(self, site: int) -> tuple[Event, ...]:
        """What the site's training rows will have cost if it misses no round."""
        plan = self.sites[site]
        events = plan.costs.training_events(plan.rounds, discovery=site in self.surveyed)
        return (*events, *self.row_sums(site))

    @cached_property
    def settings_digest(self) -> str:
        """Equal for runs that may continue each other, also in a release that has more settings."""
        settings = plain_values(self.scenario, defaults=False)
        for section, keys in _NO_BEARING_ON_THE_MODEL.items():
            for key in keys:
                (settings.get(section, {}) if section else settings).pop(key, None)
        census = plain_values(self.census, defaults=False)
        return _sha256(
            [{key: each for key, each in settings.items() if each}, census, self.reproducible]
        )

    @cached_property
    def digest(self) -> str:
        """Equal for two plans that train the same model with the same noise."""
        noises = {f"{site.costs.round.noise_multiplier:.6g}" for site in self.sites}
        return _sha256([self.settings_digest, sorted(noises)])


def _sha256(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
