"""The canary run for correlated noise, whose rounds are together one Gaussian release.

The attacker knows the mechanism's matrix and the cohorts, which are public. Multiplying the rounds'
changes by that matrix leaves independent noise, and each canary's own known signal.
"""

import math

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.plan.plan import Plan
from fedsim.workflows.audit.canaries import (
    CANARY_SITES,
    DEVIATIONS,
    OVERSHOOT,
    CanaryLoss,
    CanaryRun,
)
from fedsim.workflows.audit.noise import COMPARED, ROUNDING, NoiseSample
from fedsim.workflows.audit.record import Check, WhiteBox


class CorrelatedCanaryRun(CanaryRun):
    """With the scenario's rounds, and its share of the sites in each."""

    def __init__(self, like: Plan, site: int, count: int | None, rng: np.random.Generator) -> None:
        super().__init__(like, site, count, rng)
        size = max(1, round(like.cohorts.size / len(like.metadata.trainers) * CANARY_SITES))
        self._chance, self._rounds = size / CANARY_SITES, like.rounds

    def attack(self) -> tuple[WhiteBox, list[Check]]:
        members, booked = self._members, self._site.costs.round.noise_multiplier
        gain = 1 / (100 * booked * math.sqrt(self._rounds) + self._rounds)
        loss = CanaryLoss(OVERSHOOT * self._clip_norm)
        study = self._study(loss, rate=gain * self._chance / self._gauge())
        plan, changes, asked = study.plan, list[Floats](), np.zeros((self._rounds, CANARY_SITES))
        result = self._play(
            study, changes.append, lambda number, site: asked[number - 1].put(site, 1)
        )
        columns = plan.correlation[0].coefficients(plan.rounds)
        whitened, signals = (_times(columns, each) for each in (np.array(changes) / gain, asked))
        # From who was in fact asked, and not from the plan's own figure for it.
        lengths = np.linalg.norm(signals, axis=0)
        deviation, noise = booked * float(lengths.max()), NoiseSample()
        for row in whitened[:, np.r_[len(members) + np.arange(COMPARED), np.flatnonzero(~members)]]:
            noise.add(row / deviation)
        along = np.einsum("ts,ts->s", whitened[:, : len(members)], signals)
        square = float(np.sum(lengths[members] ** 2))
        clipping = Check.near_one(
            "clipping",
            "What a canary adds to a round, over what clipping allows",
            along[members].sum() / square,
            within=ROUNDING + DEVIATIONS * deviation / math.sqrt(square),
        )
        found = self._white_box(
            plan, result, along - lengths**2 / 2, self._guesses(plan, 1 / booked)
        )
        of_rounds = "each round, with its correlation undone"
        fresh = noise.freshness("fresh noise", "rounds, with their correlation undone")
        return found, [noise.scale("noise", of_rounds), clipping, fresh, self._ledger(plan, found)]


def _times(column: Floats, values: Floats) -> Floats:
    """The lower triangular Toeplitz matrix with this first column, times [rounds, values]."""
    from scipy.linalg import matmul_toeplitz

    return np.asarray(matmul_toeplitz((column, np.eye(1, len(column))[0]), values), np.float64)
