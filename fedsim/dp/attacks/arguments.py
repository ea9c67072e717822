"""Checks of the arguments that several attacks share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.dp.events import checked_number
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import checked_stream
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

Flags = NDArray[np.bool_]


def generator(stream: SecretStream | None) -> np.random.Generator:
    """For an experiment's own coins, which protect nothing."""
    return np.random.default_rng(checked_stream(stream).words(4))


def checked_confidence(value: object) -> float:
    confidence = checked_number("confidence", value, at_most=1)
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be from 0.5 to below 1, such as 0.95, not {value!r}.")
    return confidence


def checked_scores(name: str, values: ArrayLike) -> Floats:
    try:
        scores = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a list of numbers.") from None
    if scores.ndim != 1 or not scores.size:
        raise InputError(f"{name} must be a flat list of numbers, not of shape {scores.shape}.")
    if np.isnan(scores).any():
        raise InputError(f"{name}[{np.isnan(scores).argmax()}] is NaN, which cannot be ranked.")
    return scores


def checked_members(values: ArrayLike, *, count: int) -> Flags:
    flags: NDArray[Any] = np.asarray(values)
    if flags.shape != (count,) or not np.isin(flags, (0, 1)).all():
        raise InputError(f"members must be true or false for each of the {count:,} scores.")
    return flags.astype(bool)
