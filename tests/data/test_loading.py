import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.dealing import split_pool
from fedsim.data.loading import load_population
from fedsim.data.reading import Hints
from fedsim.data.settings import DataSettings, PartitionSettings
from fedsim.data.shuffling import Shuffle
from fedsim.data.site_tables import read_site_tables
from fedsim.data.tables import site_pool
from fedsim.errors import InputError
from fedsim.settings import parse


def load_site(data, path, *, name, layout, seed):
    pool = site_pool(path, data, name=name, layout=layout)
    return split_pool(pool, Shuffle(seed=seed)).population(layout)


def patients(rows=120, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "row": np.arange(rows),
            "hospital": rng.choice(["north", "south", "NA"], rows),
            "person": rng.integers(0, rows // 3 + 1, rows),
            "sex": rng.choice(["F", "M"], rows),
            "ill": rng.choice(["yes", "no"], rows),
        }
    )


def load(supplied=None, partition=None, seed=0, **data):
    data = data if "generate" in data else {"target": "ill", **data}
    partition = None if partition is None else PartitionSettings(**partition)
    return load_population(DataSettings(**data), partition, seed=seed, supplied=supplied)


def sizes(population):
    sites = len(population.site_names)
    return (population.train.counts(sites) + population.test.counts(sites)).tolist()


def test_one_table_goes_to_five_equal_sites_with_a_fifth_held_out():
    population = load(patients(100))
    assert sizes(population) == [20] * 5
    assert population.test.counts(5).tolist() == [4] * 5
    assert population.layout.classes == ("no", "yes")
    assert list(population.train.table(population.layout)) == list(patients())


@given(
    kind=st.sampled_from(["iid", "dirichlet", "label_sorted", "sizes"]),
    sites=st.integers(1, 30),
    spare=st.integers(0, 60),
    seed=st.integers(0, 99),
)
def test_every_row_is_used_once_and_every_site_trains(kind, sites, spare, seed):
    rows = sites + spare + 1
    pair = (np.arange(rows, dtype=float)[:, None], np.arange(rows) % 2)
    population = load(pair, {"kind": kind, "sites": sites, "alpha": 0.01}, seed)
    used = np.concatenate([population.train.features, population.test.features]).ravel()
    assert sorted(used) == list(range(rows))
    assert population.train.counts(sites).min() >= 1
    assert (np.diff(population.train.sites) >= 0).all()
    assert (population.train.features[:, 0] % 2 == population.train.targets).all()


def test_a_smaller_alpha_gives_each_site_fewer_classes():
    def commonest_share(**partition):
        generate = {"rows": 1000, "classes": 10}
        train = load(None, {"sites": 10, **partition}, generate=generate).train
        return pd.crosstab(train.sites, train.targets).max(axis=1).sum() / len(train)

    assert commonest_share(kind="dirichlet", alpha=0.01) > 0.55
    assert commonest_share(kind="label_sorted") > 0.55
    assert commonest_share(kind="dirichlet", alpha=100) < 0.25


def test_extreme_skew_over_many_sites_leaves_none_empty():
    partition = {"kind": "dirichlet", "alpha": 0.01, "sites": 100}
    found = sizes(load(None, partition, generate={"rows": 1000, "classes": 10}))
    assert (sum(found), min(found)) == (1000, 1)


def test_sizes_are_given_or_heavy_tailed():
    given_sizes = {"kind": "sizes", "sizes": [1000, 500, 200, 100, 50]}
    assert sizes(load(None, given_sizes, generate={})) == [1000, 500, 200, 100, 50]
    tailed = sizes(load(None, {"kind": "sizes", "sites": 3}, generate={"rows": 11100}))
    assert tailed == [10000, 1000, 100]


def test_the_split_reads_no_values():
    first, second = (load(patients(seed=seed), seed=4) for seed in (1, 2))
    assert first.test.features.row.tolist() == second.test.features.row.tolist()
    assert first.test.features.row.tolist() != load(patients(), seed=5).test.features.row.tolist()


@pytest.mark.parametrize("person_column", [None, "person"])
def test_a_site_alone_holds_out_the_rows_that_a_simulation_does(person_column, tmp_path):
    table = patients()
    table.loc[table.hospital == "south", "ill"] = "no"
    data = DataSettings(target="ill", site_column="hospital", person_column=person_column)
    whole = load_population(data, None, seed=3, supplied=table)
    assert whole.site_names == ("NA", "north", "south")
    own = table[table.hospital == "south"].drop(columns="hospital")
    own.iloc[:, ::-1].to_csv(tmp_path / "own.csv", index=False)
    site = load_site(data, tmp_path / "own.csv", name="south", layout=whole.layout, seed=3)
    assert site.layout == whole.layout
    for alone, simulated in ((site.train, whole.train), (site.test, whole.test)):
        assert alone.features.row.tolist() == simulated.of_sites([2]).features.row.tolist()
        assert not alone.targets.any()


