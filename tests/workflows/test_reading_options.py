"""Commands read each file by its own evidence and their own options."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from fedsim.cli.main import main

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "lab": RNG.integers(1001, 2600, 120) / 1000,
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 12, 120), "D"),
        "ward": RNG.choice(["Инсульт", "Общее"], 120),
        "y": RNG.choice(["no", "yes"], 120),
    }
)
LOCAL = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y", "encoding": "cp1251"}
OPTIONS = ["--decimal", ",", "--day-first", "--encoding", "cp1251"]


def fedsim(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conventions")
    TABLE.to_csv(folder / "local.csv", index=False, **LOCAL)
    TABLE.to_csv(folder / "plain.csv", index=False)
    TABLE.to_csv(folder / "american.csv", index=False, date_format="%m/%d/%Y")
    TABLE.to_csv(folder / "bare.csv", index=False, header=False)
    settings = [
        "--target",
        "y",
        "--engine",
        "local",
        "--epsilon",
        "inf",
        "--set",
        "training.local_steps=1",
    ]
    result = fedsim("run", folder / "local.csv", *settings, *OPTIONS, "--out", folder / "run")
    assert result.exit_code == 0, result.output
    return folder


def predict(folder, name, *options):
    result = fedsim("predict", folder / "run", folder / name, "--out", folder / "p.csv", *options)
    return pd.read_csv(folder / "p.csv") if result.exit_code == 0 else result.output


def test_conventions_belong_to_a_file_and_not_to_a_model(folder):
    expected = predict(folder, "local.csv", *OPTIONS, "--keep", "ward")
    assert expected.ward.tolist() == TABLE.ward.tolist()
    assert expected.probability_yes.nunique() > 50
    for name, options in {
        "plain.csv": [],
        "american.csv": ["--month-first"],
        "bare.csv": ["--names", "lab,seen,ward,y"],
    }.items():
        pd.testing.assert_frame_equal(predict(folder, name, *options, "--keep", "ward"), expected)


def test_a_stop_names_an_option_that_the_command_has(folder):
    assert "--month-first" in predict(folder, "american.csv")
    assert "--encoding" in predict(folder, "local.csv")
    assert "--names" in predict(folder, "bare.csv")
    linkage = ["linkage", folder / "american.csv", "--quasi", "seen"]
    assert "--month-first" in fedsim(*linkage).output
    assert fedsim(*linkage, "--month-first").exit_code == 0


def test_a_file_s_escape_characters_do_not_reach_the_terminal(tmp_path):
    (tmp_path / "t.csv").write_text("a\x1b]0;title\x07\x9b2J,b\n1,2\n3,4\n", encoding="utf-8")
    output = fedsim("linkage", tmp_path / "t.csv", "--quasi", "postcode").output
    assert r"a\x1b]0;title\x07\x9b2J" in output
    assert output.replace("\n", "").isprintable()
