import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import fedsim

QUICK = ("--engine", "local", "--set", "rounds=3")


@pytest.fixture
def visits(cli):
    rng = np.random.default_rng(0)
    age = rng.integers(20, 90, 900)
    table = pd.DataFrame(
        {
            "id": [f"00{number}" for number in range(900)],
            "age": age + 0.0625,
            "ward [a].b": rng.choice(["Geriatrics", "Cardiology"], 900),
            "hospital": rng.choice(["[bold]north", "south"], 900),
            "back": np.where(age + rng.normal(0, 8, 900) > 55, "=yes", "no"),
        }
    )
    table.to_csv("visits.csv", index=False)
    return table


def test_a_table_gives_a_model_that_predicts_new_rows(cli, visits):
    ran = cli(
        "run",
        "visits.csv",
        "--target",
        "back",
        "--site-column",
        "hospital",
        "--set",
        "data.positive==yes",
        "--out",
        "run",
        *QUICK,
    )
    assert ran.exit_code == 0
    assert "round 3/3" in ran.stderr
    assert "epsilon" in ran.stdout
    visits.drop(columns="back").iloc[:, ::-1].rename(columns=str.upper).to_csv(
        "new.csv", sep=";", index=False
    )
    assert cli("predict", "run", "new.csv", "--out", "scored.csv", "--keep", "id").exit_code == 0
    scored = pd.read_csv("scored.csv", dtype={"ID": str})
    assert scored["ID"].tolist() == visits["id"].tolist()
    assert set(scored["prediction"]) == {"'=yes", "no"}  # a formula stays text
    model = fedsim.load_model("run/model")
    assert scored["probability_=yes"].to_numpy() == pytest.approx(model.predict_proba(visits)[:, 1])
    assert (model.predict(visits) == visits["back"]).mean() > 0.75


def test_a_dry_run_shows_each_site_and_spends_nothing(cli, visits):
    shown = cli("run", "visits.csv", "--target", "back", "--site-column", "hospital", "--dry-run")
    assert "[bold]north" in shown.stdout
    assert all(word in shown.stdout for word in ("south", "steps", "noise", "epsilon"))
    assert not Path("runs").exists()


def test_init_writes_the_same_study_and_no_value_from_the_rows(cli, visits):
    table = (
        "visits.csv",
        "--target",
        "back",
        "--site-column",
        "hospital",
        "--ignore",
        "id",
        "--epsilon",
        "2",
    )
    text = cli("init", *table).stdout
    assert not any(value in text for value in ("Geriatrics", "Cardiology", ".0625"))
    Path("visits.toml").write_text(text)
    assert cli("run", "visits.toml", "--dry-run").stdout == cli("run", *table, "--dry-run").stdout
    declared = text.replace('# "ward', '"ward')
    assert list(tomllib.loads(declared)["data"]["columns"]) == ["ward [a].b"]

    visits.loc[0, ["age", "ward [a].b"]] = [1e9, "Unique"]
    visits.to_csv("visits.csv", index=False)
    assert cli("init", *table).stdout == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "hospitls"], "Did you mean 'hospitals'"),
        (["run", "hospitals", "--set", "privacy.epsilom=1"], "Did you mean 'epsilon'"),
        (["run", "hospitals", "--set", "training.learning_rate=nan"], "training.learning_rate"),
        (["run", "hospitals", "--epsilon", "nan"], "privacy.epsilon"),
        (["run", "hospitals", "--workers", "4000"], "may use only"),
        (["run", "hospitals", "--set", "engine.device=tpu"], "device must be"),
        (["run", "hospitals", "--resume"], "no run of 'hospitals'"),
        (["run", "hospitals", "--out", "visits.csv"], "Cannot write"),
        (["run", "hospitals", *QUICK, "--set", "training.learning_rate=1e9"], "diverged"),
        (["run", "absent.csv", "--target", "back"], "absent.csv"),
        (["run", "visits.csv"], "--target"),
        (["run", "visits.csv", "--target", "bak"], "Did you mean 'back'"),
        (["run", "visits.csv", "empty.csv", "--target", "back"], "empty.csv"),
        (["run", "broken.toml"], "line 1"),
        (["predict", ".", "visits.csv", "--out", "out.csv"], "not a finished run"),
        (["predict", ".", "visits.csv", "--out", "visits.csv"], "also an input"),
        (["check", "hospitals", "--set", "expect.acuracy.min=1"], "Did you mean 'accuracy'"),
        (["study", "warmop"], "Did you mean 'warmup'"),
    ],
)
def test_a_mistake_exits_two_with_one_message(cli, visits, arguments, message):
    visits.iloc[:0].to_csv("empty.csv", index=False)
    Path("broken.toml").write_text("rounds = = 3")
    failed = cli(*arguments)
    assert failed.exit_code == 2
    assert failed.stderr.count("Error:") == 1
    assert message in failed.stderr
    assert "diverged" in message or not list(Path().glob("runs/*"))


def test_check_exits_one_when_an_expectation_fails(cli):
    Path("strict.toml").write_text(
        "rounds = 2\ndata.generate.rows = 200\n[expect]\nauc = { min = 1.1 }\nr2 = { min = 0 }"
    )
    checked = cli("check", "hospitals", "strict.toml", "--junit", "junit.xml")
    assert checked.exit_code == 1
    assert "1 passed, 1 failed" in checked.stdout
    suite = ElementTree.parse("junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "r2 is not measured" in suite.find("testcase[@name='strict']/failure").get("message")
    assert cli("check", "hospitals").exit_code == 0


def test_help_and_the_mechanisms_load_no_heavy_library():
    program = """
import sys, fedsim
from fedsim.cli.main import main
main(["--help"], standalone_mode=False)
assert "numpy" not in sys.modules
fedsim.dp.laplace
print({"torch", "ray", "flwr"} & set(sys.modules))
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert output.stdout.splitlines()[-1] == "set()"


def test_torch_is_left_to_load_while_the_workers_start():
    program = "import sys, fedsim.workflows.study; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
