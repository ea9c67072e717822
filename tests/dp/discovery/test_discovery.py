from collections import Counter

import numpy as np
import pandas as pd
import pytest

from fedsim.dp.cells import RawTable
from fedsim.dp.discovery import (
    OTHER,
    NoisyCounts,
    TableCounts,
    find_categories,
    find_classes,
    find_distributions,
    find_kinds,
)
from fedsim.dp.events import ApproximateDP, Gaussian
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import TableNoisySum
from fedsim.dp.queries.axes import Fingerprints
from fedsim.dp.randomness import SecretStream
from fedsim.errors import BudgetExceededError

ROWS = 2400
RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(ROWS)


def allowance(noise=5.0, threshold_delta=1e-10):
    return PrivacyFilter(rho=1 / (2 * noise**2), threshold_delta=threshold_delta)


def classes_of(labels, seeds=12, noise=5.0, **options):
    raw = RawTable.of(pd.DataFrame({"y": labels}))
    found = (
        find_classes(raw, "y", allowance(noise), stream, rows=len(raw), most_share=0.5, **options)
        for stream in map(SecretStream.from_seed, range(seeds))
    )
    return {each and frozenset(each) for each in found}


def drawn(labels, shares=None, rows=ROWS):
    return np.random.default_rng(1).choice(np.array(labels, object), rows, p=shares)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0] * 600 + [1] * 40, ["0", "1"]),
        ([0] * 639 + [1], ["0", "1"]),
        ([1] * 600 + [2] * 40, ["1", "2"]),
        (["No"] * 300 + ["Yes"] * 3, ["No", "Yes"]),
        ([True] * 300 + [False] * 9, ["True", "False"]),
        (["yes", "no"] * 50, ["no", "yes"]),
        (drawn(["yes", "no", "NA"]), ["no", "yes"]),
        (drawn(["yes", "no", "unknown"]), ["no", "yes", "unknown"]),
        (drawn([0, 1, "withdrew"], [0.6, 0.37, 0.03]), ["0", "1"]),
        (drawn(["<=50K", ">50K"]), ["<=50K", ">50K"]),
        (drawn(range(10)), map(str, range(10))),
        (drawn([0, 5, 10]), ["0", "5", "10"]),
        (drawn([100, 200, 300]), ["100", "200", "300"]),
        (drawn([0.5, 1.5]), ["0.5", "1.5"]),
        (["A"] * 600 + ["B"] * 20, ["A", OTHER]),
        (["A", "B"] * 900 + [f"rare {row}" for row in range(300)], ["A", "B", OTHER]),
    ],
    ids=range(16),
)
def test_classes_are_found(labels, expected):
    assert classes_of(list(labels)) == {frozenset(expected)}


@pytest.mark.parametrize(
    "labels",
    [
        NORMAL,
        (50 + 15 * NORMAL).round(),
        np.where(NORMAL > 1.3, np.exp(7 + np.roll(NORMAL, 1)), 0),
        np.random.default_rng(0).negative_binomial(1, 0.08, ROWS),
    ],
    ids=["normal", "whole", "mostly zero", "counts"],
)
def test_many_numbers_make_a_regression(labels):
    assert classes_of(labels) == {None}


def test_a_hundred_even_indices_are_classes_only_where_they_may_be():
    labels = np.arange(6000) % 100
    assert classes_of(labels, most_indices=1000) == {frozenset(map(str, range(100)))}
    assert classes_of(labels) == {None}
    assert classes_of(RNG.poisson(40, 6000), most_indices=1000) == {None}


@pytest.mark.parametrize("own", ["withdrew after a positive test", 47, 2, 0.123])
@pytest.mark.parametrize("common", [[0, 1], ["yes", "no"], ["A", "B", "C"]])
def test_one_rows_label_names_no_class_and_turns_no_task(common, own):
    assert classes_of([own, *drawn(common)], seeds=5) == {frozenset(map(str, common))}


def test_identifiers_have_no_classes():
    assert classes_of([f"P{row}" for row in range(500)]) == {()}


def test_kinds_follow_most_cells_and_never_one():
    days = pd.date_range("2020-01-01", periods=ROWS).strftime("%Y-%m-%d").tolist()
    table = pd.DataFrame(
        {
            "number": ["refused", *NORMAL[1:]],
            "date": ["soon", *days[1:]],
            "text": [7, *drawn(["A", "B"])[1:]],
            "codes": drawn(["1", "2", "3a"]),
            "sparse text": np.where(NORMAL > 0.8, "yes", None),
            "one date": ["2021-03-04", *[None] * (ROWS - 1)],
            "one word": ["overdose", *[None] * (ROWS - 1)],
        }
    )
    raw = RawTable.of(table)
    for seed in range(10):
        stream = SecretStream.from_seed(seed)
        found = find_kinds(raw, raw.names, allowance(), stream, rows=ROWS, most_share=0.25)
        assert [*found.values()] == ["number", "date", "text", "text", "text", "number", "number"]


