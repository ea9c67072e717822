"""The tables' fit, on the exact gradients of a quadratic loss, with noise added."""

import numpy as np
import pytest

from fedsim.boosting.ensemble import Ensemble
from fedsim.boosting.kernels import shapes_of, shares_of
from fedsim.boosting.loss import Loss
from fedsim.boosting.queries import bins_of
from fedsim.boosting.tables import Tables
from fedsim.calibrated.row_sums import Mean

LOSS = Loss(rows=20_000, curvature=0.4, slope_unit=1, variance=2.5, effect=1)
CLASSES, STEPS = np.array([1, 0, -1]), 24


@pytest.fixture(scope="module")
def encoder(boosted_study, loans):
    return boosted_study(loans(2000)).encoder


def fit(encoder, shape, deviation):
    """Only the first column matters, by one of its shapes. Gives each shape's squared error."""
    columns, random = encoder.binned, np.random.default_rng(0)
    start, shapes = Ensemble.constant(bins_of(encoder), np.zeros(3)), list(map(shapes_of, columns))
    truth = np.zeros_like(start.tables)
    truth[: columns[0].size] = np.outer(shapes[0].values[:, shape], CLASSES)
    tables = Tables(columns, start, LOSS, directions=[0] * len(columns), steps=STEPS)
    for _ in range(STEPS):
        gaps = [*start.by_column(truth - tables.ahead.tables), -tables.ahead.intercept[None]]
        parts = zip(tables.factors, [*map(shares_of, columns), np.ones(1)], gaps, strict=True)
        exact = LOSS.curvature * np.vstack([(f.T * shares) @ gap for f, shares, gap in parts])
        tables.step(Mean(random.normal(exact, deviation), deviation))
    pairs = zip(shapes, start.by_column(tables.model.tables - truth), strict=True)
    return [(((each.values.T * each.weights) @ gap) ** 2).sum(axis=1) for each, gap in pairs]


def test_a_columns_shapes_are_orthonormal_and_the_likeliest_comes_first(encoder):
    for column in encoder.binned:
        values, variances, weights = shapes_of(column)
        centred = (values - weights @ values)[:, :-1]
        assert (centred.T * weights) @ centred == pytest.approx(np.eye(column.size - 1), abs=0.2)
        assert shares_of(column) @ values == pytest.approx(0, abs=1e-6)
        assert variances.argmax() == 0 and variances.sum() == pytest.approx(1, abs=0.25)


def test_heavy_noise_leaves_a_line_straight_and_idle_columns_flat(encoder):
    first, *idle = fit(encoder, 0, 0.08)
    assert first[0] < 0.15  # of 2, which the constant model would have
    assert first[1:].sum() < 0.05 and np.concatenate(idle).sum() < 0.05


@pytest.mark.parametrize(("deviation", "most"), [(0.08, 0.3), (0.0, 0.01)])
def test_a_bend_that_shows_through_the_noise_is_kept(encoder, deviation, most):
    assert np.concatenate(fit(encoder, 1, deviation)).sum() < most