def test_a_site_cannot_bring_a_class_that_was_not_agreed(tmp_path):
    layout = load(patients()).layout
    patients().assign(ill="maybe").to_csv(tmp_path / "own.csv", index=False)
    with pytest.raises(InputError, match="'maybe', which is not among its classes"):
        load_site(DataSettings(), tmp_path / "own.csv", name="own", layout=layout, seed=0)


def test_a_site_of_one_row_trains_on_it():
    population = load({"big": patients(), "tiny": patients()[:1]}, test_fraction=0.9)
    assert population.train.counts(2)[1] == 1


def test_persons_are_dealt_and_held_out_whole():
    population = load(patients(600), person_column="person")
    train = population.train
    assert not set(train.persons) & set(population.test.persons)
    assert pd.Series(train.sites).groupby(train.persons).nunique().max() == 1
    assert train.counts(5, persons=True).sum() == len(set(train.persons))
    assert 0.1 < len(population.test) / 600 < 0.3
    assert "person" not in population.layout.columns


def test_long_person_keys_stay_apart(tmp_path):
    path = tmp_path / "visits.csv"
    patients().assign(person=[f"{10**19 + row}" for row in range(120)]).to_csv(path, index=False)
    assert (
        len(set(load(files=[path], person_column="person", test_fraction=0).train.persons)) == 120
    )
    cells, _ = read_site_tables(path, Hints(), sites=2, person_column="person")
    assert cells.raw.column("person", "text").nunique() == 120


def test_a_held_out_site_takes_its_persons_out_of_all_training():
    options = {"site_column": "hospital", "test_sites": ["south"], "person_column": "person"}
    population = load(patients(), **options)
    assert population.test_sites == (2,)
    assert not set(population.train.persons) & set(population.test.persons)


def test_the_group_column_follows_its_rows_and_stays_a_feature():
    test = load(patients(), group_column="sex").test
    assert test.groups.tolist() == test.features.sex.tolist()


@pytest.mark.parametrize(
    ("labels", "options", "classes", "indices"),
    [
        ([">50K", "<=50K.", "<=50K", "<=50K"], {}, ("<=50K", ">50K"), [1, 0, 0, 0]),
        (["Yes", "yes ", "Yes", "NO"], {}, ("No", "Yes"), [1, 1, 1, 0]),
        ([True, False, True, True], {}, ("false", "true"), [1, 0, 1, 1]),
        (["fraud", "not fraud"] * 2, {}, ("not fraud", "fraud"), [1, 0, 1, 0]),
        (["None", "Mild"] * 2, {}, ("None", "Mild"), [0, 1, 0, 1]),
        ([10.0, 2.0, -1.0, 2.0], {}, ("-1", "2", "10"), [2, 1, 0, 1]),
        (["bad", "good"] * 2, {"positive": "bad"}, ("good", "bad"), [1, 0, 1, 0]),
        ([0, 1, 2, 3], {"positive": [1, 2]}, ("not 1 or 2", "1 or 2"), [0, 1, 1, 0]),
        (["b"] * 4, {"classes": ["b", "a"]}, ("b", "a"), [0, 0, 0, 0]),
        ([0.5, 1.5, 2.5, 9], {}, (), [0.5, 1.5, 2.5, 9]),
        ([1, 2, 3, 4], {"task": "regression"}, (), [1, 2, 3, 4]),
    ],
)
def test_classes_have_the_positive_one_last(labels, options, classes, indices):
    population = load([pd.DataFrame({"x": range(4), "ill": labels})], test_fraction=0, **options)
    assert population.layout.classes == classes
    assert population.train.targets.tolist() == indices


@pytest.mark.parametrize("labels", [["yes", None, "no"], [0.5, np.inf, 1.5]])
def test_rows_without_a_target_are_left_out_with_a_note(labels):
    population = load([pd.DataFrame({"x": range(3), "ill": labels})], test_fraction=0)
    assert population.train.features.x.tolist() == [0, 2]
    assert "1 rows have no 'ill'" in population.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "il"}, "data.target: .* no column 'il'. Did you mean 'ill'"),
        ({"target": None}, "Name the column to predict"),
        ({"ignore": ["sexx"]}, "data.ignore: .* Did you mean 'sex'"),
        ({"columns": {"rwo": {"bounds": [0, 1]}}}, "data.columns: .* no column 'rwo'"),
        ({"positive": "yess"}, "Did you mean 'yes'"),
        ({"task": "regression"}, "is text"),
        ({"site_column": "hospital", "test_sites": ["suoth"]}, "Did you mean 'south'"),
        ({"site_column": "sex", "test_sites": ["F", "M"]}, "No rows are left"),
        ({"site_column": "hospital", "partition": {}}, "not both"),
        ({"partition": {"sites": 121}}, "cannot fill 121 sites"),
        ({"features": ["ill"]}, "no column left"),
    ],
)
def test_a_mistake_names_its_key_and_remedy(options, message):
    with pytest.raises(InputError, match=message):
        load(patients(), **options)


