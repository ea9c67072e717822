"""What a computation may ask of the sites, and at what cost. Sites answer by it alone."""

import hashlib
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from fedsim.dp import accounting
from fedsim.dp.events import Event, Gaussian, merge
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import Query
from fedsim.errors import InputError
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.files import plain_values
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.scenario import Scenario
from fedsim.reprs import abridged

_NO_BEARING_ON_THE_RESULT = {
    "": ("name", "description", "round_timeout", "callback", "engine", "report", "expect"),
    "data": ("files",),
    "model": ("weights",),
    "privacy": ("budget",),
}


@dataclass(frozen=True)
class Stage:
    """A part of a computation: some sums, which together cost a fixed amount.

    Args:
        name: Letters, digits and underscores, by which the computation asks for its sums.
        queries: The classes of query that sites will answer in it.
        cost: Its events, from `PrivacyTarget.cost`. A site books them all before its first answer.
            With none, each sum is booked as it comes, which only a simulation allows.
        max_calls: The most sums that it may ask for.
        split: The rows that it reads.
    """

    name: str
    queries: tuple[type[Query], ...]
    cost: tuple[Event, ...]
    max_calls: int = 1
    split: Literal["train", "held_out"] = "train"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z]\w{0,63}", self.name, re.ASCII) or self.max_calls < 1:
            raise InputError(
                f"A stage needs a plain name and at least one call, not {self.name!r}."
            )

    @property
    def purpose(self) -> str:
        """The type of its messages, and its entry in a ledger."""
        return f"query.{self.name}"


@dataclass(frozen=True)
class PrivacyTarget:
    """The (epsilon, delta) that a computation's stages may spend, less what has gone before.

    Args:
        epsilon: The whole run's.
        delta: The whole run's.
        left: The share that is not already spent.
    """

    epsilon: float
    delta: float
    left: float = 1.0

    def cost(self, share: float = 1.0) -> tuple[Gaussian, ...]:
        """Prices a stage.

        Args:
            share: The stage's part. Shares that add up to 1 just meet the target.

        Returns:
            The events for the stage's `cost`.
        """
        if not share > 0:
            raise InputError(f"A stage's share must be above 0, not {share!r}.")
        if self.epsilon == math.inf:
            return (Gaussian(noise_multiplier=0.0, neighbours="blank"),)
        whole = accounting.calibrate(target_epsilon=self.epsilon, delta=self.delta)
        noise = whole / math.sqrt(share * self.left)
        return (Gaussian(noise_multiplier=noise, neighbours="blank"),)


@dataclass(frozen=True, kw_only=True)
class StagedPlan:
    """A scenario with every default filled in, the public facts, and the stages made from them.

    `central` is what a simulation spends on all the rows at once, before any site is asked.
    """

    scenario: Scenario
    metadata: PublicMetadata
    aggregation: Aggregation
    stages: tuple[Stage, ...]
    delta: float
    reproducible: bool
    deployed: bool
    central: tuple[Event, ...] = ()

    __repr__ = abridged

    def stage(self, purpose: str) -> Stage | None:
        return next((stage for stage in self.stages if stage.purpose == purpose), None)

    def sites_in(self, stage: Stage) -> Collection[int]:
        """The sites that may answer it."""
        return range(len(self.metadata.names))

    def cost_at(self, stage: Stage, site: int) -> tuple[Event, ...]:
        return stage.cost

    def noise_at(self, stage: Stage, site: int) -> float:
        """The noise on a sum that takes the site's whole allowance, over one row's bound."""
        return self.noise_scale * _whole_noise(self.cost_at(stage, site))

    @property
    def rows_per_unit(self) -> int:
        """How many of a person's rows count at each site."""
        return self.scenario.privacy.max_rows_per_person or 1

    @property
    def noise_scale(self) -> float:
        """How many times the noise must grow for an event to be true of a whole unit.

        Each site's own noise composes over a person's sites. In one sum their rows add up.
        """
        privacy = self.scenario.privacy
        sites = privacy.max_sites_per_person
        return self.rows_per_unit * (math.sqrt(sites) if privacy.noise == "local" else sites)

    def may_repeat(self, stage: Stage) -> bool:
        """Whether a site gives its last sum again, with the same noise.

        Under shared noise, two sums over different survivors would bare the sites between.
        """
        return not (self.deployed and self.aggregation.noise == "shared")

    @cached_property
    def noised(self) -> bool:
        return all(event.private for stage in self.stages for event in stage.cost)

    def planned_events(self, site: int) -> tuple[Event, ...]:
        """What the whole plan costs a unit at this site."""
        return merge([*self.central, *(event for stage in self.stages for event in stage.cost)])

    def preparation_costs(self) -> dict[int, tuple[Event, ...]]:
        """What a simulation has read of each site's rows before it asks for any sum."""
        return dict.fromkeys(range(len(self.metadata.names)), self.central) if self.central else {}

    def held_out_events(self, site: int) -> tuple[Event, ...]:
        """What it costs a held-out unit there, where that is not among `planned_events`."""
        return ()

    def unit_events(self) -> list[tuple[Event, ...]]:
        """What the whole plan costs each kind of unit."""
        return [self.planned_events(0)]

    @cached_property
    def settings_digest(self) -> str:
        """Equal for runs that may continue each other, also in a release that has more settings."""
        settings = plain_values(self.scenario, defaults=False)
        for section, keys in _NO_BEARING_ON_THE_RESULT.items():
            for key in keys:
                (settings.get(section, {}) if section else settings).pop(key, None)
        metadata = plain_values(self.metadata, defaults=False)
        return _sha256(
            [{key: each for key, each in settings.items() if each}, metadata, self.reproducible]
        )

    @cached_property
    def digest(self) -> str:
        """Equal for two plans that compute the same with the same noise."""
        return _sha256([self.settings_digest, sorted({f"{each:.6g}" for each in self._noises()})])

    def _noises(self) -> list[float]:
        return [self.noise_at(stage, 0) for stage in self.stages]


@lru_cache(maxsize=1024)
def _whole_noise(cost: tuple[Event, ...]) -> float:
    return PrivacyFilter.of(cost).noise_multiplier(1) if cost else 1


def _sha256(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
