import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import toeplitz

from fedsim.dp.correlated import Blt, best_blt


def matrix(blt, rounds):
    return np.tril(toeplitz(blt.coefficients(rounds)))


def streamed(blt, fresh):
    buffers = np.zeros((len(blt.decays), fresh.shape[1]))
    return np.array([blt.correlate(row, buffers) for row in fresh])


def worst_deviation(blt, patterns, rounds):
    running = streamed(blt, np.eye(rounds)).cumsum(axis=0)
    return np.linalg.norm(running, axis=1).max() * blt.sensitivity(patterns, rounds)


@pytest.mark.parametrize(("rounds", "best_toeplitz"), [(200, 2.752), (1000, 3.265)])
def test_five_buffers_come_within_two_per_cent_of_the_best_toeplitz(rounds, best_toeplitz):
    once = [(number,) for number in range(rounds)]
    blt = best_blt(once, rounds)
    assert len(blt.decays) <= 5
    assert 0.999 < worst_deviation(blt, once, rounds) / best_toeplitz < 1.02
    assert worst_deviation(Blt(), once, rounds) == pytest.approx(rounds**0.5)


@given(
    st.sets(st.sets(st.integers(0, 11), min_size=1, max_size=6).map(sorted).map(tuple), min_size=1)
)
def test_no_unit_moves_the_release_by_more_than_the_sensitivity(patterns):
    blt = best_blt(patterns, 12)
    c, bound = matrix(blt, 12), blt.sensitivity(patterns, 12)
    assert (c >= 0).all()
    moves = [
        np.linalg.norm(c[:, pattern] @ signs)
        for pattern in patterns
        for signs in itertools.product((-1, 0, 1), repeat=len(pattern))
    ]
    assert bound * (1 - 1e-6) < max(moves) <= bound
    assert c @ streamed(blt, np.eye(12)) == pytest.approx(np.eye(12), abs=1e-9)
    assert worst_deviation(blt, patterns, 12) <= worst_deviation(Blt(), patterns, 12) * (1 + 1e-9)
