"""The least Gaussian noise that meets a target epsilon, by the accountant that will report it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fedsim.dp.accounting.accountants import epsilon
from fedsim.dp.accounting.analytic_gaussian import gaussian_noise_for
from fedsim.dp.accounting.estimate import central_limit_log_noise, saddle_point_epsilon
from fedsim.dp.events import Event, Gaussian, checked_count, checked_delta, checked_number, merge
from fedsim.errors import InputError

# Where epsilon should land, as shares of the target. The gap below 1 is wider than our grid's
# error and than that of other accountants on theirs, so fewer steps, or a second opinion, stay
# within the target too. The closed form for unsampled noise has no grid.
ON_A_GRID = (0.9965, 0.9983)
CLOSED_FORM = (0.99985, 0.99995)
# Where the estimate should land, for the grid's error to carry epsilon to the middle of that.
ESTIMATED = (0.9965, 0.9969)
LOG_NOISES = (math.log(1e-6), math.log(1e15))
ESTIMABLE = (math.log(0.1), math.log(1e6))


class _Point(NamedTuple):
    log_noise: float
    slope: float  # of log epsilon against log noise


def calibrate(
    *,
    target_epsilon: float,
    delta: float,
    sampling_rate: float = 1.0,
    steps: int = 1,
    alongside: Sequence[Event] = (),
) -> float:
    """Finds the least Gaussian noise at which some steps meet a target.

    Args:
        target_epsilon: The most that everything together may cost.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        sampling_rate: Each unit's chance of joining each step, independently.
        steps: How many noised sums are released.
        alongside: Other releases that the target must also cover.

    Returns:
        The noise multiplier at which the steps, with `alongside`, cost just under the target.

    Example:
        >>> from fedsim import dp
        >>> round(dp.calibrate(target_epsilon=3, delta=1e-5, sampling_rate=0.01, steps=1000), 1)
        0.8
    """
    request = (sampling_rate, steps)
    return calibrate_many(
        [request], target_epsilon=target_epsilon, delta=delta, alongside=alongside
    )[0]


def calibrate_many(
    requests: Iterable[tuple[float, int]],
    *,
    target_epsilon: float,
    delta: float,
    alongside: Sequence[Event] = (),
) -> list[float]:
    """`calibrate` for several parties, each of which has the whole target.

    Args:
        requests: A (sampling rate, steps) for each party.
        target_epsilon: The most that everything together may cost.
        delta: The chance that the bound by epsilon fails, such as 1e-5.
        alongside: Other releases that the target must also cover.

    Returns:
        A noise multiplier for each request. None of them depends on the other requests.

    Example:
        >>> from fedsim.dp import accounting
        >>> noises = accounting.calibrate_many([(1, 1), (1, 4)], target_epsilon=1, delta=1e-5)
        >>> [round(noise, 1) for noise in noises]
        [3.7, 7.5]
    """
    target = checked_number("target_epsilon", target_epsilon, positive=True)
    delta = checked_delta(delta, positive=True)
    wanted = [_checked(rate, steps) for rate, steps in requests]
    others = merge(alongside)
    spent = epsilon(others, delta=delta)
    if spent >= target * ON_A_GRID[0]:
        raise InputError(
            f"The other releases already cost epsilon {spent:.4g}, which leaves nothing of the "
            f"target {target:g}. Raise the target, or spend less on them."
        )
    # The shifts of single Gaussian releases that would cost what the others do, and what is left.
    taken = 1 / gaussian_noise_for(epsilon=spent, delta=delta) if spent > 0 else 0.0
    whole = 1 / gaussian_noise_for(epsilon=target, delta=delta)
    shift = whole * math.sqrt(max(1 - (taken / whole) ** 2, 1e-12))
    unsampled = all(isinstance(event, Gaussian) and event.sampling_rate == 1 for event in others)

    def solve(rate: float, steps: int) -> float:
        def share_of_target(noise: float) -> float:
            training = Gaussian(noise_multiplier=noise, sampling_rate=rate, count=steps)
            return epsilon((*others, training), delta=delta) / target

        def estimated_share(noise: float) -> float:
            estimate = saddle_point_epsilon(
                noise=noise, rate=rate, steps=steps, other_shift=taken, delta=delta
            )
            return estimate / target

        # Each true epsilon costs ten estimates or more, and after them the first one usually fits.
        guess = _Point(central_limit_log_noise(shift=shift, rate=rate, steps=steps), slope=-1.4)
        if rate < 1 and ESTIMABLE[0] < guess.log_noise < ESTIMABLE[1] and taken < 1e3:
            guess = _search(estimated_share, guess, ESTIMATED, within=ESTIMABLE) or guess
        window = CLOSED_FORM if unsampled and rate == 1 else ON_A_GRID
        found = _search(share_of_target, guess, window, within=LOG_NOISES)
        if found is None:
            raise InputError(
                f"No noise multiplier up to {math.exp(LOG_NOISES[1]):.0e} meets the target. "
                "Raise target_epsilon or delta."
            )
        return math.exp(found.log_noise)

    noises = {request: solve(*request) for request in dict.fromkeys(wanted)}
    return [noises[request] for request in wanted]


def _checked(rate: float, steps: int) -> tuple[float, int]:
    if checked_count("steps", steps) == 0:
        raise InputError("steps must be at least 1 for there to be noise to calibrate.")
    return checked_number("sampling_rate", rate, at_most=1, positive=True), int(steps)


def _search(
    share_of_target: Callable[[float], float],
    guess: _Point,
    window: tuple[float, float],
    *,
    within: tuple[float, float],
) -> _Point | None:
    """Secant steps on log epsilon against log noise, which is nearly straight, inside a bracket."""
    too_little, enough = within
    aim = math.log(sum(window) / 2)
    at, slope, found = min(max(guess.log_noise, too_little), enough), guess.slope, False
    previous: tuple[float, float] | None = None
    for attempt in range(80):
        share = share_of_target(math.exp(at))
        # A steep curve is slow to home in on, and on it a wider window still costs little noise.
        slack = 3 * (window[1] - window[0]) if attempt >= 2 and slope < -2.5 else 0
        if window[0] - slack <= share <= window[1]:
            return _Point(at, slope)
        if share < window[0]:
            enough, found = at, True
        else:
            too_little = at
        # At extreme settings epsilon can jump over the window, and each try is slow.
        if enough - too_little < (window[1] - window[0]) / 16 or (found and attempt >= 11):
            break
        miss = math.log(share) - aim if 0 < share < math.inf else math.copysign(1.0, share - 1)
        if previous and (miss - previous[1]) * (at - previous[0]) < 0:
            slope = (miss - previous[1]) / (at - previous[0])
        previous = at, miss
        at -= min(max((miss + slack / 2) / slope, -3), 3)
        if not too_little < at < enough or (found and attempt > 4 and attempt % 2):
            at = (too_little + enough) / 2
    return _Point(enough, slope) if found else None
