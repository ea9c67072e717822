import math

import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.errors import BudgetExceededError, InputError

EXACT = 1e8


def same_noise():
    return dp.SecretStream.from_seed(0)


@pytest.mark.parametrize(
    ("statistic", "truth"),
    [
        (dp.sum, np.sum),
        (dp.mean, np.mean),
        (dp.variance, np.var),
        (dp.standard_deviation, np.std),
    ],
)
@pytest.mark.parametrize("delta", [0, 1e-6])
def test_it_is_unbiased_enough_and_within_its_error_bound(statistic, truth, delta, stream):
    values = np.random.default_rng(0).beta(2, 5, 300) * 50 - 20
    exact = statistic([*values, math.nan], bounds=(-20, 30), epsilon=EXACT)
    assert exact.value == pytest.approx(truth(values), rel=1e-5)
    table = pd.DataFrame({"x": np.tile(values, 500), "trial": np.arange(500).repeat(300)})
    by = {"trial": range(500)}
    trials = statistic(table, bounds=(-20, 30), by=by, epsilon=2, delta=delta, stream=stream)
    errors = trials.value.to_numpy() - truth(values)
    assert np.mean(np.abs(errors) <= trials.error) >= 0.925
    assert np.mean(np.abs(errors) <= trials.error / 3) < 0.925
    assert abs(errors.mean()) < errors.std() / 4


def test_a_sums_sensitivity_uses_both_bounds():
    assert dp.sum([1], bounds=(0, 10), power=2, epsilon=1).sensitivity == 100
    assert dp.sum([1], bounds=(-20, 5), epsilon=1).sensitivity == 20
    assert dp.sum([1], bounds=(-20, 5), epsilon=1, neighbours="replace").sensitivity == 25


@pytest.mark.parametrize("statistic", [dp.sum, dp.mean, dp.variance, dp.median, dp.histogram])
def test_a_huge_value_gives_the_same_output_as_the_bound(statistic):
    huge, bound = (
        statistic([0.2, 0.4, value], bounds=(0, 1), epsilon=5, stream=same_noise()).value
        for value in (1e9, 1)
    )
    assert np.all(huge == bound)


def test_neither_order_nor_the_integer_limit_changes_a_sum():
    def total(values, bound):
        return dp.sum(values, bounds=(-bound, bound), epsilon=1, stream=same_noise()).value

    floats = np.random.default_rng(0).normal(size=999) * 10.0 ** np.tile([16, 0, 8], 333)
    assert total(floats, 1e16) == total(floats[::-1], 1e16)
    integers = np.full(5, 2**63 - 1)
    assert total(integers, 2.0**63) - total(integers[1:], 2.0**63) == 2.0**63


@pytest.mark.parametrize(
    ("weights", "epsilons", "scales"),
    [((1, 1, 1), (2 / 3,) * 3, (0.00216, 15, 3)), ((1, 1, 2), (0.5, 0.5, 1), (0.00288, 20, 2))],
)
def test_one_budget_split_over_three_queries_refuses_a_fourth(weights, epsilons, scales, patients):
    budget = dp.Budget(2, neighbours="replace")
    parts = budget.allocate(dict(zip("abc", weights, strict=True))).values()
    age, cost, ward = (
        {"epsilon": part.remaining.epsilon, "budget": part, "neighbours": "replace"}
        for part in parts
    )
    releases = [
        dp.mean(patients, "age", bounds=(18, 90), rows=50_000, **age),
        dp.mean(patients, "cost", bounds=(0, 500_000), rows=50_000, **cost),
        dp.histogram(patients, "ward", categories=["a", "b", "c"], **ward),
    ]
    assert [release.epsilon for release in releases] == pytest.approx(epsilons)
    assert [release.scale for release in releases] == pytest.approx(scales)
    with pytest.raises(BudgetExceededError):
        dp.count(patients, epsilon=1e-6, neighbours="replace", budget=budget)


def test_the_mean_of_five_features():
    rows = np.random.default_rng(0).random((10_000, 5))
    terms = {"bounds": (0, 1), "rows": 10_000, "neighbours": "replace", "epsilon": 1}
    release = dp.mean(rows, delta=1e-5, **terms)
    assert release.sensitivity == pytest.approx(2.236e-4, rel=1e-4)
    assert release.scale == pytest.approx(2.236e-4 * 3.7306, rel=1e-4)
    assert release.value.tolist() == pytest.approx(rows.mean(axis=0), abs=0.006)
    assert dp.mean(rows, **terms).sensitivity == pytest.approx(5e-4)


def test_a_mean_with_laplace_noise_of_two_over_n_costs_a_half_and_is_clamped(stream):
    terms = {"bounds": (0, 1), "rows": 10, "neighbours": "replace", "stream": stream}
    releases = [dp.mean(np.ones(10), epsilon=0.5, **terms) for _ in range(30)]
    assert releases[0].scale == pytest.approx(2 / 10)
    assert releases[0].events == (dp.PureDP(epsilon=0.5, neighbours="replace"),)
    assert max(release.value for release in releases) == 1


