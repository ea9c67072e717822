"""The ways in which a round is made private, and all that differs between them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fedsim.boosting.schedule import LEAST_ROUNDS
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.scenario import Scenario

if TYPE_CHECKING:
    from fedsim.dp.sgd import Job
    from fedsim.plan.plan import Plan

SERVER_OPTIMISERS = ("fedavgm", "fedadam", "fedyogi")

_VALUES_AT_ONCE = 1 << 15  # which stay in the processor's cache


class CohortRound(Protocol):
    """Some sites' round, ready to run."""

    sites: Sequence[int]
    jobs: Sequence["Job"]
    clip_norm: object  # as the server names it, if it does

    def updates(self) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """A few sites' places and updates at a time. The next few may overwrite them."""

    def is_blank(self, place: int) -> bool:
        """Whether that site, which has trained, had no row or readable item."""

    def gradient_sums(self) -> NDArray[np.float32]:
        """A row for each site."""


class Released(NamedTuple):
    """What the sites at some `places` of a cohort give: a row each.

    With `scales`, it is that row times its scale, and then its vote. They are kept apart so that a
    sum needs no copy of the rows in double precision.
    """

    places: list[int]
    rows: NDArray[np.floating[Any]]
    scales: NDArray[np.float64] | None = None
    votes: NDArray[np.float64] | None = None

    def vectors(self) -> NDArray[np.floating[Any]]:
        if self.scales is None or self.votes is None:
            return self.rows
        vectors = np.empty((len(self.rows), self.rows.shape[1] + 1))
        np.multiply(self.rows, self.scales[:, None], out=vectors[:, :-1])
        vectors[:, -1] = self.votes
        return vectors


@dataclass(frozen=True)
class Mode:
    scenario: Scenario

    # Whether a strategy gets each site's model. If not, it gets one unweighted, noised sum.
    sends_models: ClassVar[bool] = False
    # Whether the whole cohort takes each step together, with the optimizer on the server.
    pools_batches: ClassVar[bool] = False
    # Whether the unit is the site: its steps are plain, and no row of it is apart from training.
    protects_sites: ClassVar[bool] = False
    # Whether a round is a noisy sum of boosting's stage, and no site trains at all.
    boosts: ClassVar[bool] = False

    @property
    def secret_rate(self) -> float | None:
        """The rate at which cohorts are secret Poisson samples, if they are."""
        return None

    def check(self) -> None:
        """Raises InputError for settings that cannot apply."""

    def release(self, plan: "Plan", cohort: CohortRound) -> Iterator[Released]:
        """What each site gives for a round, as it is made, with the site's part of the noise."""
        raise NotImplementedError

    def _check_strategy(self, cause: str, *others: str) -> None:
        """A noised sum is only as private as its sensitivity, so nothing may reshape it."""
        strategy, allowed = self.scenario.strategy, ("fedavg", *others, *SERVER_OPTIMISERS)
        if strategy.built_in not in ("", *allowed):
            raise InputError(
                f"With {cause} the server gets one noised sum a round, so strategy.name must be "
                f"{', '.join(allowed)} or a server optimiser of your own."
            )
        if strategy.client:
            raise InputError(f"With {cause} no client half can run: remove strategy.client.")
        if strategy.options and strategy.built_in == "fedavg":
            raise InputError(f"With {cause} fedavg is fedsim's own: remove strategy.options.")


class LocalSteps(Mode):
    """Local noise: each site runs DP-SGD, and its update is private by itself."""

    sends_models = True

    def release(self, plan: "Plan", cohort: CohortRound) -> Iterator[Released]:
        return (Released(places, updates) for places, updates in cohort.updates())


class PooledStep(Mode):
    """Shared or central noise: a round is one step of DP-SGD over all the cohort's rows."""

    pools_batches = True

    @property
    def gradient_unit(self) -> float:
        """Sums travel in this power of two near the clip norm, which fixed point keeps exactly."""
        return 2.0 ** round(math.log2(self.scenario.privacy.clip_norm or 1.0))

    def check(self) -> None:
        scenario, cause = self.scenario, f"{self.scenario.privacy.noise} noise"
        training, strategy = scenario.training, scenario.strategy
        self._check_strategy(cause)
        is_plain = strategy.built_in == "fedavg"
        for key, refused in {
            "training.local_epochs": training.local_epochs is not None,
            "training.local_steps": training.local_steps not in (None, 1),
            "training.correction": training.correction is not None,
            "strategy.weighting": strategy.weighting not in (None, "size"),
            "strategy.server_learning_rate": is_plain and strategy.server_learning_rate is not None,
            "strategy.server_momentum": is_plain and strategy.server_momentum is not None,
            "a scale in faults.poison": any(poison.scale != 1 for poison in scenario.faults.poison),
        }.items():
            if refused:
                raise InputError(
                    f"With {cause} each round is one unweighted step over all sites, so {key} "
                    "cannot apply. Remove it (--set KEY= unsets a key), or use "
                    'privacy.noise = "local".'
                )

    def release(self, plan: "Plan", cohort: CohortRound) -> Iterator[Released]:
        for place, own in enumerate(cohort.gradient_sums()):
            yield Released([place], own[None] / np.float64(self.gradient_unit))


