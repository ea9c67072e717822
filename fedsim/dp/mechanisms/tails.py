"""How far noise strays, for error bounds. Nothing here bears on privacy."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

_TILTS = [step / 100 for step in range(1, 100)]


@dataclass(frozen=True)
class Noise:
    """Discrete noise of a Laplace scale or a Gaussian deviation, on multiples of `step`."""

    kind: Literal["laplace", "gaussian"]
    scale: float
    step: float

    @property
    def deviation(self) -> float:
        """The standard deviation, or for Laplace noise on a coarse grid a little over it."""
        return self.scale * (math.sqrt(2) if self.kind == "laplace" else 1)

    def bound(self, miss: float) -> float:
        """A size that the noise exceeds with probability at most `miss`."""
        if self.kind == "gaussian":
            return self.step - self.scale * NormalDist().inv_cdf(miss / 2)
        steps = self.scale / self.step
        tail = steps * (math.log(2 / (1 + math.exp(-1 / steps))) - math.log(miss))
        return self.step * max(math.ceil(tail) - 1, 0)

    def bound_of_sum(self, miss: float, terms: int) -> float:
        """The same for a sum of independent draws, each weighted from -1 to 1 (Chernoff)."""
        odds = math.log(2 / miss)
        if self.kind == "gaussian":
            return self.scale * math.sqrt(2 * terms * odds)
        return self.scale * min((odds - terms * math.log1p(-t * t)) / t for t in _TILTS)
