import math

import numpy as np
import pandas as pd
import pytest

from fedsim import dp
from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.statistics.groups import least_count
from fedsim.errors import InputError

EXACT = 1e6
WARDS = ["a", "b", "c"]


def test_a_count_is_of_rows_or_of_true_entries(patients):
    old = patients.age > 65
    assert dp.count(patients, epsilon=EXACT).value == len(patients)
    for mask in (old, old.to_numpy(), old.tolist(), old.astype("boolean")):
        assert dp.count(mask, epsilon=EXACT).value == old.sum()
    assert dp.histogram(old, epsilon=EXACT).value.to_dict() == old.value_counts().to_dict()
    assert dp.count([0, 0.0, ""], epsilon=EXACT).value == 3
    women = patients.ward.isin(["a", "c"]) & (patients.sex == "F")
    where = {"ward": ["a", "c"], "sex": "f"}
    assert dp.count(patients, where=where, epsilon=EXACT).value == women.sum()


def test_adults_with_a_bachelors_degree(real_data, stream):
    table = pd.read_csv(real_data / "adult" / "adult.data", header=None)
    assert dp.count(table, where={3: "Bachelors"}, epsilon=EXACT).value == 5355
    release = dp.count(table, where={3: "Bachelors"}, epsilon=1, stream=stream)
    assert abs(release.value - 5355) <= release.error_bound(0.999)


def test_a_count_as_a_fraction_of_a_public_total():
    release = dp.fraction(np.arange(12_000) < 3000, rows=12_000, epsilon=1)
    assert release.sensitivity == 1 / 12_000
    assert release.value == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize(("neighbours", "sensitivity"), [("add_remove", 1), ("replace", 2)])
def test_a_histogram_has_one_rows_sensitivity_however_many_bins(neighbours, sensitivity, stream):
    terms = {"bounds": (0, 1), "bins": 20_000, "neighbours": neighbours, "stream": stream}
    release = dp.histogram([], epsilon=0.1, non_negative=False, **terms)
    assert release.sensitivity == sensitivity
    assert release.value.abs().mean() == pytest.approx(10 * sensitivity, rel=0.025)
    assert np.mean(release.value.abs() <= release.error) == pytest.approx(0.95, abs=0.008)
    assert dp.histogram([], epsilon=0.1, **terms).value.min() == 0


def test_a_delta_gives_gaussian_noise(stream):
    terms = {"bounds": (0, 1), "bins": 20_000, "non_negative": False, "stream": stream}
    release = dp.histogram([], epsilon=1, delta=1e-5, neighbours="replace", **terms)
    assert release.scale == pytest.approx(3.7306 * math.sqrt(2), rel=1e-4)
    assert release.value.std() == pytest.approx(release.scale, rel=0.02)
    assert np.mean(release.value.abs() <= release.error) >= 0.945


def test_bins_hold_their_left_edge_and_the_end_bins_hold_outliers():
    values = [-5, 0, 1, 1.5, 3, 4, 1e9, math.nan]
    for bins in ({"bins": [0, 1, 2, 3, 4]}, {"bins": 4, "bounds": (0, 4)}):
        counts = dp.histogram(values, epsilon=EXACT, **bins).value
        assert counts.tolist() == [2, 2, 0, 3]
        assert counts.index[1] == pd.Interval(1, 2, closed="left")


def test_listed_groups_all_appear_and_match_pandas(patients):
    by = {"sex": ["F", "M", "X"]}
    counts = dp.histogram(patients, "ward", categories=WARDS, by=by, epsilon=EXACT).value
    assert counts.drop("X").to_dict() == patients.value_counts(["sex", "ward"]).to_dict()
    assert counts["X"].tolist() == [0, 0, 0]


def test_proportions_come_from_the_noisy_counts(patients):
    terms = {"categories": WARDS, "epsilon": 0.05}
    counts = dp.histogram(patients.ward, stream=dp.SecretStream.from_seed(0), **terms).value
    shares = dp.proportions(patients.ward, stream=dp.SecretStream.from_seed(0), **terms)
    assert counts.sum() != len(patients)
    assert shares.value.tolist() == pytest.approx((counts / counts.sum()).tolist())
    truth = patients.ward.value_counts(normalize=True)
    assert ((shares.value - truth).abs() <= shares.error).all()
    assert shares.error.max() < 0.05
    assert dp.proportions([], categories=WARDS, epsilon=EXACT).value.tolist() == [1 / 3] * 3


def test_a_key_held_by_one_person_never_shows(patients, stream):
    rare = pd.DataFrame({"ward": [f"only {n}" for n in range(5000)], "sex": "F", "age": 117})
    table = pd.concat([rare, patients]).astype({"ward": "category"})
    terms = {"epsilon": 1, "delta": 1e-8, "stream": stream}
    for release in (
        dp.count(table, by="ward", **terms),
        dp.histogram(table.ward, **terms),
        dp.mean(table, "age", bounds=(0, 120), by="ward", **terms),
    ):
        assert release.value.index.tolist() == WARDS
        assert not isinstance(release.value.index, pd.CategoricalIndex)
        assert release.events == (dp.ApproximateDP(epsilon=1, delta=1e-8),)
    pairs = dp.count(table, by=["ward", "sex"], **terms).value
    assert "only" not in repr(pairs.index.levels)
    assert (pairs - patients.value_counts(["ward", "sex"])).abs().max() < 15


