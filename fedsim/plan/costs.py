"""Calibration: the events that each site's releases are booked as, chosen to meet the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedsim.dp import accounting
from fedsim.dp.events import Event, Gaussian, merge
from fedsim.plan.scenario import Privacy

# Held-out rows are disjoint from training rows, so their score adds nothing to a site's epsilon
# while it costs less than the training did. Half leaves room for a site's missed rounds.
SCORE_SHARE = 0.5


@dataclass(frozen=True)
class Costs:
    """What one site books for a round, for its column scales, and for its held-out score."""

    round: Gaussian
    scales: Gaussian
    score: Gaussian

    def __post_init__(self) -> None:
        for name, event in vars(self).items():  # a run shows each site's exact counts
            object.__setattr__(self, name, replace(event, neighbours="blank"))

    def training_events(self, rounds: int, *, scales: bool) -> tuple[Event, ...]:
        measured = [self.scales] if scales else []
        return merge([*measured, replace(self.round, count=self.round.count * rounds)])


@dataclass(frozen=True)
class Exposure:
    """How a person with rows at several sites turns sites' releases into their own.

    With local noise they are in `copies` separate releases. Otherwise they are in one sum up to
    `sensitivity` times, and in its sample whenever any of their sites draws them.
    """

    copies: int
    sensitivity: int

    @classmethod
    def of(cls, privacy: Privacy) -> "Exposure":
        sites = privacy.max_sites_per_person
        return cls(sites, 1) if privacy.noise == "local" else cls(1, sites)

    def booked_rate(self, sampling_rate: float) -> float:
        if self.sensitivity == 1:
            return sampling_rate
        return 1 - (1 - sampling_rate) ** self.sensitivity

    def noise_multiplier(self, booked: Gaussian) -> float:
        """The noise to add, over one contribution's bound, for `booked` to be true."""
        return booked.noise_multiplier * self.sensitivity

    def of_person(self, events: Sequence[Event]) -> tuple[Event, ...]:
        return merge(replace(event, count=event.count * self.copies) for event in events)


@dataclass(frozen=True)
class Workload:
    """What a site will release in training: `rounds` times `steps` sampled, noised sums."""

    sampling_rate: float
    steps: int
    rounds: int


def calibrate_costs(
    workloads: Sequence[Workload], *, privacy: Privacy, target: float | None, scale_queries: int
) -> dict[Workload, Costs]:
    """The least noise at which each workload, with the scales, stays within `target`.

    With no target, training has the scenario's noise and the rest is sized to what that costs.
    """
    assert privacy.delta is not None and privacy.preprocessing_share is not None
    exposure, delta = Exposure.of(privacy), privacy.delta
    distinct = list(dict.fromkeys(workloads))
    requests = [
        (exposure.booked_rate(each.sampling_rate), each.steps * each.rounds * exposure.copies)
        for each in distinct
    ]
    given = (privacy.noise_multiplier or 0.0) / exposure.sensitivity
    epsilon = target
    if epsilon is None:
        rate, steps = min(requests, key=lambda request: request[0] ** 2 * request[1])
        least = Gaussian(sampling_rate=rate, noise_multiplier=given, count=steps)
        epsilon = accounting.epsilon([least], delta=delta)

    def unsampled(share: float, count: int) -> Gaussian:
        if epsilon == math.inf or not count:
            return Gaussian(noise_multiplier=0.0, count=count)
        noise = accounting.calibrate(
            target_epsilon=max(share * epsilon, 1e-3 if target is None else 0),
            delta=delta,
            steps=count * exposure.copies,
        )
        return Gaussian(noise_multiplier=noise, count=count)

    scales = unsampled(privacy.preprocessing_share, scale_queries)
    score = unsampled(SCORE_SHARE, 1)
    noises = [given] * len(distinct)
    if target is not None and target < math.inf:
        noises = accounting.calibrate_many(
            requests, target_epsilon=target, delta=delta, alongside=exposure.of_person([scales])
        )
    return {
        each: Costs(
            Gaussian(sampling_rate=rate, noise_multiplier=noise, count=each.steps), scales, score
        )
        for each, (rate, _), noise in zip(distinct, requests, noises, strict=True)
    }
