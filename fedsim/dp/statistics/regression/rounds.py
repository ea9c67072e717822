"""A regression's way to the rows: a round of sums at a time."""

import math
from collections.abc import Mapping, Sequence

from fedsim.dp.queries import Answer, Query
from fedsim.dp.statistics.survey import Survey

LEAST_SHARE = 1e-4  # of the charge, for one column's histogram
Request = tuple[Query, float]


class Rounds:
    """Spends a survey's charge. Any `tilts` weight the shares of its kinds of sum.

    The kinds are "count", "x" and "y" for the first looks, "xx" for the curvature, and "xy".
    """

    def __init__(self, survey: Survey, tilts: Mapping[str, float] | None = None) -> None:
        source = survey.source
        self._survey, self.tilts = survey, dict(tilts or {})
        self._factor = source.sites.noise_factor if source.sites else source.rows_per_unit
        self.rows_per_unit: int = getattr(source.sites, "rows_per_unit", source.rows_per_unit)

    @property
    def left(self) -> float:
        return self._survey.filter.left

    @property
    def is_pure(self) -> bool:
        """Whether the noise is Laplace's, for which each further round costs far more."""
        return self._survey.filter.kind == "laplace"

    def deviation(self, share: float, *, cells: int = 1) -> float:
        """The noise to expect on a sum in which a row adds to so many cells."""
        spender = self._survey.filter
        growth = math.sqrt(2 * cells) if spender.kind == "laplace" else 1
        return spender.noise_multiplier(share) * self._factor * growth

    def share_for(self, deviation: float) -> float:
        return self._survey.filter.share_for(deviation / self._factor)

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        return [
            Answer(each.values, each.noise.deviation, each.sites)
            for each in (self._survey.ask(requests) if requests else ())
        ]
