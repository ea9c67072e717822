"""Randomised response (Warner 1965), over any number of categories."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.mechanisms.arguments import array_of, checked_stream, unwrapped
from fedsim.dp.mechanisms.release import Price, Release, checked_epsilon
from fedsim.dp.noise import Exponentials, Integers, uniform_integers
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable


def randomised_response(
    answers: object,
    *,
    epsilon: float,
    categories: Sequence[Hashable] = (False, True),
    unit: str = "record",
    budget: "Spendable | None" = None,
    stream: SecretStream | None = None,
) -> Release[Hashable | NDArray[np.generic]]:
    """Keeps each answer with probability e^epsilon / (e^epsilon + k - 1), of k categories.

    Each entry is epsilon-DP for replacing that answer, even against whoever collects it. Who
    answered is public.

    Args:
        answers: One for each unit. One outside `categories` becomes a uniform one.
        epsilon: The privacy loss to spend.
        categories: The possible answers, two or more.
        unit: What is protected: "record", "person" or "site".
        budget: Charged before any private value is read. With None, nothing is charged.
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The responses. Their error is that of each share that `response_shares` then estimates.

    Example:
        >>> from fedsim import dp
        >>> release = dp.randomised_response([True, False, False], epsilon=1)
        >>> release.value.shape, release.neighbours
        ((3,), 'replace')
    """
    array, stream = array_of("answers", answers), checked_stream(stream)
    places = _places(categories)
    cost = Price.of(checked_epsilon(epsilon), neighbours="replace", unit=unit)
    rarity = _rarity_of_redraw(cost.epsilon, len(places))
    cost.charge(budget, "randomised response")
    truths = _positions(array, places)
    redrawn = Exponentials(stream, array.size).exceed(rarity, lambda _: Fraction(rarity))
    uniform = uniform_integers(stream, below=len(places), size=array.size)
    responses = _as_array(list(places))[np.where(redrawn | (truths < 0), uniform, truths)]
    count, signal = array.size, -math.expm1(-rarity)
    return cost.release(
        unwrapped(responses.reshape(array.shape)),
        mechanism="randomised_response",
        bound=lambda miss: math.sqrt(math.log(2 / miss) / (2 * count)) / signal,
        error_unit="in each estimated share",
    )


def response_shares(
    responses: object, *, epsilon: float, categories: Sequence[Hashable] = (False, True)
) -> Floats:
    """Estimates each category's true share from randomised responses, at no cost.

    Args:
        responses: The value of a `randomised_response`.
        epsilon: The one that they were made with.
        categories: Those that they were made with.

    Returns:
        An unbiased share for each category in order, which may lie outside 0 to 1.

    Example:
        >>> from fedsim import dp
        >>> dp.response_shares([True] * 60 + [False] * 40, epsilon=1).round(2).tolist()
        [0.28, 0.72]
    """
    places = _places(categories)
    positions = _positions(array_of("responses", responses), places)
    if (positions < 0).any():
        raise InputError("A response is not among the categories. Pass those that were used.")
    redraws = math.exp(-_rarity_of_redraw(checked_epsilon(epsilon), len(places)))
    seen = np.bincount(positions, minlength=len(places)) / len(positions)
    return (seen - redraws / len(places)) / (1 - redraws)


def _rarity_of_redraw(epsilon: float, categories: int) -> float:
    """-ln of the chance that an answer is redrawn from all categories, rounded down."""
    log_odds = epsilon + math.log(-math.expm1(-epsilon) / categories)
    return float(np.logaddexp(0, log_odds)) * (1 - 1e-12)


def _places(categories: Sequence[Hashable]) -> dict[Any, int]:
    try:
        places = {category: place for place, category in enumerate(categories)}
        if not isinstance(categories, str) and 2 <= len(places) == len(categories):
            return places
    except TypeError:
        pass
    raise InputError(f"categories must list two or more distinct values, not {categories!r:.80}.")


def _positions(answers: NDArray[Any], places: dict[Any, int]) -> Integers:
    def position(answer: Any) -> int:
        try:
            return places.get(answer, -1)
        except TypeError:
            return -1

    return np.fromiter(map(position, answers.ravel().tolist()), np.int64, answers.size)


def _as_array(categories: list[Any]) -> NDArray[Any]:
    alike = len({type(each) for each in categories}) == 1 and np.isscalar(categories[0])
    return np.array(categories) if alike else np.fromiter(categories, object)
