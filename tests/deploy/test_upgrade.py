"""A federation that the released version set up, and was killed in mid-run, carries on."""

import subprocess
import sys
from pathlib import Path

import pytest

import fedsim
from fedsim.deploy.address import free_port
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.processes import Processes
from fedsim.deploy.site.folder import SiteFolder
from fedsim.plan.files import load_scenario
from fedsim.workflows.deployment_rehearsal import Cast, Rehearsal

RELEASE, NAMES = "31a564d", ("north", "south", "east", "west")
STUDY = """
rounds = 30
privacy.epsilon = 2
[data]
target = "ill"
classes = ["no", "yes"]
test_sites = ["west"]
columns = { age.bounds = [20, 90], pulse.bounds = [40, 100], ward.categories = ["A", "B"] }
"""


@pytest.mark.slow
def test_sites_a_federation_and_an_interrupted_run_of_the_release_carry_on(study, tmp_path):
    archive = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE]
    if (source := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip(f"commit {RELEASE} is not in this checkout")
    (released := tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", released], input=source.stdout, check=True)
    study(tmp_path)
    (scenario := tmp_path / "study.toml").write_text(STUDY)
    folder, out = CoordinatorFolder(tmp_path / "federation"), tmp_path / "run"
    parties = Cast(None, folder, tuple(SiteFolder(tmp_path / name) for name in NAMES))

    with Processes() as processes:
        old = Rehearsal(parties, processes)
        old.environment["PYTHONPATH"] = str(released)

        def command(line):
            words = [sys.executable, "-m", "fedsim", *line.split()]
            subprocess.run(words, cwd=tmp_path, env=old.environment, input=b"y\n", check=True)

        for name in NAMES:
            command(f"site init {name} --name {name} --table {name}.csv --epsilon 5")
        cards = " ".join(f"{name}/card.json" for name in NAMES)
        command(f"deploy init study.toml {cards} --address 127.0.0.1:{free_port()}")
        for name in NAMES:
            command(f"site join {name} federation/federation.json")
        old.start_everything()
        old.start("coordinator", "deploy", "run", folder.path, scenario, "--out", out)
        log = out / "rounds.jsonl"
        processes.wait_until(lambda: log.exists() and log.read_text().count("\n") >= 3)
    assert not (tmp_path / "north/log.sqlite").exists() and not (out / "result.json").exists()

    with Processes() as processes:
        Rehearsal(parties, processes).start_everything()
        resumed = fedsim.deploy(folder.path, scenario, out=out, resume=True)
        other = {"data.target": "ward", "data.classes": None, "data.test_sites": ["north"]}
        new = fedsim.deploy(folder.path, load_scenario(scenario, other), out=tmp_path / "new")
    # That version kept no answers, so the round under way may be lost.
    assert resumed.completed_rounds >= 29 and resumed.test_sites == ("west",)
    assert (new.completed_rounds, new.target, new.test_sites) == (30, "ward", ("north",))
    assert [len(site.budget().entries()) for site in parties.sites] == [2] * 4
    assert parties.sites[1].budget().spent.epsilon == pytest.approx(4, abs=0.05)
