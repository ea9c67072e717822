"""Regressions as [[analysis]] tables: simulated, with dropouts, and deployed."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit

import fedsim
from fedsim.errors import InputError

LOGISTIC = {"name": "odds", "kind": "glm", "outcome": "Died", "family": "logistic"}
LOGISTIC |= {"features": ["Age", "arm"], "reference": {"Arm": "placebo"}}
HAZARDS = {"name": "hazards", "kind": "proportional_hazards", "time": "days", "event": "left"}
HAZARDS |= {"horizon": 300, "features": ["age", "arm"], "interactions": ["AGE:arm"]}
TRUTHS = {
    "odds": {"Intercept": -2.0, "age": 0.03, "arm[drug]": -0.5},
    "hazards": {"age": 0.02, "arm[placebo]": 0.0, "age:arm[placebo]": 0.0},
}
TOWNS = ["Ayr", "Bath", "Cork", "Derry", "Ely", "Fife", "Goole"]
COLUMNS = {
    "age": {"bounds": [18, 100]},
    "arm": {"categories": ["drug", "placebo"]},
    "died": {"categories": ["N", "Y"]},
    "left": {"categories": [0, 1]},
    "days": {"kind": "number"},
}


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    random, rows = np.random.default_rng(0), 6000
    age, is_drug = random.uniform(30, 90, rows), random.random(rows) < 0.5
    days = random.exponential(1000 * np.exp(-0.02 * age))
    table = pd.DataFrame({"age": age, "arm": np.where(is_drug, "drug", "placebo")})
    table["died"] = np.where(random.random(rows) < expit(0.03 * age - 2 - is_drug / 2), "Y", "N")
    table = table.assign(days=days.clip(max=400), left=(days < 400) * 1)
    monkeypatch.chdir(tmp_path)
    table.assign(town=random.choice(TOWNS, rows)).to_csv("t.csv", index=False)
    data = {"files": [str(tmp_path / "t.csv")], "columns": COLUMNS, "site_column": "town"}
    base = {"data": data, "engine": {"name": "local"}, "privacy": {"epsilon": 4, "noise": "shared"}}
    return lambda *analyses, **settings: {**base, "analysis": list(analyses), **settings}


def check(name, table, *, widest=0.12):
    assert list(table) == ["term", "estimate", "standard_error", "lower", "upper", "p_value"]
    table, truth = table.set_index("term"), pd.Series(TRUTHS[name])
    assert list(table.index) == list(truth.index)
    assert ((table.estimate - truth).abs() < 4 * table.standard_error).all()
    assert table.standard_error["age"] < widest / 20


def test_each_writes_its_table_for_the_runs_epsilon(scenario):
    result = fedsim.run(scenario(LOGISTIC, HAZARDS), reproducible=True)
    for name in TRUTHS:
        check(name, pd.read_csv(result.folder / "release" / f"{name}.csv"))
    assert 3.99 < result.privacy.epsilon <= 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"family": "logit"}, "family is logistic, linear or poisson"),
        ({"features": ["agee"]}, "Did you mean 'age'"),
        ({"family": None}, "needs the key family"),
        ({"by": "arm"}, "takes no by"),
        ({"epsilon": 1}, "the whole run's"),
    ],
)
def test_a_mistake_stops_the_run_before_anything_is_spent(change, message, scenario, tmp_path):
    wrong = {key: value for key, value in (LOGISTIC | change).items() if value is not None}
    with pytest.raises(InputError, match=message):
        fedsim.run(scenario(HAZARDS, wrong), out="run")
    assert not (tmp_path / "run" / "release").exists()


def test_after_dropouts_the_release_names_no_town_and_the_result_names_those_it_covers(scenario):
    result = fedsim.run(scenario(LOGISTIC, faults={"dropout": 0.3}), reproducible=True)
    check("odds", result.tables["odds"], widest=0.3)
    notes = (result.folder / "release" / "privacy.json").read_text()
    assert "This covers only the others" in notes
    assert set() < set(result.sites["odds"]) < set(TOWNS)
    assert not any(town in notes for town in TOWNS)


@pytest.mark.slow
def test_a_rehearsed_deployment_fits_both(scenario, tmp_path):
    settings = scenario(LOGISTIC, HAZARDS, partition={"sites": 3}, privacy={"epsilon": 4})
    del settings["data"]["site_column"]
    settings["data"]["ignore"] = ["town"]
    (tmp_path / "s.toml").write_text(tomli_w.dumps(settings))
    command = [sys.executable, "-m", "fedsim", "deploy", "rehearse", "s.toml", "--out", "run"]
    subprocess.run(command, check=True)
    for name, table in fedsim.load_result("run").tables.items():
        check(name, table)
