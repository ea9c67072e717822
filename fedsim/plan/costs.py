"""Calibration: the events that each site's releases are booked as, chosen to meet the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedsim.dp import accounting
from fedsim.dp.events import ApproximateDP, Event, Gaussian, merge, sized_for
from fedsim.dp.privacy_filter import MOST_THRESHOLD_DELTA
from fedsim.dp.sgd.settings import StepPlan
from fedsim.plan.scenario import Privacy

# Held-out rows are disjoint from training rows, so their score adds nothing to a site's epsilon
# while it costs less than the training did. Half leaves room for a site's missed rounds.
SCORE_SHARE = 0.5
# Of delta: the chance that discovery names a value which only one unit holds. Unlike the rest of
# delta that would be a plain leak, so it is kept far below one in a million rows.
THRESHOLD_SHARE = 1e-5
# Of discovery's allowance: what a rehearsal spends on kinds and classes before its sites start.
LAYOUT_SHARE = 0.4


# Training's stages, beside its rounds.
DISCOVERY, CALIBRATION, SCORE = "scales", "rows", "score"
BOOSTING = "boosting"  # a boosted model's, which takes the place of the rounds
# What column discovery may use: nothing, noisy sums, or thresholds on the values present too.
Discovery = Literal["none", "sums", "thresholds"]


@dataclass(frozen=True)
class Costs:
    """What one site books for a round, for column discovery, and for its held-out score.

    Calibrated training also books each of its `row_sums`. Correlated noise makes all the rounds
    one release, so `round` is then booked `once`.
    """

    round: Gaussian
    discovery: tuple[Event, ...]
    score: Gaussian
    row_sums: tuple[Gaussian, ...] = ()
    once: bool = False

    def __post_init__(self) -> None:  # a run shows each site's exact counts
        for name in ("round", "score"):
            object.__setattr__(self, name, replace(getattr(self, name), neighbours="blank"))
        object.__setattr__(self, "discovery", sized_for("blank", self.discovery))
        sums = tuple(replace(each, neighbours="blank") for each in self.row_sums)
        object.__setattr__(self, "row_sums", sums)

    def steps(self, privacy: Privacy, *, sampling_rate: float, noise_share: float) -> StepPlan:
        """What the site's trainer runs for `round` to be true, if it adds that share of noise."""
        exposure = Exposure.of(privacy)
        assert exposure.booked_rate(sampling_rate) == self.round.sampling_rate
        return StepPlan(
            sampling_rate=sampling_rate,
            steps=self.round.count,
            noise_multiplier=exposure.noise_multiplier(self.round) * noise_share,
            clip_norm=privacy.clip_norm,
        )

    def of_round(self, *, first: bool) -> tuple[Gaussian, ...]:
        """What the site books for a round, by whether it is the first that it answers."""
        return (self.round,) if first or not self.once else ()

    def of_stage(self, name: str) -> tuple[Event, ...]:
        return {DISCOVERY: self.discovery, CALIBRATION: merge(self.row_sums), SCORE: (self.score,)}[
            name
        ]

    def training_events(self, rounds: int, *, discovery: bool) -> tuple[Event, ...]:
        measured = self.discovery if discovery else ()
        rounds = min(rounds, 1) if self.once else rounds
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
    workloads: Sequence[Workload],
    *,
    privacy: Privacy,
    target: float | None,
    discovery: Discovery,
    sum_shares: Sequence[float] = (),
    score_share: float = SCORE_SHARE,
) -> dict[Workload, Costs]:
    """The least noise at which each workload, with discovery, stays within `target`.

    With no target, training has the scenario's noise and the rest is sized to what that costs.
    `sum_shares` are those of calibrated training's sums, of what discovery leaves.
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

    def unsampled(share: float) -> Gaussian:
        if epsilon == math.inf:
            return Gaussian(noise_multiplier=0.0)
        noise = accounting.calibrate(
            target_epsilon=max(share * epsilon, 1e-3 if target is None else 0),
            delta=delta,
            steps=exposure.copies,
        )
        return Gaussian(noise_multiplier=noise)

    found: tuple[Event, ...] = (
        () if discovery == "none" else (unsampled(privacy.preprocessing_share),)
    )
    whole = unsampled(1.0).noise_multiplier if sum_shares else 0.0
    if whole and discovery != "none":
        taken = (whole / unsampled(privacy.preprocessing_share).noise_multiplier) ** 2
        whole /= math.sqrt(1 - taken)
    sums = tuple(Gaussian(noise_multiplier=whole / math.sqrt(share)) for share in sum_shares)
    if discovery == "thresholds" and epsilon < math.inf:
        found += (
            ApproximateDP(epsilon=0, delta=min(THRESHOLD_SHARE * delta, MOST_THRESHOLD_DELTA)),
        )
    score = unsampled(score_share)
    noises = [given] * len(distinct)
    if target is not None and target < math.inf:
        noises = accounting.calibrate_many(
            requests,
            target_epsilon=target,
            delta=delta,
            alongside=exposure.of_person((*found, *sums)),
        )
    return {
        each: Costs(
            Gaussian(sampling_rate=rate, noise_multiplier=noise, count=each.steps),
            found,
            score,
            sums,
            once=privacy.correlation is not None,
        )
        for each, (rate, _), noise in zip(distinct, requests, noises, strict=True)
    }
