import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.encoding import Encoder, find_encoder, undeclared_columns
from fedsim.data.loading import load_population
from fedsim.data.settings import DataSettings
from fedsim.dp.discovery import TableCounts
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError

ROWS = 3000
LARGEST_FEATURE = 3.5


def population_of(columns, /, **data):
    table = pd.DataFrame(columns)
    if "y" not in table:
        table["y"] = np.arange(len(table)) % 2
    settings = DataSettings(target="y", test_fraction=0, **data)
    return load_population(settings, None, seed=0, supplied=[table])


def fit(population, deviation=0.0, seed=0):
    """`deviation` is the noise on a column's counts, were they all asked for at once."""
    rho = len(undeclared_columns(population.layout)) / (2 * deviation**2) if deviation else np.inf
    allowance = PrivacyFilter(rho=rho, threshold_delta=1e-10)
    table = population.train.table(population.layout)
    counts = TableCounts(table, allowance, SecretStream.from_seed(seed))
    return find_encoder(population.layout, counts, rows=len(table))


def encoded(columns, /, deviation=0.0, seed=0, **data):
    population = population_of(columns, **data)
    encoder = fit(population, deviation, seed)
    return pd.DataFrame(encoder.features(population.train.features), columns=encoder.feature_names)


NORMAL = np.random.default_rng(0).standard_normal(ROWS)
NUMBERS = {
    "standard": NORMAL,
    "age": (60 + 14 * NORMAL).round(),
    "year": (2012 + 5 * NORMAL).round(),
    "temperature": (37 + 0.7 * NORMAL).round(1),
    "pH": (7.4 + 0.07 * NORMAL).round(2),
    "trace": 1e-8 * (5 + NORMAL),
    "debt": -1e9 * (5 + NORMAL),
    "income": np.exp(10 + 1.5 * NORMAL),
    "flag": (NORMAL > 0.3).astype(int),
    "code": np.digitize(NORMAL, [-1, 0, 1]) + 1,
    "with an outlier": np.append(NORMAL[1:], 1e300),
    "date": pd.Timestamp("2021-06-01") + pd.to_timedelta((400 * NORMAL).round(), "D"),
}


@pytest.mark.parametrize("deviation", [0, 15])
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_of_any_size_come_out_centred_and_scaled(name, deviation):
    feature = encoded({"x": NUMBERS[name]}, deviation).x
    assert abs(feature.mean()) < 0.4
    assert 0.6 < feature.std() < 1.4


def test_a_column_is_still_found_when_each_count_is_mostly_noise():
    for seed in range(8):
        feature = encoded({"x": NUMBERS["age"][:600]}, 35, seed).x
        assert abs(feature.mean()) < 1
        assert feature.std() > 0.3


def test_a_rare_amount_is_found_beside_a_narrow_range():
    gains = np.where(NORMAL > 1.4, 7000 * np.exp(0.5 * np.roll(NORMAL, 1)), 0)
    for seed in range(5):
        features = encoded({"gain": gains, "pH": NUMBERS["pH"]}, 10, seed)
        assert features.gain[gains > 0].std() > 0.5
        assert 0.6 < features.pH.std() < 1.4


def test_zero_and_missing_are_features_of_their_own():
    gains = np.where(NORMAL > 1.2, np.exp(8 + np.roll(NORMAL, 1)), 0)
    features = encoded({"gain": gains, "dose": np.where(NORMAL > 0, NORMAL, np.nan)}, 5)
    assert 0.6 < features.gain[gains > 0].std() < 1.4
    assert ((features["gain is not zero"] > 0) == (gains > 0)).all()
    assert ((features["dose is missing"] > 0) == (NORMAL <= 0)).all()
    assert (features.dose[NORMAL <= 0] == 0).all()


def test_common_categories_get_a_feature_and_identifiers_none():
    wards = np.array(["A", "B", "C"])[np.arange(ROWS) % 3]
    features = encoded({"ward": wards, "id": [f"P{row}" for row in range(ROWS)]}, 3)
    assert features.shape[1] == 3
    assert pd.crosstab(wards, features.idxmax(axis=1)).max().tolist() == [ROWS // 3] * 3


def test_identifiers_get_no_feature_even_where_noise_could_hide_categories():
    columns = {"id": [f"P{row}" for row in range(ROWS)], "county": np.arange(ROWS) % 12}
    features = encoded(columns, 45, columns={"county": {"kind": "text"}})
    assert features.filter(like="id ").empty
    assert len(features.drop_duplicates()) >= 10


def test_categories_that_noise_hides_are_still_told_apart():
    wards = np.array(list("ABCDEF"))[np.arange(300) % 6]
    assert len(encoded({"ward": wards}, 100).drop_duplicates()) >= 5


def test_a_table_of_identifiers_alone_is_refused_clearly():
    with pytest.raises(InputError, match="No column"):
        encoded({"id": [f"P{row}" for row in range(ROWS)]})


def test_declared_columns_cost_no_query():
    declared = {"*": {"bounds": [0, 10]}, "ward": {"categories": ["A", "B"]}}
    columns = {"dose": [0, 5, 10, 1e9, None], "ward": ["A", "b", "unique", None, "A"]}
    assert undeclared_columns(population_of(columns, columns=declared).layout) == []
    features = encoded(columns, columns=declared)
    assert features.dose.tolist() == [-2.5, 0, 2.5, 2.5, 0]
    assert features.filter(like="ward").idxmax(axis=1).tolist()[1:4] == [
        "ward = B",
        "ward = another value",
        "ward is missing",
    ]


def test_one_odd_row_changes_no_kind_and_names_no_category():
    columns = {"age": NUMBERS["age"][:200], "ward": ["A", "B"] * 100, "day": NUMBERS["date"][:200]}
    usual = pd.DataFrame(columns).assign(y=NORMAL[:200]).astype(object)
    for odd in ([1e300, "Zed's own", pd.Timestamp("1800"), 1e9], ["n/k", None, "soon", 0.0]):
        changed = usual.copy()
        changed.iloc[7] = odd
        first, second = population_of(usual), population_of(changed)
        assert first.layout == second.layout
        assert "Zed" not in fit(second).model_dump_json()


@given(
    values=st.lists(st.floats(), min_size=4, max_size=20),
    deviation=st.sampled_from([0, 0.5, 30, 1e4, 1e6]),
    seed=st.integers(0, 99),
)
def test_features_are_bounded_whatever_the_rows_and_the_noise(values, deviation, seed):
    features = encoded({"x": values, "n": range(len(values))}, deviation, seed)
    assert (features.abs() <= LARGEST_FEATURE).all().all()


def test_a_regression_target_is_scaled_and_restored():
    population = population_of({"x": NORMAL, "y": 250_000 + 40_000 * NORMAL})
    encoder = fit(population, 15 / np.sqrt(2))  # as two histograms with noise of 15 each
    scaled = encoder.targets(population.train.targets)
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.2)
    assert encoder.predictions(scaled[:, None]) == pytest.approx(population.train.targets)


