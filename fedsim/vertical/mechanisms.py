"""The two ways in which a party of a vertical federation may use a person's row.

A row either joins one private fit, or is released as one randomised level. Neighbours replace one
person's values, and the events here are sized for that: price them without doubling.

A level comes from the row and the party's model. The model is private too, or else one person's
row could move everyone else's level. Given the model, a level depends on one row alone, so fits
and levels on different people compose in parallel.
"""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, model_validator
from scipy.special import expit

from fedsim.dp.accounting.analytic_gaussian import gaussian_noise_for
from fedsim.dp.events import ApproximateDP, Event, Gaussian, PureDP
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.response import randomised_response
from fedsim.dp.noise import Integers
from fedsim.dp.privacy_filter import MOST_THRESHOLD_DELTA, PrivacyFilter
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.queries.sums import BETWEEN_CELLS, STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.settings import Settings

# Rows and residuals lie on this grid, so that sums of their products are exact in a float.
GRID = math.isqrt(STEPS_PER_UNIT)
MOST_LEVELS = 31
STEPS, AVERAGED_STEPS = 12, 8
SCORE_EDGES = np.sinh(np.linspace(-4, 4, 127)) / np.sinh(4)

# Shares of a fit's budget, which is 1 / variance. The gradients take what discovery leaves.
CURVATURE_SHARE, RANKS_SHARE = 0.15, 0.05
THRESHOLD_SHARE = 0.1  # of a fit's delta: the chance that it names a value which one row holds


class PartyTerms(Settings):
    """What one use of a person's row costs at one party, and the most that all uses may."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    epsilon: float = Field(gt=0, allow_inf_nan=True)
    delta: float = Field(gt=0, lt=1)
    cap: float = Field(gt=0, allow_inf_nan=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cap < self.epsilon:
            raise ValueError(f"cap must be at least epsilon, {self.epsilon:g}, not {self.cap:g}.")
        return self

    def at_each_of(self, parties: int) -> Self:
        """An even split, under which a person's costs at all parties add up to these terms."""
        return self.model_copy(update={name: whole / parties for name, whole in self})

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)

    def allows(self, uses: Integers) -> NDArray[np.bool_]:
        """Uses add up, which stays true however each is chosen."""
        return uses * self.epsilon <= self.cap * (1 + 1e-12)

    @property
    def score_levels(self) -> int:
        """About the count that keeps most of a normal score's variance through the noise."""
        return int(np.clip(math.exp(min(self.epsilon, 30) / 3) + 0.8, 2, MOST_LEVELS))

    @property
    def signal_levels(self) -> int:
        """Odd, since most residuals are near zero."""
        return self.score_levels | 1

    @property
    def signal_kept(self) -> float:
        """The factor by which randomising shrinks the label signal's mean."""
        odds = math.exp(-self.epsilon)
        return (1 - odds) / (1 + (self.signal_levels - 1) * odds)

    def fit_events(self) -> tuple[Event, ...]:
        """Together (epsilon, delta): the noise, and the thresholds for naming values."""
        if not self.private:
            return (Gaussian(noise_multiplier=0, neighbours="replace"),)
        naming = min(self.delta * THRESHOLD_SHARE, MOST_THRESHOLD_DELTA)
        noise = gaussian_noise_for(epsilon=self.epsilon, delta=self.delta - naming)
        return (
            Gaussian(noise_multiplier=noise, neighbours="replace"),
            ApproximateDP(epsilon=0, delta=naming, neighbours="replace"),
        )

    def fit_filter(self) -> PrivacyFilter:
        """Splits `fit_events`.

        A filter prices one count that moves by 1. A replaced row moves two, so it gets half the
        rho. The thresholds' delta stands: either table has one value at most that the other lacks.
        """
        booked = PrivacyFilter.of(self.fit_events())
        return PrivacyFilter(
            rho=booked.rho / BETWEEN_CELLS.l2**2, threshold_delta=booked.threshold_delta
        )

    def level_event(self) -> Event:
        if not self.private:
            return self.fit_events()[0]
        return PureDP(epsilon=self.epsilon, neighbours="replace")


def deviation_of(privacy_filter: PrivacyFilter, *, sensitivity: float, share: float) -> float:
    """The noise that `share` buys for a sum which replacing a row moves by `sensitivity`."""
    return privacy_filter.noise_multiplier(share) * sensitivity / BETWEEN_CELLS.l2


def release(
    steps: NDArray[Any],
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
    *,
    sensitivity: float,
    share: float,
) -> Floats:
    """`steps` are whole, and replacing a row moves them by at most `sensitivity` units."""
    privacy_filter.pay([share])
    deviation = deviation_of(privacy_filter, sensitivity=sensitivity, share=share)
    return add_noise(steps.astype(np.int64), deviation=deviation, stream=stream)