def test_site_files_are_named_and_checked(tmp_path):
    files = [tmp_path / name for name in ("north.csv", "south.csv")]
    patients().to_csv(files[0], index=False)
    patients()[:7].assign(note="extra").to_csv(files[1], index=False)
    assert load(files=files, ignore=["note"]).site_names == ("north", "south")
    with pytest.raises(InputError, match=r"south.csv has a column 'note'"):
        load(files=files)
    with pytest.raises(InputError, match=r"north.csv twice"):
        load(files=[files[0], files[0]])
    patients()[:0].to_csv(files[1], index=False)
    with pytest.raises(InputError, match=r"south.csv has no rows"):
        load(files=files)


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(InputError, match="one source of rows"):
        parse(DataSettings, {"dataset": "heart", "generate": {}}, source="scenario")
    with pytest.raises(InputError, match="disagree"):
        parse(PartitionSettings, {"kind": "sizes", "sites": 3, "sizes": [1]}, source="scenario")


def test_arrays_keep_their_form_and_must_be_finite():
    labels = np.arange(10) % 2
    assert load((np.ones((10, 3, 4, 4), np.uint8), labels)).layout.array.divisor == 255
    assert load((np.ones((10, 7), np.int32), labels)).layout.array.dtype == "int64"
    assert load((patients(10).drop(columns="ill"), labels)).layout.columns["sex"] == "text"
    vectors = np.ones((10, 3))
    with pytest.raises(InputError, match="the same form"):
        load([(vectors, labels), (vectors[:, :2], labels)])
    vectors[6, 1] = np.nan
    with pytest.raises(InputError, match="row 6 has NaN"):
        load((vectors, labels))


def fitted_direction(rows):
    direction = np.linalg.lstsq(rows.features - rows.features.mean(axis=0), rows.targets)[0]
    return direction / np.linalg.norm(direction)


def linear_accuracy(**generate):
    population = load(generate={"rows": 4000, "features": 8, **generate})
    guesses = population.test.features @ fitted_direction(population.train) > 0
    return (guesses == population.test.targets).mean()


def test_generated_labels_are_as_hard_as_asked():
    assert linear_accuracy() > 0.97
    assert 0.65 < linear_accuracy(signal=1) < 0.8
    assert 0.75 < linear_accuracy(label_noise=0.4) < 0.85
    assert linear_accuracy(nonlinearity=1) < 0.58
    rare = load(generate={"positive_rate": 0.05, "signal": 2}).train.targets
    assert rare.mean() == pytest.approx(0.05, abs=0.005)


def test_generated_sites_and_groups_differ_as_asked():
    train = load(generate={"different_site": "site-5", "difference": 2}).train
    first, second, last = (fitted_direction(train.of_sites([site])) for site in (0, 1, 4))
    assert first @ second > 0.95 > 0 > first @ last
    train = load(generate={"shift": 2, "features": 200, "rows": 500}).train
    assert train.of_sites([0]).features.mean(axis=0).std() == pytest.approx(2, rel=0.15)
    train = load(generate={"groups": {"most": 4, "few": 1}, "rows_per_person": 4}).train
    assert (train.groups == "few").mean() == pytest.approx(0.2, abs=0.04)
    assert len(train) / len(set(train.persons)) == pytest.approx(4, rel=0.1)
    assert train.features[train.groups == "most"].std() == pytest.approx(1, rel=0.05)


def test_separate_test_rows_leave_all_rows_to_training():
    population = load(None, {"sites": 10}, generate={"rows": 1000, "test_rows": 200})
    assert population.train.counts(10).tolist() == [100] * 10
    assert len(pickle.loads(pickle.dumps(population)).test) == 200


def test_separate_test_rows_keep_each_person_at_one_site():
    test = load(generate={"rows": 500, "test_rows": 300, "rows_per_person": 4}).test
    assert pd.Series(test.sites).groupby(test.persons).nunique().max() == 1


def test_a_large_table_keeps_its_columns_in_single_precision(monkeypatch):
    monkeypatch.setattr("fedsim.data.pool.MOST_CELLS_IN_DOUBLE_PRECISION", 10)
    features = load([patients().assign(huge=1e300)], test_fraction=0).train.features
    assert list(features) == ["row", "hospital", "person", "sex", "huge"]
    assert features.row.dtype == np.float32
    assert features.row.tolist() == list(range(120))
    assert np.isfinite(features.huge).all()


def test_generated_rows_need_no_pandas_and_bundled_sets_no_scikit_learn():
    script = """
import sys
from fedsim.data.encoding import unmeasured_encoder
from fedsim.data.loading import DataSettings, load_population
population = load_population(DataSettings(generate={}), None, seed=0)
encoder = unmeasured_encoder(population.layout)
encoder.features(population.train.features)
load_population(DataSettings(dataset="digits"), None, seed=0)
sys.exit(bool({"pandas", "sklearn", "torch"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
