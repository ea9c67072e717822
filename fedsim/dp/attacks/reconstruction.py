"""Rebuilding a column of secret bits from noisy sums over subsets (Dinur and Nissim 2003)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fedsim.dp.attacks.arguments import Flags, checked_scores, generator
from fedsim.dp.events import checked_delta, checked_number
from fedsim.dp.mechanisms.arguments import checked_whole
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

MOST_CELLS = 10**8
MOST_UNKNOWNS = 10_000


def random_subsets(*, people: int, queries: int, stream: SecretStream | None = None) -> Flags:
    """Draws queries for `reconstruct_bits`, with each person in each subset by a fair coin.

    Args:
        people: How many people there are.
        queries: How many subsets to draw.
        stream: The experiment's randomness. Give a seeded one to repeat it.

    Returns:
        Flags [queries, people].

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.random_subsets(people=10, queries=40).shape
        (40, 10)
    """
    people = checked_whole("people", people, at_most=MOST_CELLS)
    queries = checked_whole("queries", queries, at_most=MOST_CELLS // people)
    return generator(stream).integers(2, size=(queries, people), dtype=bool)


def reconstruct_bits(
    subsets: ArrayLike, answers: ArrayLike, *, deviation: float = 0.0, prior: float = 0.5
) -> Flags:
    """The likeliest bits, by least squares, given each subset's noisy count of ones.

    The fit is drawn towards the prior as far as the noise warrants, so that it does no worse than
    guessing.

    Args:
        subsets: Flags [queries, people].
        answers: The released count for each subset.
        deviation: The standard deviation of their noise.
        prior: The share of ones.

    Returns:
        A guess at each person's bit.

    Example:
        >>> from fedsim.dp import attacks
        >>> attacks.reconstruct_bits([[1, 1, 0], [0, 1, 1], [1, 1, 1]], [1, 1, 2]).tolist()
        [True, False, True]
    """
    sums, matrix = checked_scores("answers", answers), np.asarray(subsets)
    deviation = checked_number("deviation", deviation, at_most=1e100)
    prior = checked_number("prior", prior, at_most=1)
    if matrix.ndim != 2 or len(matrix) != len(sums) or matrix.dtype.kind not in "biuf":
        raise InputError(f"subsets must have a row of flags for each of {len(sums):,} answers.")
    if not (np.isfinite(sums).all() and np.isfinite(matrix).all()):
        raise InputError("The subsets and answers must be finite.")
    if min(matrix.shape) > MOST_UNKNOWNS:
        raise InputError(f"The limit is {MOST_UNKNOWNS:,} people, or as many queries.")
    matrix = matrix.astype(np.float64)
    surprise = sums - prior * matrix.sum(axis=1)
    ridge = deviation**2 / max(prior * (1 - prior), 1e-12) + 1e-6
    if len(matrix) < matrix.shape[1]:  # the same fit, through the smaller system
        fit = matrix.T @ np.linalg.solve(matrix @ matrix.T + ridge * np.eye(len(matrix)), surprise)
    else:
        gram = matrix.T @ matrix + ridge * np.eye(matrix.shape[1])
        fit = np.linalg.solve(gram, matrix.T @ surprise)
    bits: Flags = prior + fit > 0.5
    return bits


def reconstruction_bound(
    *, epsilon: float, delta: float = 0.0, prior: float = 0.5, tight: bool = False
) -> float:
    """The most that any attack can expect to get right, of independent Bernoulli(prior) bits.

    Args:
        epsilon: That of the release, when one bit changes.
        delta: Its delta.
        prior: The share of ones.
        tight: Gives the bound that randomised response attains, which is never the larger.

    Returns:
        A share of the bits: unless `tight`, e^epsilon max(prior, 1 - prior) + delta, up to 1.

    Example:
        >>> from fedsim.dp import attacks
        >>> round(attacks.reconstruction_bound(epsilon=1, tight=True), 2)
        0.73
    """
    if epsilon == math.inf:
        return 1.0
    odds = math.exp(min(checked_number("epsilon", epsilon), 100))
    prior, delta = checked_number("prior", prior, at_most=1), checked_delta(delta)
    blind = max(prior, 1 - prior)
    if tight:
        return delta + (1 - delta) * max(blind, odds / (1 + odds))
    return min(1.0, odds * blind + delta)
