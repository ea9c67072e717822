"""The additive model: Nesterov's steps on noisy gradients, with a ridge penalty for each shape.

A row's features are its bin's value in each shape, and a constant. A shape's penalty is the noise
on its size over its prior variance. So under heavy noise only lines and strong columns are fitted.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsim.boosting.ensemble import Ensemble
from fedsim.boosting.kernels import shapes_of, shares_of
from fedsim.boosting.loss import Loss
from fedsim.boosting.prior import Prior
from fedsim.calibrated.row_sums import Mean
from fedsim.data.encoding import BinnedEncoding
from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import on_grid

MOMENTUM = 0.6
CLIP = 0.75  # of a typical row's length
CONSTANT = 0.03  # the intercept's feature, squared, where the columns' together have 1
FOCUS = 0.75  # a shape's feature, squared, goes by this power of its variance
PENALTY = 1.7  # above 1, since the curvature falls as the model learns
# Of Newton's step. The first is shared among the columns, which may all move together.
FIRST_RATE, GROWTH, NOISY_RATE, CLEAR_RATE = 1.0, 1.5, 0.2, 0.5
AVERAGED = 0.75  # of the steps
STEPS_A_PRIOR = 3
LEAST_DEVIATION = 1e-9  # stands for no noise


class Tables:
    """Fits `model`'s tables in so many `steps`.

    Args:
        columns: The bins.
        model: Where to start.
        loss: What the steps are sized by.
        directions: For each column, 1 if its table may only rise, -1 if only fall, or 0.
        steps: How many gradients are planned.
    """

    def __init__(
        self,
        columns: Sequence[BinnedEncoding],
        model: Ensemble,
        loss: Loss,
        *,
        directions: Sequence[int],
        steps: int,
    ) -> None:
        self._start, self._loss, self._directions, self._steps = model, loss, directions, steps
        self._shapes, self._shares = list(map(shapes_of, columns)), list(map(shares_of, columns))
        self._prior = Prior(columns, self._shapes, loss)
        # The size of every shape, and then the change in the intercept.
        self._sizes = np.zeros((len(model.tables) + 1, len(model.intercept)))
        self._velocity = self._last = self._sizes
        self._averaged: list[Floats] = []
        self._taken, self._most_rate = 0, CLEAR_RATE
        self._weigh()

    @property
    def model(self) -> Ensemble:
        """What it would give if it ended now."""
        return self._model(np.mean(self._averaged or [self._sizes], axis=0))

    @property
    def ahead(self) -> Ensemble:
        """Where the next gradient is to be measured."""
        return self._model(self._sizes + MOMENTUM * self._velocity)

    def deviations(self) -> Floats:
        """How much each column's table varies over the rows."""
        pairs = zip(self._shares, self._start.by_column(self.model.tables), strict=True)
        return np.sqrt([shares @ ((own - shares @ own) ** 2).sum(axis=1) for shares, own in pairs])

    def step(self, gradient: Mean | None) -> None:
        """Moves by the mean gradient in the `factors`, or stays if that was lost."""
        self._taken += 1
        if gradient is not None:
            self._move(gradient)
            self._weigh()
        if self._taken > (1 - AVERAGED) * self._steps:
            self._averaged.append(self._sizes)

    def _weigh(self) -> None:
        """Shares a row's length among the shapes, so that those which matter get less noise."""
        squares = self._prior.variances[:-1] ** FOCUS
        squares = np.append(squares / squares.sum(), CONSTANT)
        self._lengths = np.sqrt(squares / squares.sum())[:, None] / CLIP
        pairs = zip(self._shapes, self._start.by_column(self._lengths[:-1]), strict=True)
        factors = [shapes.values * lengths.T for shapes, lengths in pairs]
        self.factors = [on_grid(each) for each in (*factors, self._lengths[-1:])]

    def _move(self, gradient: Mean) -> None:
        """Takes part of Newton's step, as if the shapes were uncorrelated."""
        prior, values, unit = self._prior, gradient.values, self._lengths * self._loss.curvature
        if values.shape[1] > 1:  # what all the classes share is noise
            values = values - values.mean(axis=1, keepdims=True)
        newton, noise = values / unit, max(gradient.deviation, LEAST_DEVIATION) / unit
        precisions = noise[:, 0] ** -2
        prior.observe(self._sizes_in(self.ahead) + newton, precisions)
        if self._taken % STEPS_A_PRIOR == 0:
            prior.learn()
        errors = prior.errors(to_come=precisions * (self._steps - self._taken))
        kept = 1 / (1 + PENALTY * errors / prior.variances)[:, None]
        change = kept * newton - (1 - kept) * (self._sizes + MOMENTUM * self._velocity)
        # Long steps would carry each gradient's noise into the place of the next.
        clarity = np.average(kept[:-1, 0], weights=prior.variances[:-1]) ** 8
        rate = min(NOISY_RATE + clarity * (CLEAR_RATE - NOISY_RATE), self._most_rate)
        rate = min(rate, FIRST_RATE / len(self._shapes) * GROWTH ** min(self._taken - 1, 50))
        if overshoot := self._overshoot(change, kept * noise):
            self._most_rate = rate = rate / (1 + overshoot)
            self._velocity = np.zeros_like(change)
        self._velocity, self._last = MOMENTUM * self._velocity + rate * change, change
        self._sizes = self._sizes + self._velocity

    def _overshoot(self, change: Floats, noise: Floats) -> float:
        """How far the step has turned on the last, as columns that move together make it."""
        now, last, noise = (self._lengths * each for each in (change, self._last, noise))
        turn, sizes = -(now * last).sum(), [(each**2).sum() for each in (now, last)]
        by_noise = 3 * math.sqrt((noise**2 * (now**2 + last**2)).sum())
        if turn <= max(by_noise, 0.5 * math.sqrt(math.prod(sizes))):
            return 0.0
        return max(1.0, float(turn / sizes[1]))

    def _sizes_in(self, model: Ensemble) -> Floats:
        """They differ from the free sizes where a constraint binds."""
        pairs = zip(self._shapes, model.by_column(model.tables - self._start.tables), strict=True)
        sizes = [np.einsum("ij,ik->jk", s.values, s.weights[:, None] * own) for s, own in pairs]
        return np.vstack([*sizes, model.intercept - self._start.intercept])

    def _model(self, sizes: Floats) -> Ensemble:
        """The sizes themselves stay free. Each constrained table is their nearest monotone one."""
        pairs = zip(self._shapes, self._start.by_column(sizes[:-1]), strict=True)
        # Not by BLAS, whose rounding follows its threads: a resumed run must ask the same again.
        changes = [np.einsum("ij,jk->ik", shapes.values, own) for shapes, own in pairs]
        tables = self._start.tables + np.vstack(changes)
        for own, shares, direction in zip(
            self._start.by_column(tables), self._shares, self._directions, strict=True
        ):
            if direction:
                from scipy.optimize import isotonic_regression  # which is slow to import

                found = isotonic_regression(direction * own[:-1, 0], weights=shares[:-1])
                own[:-1, 0] = direction * found.x  # the bin of missing values is free
        return replace(self._start, tables=tables, intercept=self._start.intercept + sizes[-1])
