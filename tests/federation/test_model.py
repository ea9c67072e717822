import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.errors import InputError


@pytest.mark.parametrize(
    "labels",
    [(0, 1), (-1, 1), (False, True), (0.5, 1.5), (1, 2, 3), ("no", "yes"), ("1", "2a")],
    ids=str,
)
def test_predictions_have_the_targets_own_type(simulate, labels):
    level = np.random.default_rng(0).integers(len(labels), size=1500)
    rows = pd.DataFrame({"x": (level - 0.5) * 4, "y": np.array(labels)[level]})
    model = simulate(rows, data={"target": "y"}, privacy={"epsilon": 8}).model
    predicted = model.predict(rows)
    assert predicted.dtype.kind == np.array(labels).dtype.kind
    assert (predicted == rows["y"]).mean() > 0.6
    assert [(type(each), each) for each in model.classes] == [(type(each), each) for each in labels]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (("01", "02"), ("01", "02")),
        (("1", "1.0"), ("1", "1.0")),
        (("1", "1.5"), (1.0, 1.5)),
        (("7", "(other)"), (7, "(other)")),
    ],
)
def test_a_class_is_a_number_only_if_nothing_is_lost(simulate, names, classes):
    model = simulate(rounds=1).model
    layout = model.encoder.layout.model_copy(update={"classes": names})
    assert (
        replace(model, encoder=model.encoder.model_copy(update={"layout": layout})).classes
        == classes
    )


def patients(rows=3000):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.normal(45, 12, rows).round(),
            "height": rng.normal(170, 9, rows).round(),
            "bill": rng.lognormal(6, 1.2, rows).round(2),
            "sex": rng.choice(["Female", "Male"], rows),
            "ward": rng.choice(["General", "Cardiac", "Burns"], rows, p=[0.6, 0.35, 0.05]),
            "flagged": (rng.random(rows) < 0.03).astype(int),
        }
    )
    table["births"] = np.where(table["sex"] == "Female", rng.integers(4, size=rows), np.nan)
    return table.assign(ill=np.where(table["age"] > 45, "yes", "no"))


DECLARED = {
    "age": {"bounds": [0, 110]},
    "height": {"bounds": [120, 220]},
    "bill": {"bounds": [0, 5000]},
    "sex": {"categories": ["Female", "Male"]},
}


@pytest.fixture(scope="module", params=[{}, DECLARED], ids=["found", "declared"])
def trained(request, tmp_path_factory):
    scenario = {"data": {"target": "ill", "columns": request.param}, "rounds": 2}
    out = tmp_path_factory.mktemp("run")
    return fedsim.run(scenario, data=patients(), engine="local", out=out, reproducible=True)


@pytest.mark.parametrize(
    ("column", "change", "words"),
    [
        ("sex", lambda values: values.str[0], "no known category"),
        ("sex", lambda _: None, "missing"),
        ("age", lambda _: None, "missing"),
        ("age", lambda values: values * 12, "far outside"),
        ("height", lambda values: values / 100, "far outside"),
        ("bill", lambda values: values * 1000, "far outside"),
    ],
)
def test_rows_that_plainly_do_not_fit_are_refused_by_column(trained, column, change, words):
    rows = patients()[:200]
    rows = rows.assign(**{column: change(rows[column])})
    for predict in (trained.model.predict, trained.model.predict_proba):
        with pytest.raises(InputError, match=f"model. In '{column}', [^.]*{words}.*allow_drift"):
            predict(rows)
        assert len(predict(rows, allow_drift=True)) == 200
        assert len(predict(rows[:3])) == 3


@pytest.mark.parametrize(
    "subgroup",
    [
        "sex == 'Female'",
        "sex == 'Male'",
        "age > 75",
        "bill > 6000",
        "ward == 'Burns'",
        "flagged == 1",
    ],
)
def test_a_subgroup_fits(trained, subgroup):
    rows = patients(30_000).query(subgroup)
    assert len(trained.model.predict(rows)) == len(rows) > 100


def test_a_range_that_noise_hid_is_not_held_against_new_rows(simulate):
    rows = patients(300).assign(bill=lambda table: table["bill"] * 1e6)
    model = simulate(rows, data={"target": "ill"}, privacy={"epsilon": 1}, reproducible=True).model
    assert not next(column for column in model.encoder.columns if column.column == "bill").located
    assert len(model.predict(rows)) == 300


def test_the_command_stops_for_drift_unless_told_to_go_on(trained, cli, tmp_path):
    patients()[:50].assign(age=900).to_csv("new.csv", index=False)
    stopped = cli("predict", trained.folder, "new.csv", "--out", "p.csv")
    assert stopped.exit_code == 2
    assert "'age'" in stopped.output and "--allow-drift" in stopped.output
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]
    assert (
        cli("predict", trained.folder, "new.csv", "--out", "p.csv", "--allow-drift").exit_code == 0
    )
    assert len(pd.read_csv("p.csv")) == 50


@pytest.mark.parametrize(("name", "read"), [("p.csv", pd.read_csv), ("p.parquet", pd.read_parquet)])
def test_predictions_written_in_batches_keep_their_rows(trained, cli, monkeypatch, name, read):
    rows = patients(2500).assign(id=[f"p{row}" for row in range(2500)])
    rows.to_csv("new.csv", index=False)
    whole = trained.model.predict_proba(rows)
    monkeypatch.setattr("fedsim.federation.model._VALUES_A_BATCH", 1)
    assert len([*trained.model.batches(rows)]) == 3
    assert cli("predict", trained.folder, "new.csv", "--out", name, "--keep", "id").exit_code == 0
    written = read(name)
    assert written["id"].tolist() == rows["id"].tolist()
    np.testing.assert_allclose(written["probability_yes"], whole[:, 1], atol=1e-6)


def test_many_classes_are_predicted_without_holding_every_probability(simulate, monkeypatch):
    model = simulate(rounds=1, data__generate__classes=200).model
    monkeypatch.setattr("fedsim.federation.model._VALUES_A_BATCH", 1)
    rows = np.zeros((20_000, 4))
    tracemalloc.start()
    model.predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 200 * 8 / 3


def test_more_made_up_rows_than_memory_holds_are_refused_at_once(simulate):
    with pytest.raises(InputError, match=r"would need about [\d,.]+ GB of memory"):
        simulate(data__generate__rows=50_000_000, data__generate__features=2000)


def test_rows_like_the_training_rows_pass_however_much_the_noise_hid():
    from fedsim.federation.drift import check_drift
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.run import assemble

    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {f"c{n}": rng.choice(["left", "right"], 800, p=[0.42, 0.58]) for n in range(16)}
    ).assign(y=rng.integers(0, 2, 800))
    for seed in range(25):
        settings = {"seed": seed, "data.classes": [0, 1]}
        given = assemble(table, target="y", epsilon=0.5, overrides=settings)
        encoder = prepare(*given, reproducible=True).encoder
        assert check_drift(encoder, encoder.read(table)) is None