def test_the_best_clamping_bound_for_200_poisson_values():
    samples = np.random.default_rng(0).poisson(10, (4000, 200))
    errors = {}
    for bound in range(10, 22):
        terms = {"bounds": (0, bound), "rows": 200, "neighbours": "replace"}
        clamped = samples.clip(0, bound).mean(axis=1)
        assert dp.mean(samples[0], epsilon=EXACT, **terms).value == pytest.approx(clamped[0])
        noise = 2 * dp.mean(samples[0], epsilon=0.5, **terms).scale ** 2
        errors[bound] = math.sqrt(np.mean((clamped - samples.mean(axis=1)) ** 2) + noise)
    assert min(errors, key=errors.get) == 16
    assert [errors[12], errors[15], errors[16]] == pytest.approx([0.565, 0.239, 0.234], abs=0.002)


def test_a_bernoulli_bit_has_the_mean_as_its_expectation(stream):
    terms = {"bounds": (-5, 15), "rows": 8, "neighbours": "replace", "stream": stream}
    releases = [dp.bernoulli_mean(np.zeros(8), **terms) for _ in range(400)]
    assert (releases[0].epsilon, releases[0].delta) == (0, 1 / 8)
    bits = [release.value for release in releases]
    assert set(bits) == {-5, 15}
    assert bits.count(15) / 400 == pytest.approx(0.25, abs=0.06)


def test_the_interval_mean_has_its_density_on_any_range(stream, monkeypatch):
    from fedsim.dp.statistics import other_means

    races, race = [], other_means.race

    def watched(stream, scores, *, rate):
        races.append(rate * scores)
        return race(stream, scores, rate=rate)

    monkeypatch.setattr(other_means, "race", watched)
    terms = {"bounds": (100, 300), "rows": 2000, "neighbours": "replace", "stream": stream}
    release = dp.interval_mean(np.full(2000, 150), epsilon=0.2, **terms)
    assert races[0] == pytest.approx(-2000 * np.abs(np.linspace(0, 1, 2**16 + 1) - 0.25) / 10)
    assert release.error == pytest.approx(math.log(20), rel=0.01)
    assert abs(release.value - 150) <= release.error_bound(0.999)


def test_found_bounds_hold_the_bulk_and_ignore_an_outlier(stream):
    ages = np.append(np.random.default_rng(0).integers(20, 61, 1000), 117)
    table = pd.DataFrame({"age": ages, "debt": -1000.0 * ages, "bit": ages % 2})
    bounds = dp.find_bounds(table, epsilon=1, stream=stream).value
    assert bounds.tolist() == [16, 64, -65536, -16384, 0, 1]


def test_missing_bounds_are_found_within_the_same_charge(patients, stream):
    budget = dp.Budget(1)
    release = dp.mean(patients.age, epsilon=1, budget=budget, stream=stream)
    assert release.value == pytest.approx(patients.age.mean(), abs=release.error)
    assert "(16, 128), found privately" in release.notes[0]
    assert len(budget.entries()) == 1


@pytest.mark.parametrize("statistic", [dp.find_bounds, dp.sum, dp.mean, dp.variance, dp.median])
def test_too_few_rows_to_find_bounds_gives_nan_and_the_remedy(statistic, stream):
    release = statistic(pd.Series([1.0, 2.0], name="dose"), epsilon=1, stream=stream)
    assert np.isnan([release.value, release.error]).all()
    assert "'dose'" in release.notes[0]
    assert "Declare its bounds" in release.notes[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("statistic", [dp.sum, dp.mean, dp.variance, dp.median, dp.histogram])
def test_an_empty_table_is_answered_like_any_other(statistic, patients):
    terms = {"bounds": (0, 100), "epsilon": 1}
    assert np.isfinite(statistic(patients[:0], "age", **terms).value).all()
    assert statistic(patients[:0], "age", by="ward", delta=1e-6, **terms).value.empty


def test_columns_take_their_own_bounds_and_text_is_refused(patients):
    bounds = {"age": (0, 50), "cost": (0, 1e5)}
    means = dp.mean(patients, ["cost", "age"], bounds=bounds, epsilon=EXACT).value
    assert means.tolist() == pytest.approx([patients.cost.mean(), patients.age.clip(0, 50).mean()])
    with pytest.raises(InputError, match="'ward' does not hold numbers"):
        dp.mean(patients, bounds=(0, 1), epsilon=1)
    with pytest.raises(InputError, match="Did you mean 'age'"):
        dp.mean(patients, "age", bounds={"agee": (0, 1)}, epsilon=1)
