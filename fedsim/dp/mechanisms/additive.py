"""Mechanisms that add exact discrete noise to a number or an array.

Real values are first rounded to a power-of-two grid that depends on public arguments alone, and
the sensitivity is taken after that rounding. Every input can then give every output, so the last
bits of a result tell nothing (Mironov 2012). The value's shape is public. NaN counts as 0.

`sensitivity` is the caller's claim about the whole array, for the stated `neighbours` and `unit`.
"""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.dp.events import Neighbours, checked_delta
from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import (
    array_of,
    checked_size,
    checked_stream,
    checked_whole,
    faithful_floats,
    numeric_array_of,
    unwrapped,
)
from fedsim.dp.mechanisms.release import ROUND_UP, Price, Release, checked_epsilon, gaussian_cost
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.noise import MAX_SCALE, Integers, discrete_gaussian, discrete_laplace, smoothed_sigma
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

# With at most 2^43 steps to a scale, noise within 1,000 scales is a float exactly.
GRID_BITS = 43
MOST_ROUNDING = 1e-3
WIDEST_INTEGER = 2**62


@dataclass(frozen=True)
class _Grid:
    """The step that values are rounded to, and the sensitivity and noise scale in such steps."""

    step: float
    sensitivity: float
    scale: float

    @classmethod
    def fit(cls, sensitivity: float, multiplier: float, *, rounding: float) -> "_Grid":
        """`rounding` is the norm of a vector of ones: how far rounding can part two inputs."""
        step = math.ldexp(1, math.frexp(sensitivity * multiplier)[1] - GRID_BITS)
        if rounding * step > MOST_ROUNDING * sensitivity:
            raise InputError(
                "The noise is too wide for so many values. Raise epsilon, or release fewer at once."
            )
        steps = (sensitivity / step + rounding) * ROUND_UP
        return cls(step, steps, steps * multiplier)

    @property
    def laplace(self) -> Noise:
        return Noise("laplace", self.scale * self.step, self.step)

    def add(self, array: NDArray[Any], noise: Integers) -> Any:
        widest = sys.float_info.max / 2 * min(self.step, 1)
        values = np.nan_to_num(faithful_floats(array)).clip(-widest, widest)
        # A float sum is the exact sum, rounded: it depends on nothing else.
        return unwrapped((np.rint(values / self.step) + noise.reshape(array.shape)) * self.step)


def laplace(
    value: ArrayLike,
    *,
    sensitivity: float,
    epsilon: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float | Floats]:
    """Adds Laplace noise of scale L1 sensitivity / epsilon: epsilon-DP (Dwork et al. 2006).

    Args:
        value: The exact number or array. Its shape is public, and NaN counts as 0.
        sensitivity: The most that one unit moves the whole value, in the L1 norm.
        epsilon: The privacy loss to spend.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The noised value, with its cost and error bound.

    Example:
        >>> from fedsim import dp
        >>> release = dp.laplace([40.0, 25.0], sensitivity=1, epsilon=0.5)
        >>> release.value.shape, round(release.scale, 3)
        ((2,), 2.0)
    """
    array, stream = numeric_array_of("value", value), checked_stream(stream)
    sensitivity, epsilon = checked_size("sensitivity", sensitivity), checked_epsilon(epsilon)
    grid = _Grid.fit(sensitivity, 1 / epsilon, rounding=array.size)
    cost = Price.of(epsilon, neighbours=neighbours, unit=unit)
    cost.charge(budget, "Laplace mechanism")
    noisy = grid.add(array, discrete_laplace(stream, scale=grid.scale, size=array.size))
    return _release(cost, noisy, "laplace", grid.laplace, sensitivity)


