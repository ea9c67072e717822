"""Learning each column, and writing it back."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedsim.dp.discovery import NoisyCounts, frequent_values
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import TableNoisySum
from fedsim.dp.queries.axes import Fingerprints
from fedsim.dp.randomness import SecretStream
from fedsim.dp.synthetic import AIM, fit, load
from fedsim.errors import InputError

ROWS = 8000


def copy_of(values, fitted, **options):
    return fitted(pd.DataFrame({"x": values}), **options).sample(seed=0).x


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(0, 1, ROWS),
        lambda rng: rng.normal(-4e9, 1e8, ROWS),
        lambda rng: rng.normal(40.75, 0.03, ROWS).round(4),
        lambda rng: rng.lognormal(-12, 2, ROWS),
        lambda rng: rng.integers(1990, 2025, ROWS),
        lambda rng: np.where(
            rng.random(ROWS) < 0.5, rng.normal(5, 1, ROWS), 1e6 + rng.random(ROWS) * 1e5
        ),
    ],
    ids=["normal", "huge", "narrow", "tiny", "years", "two scales"],
)
def test_numbers_of_any_scale_are_learned_without_bounds(draw, fitted):
    real = draw(np.random.default_rng(0))
    made = np.sort(copy_of(real, fitted))
    points = np.quantile(real, np.linspace(0.02, 0.98, 49))
    below = [np.searchsorted(np.sort(each), points, "right") / len(each) for each in (real, made)]
    assert np.abs(below[0] - below[1]).max() < 0.04


def test_spikes_anywhere_survive_exactly(fitted):
    rng = np.random.default_rng(0)
    real = rng.choice([-9999, 123.45, np.nan], ROWS, p=[0.1, 0.2, 0.7])
    made = copy_of(np.where(np.isnan(real), rng.normal(120, 30, ROWS).round(2), real), fitted)
    assert (made == -9999).mean() == pytest.approx(0.1, abs=0.015)
    assert (made == 123.45).mean() == pytest.approx(0.2, abs=0.015)


def test_coded_categories_yield_only_their_codes(fitted):
    rng = np.random.default_rng(0)
    schema = {"x": {"categories": list(range(50))}}
    made = copy_of([*rng.integers(0, 50, ROWS), *[77] * 800], fitted, schema=schema)
    assert made.dtype == "int64"
    assert set(made) == set(range(50))
    assert set(copy_of(rng.choice([3, 6, 700], ROWS), fitted)) == {3, 6, 700}


def test_declared_bounds_and_missing_marks_are_kept(fitted):
    real = np.random.default_rng(0).choice([0, -50, 120, 180.5, 900], ROWS)
    made = copy_of(real, fitted, schema={"x": {"bounds": [100, 300], "missing": [0]}})
    assert made.isna().mean() == pytest.approx(0.2, abs=0.02)
    assert made.dropna().between(100, 300).all()


def test_every_common_dtype_comes_back(fitted):
    rng = np.random.default_rng(0)
    whole, words = rng.integers(0, 120, ROWS), rng.choice(["=a", "Zoë", "7"], ROWS)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(whole, unit="D")
    blank = rng.random(ROWS) < 0.3
    table = pd.DataFrame(
        {
            **{name: whole.astype(name) for name in ("int8", "uint64", "float32")},
            **{name: pd.Series(words, dtype=name) for name in ("object", "string", "category")},
            "Int32": pd.Series(whole, dtype="Int32").mask(blank),
            "boolean": pd.Series(whole > 60, dtype="boolean").mask(blank),
            "day": pd.Series(days).mask(blank),
            "moment": (days + pd.to_timedelta(rng.random(ROWS), unit="D")).tz_localize(
                "Asia/Tokyo"
            ),
            "constant": 5.5,
            "blank": np.nan,
        }
    )
    rows = fitted(table, method="independent", public_dtypes=True).sample(seed=0)
    assert rows.dtypes.astype(str).to_dict() == table.dtypes.astype(str).to_dict()
    assert rows.isna().mean().to_numpy() == pytest.approx(table.isna().mean().to_numpy(), abs=0.03)
    assert set(rows.object) == set(rows.category) == set(words)
    assert set(rows.constant) == {5.5}
    assert rows.day.dt.normalize().equals(rows.day)
    assert abs(rows.moment.median() - table.moment.median()) < pd.Timedelta(days=6)


@given(
    st.lists(st.floats(), min_size=1, max_size=8),
    st.sampled_from([0.01, 30, math.inf]),
    st.sampled_from([(-1e-3, 1e-3), (0.2, 0.7), (0, 1), (-1e15, 1e15)]),
)
def test_any_few_numbers_give_rows_within_declared_bounds(values, epsilon, bounds):
    table, stream = pd.DataFrame({"x": values, "y": values[::-1]}), SecretStream.from_seed(0)
    generator = fit(table, epsilon=epsilon, schema={"*": {"bounds": bounds}}, stream=stream)
    assert generator.sample(20, seed=0).x.dropna().between(*bounds).all()


def test_too_few_rows_for_bounds_names_the_column_and_the_remedy(fitted):
    with pytest.raises(InputError, match=r"bounds of 'weight'.*Declare them"):
        fitted(pd.DataFrame({"weight": [60.5, 70, 80, 90] * 2}), epsilon=0.01)


def test_two_columns_of_ten_thousand_categories_make_a_small_model(fitted):
    codes = np.random.default_rng(0).integers(0, 10_000, 20_000)
    schema = {"*": {"categories": list(range(10_000))}}
    generator = fitted(pd.DataFrame({"a": codes, "b": codes}), epsilon=100, schema=schema)
    assert sum(each.size for each in generator.model.arrays().values()) < 20_000
    assert generator.sample(seed=0).a.nunique() > 5000


def test_noisy_sums_alone_spell_out_frequent_values():
    texts = ["Married-civ-spouse", "ß", "東京都", "x" * 70]
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"t": rng.choice(texts, ROWS), "n": rng.choice([-0.0, 0, 1e-7, -99.5], ROWS)}
    )
    table.loc[:999, "t"] = [f"ID-{number:05}" for number in range(1000)]
    axes = [Fingerprints(column="t", numeric=False), Fingerprints(column="n", numeric=True)]
    sums = TableNoisySum(table, stream=SecretStream.from_seed(0))
    found = frequent_values(NoisyCounts(sums, PrivacyFilter(rho=0.003)), dict.fromkeys(axes, 0.5))
    assert set(found[axes[0]]) == set(texts)
    assert next(iter(found[axes[1]])) == 0
    assert set(found[axes[1]]) == {0, 1e-7, -99.5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"epsilon": 1e-9}, "epsilon must be from"),
        ({"delta": 0}, "delta"),
        ({"method": "mts"}, "Did you mean 'mst'"),
        ({"schema": {"Age": {"bounds": [0, 1]}}}, "Did you mean 'age'"),
        ({"method": AIM(target="il")}, "Did you mean 'ill'"),
        ({"public_rows": 0}, "public_rows"),
    ],
)
def test_mistakes_are_named(options, message, people, fitted):
    with pytest.raises(InputError, match=message):
        fitted(people, **options)


def test_unusable_tables_and_sizes_are_refused(people, fitted):
    wide = pd.DataFrame(np.zeros((1, 301))).add_prefix("c")
    for table in (people.to_numpy(), people[["age", "age"]], people[[]], wide):
        with pytest.raises(InputError):
            fitted(table)
    generator = fitted(people[["ill"]])
    for rows in (-1, 1.5, 10**10):
        with pytest.raises(InputError, match="rows"):
            generator.sample(rows)


def test_files_that_are_not_whole_generators_are_refused(people, fitted, tmp_path):
    generator = fitted(people[["ill", "job"]])
    saved, arrays = generator.save(tmp_path / "g").read_bytes(), generator.model.arrays()
    card = generator.card.model_dump(mode="json")

    def stored(arrays, card):
        return safetensors.numpy.save(arrays, {"fedsim.generator": json.dumps(card)})

    for contents, message in [
        (saved[:-9], "damaged"),
        (b"a,b\n1,2\n", "not a saved generator"),
        (safetensors.numpy.save(arrays), "not a saved generator"),
        (stored(arrays | {"0.drawn": np.array([7])}, card), "damaged"),
        (stored(arrays | {"0.chances": arrays["0.chances"] * np.nan}, card), "damaged"),
        (stored(arrays, card | {"format": 2}), "format"),
    ]:
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(InputError, match=message):
            load(tmp_path / "bad")
    with pytest.raises(InputError, match="Cannot read"):
        load(tmp_path / "absent")