def test_noise_does_not_cut_the_tails_off_a_bell_curve():
    population = population_of({"x": 250_000 + 40_000 * NORMAL})
    found = [fit(population, 15, seed).columns[0].scale.deviation for seed in range(9)]
    assert np.median(found) == pytest.approx(40_000, rel=0.08)


def test_zeros_that_noise_made_do_not_widen_a_column_far_from_zero():
    population = population_of({"x": NUMBERS["year"]})
    found = [fit(population, 5, seed).columns[0].scale.deviation for seed in range(16)]
    assert found == pytest.approx([5] * 16, rel=0.4)


def test_a_narrow_target_on_few_rows_is_scaled_or_refused():
    few, found = NORMAL[:300], []
    population = population_of({"x": few, "z": few, "y": 1e6 + few})
    for seed in range(40):
        try:
            found.append(fit(population, 7, seed).target.deviation)
        except InputError as error:
            assert "bounds" in str(error)
    assert len(found) >= 35 and min(found) > 0.3 and max(found) < 3


def test_a_saved_encoder_reads_new_rows_in_another_order_and_spelling(tmp_path):
    columns = {"Blood pressure": 130 + 15 * NORMAL, "code": ["007", "V1"] * (ROWS // 2)}
    population = population_of(columns)
    encoder = Encoder.model_validate_json(fit(population).model_dump_json())
    pressure = str(columns["Blood pressure"][0]).replace(".", ",")
    (tmp_path / "new.csv").write_text(f"CODE;other;blood_pressure\n007;x;{pressure}\n")
    expected = encoder.features(population.train.features)[:1]
    assert (encoder.features(tmp_path / "new.csv") == expected).all()
    with pytest.raises(InputError, match=r"no column 'code'. Did you mean 'coda'"):
        encoder.features(pd.DataFrame({"blood pressure": [1], "coda": ["V1"]}))


def test_new_rows_keep_their_places_even_when_empty(tmp_path):
    encoder = fit(population_of({"a": NORMAL, "b": NORMAL}))
    (tmp_path / "new.csv").write_text("a,b\n1,2\n?,?\n3,4\n")
    assert len(encoder.features(tmp_path / "new.csv")) == 3


def test_the_order_of_columns_changes_nothing():
    columns = {"b": NORMAL, "a": NUMBERS["age"]}
    assert encoded(columns, 10).equals(encoded(dict(reversed(columns.items())), 10))


def test_effects_are_in_the_columns_own_units():
    smokes = np.where(np.arange(ROWS) % 4 == 0, "yes", "no")
    population = population_of({"age": NUMBERS["age"], "smokes": smokes})
    encoder, rows = fit(population), population.train.features
    log_odds = 0.03 * NUMBERS["age"] + 0.7 * (smokes == "yes")
    weights = np.linalg.lstsq(np.c_[encoder.features(rows), np.ones(ROWS)], log_odds, 1e-6)[0][:-1]
    effects = {e.name: (e.unit, round(e.change, 2)) for e in encoder.effects(weights, rows)}
    assert effects == {"age": ("per 10 units", 0.3), "smokes = yes": ("against no", 0.7)}
    assert "smokes = yes" in [effect.name for effect in encoder.effects(weights)]


def test_arrays_pass_through_and_a_wrong_shape_is_refused():
    images = np.full((10, 1, 2, 2), 51, np.uint8)
    population = load_population(DataSettings(), None, seed=0, supplied=(images, [0, 1] * 5))
    encoder = fit(population)
    assert encoder.features(images) == pytest.approx(0.2)
    assert encoder.predictions([[0, 1000], [0, 0]]).tolist() == [[0, 1], [0.5, 0.5]]
    with pytest.raises(InputError, match=r"shape \(1, 2, 2\)"):
        encoder.features(images[:, 0])
