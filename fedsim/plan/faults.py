"""Simulated faults. They follow from the seed alone, never from the data."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.dp.floats import Floats
from fedsim.settings import Settings

DropStage = Literal["keys", "shares", "input", "unmask"]
Fate = DropStage | Literal["late"]

_DROP_STAGES: tuple[DropStage, ...] = get_args(DropStage)
_FAULT_STREAM = 0xFA


class Drop(Settings):
    """A site that goes silent. One that does so at `unmask` has already been counted."""

    site: str = Field(description="The site's name.")
    round: int | None = Field(default=None, ge=1, description="The round; every round by default.")
    stage: DropStage = Field(
        default="input", description="The first stage that it does not answer."
    )


class Poison(Settings):
    """A site that works against the others."""

    site: str = Field(description="The site's name.")
    flip_labels: bool = Field(
        default=False, description="Train on reversed classes, or negated values."
    )
    scale: float = Field(default=1.0, description="Multiply the update by this.")


class Faults(Settings):
    """What goes wrong in a simulation's training rounds."""

    dropout: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="A site's chance each round of dropping, at a random stage.",
    )
    drop: tuple[Drop, ...] = Field(default=(), description="Dropouts by name, round and stage.")
    stragglers: float = Field(
        default=0.0, ge=0, le=1, description="A site's chance each round of a delay."
    )
    straggler_seconds: float = Field(
        default=60.0,
        gt=0,
        description="The mean delay, simulated without waiting. An update later than "
        "`round_timeout` is charged but not counted.",
    )
    poison: tuple[Poison, ...] = Field(default=(), description="Poisoning sites.")

    def delays(self, rng: np.random.Generator, count: int) -> Floats:
        """The seconds for which each of so many updates straggles."""
        seconds = rng.exponential(self.straggler_seconds, count)
        return np.where(rng.random(count) < self.stragglers, seconds, 0.0)

    def draw(
        self, *, seed: int, number: int, count: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.int64], Floats]:
        """For each site of a round's cohort: whether it drops, at which stage, and its delay."""
        rng = np.random.default_rng([seed, _FAULT_STREAM, number])
        drops, stages = rng.random(count) < self.dropout, rng.integers(4, size=count)
        return drops, stages, self.delays(rng, count)

    def fates(
        self, *, seed: int, number: int, cohort: Sequence[int], names: Sequence[str], timeout: float
    ) -> dict[int, Fate]:
        """What befalls the unlucky sites of one round's cohort."""
        fates: dict[int, Fate] = {}
        if self.dropout or self.stragglers:
            drops, stages, delays = self.draw(seed=seed, number=number, count=len(cohort))
            sites, late = np.asarray(cohort), delays > timeout
            for site, stage in zip(sites[drops].tolist(), stages[drops], strict=True):
                fates[site] = _DROP_STAGES[stage]
            for site in sites[late].tolist():
                if fates.get(site, "unmask") == "unmask":
                    fates[site] = "late"
        for drop in self.drop:
            if drop.round in (None, number):
                fates[names.index(drop.site)] = drop.stage
        return fates
