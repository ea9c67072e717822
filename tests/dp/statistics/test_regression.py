import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.errors import InputError

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(10, 30, 3000)
Y = 2.5 * X - 7 + RANDOM.normal(0, 3, 3000)
BOUNDS = {"bounds": (10, 30), "target_bounds": (0, 80)}


def test_with_little_noise_it_is_least_squares_on_the_complete_rows():
    line = dp.linear_regression([*X, None, 11], [*Y, 5, np.nan], epsilon=1e8, **BOUNDS).value
    assert [line.slope, line.intercept] == pytest.approx(np.polyfit(X, Y, 1), rel=1e-3)
    assert line.predict([0, 1]).tolist() == [line.intercept, line.intercept + line.slope]


def test_the_printed_error_says_that_it_covers_sampling():
    printed = str(dp.linear_regression(X, Y, epsilon=1, **BOUNDS))
    assert "cover sampling and noise" in printed and "noise alone" not in printed


def test_several_features_of_a_table(stream):
    table = pd.DataFrame({"x": X, "z": X[::-1] - 50, "y": Y + X[::-1]})
    bounds = {"x": (10, 30), "z": (-40, -20), "y": (0, 120)}
    line = dp.linear_regression(table, "y", bounds=bounds, epsilon=5, stream=stream).value
    assert line.slope == pytest.approx([2.5, 1], abs=0.1)
    assert np.abs(line.predict(table[["x", "z"]]) - table.y).mean() < 2.6


@pytest.mark.parametrize("delta", [0, 1e-6])
def test_the_error_bound_holds_and_is_finite(delta, stream):
    slope, intercept = np.polyfit(X, Y, 1)
    for _ in range(15):
        release = dp.linear_regression(X, Y, epsilon=2, delta=delta, stream=stream, **BOUNDS)
        assert abs(release.value.slope - slope) <= release.error.slope < 0.3
        assert abs(release.value.intercept - intercept) <= release.error.intercept


def test_starving_a_sum_of_budget_shows_in_the_error(stream):
    even = {"count": 1, "x": 1, "y": 1, "xx": 1, "xy": 1}
    usual, starved = (
        dp.linear_regression(X, Y, epsilon=1, split=split, stream=stream, **BOUNDS).error.slope
        for split in (even, even | {"xy": 0.05})
    )
    assert starved > 4 * usual


@pytest.mark.parametrize("rows", [0, 500])
def test_rows_that_fix_no_line_give_a_finite_one_and_an_infinite_error(rows, stream):
    release = dp.linear_regression(np.full(rows, 12), Y[:rows], epsilon=1, stream=stream, **BOUNDS)
    assert np.isfinite([release.value.slope, release.value.intercept]).all()
    assert release.error.slope == release.error.intercept == np.inf


def test_a_bad_split_or_target_is_refused():
    for split in ({"x": 1}, [1] * 5, {"count": 1, "x": 1, "y": 1, "xx": 0, "xy": 1}):
        with pytest.raises(InputError, match="split"):
            dp.linear_regression(X, Y, epsilon=1, split=split, **BOUNDS)
    with pytest.raises(InputError, match="a value a row"):
        dp.linear_regression(X, Y[1:], epsilon=1, **BOUNDS)
