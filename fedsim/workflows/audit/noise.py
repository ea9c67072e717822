"""Tests of noise, in memory that does not grow with the number of releases."""

import math
from collections import deque

import numpy as np
from scipy.special import gammainccinv, gammaincinv

from fedsim.dp.attacks.one_run import FALSE_ALARM_ODDS
from fedsim.dp.floats import Floats
from fedsim.workflows.audit.record import Check

ROUNDING = 0.005  # allowed for fixed point, single precision and the noise's grid
COMPARED = 2048  # values of each release
_RELEASES_COMPARED = 64


class NoiseSample:
    """Releases that hold noise alone, which should be fresh and have a deviation of 1."""

    def __init__(self) -> None:
        self._recent: deque[Floats] = deque(maxlen=_RELEASES_COMPARED)
        self._values = self._pairs = 0
        self._squares = self._correlation = 0.0

    def add(self, values: Floats) -> None:
        self._values += values.size
        self._squares += float(values @ values)
        if values.size >= COMPARED:
            direction = values[:COMPARED] / (np.linalg.norm(values[:COMPARED]) or 1.0)
            alike = [abs(float(direction @ each)) for each in self._recent]
            self._correlation = max([self._correlation, *alike])
            self._pairs += len(alike)
            self._recent.append(direction)

    def scale(self, name: str, of: str, *, floor: float = 0.0) -> Check:
        """Too much noise fails as too little does: copies of one draw add up to too much."""
        half, odds = self._values / 2, FALSE_ALARM_ODDS / 2
        return Check(
            name=name,
            measures=f"The deviation of the noise on {of}, over what the ledger books",
            measured=math.sqrt(self._squares / self._values),
            low=math.sqrt(gammaincinv(half, odds) / half) * (1 - ROUNDING),
            high=math.sqrt(gammainccinv(half, odds) / half) * (1 + ROUNDING + floor),
        )

    def freshness(self, name: str, of: str) -> Check:
        return Check(
            name=name,
            measures=f"The largest correlation between the noise on two {of}",
            measured=self._correlation,
            high=math.sqrt(2 * math.log(2 * max(1, self._pairs) / FALSE_ALARM_ODDS) / COMPARED),
        )
