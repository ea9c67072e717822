"""Each row's loss, from `Encoder.predictions` and its own target."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.data.follow_up import expected_and_seen
from fedsim.dp.floats import Floats

LEAST_PROBABILITY = 1e-15


def row_losses(predictions: NDArray[Any], targets: NDArray[Any]) -> Floats:
    """Squared error, log loss, or survival's negative log likelihood with time in horizons."""
    if predictions.ndim == 1:
        return np.asarray(np.square(predictions.astype(np.float64) - targets))
    if predictions.ndim == 2:
        given = predictions[np.arange(len(targets)), targets.astype(np.intp)].astype(np.float64)
        return -np.log(np.maximum(given, LEAST_PROBABILITY))
    (expected, seen), knots = expected_and_seen(predictions, targets), predictions[:, 0]
    rates = np.diff(predictions[:, 1], prepend=0) / np.diff(knots, prepend=0) * knots[:, -1:]
    interval = (np.abs(targets)[:, None] > knots[:, :-1]).sum(axis=1)
    own: Floats = rates[np.arange(len(rates)), interval]
    return expected - seen * np.log(np.maximum(own, 1e-300))