def test_a_wide_table_stays_numeric_when_noise_rivals_its_rows():
    raw = RawTable.of(pd.DataFrame(RNG.random((100, 400))))
    stream = SecretStream.from_seed(0)
    found = find_kinds(raw, raw.names, allowance(), stream, rows=100, most_share=0.25)
    assert Counter(found.values())["number"] >= 396


SPREADS = {
    "standard": NORMAL,
    "year": (1993.5 + 1.7 * NORMAL).round(),
    "pH": 7.4 + 0.07 * NORMAL,
    "trace": 1e-8 * (5 + NORMAL),
    "offset": 1e6 + NORMAL,
    "unix time": 1.7e9 + 1e6 * NORMAL,
    "debt": -1e9 * (5 + NORMAL),
}


@pytest.mark.parametrize("noise", [1e-6, 6.0])
def test_distributions_are_found_at_any_size_and_offset(noise):
    table = pd.DataFrame(SPREADS)
    for seed in range(4):
        counts = TableCounts(table, allowance(noise), SecretStream.from_seed(seed))
        found = find_distributions(counts, list(table), rows=ROWS, share=1 / len(SPREADS))
        for name, values in SPREADS.items():
            low, middle, high = np.quantile(found[name].quantiles(with_zeros=True), [0.1, 0.5, 0.9])
            assert abs(middle - values.mean()) < 0.5 * values.std(), name
            assert (high - low) / 2.56 / values.std() == pytest.approx(1, abs=0.35), name


@pytest.mark.parametrize("across_sites", [False, True])
def test_common_categories_are_named_and_a_lone_one_is_not(across_sites):
    table = pd.DataFrame({"ward": ["Zed's own", *drawn(["Cardiac", "General", "Stroke"])]})
    stream = SecretStream.from_seed(0)
    counts = TableCounts(table, allowance(), stream)
    if across_sites:
        counts = NoisyCounts(TableNoisySum(table, stream=stream), allowance(threshold_delta=0))
    found = find_categories(counts, ["ward"], rows=ROWS, share=1.0, most=100)["ward"]
    assert found.axis.values == ("Cardiac", "General", "Stroke")
    assert found.answer.values[:3] == pytest.approx(ROWS / 3, rel=0.1)


def test_a_lone_value_passes_the_threshold_no_more_often_than_was_booked():
    table = pd.DataFrame({"id": [f"P{row}" for row in range(20_000)]})
    counts = TableCounts(table, allowance(threshold_delta=0.04), SecretStream.from_seed(0))
    named = len(counts.above_threshold(Fingerprints(column="id", numeric=False), 0.5))
    assert 0.01 * len(table) < named < 0.02 * len(table)


def test_shares_make_up_the_booked_gaussian_and_never_more():
    events = [Gaussian(noise_multiplier=6, count=4), ApproximateDP(epsilon=0, delta=1e-9)]
    privacy_filter = PrivacyFilter.of(events)
    assert privacy_filter.threshold_delta == 1e-9
    zeros = np.zeros((2, 20_000), np.int64)
    answer = privacy_filter.perturb(zeros, share=0.5, stream=SecretStream.from_seed(0))
    assert answer.values.std() == pytest.approx(3 * 2, rel=0.02)
    with pytest.raises(BudgetExceededError):
        privacy_filter.pay([0.3, 0.21])
    assert privacy_filter.left == 0.5


@pytest.mark.parametrize("rows", [400, 800, 2400])
def test_counts_that_fade_into_the_noise_are_a_regression(rows):
    assert classes_of(np.random.default_rng(0).geometric(0.25, rows)) == {None}


@pytest.mark.parametrize("labels", [("normal", "pneumonia"), ("control", "autism")])
def test_a_label_with_many_partners_invents_none(labels):
    for classes in classes_of([labels[0]] * 140 + [labels[1]] * 20, noise=4):
        assert classes <= {*labels, OTHER}


def test_a_gap_between_two_codes_is_no_class():
    assert classes_of([2, 4] * 80, noise=4) == {frozenset({"2", "4"})}
