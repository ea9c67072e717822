"""Random oblivious trees (Maddock et al. 2022), drawn by what the tables have found.

A tree's splits cost no privacy, since they follow from noised values alone. Only its leaves are
measured, and a round's trees are averaged.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedsim.boosting.ensemble import DEPTH, Ensemble
from fedsim.boosting.kernels import shares_of
from fedsim.boosting.loss import Loss
from fedsim.boosting.queries import SLOPE_WEIGHT
from fedsim.calibrated.row_sums import Mean
from fedsim.data.encoding import BinnedEncoding
from fedsim.dp.floats import Floats

# Averaging dilutes what few of the trees can see, so rounds take turns: a long step finds that,
# and Newton's own then undoes the overshoot in what all of them see.
RATES = (4.0, 1.0)
NOISE_PENALTY, ROW_PENALTY = 4.5, 3.0  # added to a leaf's curvature: in deviations, and in rows
LARGEST_LEAF = 5.0
# Of the splits: the share that all columns get evenly, and the most that past leaves may steer.
EVEN, STEERED = 0.3, 0.7
DOUBT = 4.0  # deviations of evidence, at which half of that is steered


class Trees:
    """Adds trees to an additive `model`. They split the `columns` whose `weights` are above 0.

    At first they go by those weights, and then more by which splits have told residuals apart.
    """

    def __init__(
        self,
        columns: Sequence[BinnedEncoding],
        model: Ensemble,
        loss: Loss,
        *,
        weights: Floats,
        random: np.random.Generator,
    ) -> None:
        free = weights > 0
        self._weights = (1 - EVEN) * weights / weights.sum() + EVEN * free / free.sum()
        self._random, self._gains, self._variances = random, 0 * weights, 0 * weights + 1e-9
        self._loss, orders, self._cuts = loss, [], []
        for column, table in zip(columns, model.by_column(model.tables), strict=True):
            shares, order = shares_of(column), np.arange(column.size)
            if column.groups:  # categories, by the output that they move most
                order = np.argsort(table[:, (shares @ table**2).argmax()], kind="stable")
            orders.append(np.argsort(order))
            shares, below = shares[order], np.cumsum(shares[order])[:-1]
            self._cuts.append(np.cumsum((shares[:-1] + shares[1:]) * np.sqrt(below * (1 - below))))
        self.model = replace(model, orders=np.concatenate(orders))

    def drawn(self, count: int) -> Ensemble:
        """The model with so many new trees, whose leaves are yet to be measured."""
        evidence = (self._gains / np.sqrt(self._variances) - 1.5).clip(0)
        steered = STEERED * evidence / (evidence.sum() + DOUBT)
        chances = steered + (1 - steered.sum()) * self._weights
        columns = self._random.choice(len(chances), (count, DEPTH), p=chances)
        pairs = zip(columns.ravel(), self._random.random(columns.size), strict=True)
        cuts = [self._cuts[j].searchsorted(place * self._cuts[j][-1]) for j, place in pairs]
        return self.model.with_trees(columns, np.reshape(cuts, columns.shape))

    def keep(self, drawn: Ensemble, sums: Mean) -> None:
        """Gives the new trees Newton's leaves, shrunk where their curvature is mostly noise."""
        loss = self._loss
        residuals, slopes = sums.values[..., :-1], sums.values[..., -1:].clip(0) / SLOPE_WEIGHT
        rate = RATES[len(self.model.leaves) // len(residuals) % len(RATES)]
        penalty = (NOISE_PENALTY * sums.deviation + ROW_PENALTY / loss.rows) / loss.effect
        leaves = residuals / (loss.slope_unit * slopes / rate + penalty)
        leaves = leaves.clip(-LARGEST_LEAF, LARGEST_LEAF) / len(leaves)
        leaves = leaves.astype(np.float16)  # as they will be sent
        self.model = replace(drawn, leaves=np.vstack([self.model.leaves, leaves]))
        self._credit(residuals, slopes, sums.deviation, loss.rows)

    def _credit(self, residuals: Floats, slopes: Floats, deviation: float, rows: float) -> None:
        """Adds up how much more than by chance the leaves on a split's two sides differ."""
        columns, leaves = self.model.tree_columns[-len(residuals) :], np.arange(1 << DEPTH)
        for level in range(DEPTH):
            left = leaves[leaves >> level & 1 == 0]
            right = left + (1 << level)
            one, other = slopes[:, left], slopes[:, right]
            gaps = residuals[:, left] * other - residuals[:, right] * one
            by_chance = deviation**2 * (one**2 + other**2) + one * other * (one + other) / rows
            least = np.minimum(one, other)
            trust = least**2 / (least**2 + (4 * deviation + 5 / rows) ** 2)
            gains = trust * (gaps**2 / (by_chance + 1e-300) - 1)
            np.add.at(self._gains, columns[:, level], gains.sum(axis=(1, 2)))
            variances = 2 * gaps.shape[2] * (trust**2).sum(axis=(1, 2))
            np.add.at(self._variances, columns[:, level], variances)
