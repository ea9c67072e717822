"""Roughly how far training noise, and the luck of the rows, move a linear model's weights."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from fedsim.data.encoding.columns import Effect
from fedsim.federation.result import Result

# The sums below are for an optimiser that makes the best use of its noisy gradients. Clipping and
# a last iterate do worse: this is the factor that columns with no signal show.
_INEFFICIENCY = 1.5
_NORMAL = NormalDist()
_QUANTILES = np.array([_NORMAL.inv_cdf((step + 0.5) / 64) for step in range(64)])


@dataclass(frozen=True)
class WeightNoise:
    """Deviations of the noise on a weight's mean gradient over the run, and on the weight."""

    rows: int
    on_gradients: float = 0.0
    on_weights: float = 0.0

    @classmethod
    def of(cls, result: Result) -> Self:
        privacy = result.privacy
        sites = [site for site in privacy.sites if site.rows and site.rounds]
        rows, clip = max(1, sum(site.rows for site in sites)), privacy.clip_norm or 0.0
        # Local noise adds up over the sites. Shared or central noise is there once.
        copies = 1 if privacy.noise == "local" else max(1, len(sites))
        if privacy.unit == "site":
            variance = sum(site.noise_multiplier**2 * site.rounds for site in sites) / copies
            cohort = sum(site.rounds * site.sampling_rate for site in sites) / result.planned_rounds
            return cls(rows, on_weights=clip * math.sqrt(variance) / max(1.0, cohort))
        variance = sum(
            (site.noise_multiplier * site.weight / site.sampling_rate / site.rows) ** 2
            / (site.rounds * site.steps)
            for site in sites
        )
        return cls(rows, on_gradients=clip * math.sqrt(variance / copies))

    def stands_out(
        self, effects: list[Effect], *, log_odds: float | None, unit: float
    ) -> list[bool]:
        """Which effects noise would hardly give any of these features, 19 times in 20.

        `log_odds` is a class's at the average row, or None for a regression, whose target has a
        deviation of `unit`.
        """
        curvature = 1.0
        if log_odds is not None:
            spread = math.hypot(*(effect.typical for effect in effects))
            scores = (log_odds + spread * _QUANTILES).clip(-30, 30)
            curvature = float(np.mean(0.5 / (1 + np.cosh(scores))))
        bar = unit * _NORMAL.inv_cdf(1 - 0.025 / max(1, len(effects)))
        return [abs(effect.typical) > bar * self._error(effect, curvature) for effect in effects]

    def _error(self, effect: Effect, curvature: float) -> float:
        return math.hypot(
            1 / math.sqrt(self.rows * curvature),
            _INEFFICIENCY * self.on_gradients / (curvature * effect.spread),
            self.on_weights * effect.spread,
        )
