"""The additive model: Nesterov's steps on noisy gradients, smoothed by each column's prior.

A row's features are its bin's row of each column's factor, and a constant. Noise is added to the
gradient in those features, so it too reaches a table only through the factor, as a smooth curve.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsim.boosting.ensemble import Ensemble
from fedsim.boosting.kernels import factor_of, shares_of
from fedsim.boosting.loss import Loss
from fedsim.calibrated.row_sums import Mean
from fedsim.data.encoding import BinnedEncoding
from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import on_grid

MOMENTUM = 0.8
CLIP = 0.85  # of a typical row's length
CONSTANT = 0.03  # the intercept's feature, squared, where the columns' together have 1
FIRST_RATE, GROWTH, MOST_RATE = 2.0, 1.5, 12.0  # over the curvature
DISTANCE = 0.3  # the sum of the rates, times how far noise and luck blur a useful effect
REWEIGHED_AFTER, AVERAGED = 1 / 3, 0.2  # shares of the steps
EVEN_WEIGHT = 0.2  # the part of the columns' weights that stays even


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
        self._shares, self._priors = list(map(shares_of, columns)), list(map(factor_of, columns))
        # All the tables, and then the intercept.
        self._values = np.vstack([model.tables, model.intercept])
        self._averaged: list[Floats] = []
        self._taken, self._most_rate = 0, MOST_RATE
        self._weigh(np.array([column.size > 1 for column in columns], float))

    @property
    def model(self) -> Ensemble:
        """What it would give if it ended now."""
        return self._model(np.mean(self._averaged or [self._values], axis=0))

    @property
    def ahead(self) -> Ensemble:
        """Where the next gradient is to be measured."""
        return self._model(self._values + MOMENTUM * self._velocity)

    def deviations(self) -> Floats:
        """How much each column's table varies over the rows."""
        pairs = zip(self._shares, self._start.by_column(self.model.tables), strict=True)
        return np.sqrt([shares @ ((own - shares @ own) ** 2).sum(axis=1) for shares, own in pairs])

    def step(self, gradient: Mean | None) -> None:
        """Moves by the mean gradient in the `factors`, or stays if that was lost."""
        self._taken += 1
        if gradient is not None:
            self._move(gradient)
        if self._taken > (1 - AVERAGED) * self._steps:
            self._averaged.append(self._values)
        if self._taken == round(REWEIGHED_AFTER * self._steps) and self.deviations().any():
            found = self.deviations()
            self._weigh((1 - EVEN_WEIGHT) * found / found.sum() + EVEN_WEIGHT / len(found))

    def _weigh(self, weights: Floats) -> None:
        """Shares a row's length among the columns, so that those which matter get less noise."""
        pairs = zip(weights / weights.sum(), self._priors, strict=True)
        factors = [math.sqrt(weight) * prior for weight, prior in pairs]
        square = sum(s @ (f**2).sum(axis=1) for s, f in zip(self._shares, factors, strict=True))
        self._bound = CLIP * math.sqrt(square + CONSTANT)
        factors.append(np.full((1, 1), math.sqrt(CONSTANT)))
        self.factors = [on_grid(each / self._bound) for each in factors]
        self._velocity, self._last = np.zeros_like(self._values), np.zeros(self._values.size)

    def _move(self, gradient: Mean) -> None:
        """Goes as far in all as keeps the noise that piles up small beside a useful effect."""
        loss, noise = self._loss, self._bound * gradient.deviation / math.sqrt(self._steps)
        blur = noise / loss.curvature / loss.effect + 3 * loss.variance / loss.rows / loss.effect**2
        rate = DISTANCE / blur / self._steps
        rate = min(rate, FIRST_RATE * GROWTH ** min(self._taken - 1, 50), self._most_rate)
        if overshoot := self._overshoot(gradient):
            self._most_rate = rate = rate / (1 + overshoot)
            self._velocity = np.zeros_like(self._values)
        parts = np.split(gradient.values, np.cumsum(self._start.bins))
        pairs = zip(self.factors, parts, strict=True)
        # Not by BLAS, whose rounding follows its threads: a resumed run must ask the same again.
        change = np.vstack([np.einsum("ij,jk->ik", factor, part) for factor, part in pairs])
        self._velocity = MOMENTUM * self._velocity + rate * self._bound**2 / loss.curvature * change
        self._values = self._values + self._velocity

    def _overshoot(self, gradient: Mean) -> float:
        """How far the gradient has turned on the last, as columns that move together make it."""
        now, last, self._last = gradient.values.ravel(), self._last, gradient.values.ravel()
        turn, sizes = -(now * last).sum(), [(each**2).sum() for each in (now, last)]
        by_noise = 3 * gradient.deviation * math.sqrt(sum(sizes))
        if turn <= max(by_noise, 0.5 * math.sqrt(math.prod(sizes))):
            return 0.0
        return max(1.0, float(turn / sizes[1]))

    def _model(self, values: Floats) -> Ensemble:
        """The values themselves stay free. Each constrained table is their nearest monotone one."""
        tables = values[:-1].copy()
        for own, shares, direction in zip(
            self._start.by_column(tables), self._shares, self._directions, strict=True
        ):
            if direction:
                from scipy.optimize import isotonic_regression  # which is slow to import

                found = isotonic_regression(direction * own[:-1, 0], weights=shares[:-1])
                own[:-1, 0] = direction * found.x  # the bin of missing values is free
        return replace(self._start, tables=tables, intercept=values[-1])
