"""One row of a file either stops the reading, or changes no public fact and no other row."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fedsim
from fedsim.cli.main import main


@pytest.fixture
def read(monkeypatch):
    """The study that `fedsim.run` would train, or None if reading stops."""
    monkeypatch.setattr("fedsim.workflows.study.execute", lambda study, **_: study)

    def read(path, **options):
        try:
            return fedsim.run(path, **{"target": "y", "reproducible": True, **options})
        except fedsim.InputError:
            return None

    return read


def rows_of(study):
    layout, population = study.plan.metadata.layout, study.population
    parts = [rows.table(layout).astype(object) for rows in (population.train, population.test)]
    return pd.concat(parts).astype({"id": int}).set_index("id").sort_index()


def test_one_row_changes_no_public_fact_and_no_other_row(neighbours, read):
    compared = 0
    for seed in range(40):
        pair = neighbours(seed)
        settings = {"data.names": pair.names, "data.test_fraction": 0}
        first, second = (read(path, overrides=settings) for path in pair.files)
        if first is None or second is None:
            continue
        compared += 1
        assert first.plan.metadata.layout == second.plan.metadata.layout, seed
        assert first.plan.delta == second.plan.delta
        added = pair.changed == sum(first.plan.metadata.rows)
        assert sum(second.plan.metadata.rows) == sum(first.plan.metadata.rows) + added, seed
        others = (rows_of(each).drop(pair.changed, errors="ignore") for each in (first, second))
        pd.testing.assert_frame_equal(*others, obj=f"seed {seed}")
    assert compared >= 33


def test_one_rows_own_text_is_never_named(neighbours, read):
    for pair in map(neighbours, range(1, 24, 4)):
        if study := read(pair.files[1], overrides={"data.names": pair.names}):
            assert pair.odd not in study.encoder.model_dump_json()
            assert "ward = Stroke" in study.encoder.feature_names


def patients(rows=900, **columns):
    rng = np.random.default_rng(0)
    lab = np.sort(rng.uniform(1, 2.6, rows).round(3))
    ill = np.where(lab + rng.normal(0, 0.3, rows) > 1.8, "yes", "no")
    return pd.DataFrame({"id": range(rows), "lab": lab, "y": ill} | columns)


def test_rows_are_dealt_and_split_by_the_seed_only_when_reproducible(read):
    def places(**options):
        rows = read(patients(), **options).population.train
        return dict(zip(rows.features["id"], rows.sites, strict=True))

    assert places() == places()
    first, second = places(reproducible=False), places(reproducible=False)
    both = first.keys() & second.keys()
    assert len(both) / len(first) == pytest.approx(0.8, abs=0.08)
    assert np.mean([first[row] == second[row] for row in both]) == pytest.approx(0.2, abs=0.1)


def test_rows_with_no_target_are_counted_and_add_nothing(tmp_path):
    table = patients(site=np.tile(["a", "b", "c"], 300))
    table.loc[(table.site == "c") | (table.id % 2 == 0), "y"] = None
    options = {"target": "y", "site_column": "site", "engine": "local", "reproducible": True}
    models = []
    for name, rows in {
        "a": table,
        "b": table.assign(lab=table.lab.where(table.y.notna(), 9)),
    }.items():
        result = fedsim.run(rows, ignore=["id"], out=tmp_path / name, **options)
        models.append((tmp_path / name / "model" / "weights.safetensors").read_bytes())
    assert [site.rows for site in result.privacy.sites] == [240] * 3
    assert result.metrics["auc"] > 0.8
    assert models[0] == models[1]


def test_a_small_table_with_a_rare_outcome_needs_no_setting(read):
    for seed in range(10):
        table = patients(800, y=[0] * 750 + [1] * 50, **{f"x{n}": range(800) for n in range(12)})
        assert read(table, overrides={"seed": seed}).plan.metadata.layout.classes == ("0", "1")


def test_what_is_found_never_changes_what_is_spent(read):
    targets = [["yes", "no"] * 450, np.arange(900) % 6, np.arange(900) / 7]
    studies = [read(patients(y=each, ward=each[::-1])) for each in targets]
    assert [study.plan.metadata.layout.outputs for study in studies] == [2, 6, 1]
    assert len({study.plan.planned_events(0) for study in studies}) == 1


def test_one_site_cannot_add_a_class_when_sites_are_the_unit(read):
    table = patients(6000, site=np.arange(6000) // 10)
    table.loc[table.site == 0, "y"] = "transferred"
    settings = {"privacy.unit": "site", "privacy.noise": "central"}
    study = read(table, site_column="site", overrides=settings)
    assert study.plan.metadata.layout.classes == ("no", "yes")


@pytest.mark.parametrize("labels", [("-", "+"), ("-", "A", "B"), ("None", "Mild"), ("NA", "ZA")])
def test_a_mark_is_a_class_where_it_can_be_one(read, labels):
    study = read(patients(y=np.resize(labels, 900)))
    assert {*study.plan.metadata.layout.classes} == {*labels}
    assert len(study.population.train) + len(study.population.test) == 900


@pytest.mark.parametrize("labels", [{"yes": 1, "no": 0}, {"yes": "Y", "no": "N"}], ids=str)
def test_files_that_write_the_outcome_in_two_ways_are_refused(tmp_path, labels):
    table = patients()
    table[::2].to_csv(tmp_path / "north.csv", index=False)
    table[1::2].assign(y=table.y.map(labels)).to_csv(tmp_path / "east.csv", index=False)
    with pytest.raises(fedsim.InputError, match=r"'y'.*east"):
        fedsim.run([tmp_path / "north.csv", tmp_path / "east.csv"], target="y")


def test_a_starter_scenario_declares_nothing_that_it_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = patients(site=np.tile(["a", "b", "c"], 300))
    table.loc[7, ["y", "site"]] = ["withdrew", "secure unit"]
    table.to_csv("rows.csv", index=False)
    arguments = ["init", "rows.csv", "--target", "y", "--site-column", "site"]
    text = CliRunner().invoke(main, arguments).output
    assert "withdrew" not in text and "secure" not in text
    assert tomllib.loads(text)["data"] == {
        "files": ["rows.csv"],
        "target": "y",
        "ignore": [],
        "site_column": "site",
        "columns": {},
    }


def test_a_persons_label_is_found_on_whichever_of_their_rows_has_it(read):
    table = patients(3000, who=np.arange(3000) // 3)
    table.loc[table.id % 3 < 2, "y"] = None
    study = read(table, overrides={"data.person_column": "who"})
    assert study.plan.metadata.layout.classes == ("no", "yes")
