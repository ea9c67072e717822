"""Splits one booked charge among Gaussian releases that are chosen as the answers come in.

Choosing later releases from earlier answers costs nothing more, so long as their shares never add
up to more than was booked. That holds for a zCDP charge (Feldman and Zrnic 2021), and for one
Gaussian release, which its shares then make up exactly (Smith and Thakurta 2022).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.events import ZCDP, ApproximateDP, Event, Gaussian
from fedsim.dp.queries.noisy_sum import Answer, add_noise
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError

# Whatever delta is, a table of a million rows then has one row's own value named once in 2,000.
MOST_THRESHOLD_DELTA = 5e-10
_ROUNDING = 1e-9  # held back, so that rounding in the shares cannot overspend


class PrivacyFilter:
    """Costs are shares of `rho`, of which `left` remains. An infinite `rho` gives exact answers.

    `threshold_delta` is the chance, booked beside `rho`, that a value which only one unit holds is
    named. A release that names values may use the same share of it as of `rho`.
    """

    def __init__(self, *, rho: float, threshold_delta: float = 0.0) -> None:
        self.rho = rho * (1 - 2 * _ROUNDING)
        self.threshold_delta = threshold_delta
        self.left = 1.0

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        """The filter that unsampled Gaussian or zCDP `events`, and thresholds' delta, pay for."""
        rho = threshold_delta = 0.0
        for event in events:
            if isinstance(event, ApproximateDP) and not event.epsilon:
                threshold_delta += event.count * event.delta
            elif isinstance(event, ZCDP):
                rho += event.count * event.rho
            else:
                assert isinstance(event, Gaussian) and event.sampling_rate == 1
                rho += event.count / (2 * event.noise_multiplier**2) if event.private else math.inf
        return cls(rho=rho, threshold_delta=threshold_delta)

    def noise_multiplier(self, share: float) -> float:
        """The noise on a release that is bought with this share."""
        return 1 / math.sqrt(2 * self.rho * share)

    def share_for(self, noise_multiplier: float) -> float:
        """The share that buys a release with this much noise."""
        if math.isinf(self.rho):
            return _ROUNDING
        return 1 / (2 * self.rho * noise_multiplier**2) if noise_multiplier else math.inf

    def affords(self, shares: Sequence[float]) -> bool:
        return all(share > 0 for share in shares) and math.fsum(shares) <= self.left + _ROUNDING

    def pay(self, shares: Sequence[float]) -> None:
        """Takes all the shares, or raises BudgetExceededError and takes none."""
        cost = math.fsum(shares)
        if not self.affords(shares):
            raise BudgetExceededError(
                f"A release asked for {cost:.3g} of its allowance, with {self.left:.3g} left."
            )
        self.left -= cost

    def perturb(self, counts: NDArray[np.int64], *, share: float, stream: SecretStream) -> Answer:
        """Pays `share` for noisy `counts`, of which one unit changes one in each row, by 1."""
        self.pay([share])
        deviation = self.noise_multiplier(share / len(counts))
        values = add_noise(counts * STEPS_PER_UNIT, deviation=deviation, stream=stream)
        return Answer(values, deviation)