def geometric(
    value: ArrayLike,
    *,
    sensitivity: int = 1,
    epsilon: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[int | Integers]:
    """Adds two-sided geometric noise to integers: epsilon-DP (Ghosh et al. 2009).

    Args:
        value: The exact integer or array of them, which is clamped to plus or minus 2^62.
        sensitivity: The most that one unit moves the whole value, in the L1 norm.
        epsilon: The privacy loss to spend.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The noised integers, with their cost and error bound.

    Example:
        >>> from fedsim import dp
        >>> release = dp.geometric(120, epsilon=1)
        >>> type(release.value), release.error
        (<class 'int'>, 3)
    """
    array, stream = array_of("value", value), checked_stream(stream)
    if array.dtype.kind not in "biu" and not all(
        isinstance(each, int | np.integer | np.bool_) for each in array.flat
    ):
        raise InputError("value must have an integer type. For real numbers, use laplace.")
    sensitivity = checked_whole("sensitivity", sensitivity, at_most=2**52)
    epsilon = checked_epsilon(epsilon)
    noise = Noise("laplace", sensitivity / epsilon * ROUND_UP, 1)
    if noise.scale > MAX_SCALE:
        raise InputError("sensitivity / epsilon must be below 2^52. For wider noise, use laplace.")
    cost = Price.of(epsilon, neighbours=neighbours, unit=unit)
    cost.charge(budget, "geometric mechanism")
    flat = array.ravel().astype(np.int64) if array.dtype == bool else array.ravel()
    noisy = flat.clip(-WIDEST_INTEGER, WIDEST_INTEGER).astype(np.int64)
    noisy += discrete_laplace(stream, scale=noise.scale, size=array.size)
    return cost.release(
        unwrapped(noisy.reshape(array.shape)),
        mechanism="geometric",
        bound=noise.bound,
        sensitivity=sensitivity,
        scale=noise.scale,
    )


def gaussian(
    value: ArrayLike,
    *,
    sensitivity: float,
    epsilon: float,
    delta: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float | Floats]:
    """Adds the least Gaussian noise that is (epsilon, delta)-DP (Balle and Wang 2018).

    Args:
        value: The exact number or array. Its shape is public, and NaN counts as 0.
        sensitivity: The most that one unit moves the whole value, in the L2 norm.
        epsilon: The privacy loss to spend. The calibration is exact above 1 too.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The noised value, with its cost and error bound.

    Example:
        >>> from fedsim import dp
        >>> round(dp.gaussian([40.0, 25.0], sensitivity=1, epsilon=1, delta=1e-5).scale, 2)
        3.73
    """
    array, stream = numeric_array_of("value", value), checked_stream(stream)
    sensitivity = checked_size("sensitivity", sensitivity)
    cost, multiplier = gaussian_cost(
        checked_epsilon(epsilon), delta, neighbours=neighbours, unit=unit
    )
    grid = _Grid.fit(sensitivity, multiplier, rounding=math.sqrt(array.size))
    cost.charge(budget, "Gaussian mechanism")
    sigma = smoothed_sigma(grid.scale)
    noisy = grid.add(array, discrete_gaussian(stream, sigma=sigma, size=array.size))
    noise = Noise("gaussian", sigma * grid.step, grid.step)
    return _release(cost, noisy, "gaussian", noise, sensitivity)


def truncated_laplace(
    value: ArrayLike,
    *,
    sensitivity: float,
    epsilon: float,
    delta: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float | Floats]:
    """Adds Laplace noise drawn within a hard limit: (epsilon, delta)-DP (Geng et al. 2020).

    The limit is scale * ln(1 + (e^epsilon - 1) / (2 delta)), and never below the L1 sensitivity.
    Delta is the chance of an output that a neighbour cannot give. That chance is convex in the
    shift, so an array, whose shifts add up to the sensitivity, needs no wider limit than a number.

    Args:
        value: The exact number or array. Its shape is public, and NaN counts as 0.
        sensitivity: The most that one unit moves the whole value, in the L1 norm.
        epsilon: The privacy loss to spend.
        delta: The chance of an output that a neighbour cannot give.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The noised value, whose error bound never passes the limit.

    Example:
        >>> from fedsim import dp
        >>> release = dp.truncated_laplace(120.0, sensitivity=1, epsilon=1, delta=1e-5)
        >>> abs(release.value - 120) < 11.4
        True
    """
    array, stream = numeric_array_of("value", value), checked_stream(stream)
    sensitivity, epsilon = checked_size("sensitivity", sensitivity), checked_epsilon(epsilon)
    delta = checked_delta(delta, positive=True)
    grid = _Grid.fit(sensitivity, 1 / epsilon, rounding=array.size)
    log_odds = epsilon + math.log(-math.expm1(-epsilon)) - math.log(2 * delta)
    scales = float(np.logaddexp(0, log_odds)) * (1 + 1e-9)
    limit = math.ceil(max(grid.scale * scales, grid.sensitivity))
    cost = Price.of(epsilon, delta, neighbours=neighbours, unit=unit)
    cost.charge(budget, "truncated Laplace mechanism")
    reachable = limit if limit < WIDEST_INTEGER else None
    noise = discrete_laplace(stream, scale=grid.scale, size=array.size, limit=reachable)
    noisy = grid.add(array, noise)
    return _release(cost, noisy, "truncated_laplace", grid.laplace, sensitivity, limit * grid.step)


def clamped_laplace(
    value: ArrayLike,
    *,
    sensitivity: float,
    epsilon: float,
    limit: float,
    neighbours: Neighbours = "add_remove",
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[float | Floats]:
    """Adds Laplace noise clamped to plus or minus `limit`, and works out the delta that costs.

    Clamping a result is free. Clamping the noise is not: some outputs then rule a neighbour out,
    so no pure epsilon holds. For a number, delta is the chance that the noise passes `limit` on
    one side or `limit - sensitivity` on the other. Prefer `truncated_laplace`.

    Args:
        value: The exact number or array. Its shape is public, and NaN counts as 0.
        sensitivity: The most that one unit moves the whole value, in the L1 norm.
        epsilon: The privacy loss to spend.
        limit: The most noise on any entry, at least the sensitivity.
        neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The noised value, whose `delta` is what the clamping cost.

    Example:
        >>> from fedsim import dp
        >>> f"{dp.clamped_laplace(120.0, sensitivity=1, epsilon=1, limit=12).delta:.1e}"
        '1.1e-05'
    """
    array, stream = numeric_array_of("value", value), checked_stream(stream)
    sensitivity, epsilon = checked_size("sensitivity", sensitivity), checked_epsilon(epsilon)
    grid = _Grid.fit(sensitivity, 1 / epsilon, rounding=array.size)
    steps = math.ceil(checked_size("limit", limit) / grid.step)
    # Each entry can land on either limit; one in all can land in the strip beside a limit.
    strip = math.exp(min(grid.sensitivity - steps, 0) / grid.scale)
    ends = (2 * array.size - 1) * math.exp(-steps / grid.scale)
    delta = max((strip + ends) / 2 * (1 + 1e-9), sys.float_info.min)
    if limit < sensitivity or delta >= 1:
        raise InputError(f"limit {limit:g} leaves no privacy at this sensitivity. Raise it.")
    cost = Price.of(epsilon, delta, neighbours=neighbours, unit=unit)
    cost.charge(budget, "Laplace mechanism with clamped noise")
    noise = discrete_laplace(stream, scale=grid.scale, size=array.size).clip(-steps, steps)
    noisy = grid.add(array, noise)
    return _release(cost, noisy, "clamped_laplace", grid.laplace, sensitivity, steps * grid.step)


def _release(
    cost: Price,
    noisy: Any,
    mechanism: str,
    noise: Noise,
    sensitivity: float,
    limit: float = math.inf,
) -> Release[float | Floats]:
    return cost.release(
        noisy,
        mechanism=mechanism,
        bound=lambda miss: min(noise.bound(miss), limit) + noise.step / 2,
        sensitivity=sensitivity,
        scale=noise.scale,
    )
