"""How large each shape is likely to be, learnt from the noisy gradients by MacKay's updates.

A shape's variance is its kernel's, times a scale for the whole model, one for its column, and one
for its kind. The gradients are already paid for, so this costs no privacy.
"""

from collections.abc import Sequence

import numpy as np

from fedsim.boosting.ensemble import Whole
from fedsim.boosting.kernels import Shapes
from fedsim.boosting.loss import Loss
from fedsim.data.encoding import BinnedEncoding
from fedsim.dp.floats import Floats

# How many well-measured sizes it takes to move each scale halfway from 1.
MODEL_DOUBT, COLUMN_DOUBT, KIND_DOUBT = 2.0, 2.0, 4.0
INTERCEPT = 0.15  # the variance of its change, in squared effects
UPDATES = 4


class Prior:
    """The `variances` of every column's shapes in turn, and then of the intercept.

    Args:
        columns: The bins.
        shapes: Each column's.
        loss: Gives the size of a useful effect, and how far luck in the rows blurs one.
    """

    def __init__(
        self, columns: Sequence[BinnedEncoding], shapes: Sequence[Shapes], loss: Loss
    ) -> None:
        kernel = np.concatenate([each.variances for each in shapes]) / len(shapes)
        self._first = self.variances = np.append(kernel, INTERCEPT) * loss.effect**2
        owners = np.repeat(np.arange(len(columns)), [each.size for each in columns])
        kinds = np.concatenate(list(map(_kinds, columns)))
        self._groups = ((0 * owners, MODEL_DOUBT), (owners, COLUMN_DOUBT), (kinds, KIND_DOUBT))
        self._luck = loss.variance / loss.rows
        self._precisions, self._totals = np.zeros(len(self._first)), np.zeros((1, 1))

    def observe(self, sizes: Floats, precisions: Floats) -> None:
        """Takes the `sizes` [shapes, outputs] that one gradient points to, and their precisions."""
        self._precisions = self._precisions + precisions
        self._totals = self._totals + precisions[:, None] * sizes

    def errors(self, *, to_come: Floats | float = 0.0) -> Floats:
        """The variance that noise and luck leave on each size, once `to_come` is observed too."""
        return 1 / (self._precisions + to_come) + self._luck

    def learn(self) -> None:
        """Sets the variances by all that has been observed."""
        squares = ((self._totals / self._precisions[:, None]) ** 2).sum(axis=1)[:-1]
        errors, outputs = self.errors()[:-1], max(1, self._totals.shape[1] - 1)
        scales = np.ones((len(self._groups), len(errors)))
        for _ in range(UPDATES):
            for scale, (groups, doubt) in zip(scales, self._groups, strict=True):
                variances = self._first[:-1] * scales.prod(axis=0)
                trust = variances / (variances + errors)
                found = np.bincount(groups, scale * trust**2 * squares / variances)
                measured = np.bincount(groups, trust * outputs)
                scale[:] = ((found + doubt) / (measured + doubt))[groups]
        self.variances = self._first * np.append(scales.prod(axis=0), 1)


def _kinds(column: BinnedEncoding) -> Whole:
    """0 for categories, 1 for a number's line, and 2 for its bends."""
    return np.where(np.arange(column.size), 2, 1) * bool(column.edges)