def test_a_lone_key_shows_with_probability_near_but_below_delta(stream):
    table = pd.DataFrame({"key": np.arange(40_000)})
    shown = len(dp.count(table, by="key", epsilon=0.2, delta=0.05, stream=stream).value)
    assert 0.05 * math.exp(-0.2) * 0.9 < shown / len(table) < 0.05


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("scale", "delta"), [(1, 1e-6), (20, 1e-9), (0.01, 0.3), (50, 0.9)])
def test_the_threshold_hides_all_of_one_units_keys(scale, delta, rows):
    gap = least_count(Noise("laplace", scale, 1), delta=delta, rows=rows) - rows
    ratio = math.exp(-1 / scale)
    assert rows * ratio**gap / (1 + ratio) <= delta


def test_found_keys_give_away_neither_the_first_row_nor_its_spelling():
    terms = {"by": "key", "epsilon": 5, "delta": 1e-9}
    zeros = dp.count(pd.DataFrame({"key": [9.0, -0.0] + [0.0, 9.0] * 50}), **terms)
    assert [str(key) for key in zeros.value.index] == ["0", "9"]
    ones = dp.count(pd.DataFrame({"key": pd.Series([True] + [1] * 50, dtype=object)}), **terms)
    assert [str(key) for key in ones.value.index] == ["1"]


def test_many_rows_of_one_person_count_only_up_to_the_cap():
    visits = pd.DataFrame({"patient": ["x"] * 500 + ["y", "z", None], "ward": "a"})
    people = dp.People(visits, person="patient", max_rows=3)
    assert dp.count(people, epsilon=EXACT).value == 5
    release = dp.count(people, epsilon=1)
    assert (release.unit, release.sensitivity) == ("person", 3)
    assert dp.count(people, by="ward", epsilon=1, delta=1e-9).value.empty
    assert "'x'" not in repr(people)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, **k: dp.histogram(t, "wart", **k), "Did you mean 'ward'"),
        (lambda t, **k: dp.histogram(t, **k), "one column"),
        (lambda t, **k: dp.histogram(t, "ward", **k), "List those to report, or give a delta"),
        (lambda t, **k: dp.histogram(t, "ward", bins=3, **k), "does not hold numbers"),
        (lambda t, **k: dp.histogram(t, "age", bins=[3, 2], **k), "low < high"),
        (lambda t, **k: dp.histogram(t, "age", bins=[], **k), "two or more edges"),
        (lambda t, **k: dp.histogram(t, "age", bins=3, categories=[1], **k), "not both"),
        (lambda t, **k: dp.histogram(t, "age", bins=9999, by={"cost": range(9999)}, **k), "cells"),
        (lambda t, **k: dp.count(t, by={"ward": ["a", "A"]}, **k), "listed twice"),
        (lambda t, **k: dp.count(t, by=[], **k), "Name one column"),
        (lambda t, **k: dp.count(t, where="age > 3", **k), "must map columns"),
        (lambda t, **k: dp.count(t, where={"ward": None}, **k), "none missing"),
        (lambda t, **k: dp.count(t, neighbors="replace", **k), "Did you mean 'neighbours'"),
        (lambda t, **k: dp.count("patients.csv", **k), "data must be"),
        (lambda t, **k: dp.count([[1, 2]], **k), "one column"),
        (lambda t, **k: dp.count(t[["age", "age"]], **k), "same name"),
        (lambda t, **k: dp.count(dp.People(t, person="id"), **k), "no column 'id'"),
        (lambda t, **k: dp.count(dp.People(t, person="age", max_rows=0), **k), "max_rows"),
        (lambda t, **k: dp.count(t, **k | {"epsilon": 1e-9}), "too small"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(call, message, patients):
    budget = dp.Budget(1)
    with pytest.raises(InputError, match=message):
        call(patients, epsilon=1, budget=budget)
    assert not budget.entries()


@pytest.mark.parametrize("stranger", [None, "ask Ann", 0.5])
@pytest.mark.parametrize(
    "usual",
    [[1, 2, 10], [True, False], ["a", "b"], list(pd.to_datetime(["2020-01-01", "2021-03-04"]))],
)
def test_the_dtype_that_one_cell_gives_a_column_changes_no_answer(usual, stranger):
    def answers(values):
        table = pd.DataFrame({"x": values})
        terms = {"epsilon": 20, "delta": 1e-9, "stream": dp.SecretStream.from_seed(0)}
        releases = [dp.count(table, by="x", **terms), dp.histogram(table, "x", **terms)]
        releases.append(dp.count(table, by={"x": usual}, **terms))
        if "a" not in usual:
            releases.append(dp.histogram(table, "x", bins=[0, 1.5, 18_500, 20_000], **terms))
        return [release.value for release in releases]

    for plain, mixed in zip(answers(usual * 300), answers([stranger, *usual * 300]), strict=True):
        assert repr(plain.index) == repr(mixed.index)
        assert (plain - mixed).abs().max() <= 2


def test_keys_that_differ_in_case_or_padding_are_one_person():
    visits = pd.DataFrame({"patient": ["P1", "p1", " P1", 7, 7.0, "7"]})
    assert dp.count(dp.People(visits, person="patient"), epsilon=EXACT).value == 2


def test_a_printed_release_says_what_its_error_leaves_out(patients):
    for by in (None, {"ward": WARDS}):
        assert "noise alone, not on sampling error" in str(dp.count(patients, by=by, epsilon=1))