def unit_rows(features: NDArray[Any], *, columns: int) -> Floats:
    """Each row with a constant added, on the grid, and no longer than 1.

    `columns` is how many columns the features encode, each with a variance near 1.
    """
    rows = np.ones((len(features), features.shape[1] + 1))
    rows[:, 1:] = features
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)) * (1 + 1e-9)
    rows *= GRID / np.maximum(lengths, 1.1 * math.sqrt(columns + 1))[:, None]
    np.trunc(rows, out=rows)
    rows /= GRID
    return rows


def fit_linear(
    rows: Floats,
    targets: Floats,
    privacy_filter: PrivacyFilter,
    stream: SecretStream,
    *,
    logistic: bool,
    penalty: float,
) -> Floats:
    """Ridge weights for `unit_rows`, from noisy gradients scaled by one noisy Gram matrix.

    That matrix bounds the curvature, so a few steps suffice however the columns correlate.
    Residuals are clipped to 1, and a missing target has none.
    """
    width = rows.shape[1]
    lower, gram = np.tril_indices(width), np.zeros((width, width))
    # For rows x and y, |xx' - yy'|^2 = |x|^4 + |y|^4 - 2 (x.y)^2, which is at most 2.
    cost = {"sensitivity": math.sqrt(2), "share": CURVATURE_SHARE}
    gram[lower] = release((rows.T @ rows)[lower] * STEPS_PER_UNIT, privacy_filter, stream, **cost)
    spreads, axes = np.linalg.eigh(gram, UPLO="L")
    spreads = spreads.clip(0) + deviation_of(privacy_filter, **cost) * math.sqrt(width)
    curvatures = spreads * (0.25 if logistic else 1) + penalty
    path, share = [np.zeros(width)], (privacy_filter.left - RANKS_SHARE) / STEPS
    for _ in range(STEPS):
        fitted = rows @ path[-1]
        residuals = np.nan_to_num(targets - (expit(fitted) if logistic else fitted)).clip(-1, 1)
        exact = np.trunc(residuals * GRID) @ rows * GRID
        pull = release(exact, privacy_filter, stream, sensitivity=2, share=share)
        path.append(path[-1] + axes @ ((pull - penalty * path[-1]) @ axes / curvatures))
    return np.asarray(np.mean(path[-AVERAGED_STEPS:], axis=0))


def score_bins(rows: Floats, weights: Floats) -> Integers:
    return np.searchsorted(SCORE_EDGES, rows @ weights / (np.linalg.norm(weights) or 1))


def rank_bins(
    bins: Integers, privacy_filter: PrivacyFilter, stream: SecretStream, *, levels: int
) -> Integers:
    """A level for each score bin, by its middle rank, so that the levels are about as common."""
    exact = np.bincount(bins, minlength=len(SCORE_EDGES) + 1) * STEPS_PER_UNIT
    counts = release(exact, privacy_filter, stream, sensitivity=BETWEEN_CELLS.l2, share=RANKS_SHARE)
    counts += (len(bins) - counts.sum()) / len(counts)
    ranks = np.sort(np.cumsum(counts) - counts / 2) / len(bins)
    return np.clip(ranks * levels, 0, levels - 1).astype(np.int64)


def randomise(levels: Integers, count: int, terms: PartyTerms, stream: SecretStream) -> Integers:
    """One `terms.level_event()` for each person, whatever their level is."""
    if not terms.private or not len(levels):
        return levels
    told = randomised_response(
        levels, epsilon=terms.epsilon, categories=range(count), stream=stream
    )
    return np.asarray(told.value, np.int64)


def label_signal(
    targets: Floats, fitted: Floats, terms: PartyTerms, stream: SecretStream, *, logistic: bool
) -> Floats:
    """How wrong the label holder's private model is for each person, as a level from -1 to 1.

    Its mean is zero wherever that model is right, so another party that fits it learns what the
    label holder lacks, and spends no levels on columns that the two share.
    """
    if logistic:
        chances = expit(fitted)
        residuals = (targets - chances) / np.maximum(chances, 1 - chances)
    else:
        residuals = 2 * (targets - fitted)
    top = terms.signal_levels - 1
    places = (np.nan_to_num(residuals).clip(-1, 1) + 1) * top / 2
    levels = np.minimum(places + stream.uniform(len(places)), top).astype(np.int64)
    return 2 * randomise(levels, top + 1, terms, stream) / top - 1
