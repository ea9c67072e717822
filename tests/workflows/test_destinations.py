import shutil
from pathlib import Path

import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.report.page import write_page
from fedsim.workflows.destinations import check_destinations

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"data": {"generate": {"rows": 200}}, "engine": {"name": "local"}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_file_of_a_run_can_be_an_output(simulate, tmp_path):
    simulate(out=tmp_path / "run")
    fedsim.sweep(SMALL, vary={"rounds": [1]}, seeds=1, baselines=[], out=tmp_path / "sweep")
    kept = [
        tmp_path / "sweep",
        tmp_path / "run",
        STORED / "0.1.0/vertical",
        STORED / "0.1.0-folders/sweep",
        STORED / "0.1.0-folders/deployment",
    ]
    paths = [path for folder in kept for path in contents(folder)]
    assert len(paths) > 40
    for path in [*paths, tmp_path / "run/model/new.csv"]:
        with pytest.raises(InputError, match="Choose another name"):
            check_destinations([path], [])
    check_destinations([tmp_path / "run/new.csv", tmp_path / "report.html"], [])


@pytest.mark.parametrize(
    "arguments",
    [
        "predict run rows.csv --out run/model/model.json",
        "predict run/model rows.csv --out run/result.json",
        "predict run rows.csv --out link.csv",
        "predict run rows.csv --out run/../rows.csv",
        "linkage rows.csv --quasi age --page run/model/risk.html",
        "check hospitals --junit run/result.json",
        "synth rows.csv --epsilon 1 --out new.csv --save run/model/weights.safetensors",
    ],
)
def test_no_command_replaces_an_input_or_part_of_a_run(cli, tmp_path, arguments):
    shutil.copytree(STORED / "0.1.0", tmp_path, dirs_exist_ok=True)
    Path("link.csv").symlink_to(tmp_path / "run/model/encoder.json")
    before = contents(tmp_path)
    refused = cli(*arguments.split())
    assert refused.exit_code == 2 and "Choose another name" in refused.output
    assert contents(tmp_path) == before


def test_a_page_that_cannot_be_written_is_one_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write .*page\.html"):
        write_page(tmp_path / "file/page.html", title="", blocks=[])
