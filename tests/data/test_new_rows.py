"""New rows are read by their own file's evidence, and take the training files' names if need be."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.data.new_rows import read_features
from fedsim.data.options import ReadingOptions
from fedsim.data.population import Layout
from fedsim.dp.schema import Column
from fedsim.errors import InputError
from fedsim.workflows.predict import write_predictions

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"age": RNG.integers(20, 90, 400), "lab": RNG.integers(1001, 2999, 400) / 1000}
)
TABLE["ill"] = np.where(TABLE.lab > 2, "yes", "no")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headerless")
    TABLE.to_csv(folder / "rows.csv", index=False, header=False)
    data = {"files": [str(folder / "rows.csv")], "target": "ill", "names": list(TABLE)}
    scenario = {"data": data, "rounds": 2, "engine": {"name": "local"}, "privacy": {"epsilon": 8}}
    fedsim.run(scenario, out=folder / "run")
    return fedsim.load_model(folder / "run")


def test_a_model_s_names_serve_a_file_with_no_header_and_yield_to_a_header(model, tmp_path):
    path, expected = tmp_path / "new.csv", model.predict_proba(TABLE)
    for table, header in ((TABLE, True), (TABLE[["lab", "age"]], True), (TABLE, False)):
        table.to_csv(path, index=False, header=header)
        np.testing.assert_array_equal(model.predict_proba(path), expected)
    write_predictions(model, path, tmp_path / "out.csv", keep=["age"])
    assert pd.read_csv(tmp_path / "out.csv").age.tolist() == TABLE.age.tolist()


def test_predictions_take_reading_options(model, tmp_path):
    TABLE.to_csv(path := tmp_path / "new.csv", index=False, sep=";", float_format="%.3f")
    with pytest.raises(InputError, match="--decimal"):
        model.predict(path)
    reading = ReadingOptions(decimal=".")
    assert model.predict(path, reading=reading).tolist() == model.predict(TABLE).tolist()
    assert (model.predict_proba(path, reading=reading) == model.predict_proba(TABLE)).all()


@pytest.mark.parametrize(("name", "kind"), [("ill", "number"), ("lab", "date")])
def test_a_kind_that_noise_may_have_chosen_is_not_held_against_new_rows(name, kind):
    layout = Layout(columns={"age": "number", name: kind}, target="y", task="regression")
    table = read_features(TABLE, layout, unsure=["age", name])
    assert table[name].isna().all() and table.age.tolist() == TABLE.age.tolist()
    declared = layout.model_copy(update={"declared": {name: Column(kind=kind)}})
    for known, unsure in ((layout, ["age"]), (declared, [name])):
        with pytest.raises(InputError, match=f"'{name}' should hold {kind}s"):
            read_features(TABLE, known, unsure=unsure)
