"""What public facts fix of a calibrated run: its sums, their cost, and the size of its steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Shares of the squared signal-to-noise ratio, in which Gaussian releases add up.
TARGET_SHARES = (0.01, 0.01)
DECLARED_TARGET_SHARES = (0.02,) * 4  # nothing else measures it, and its bounds may be far too wide
LAST_STEP_SHARES = (0.015, 0.06, 0.075)
WHITENING_SUMS = 4
MOST_BLUR = 0.4  # past which whitening would learn only noise
MOST_CROWDED_BLUR = 0.03  # past which many sites' local noise leaves it no budget to spare

# The clip norm, in lengths of a typical row; the largest steady rate; the drift allowed a weight.
CLASS_CLIP, AMOUNT_CLIP = 0.57, 3.2
CLASS_RATE, AMOUNT_RATE, PLAIN_CLASS_RATE = 3.0, 0.5, 2.0
LINEAR_DRIFT, NETWORK_DRIFT = 1.7, 0.16
# A network's clip norm, its steady rate, and that rate with no clipping.
CLASS_NETWORK, AMOUNT_NETWORK = (1.0, 2.0, 0.3), (6.0, 0.2, 0.025)
# Survival's loss has one output, and its curves are fitted afterwards, so it bears hard clipping.
SURVIVAL_CLIP, SURVIVAL_RATE, SURVIVAL_DRIFT = 0.45, 2.5, 1.7
UNWHITENED_VARIANCE = 3.0  # a guess at the largest, over all directions


class Step(NamedTuple):
    clip_norm: float
    rate: float


@dataclass(frozen=True, kw_only=True)
class Method:
    """`noise` is the deviation that a mean over all rows would have, had it the whole budget.

    It is 0 with no privacy. Momentum lengthens each round's step by `momentum_gain`.
    """

    rows: int
    columns: int
    noise: float
    network: bool
    amount: bool
    survival: bool = False  # whose own sums take the place of the target's and the last step's
    event_share: float = 0.25  # a guess, until the life table tells it
    declared_bounds: bool  # of the target
    scaled: bool  # discovery centres and scales every number, since none has declared bounds
    crowded: bool  # many sites each add the whole noise
    rounds: int
    momentum_gain: float

    @property
    def blur(self) -> float:
        """How far noise hides the columns' covariance."""
        return self.noise * math.pow(self.columns + 1, 1.5)

    @property
    def _relaxed(self) -> float:
        """By how much little noise lets the clip norm grow."""
        return min(2.5, max(1.0, (0.1 / self.blur) ** 0.4))

    @property
    def target_shares(self) -> tuple[float, ...]:
        if self.survival:
            return ()
        return DECLARED_TARGET_SHARES if self.declared_bounds else TARGET_SHARES

    @property
    def whitening_shares(self) -> tuple[float, ...]:
        most = MOST_CROWDED_BLUR if self.crowded and self.scaled else MOST_BLUR
        if self.network or self.blur > most:
            return ()
        count = WHITENING_SUMS if self.noise else 1
        return (min(0.28, max(0.05, 0.7 * math.sqrt(self.blur))) / count,) * count

    @property
    def sums_before(self) -> int:
        """How many of the sums come before the first round."""
        return len(self.target_shares) + len(self.whitening_shares)

    @property
    def shares(self) -> tuple[float, ...]:
        """Of every sum, in order. They do not depend on the task, which may yet be unknown."""
        return (
            *self.target_shares,
            *self.whitening_shares,
            *(LAST_STEP_SHARES if self.noise and not self.survival else ()),
        )

    @property
    def nominal(self) -> Step:
        """The step for columns of unit variance, which is the one that a scenario shows."""
        return self.step(
            square=self.columns + 1,
            top=UNWHITENED_VARIANCE if self.noise else 1.0,
            noise=self.noise / math.sqrt(1 - sum(self.shares)),
        )

    def step(self, *, square: float, top: float, noise: float) -> Step:
        """For features of this mean `square` length, whose largest variance is `top`.

        `noise` is that of the whole run's mean gradient, over the clip norm. Training goes as far
        as keeps the drift that it causes small beside a useful weight.
        """
        if self.network:
            clip, steady, unclipped = AMOUNT_NETWORK if self.amount else CLASS_NETWORK
            if not self.noise:
                return Step(1.0, unclipped)
            distance = NETWORK_DRIFT / (clip * noise + 1 / self.rows)
        elif self.survival:
            if not self.noise:
                return Step(1.0, 1 / top)
            # The curvature is about the share of rows with the event.
            clip = math.sqrt(square) * SURVIVAL_CLIP * self._relaxed
            steady = SURVIVAL_RATE / max(self.event_share, 0.05) ** 0.5 / top
            enough = square / self.rows / 2 + self.event_share / 30
            distance = 1 / (clip * noise * square**0.75 / SURVIVAL_DRIFT + enough)
        elif not self.noise:
            return Step(1.0, (AMOUNT_RATE if self.amount else PLAIN_CLASS_RATE) / top)
        else:
            clip = math.sqrt(square) * (AMOUNT_CLIP if self.amount else CLASS_CLIP * self._relaxed)
            steady = (AMOUNT_RATE if self.amount else CLASS_RATE) / top
            overfitting = square / self.rows * (2 if self.amount else 1)
            distance = 1 / (clip * noise * square**0.75 / LINEAR_DRIFT + overfitting)
        return Step(clip, min(steady, distance / (self.rounds * self.momentum_gain)))