class SiteUpdates(Mode):
    """Site-level privacy: sites train plainly, and each one's whole update is clipped."""

    protects_sites = True

    @property
    def secret_rate(self) -> float | None:
        strategy, privacy = self.scenario.strategy, self.scenario.privacy
        is_public = privacy.correlation or strategy.sampling == "cyclic" or strategy.fraction == 1
        # Only a trusted server can draw one.
        return strategy.fraction if privacy.noise == "central" and not is_public else None

    def check(self) -> None:
        self._check_strategy('privacy.unit = "site"', "fedprox")

    def release(self, plan: "Plan", cohort: CohortRound) -> Iterator[Released]:
        from fedsim.dp.sgd.noise import gaussians, round_to_noise_grid  # which needs torch

        sites, clip_norm = [plan.sites[site] for site in cohort.sites], None
        if self.scenario.privacy.clip_norm is not None:
            # Any norm that the server names is safe, since the vectors are in units of it.
            if not (isinstance(cohort.clip_norm, float) and 1e-12 <= cohort.clip_norm <= 1e12):
                raise ProtocolError("The request's clip norm is out of range.")
            clip_norm = cohort.clip_norm
        shares = np.array([site.weight for site in sites]) / plan.largest_weight
        contribution = SiteContribution.of(plan, clip_norm)
        share = plan.aggregation.site_share(plan.cohorts.size)
        deviations = np.array([[site.costs.round.noise_multiplier * share] for site in sites])
        for places, updates in cohort.updates():
            blank = [cohort.is_blank(place) for place in places]
            updates[blank] = 0.0  # which weight decay or a correction would still move
            clipped = contribution.clipped(places, updates, shares[places])
            if not (plan.noised and share):
                yield clipped
                continue
            vectors, own = clipped.vectors(), deviations[places]
            streams = [cohort.jobs[place].stream.derive("update noise") for place in places]
            noise = gaussians(streams, steps=1, count=vectors.shape[1]).numpy()[:, 0]
            yield Released(places, round_to_noise_grid(vectors + own * noise, own, in_place=True))


class BoostingSums(Mode):
    """A boosted model, under any noise: a round is one sum over all the sites' rows."""

    boosts = True

    def check(self) -> None:
        scenario = self.scenario
        if scenario.privacy.unit == "site":
            raise InputError(
                'A boosted model protects records or persons. For privacy.unit = "site", use '
                'model.kind = "linear" or "mlp".'
            )
        for section, keys in {
            "training": type(scenario.training).model_fields,
            "strategy": type(scenario.strategy).model_fields,
            "model": ("hidden", "activation", "weights", "frozen"),
            "privacy": ("noise_multiplier", "clip_norm", "site_epsilon"),
            "faults": ("poison",),
            "stopping": type(scenario.stopping).model_fields,
            "clock": type(scenario.clock).model_fields,
        }.items():
            given = getattr(scenario, section)
            for key in keys:
                if getattr(given, key) != type(given).model_fields[key].default:
                    raise InputError(
                        "A boosted model is fitted from sums over all the sites, at one epsilon, "
                        f"so {section}.{key} cannot apply. Remove it (--set KEY= unsets a key)."
                    )
        if (scenario.rounds or LEAST_ROUNDS) < LEAST_ROUNDS:
            raise InputError(
                f"A boosted model needs at least {LEAST_ROUNDS} rounds. Raise or remove `rounds`."
            )


def mode_of(scenario: Scenario) -> Mode:
    if scenario.model.is_boosted:
        return BoostingSums(scenario)
    if scenario.privacy.unit == "site":
        return SiteUpdates(scenario)
    return (LocalSteps if scenario.privacy.noise == "local" else PooledStep)(scenario)


@dataclass(frozen=True)
class SiteContribution:
    """What one site adds to a sum under site-level privacy: a vector of length at most 1.

    It is the site's clipped, weighted update and then one vote, on whether the update was within
    the clip norm (Andrew et al. 2021). The vote takes `vote_size` of that length.
    """

    clip_norm: float | None
    vote_size: float

    @classmethod
    def of(cls, plan: "Plan", clip_norm: float | None) -> "SiteContribution":
        if plan.scenario.privacy.clip_quantile is None:
            return cls(clip_norm, 0.0)
        cohort = plan.cohorts.size
        noise = plan.sites[0].costs.round.noise_multiplier * plan.aggregation.noise_factor(cohort)
        if plan.is_correlated:  # that multiplier is the whole run's
            noise *= math.sqrt(plan.most_rounds)
        # Enough for the share of votes to have a deviation of 0.05, where that is cheap.
        return cls(clip_norm, min(0.3, max(0.05, 10 * noise / cohort)))

    @property
    def update_unit(self) -> float:
        return (self.clip_norm or 1.0) / math.sqrt(1 - self.vote_size**2)

    def clipped(
        self, places: list[int], updates: NDArray[np.floating], weights: NDArray[np.floating]
    ) -> Released:
        """Weights are at most 1. A non-finite update is set to zero.

        An update of zero has no vote, since a blank site must add nothing at all.
        """
        scales = np.asarray(weights, np.float64) / self.update_unit
        votes = np.zeros(len(updates))
        if self.clip_norm is not None:
            norms = _norms(updates)
            updates[~np.isfinite(norms)] = 0.0
            votes = np.where(norms <= self.clip_norm, self.vote_size, -self.vote_size)
            votes[norms == 0] = 0.0
            scales = scales * self.clip_norm / np.fmax(norms, self.clip_norm)
        return Released(places, updates, scales, votes)

    def read(self, total: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
        """From a sum of vectors: the weighted updates, and the votes for less those against."""
        votes = float(total[-1]) / self.vote_size if self.vote_size else 0.0
        return total[:-1] * self.update_unit, votes


def _norms(rows: NDArray[np.floating]) -> NDArray[np.float64]:
    """In double precision, where no square overflows and rounding is far below what is allowed."""
    squares, step = np.zeros(len(rows)), max(256, _VALUES_AT_ONCE // len(rows))
    for start in range(0, rows.shape[1], step):
        block = rows[:, start : start + step].astype(np.float64)
        squares += np.einsum("kp,kp->k", block, block)
    return np.sqrt(squares)
