"""The last step's slope, from noisy sums over scores whose best slope is known."""

import numpy as np
import pytest
from scipy.special import expit

from fedsim.calibrated.last_step import last_step
from fedsim.calibrated.method import LAST_STEP_SHARES, Method
from fedsim.calibrated.row_sums import Mean, Seen
from fedsim.calibrated.targets import Target
from fedsim.dp.queries.sums import STEPS_PER_UNIT

ROWS = 4000


def slopes(*, base, deviation, best, noise):
    """Over 40 draws of the noise, for log odds of this `deviation` around `base`."""
    rng = np.random.default_rng(0)
    signal = rng.normal(0, deviation, ROWS)
    happened = rng.random(ROWS) < expit(base + best * signal)
    targets = np.eye(2)[happened.astype(int)]
    rows = Seen(np.zeros((ROWS, 0), np.float32), targets, np.outer(base + signal, [-0.5, 0.5]))
    method = Method(
        rows=ROWS, columns=5, noise=noise, network=False, amount=False, declared_bounds=False,
        scaled=True, crowded=False, rounds=30, momentum_gain=5,
    )  # fmt: skip

    def once():
        shares = iter(LAST_STEP_SHARES)

        def ask(query):
            exact = query.steps(rows, np.ones(ROWS), bounded=True) / STEPS_PER_UNIT / ROWS
            own = noise / np.sqrt(next(shares))
            return query.means(Mean(rng.normal(exact, own), own))

        return last_step(ask, method, Target(1.0, targets.mean(axis=0)))[1]

    return np.array([once() for _ in range(40)])


def test_noise_does_not_flatten_a_good_model_of_a_rare_outcome():
    found = slopes(base=-3.3, deviation=0.8, best=1, noise=0.0013)
    assert np.quantile(found, 0.05) > 0.65
    assert np.median(found) == pytest.approx(1, abs=0.12)


def test_a_model_that_has_learnt_nothing_becomes_the_constant():
    assert np.median(slopes(base=-2, deviation=0.3, best=0, noise=0.0013)) < 0.15


def test_nearly_separable_classes_are_sharpened_though_noise_hides_by_how_much():
    assert 1.5 < np.median(slopes(base=0, deviation=4, best=3, noise=0.007)) < 3


@pytest.mark.parametrize(("deviation", "best"), [(1, 0.5), (1, 1.5), (4, 1)])
def test_with_little_noise_the_sums_outweigh_the_prior(deviation, best):
    found = slopes(base=0, deviation=deviation, best=best, noise=1e-4)
    assert np.median(found) == pytest.approx(best, rel=0.15)
