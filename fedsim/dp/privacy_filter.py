"""Splits one booked charge among releases that are chosen as the answers come in.

Choosing later releases from earlier answers costs nothing more, so long as their shares never add
up to more than was booked. That holds for a pure epsilon (Rogers et al. 2016), for a zCDP charge
(Feldman and Zrnic 2021), and for one Gaussian release, which its shares then make up exactly
(Smith and Thakurta 2022).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from fedsim.dp.events import ZCDP, ApproximateDP, Event, Gaussian, checked_number
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.noise import Integers, discrete_laplace
from fedsim.dp.queries.noisy_sum import Answer, add_noise
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError

# Whatever delta is, a table of a million rows then has one row's own value named once in 2,000.
MOST_THRESHOLD_DELTA = 5e-10
_ROUNDING = 1e-9  # held back, so that rounding in the shares cannot overspend


@dataclass(frozen=True)
class Noisy:
    """Noisy totals, their noise, and the sensitivity that it was sized for."""

    values: Floats
    noise: Noise
    sensitivity: float
    sites: tuple[int, ...] = ()  # those whose rows are in them, if they are a sum across sites


class PrivacyFilter:
    """Costs are shares of one charge, of which `left` remains.

    Args:
        rho: A zCDP charge, which buys Gaussian noise. An infinite one gives exact answers.
        epsilon: A pure charge in its place, which buys Laplace noise.
        threshold_delta: The chance, booked beside the charge, that a value which only one unit
            holds is named. A release that names values may use its own share of that.

    Example:
        >>> privacy_filter = PrivacyFilter(epsilon=1)
        >>> round(privacy_filter.take(0.25), 6), privacy_filter.left
        (4.0, 0.75)
    """

    def __init__(
        self, *, rho: float = 0.0, epsilon: float = 0.0, threshold_delta: float = 0.0
    ) -> None:
        assert not (rho and epsilon)
        self.kind: Literal["laplace", "gaussian"] = "laplace" if epsilon else "gaussian"
        self.rho, self.epsilon = rho * (1 - 2 * _ROUNDING), epsilon * (1 - 2 * _ROUNDING)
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

    def norm_of(self, ones: float) -> float:
        """The length of a vector of so many ones, in the norm that sizes this noise."""
        return ones if self.kind == "laplace" else math.sqrt(ones)

    def noise_multiplier(self, share: float) -> float:
        """The ratio of noise to sensitivity on a release that is bought with this share."""
        return 1 / self.norm_of((self.epsilon or 2 * self.rho) * share)

    def share_for(self, noise_multiplier: float) -> float:
        """The share that buys a release with this much noise."""
        if math.isinf(self.rho):
            return _ROUNDING
        if not noise_multiplier:
            return math.inf
        if self.kind == "laplace":
            return 1 / (self.epsilon * noise_multiplier)
        return 1 / (2 * self.rho * noise_multiplier**2)

    def affords(self, shares: Sequence[float]) -> bool:
        """Whether these shares are all above 0, and add up to no more than is left."""
        return all(share > 0 for share in shares) and math.fsum(shares) <= self.left + _ROUNDING

    def pay(self, shares: Sequence[float]) -> None:
        """Takes all the shares, or raises BudgetExceededError and takes none."""
        cost = math.fsum(shares)
        if not self.affords(shares):
            raise BudgetExceededError(
                f"A release asked for {cost:.3g} of its allowance, with {self.left:.3g} left."
            )
        self.left -= cost

    def take(self, share: float) -> float:
        """Pays the share, and gives the noise multiplier that it buys."""
        self.pay([share])
        return self.noise_multiplier(share)

    def noised(
        self,
        steps: Integers,
        *,
        share: float,
        sensitivity: float,
        stream: SecretStream,
        whole: bool = False,
    ) -> Noisy:
        """Pays `share` to add noise to exact totals in steps. `whole` counts stay whole."""
        scale = self.take(share) * sensitivity
        if self.kind == "gaussian":
            values = add_noise(steps, deviation=scale, stream=stream)
            return Noisy(values, Noise(self.kind, scale, 1 / STEPS_PER_UNIT), sensitivity)
        fineness = 1 if whole else STEPS_PER_UNIT
        noise = discrete_laplace(stream, scale=scale * fineness, size=steps.size)
        values = (steps // (STEPS_PER_UNIT // fineness) + noise.reshape(steps.shape)) / fineness
        return Noisy(values, Noise(self.kind, scale, 1 / fineness), sensitivity)

    def perturb(self, counts: Integers, *, share: float, stream: SecretStream) -> Answer:
        """Pays `share` for noisy `counts`, of which one unit changes one in each row, by 1."""
        size = self.norm_of(len(counts))
        noisy = self.noised(counts * STEPS_PER_UNIT, share=share, sensitivity=size, stream=stream)
        return Answer(noisy.values, noisy.noise.scale)


def shares_of(name: str, weights: Iterable[float]) -> Floats:
    """Positive weights as shares of 1. An error calls each weight by `name`."""
    parts: Floats = np.array(
        [checked_number(name, each, at_most=1e9, positive=True) for each in weights]
    )
    return parts / float(parts.sum())
