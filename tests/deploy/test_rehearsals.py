"""Long runs on the full runtime: real hospitals, kills, and what a rehearsal leaves behind."""

import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomli_w

from fedsim.clients.messages import TRAIN
from fedsim.data.loading import load_population
from fedsim.deploy.mail.protocol import BEAT_SECONDS
from fedsim.deploy.processes import Processes
from fedsim.errors import ProtocolError, TrainingError
from fedsim.federation.metrics import scores
from fedsim.plan.files import load_scenario, plain_values
from fedsim.workflows.deployment import deploy
from fedsim.workflows.deployment_rehearsal import rehearsal
from fedsim.workflows.outputs import load_result
from fedsim.workflows.preparation import prepare
from fedsim.workflows.study import execute

FEDSIM = [sys.executable, "-m", "fedsim"]


def saved(scenario, folder):
    path = folder / "study.toml"
    path.write_text(tomli_w.dumps(plain_values(scenario)))
    return path


def updates_of(site):
    return sum(run.get(TRAIN, 0) for run in site.releases().values())


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def live_processes_of(leader):
    """Those in the session that `leader` began."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True], ids=["resident", "stock"])
def test_four_heart_hospitals_reach_the_simulations_score(real_data, tmp_path, stock):
    scenario = load_scenario("heart", {"engine.name": "local"})
    with rehearsal(scenario, stock=stock) as stage:
        result = deploy(stage.cast.coordinator.path, stage.cast.scenario, out=tmp_path)
    assert {record.participants for record in result.rounds} == {4}
    assert result.privacy.epsilon <= 1 and result.privacy.masking
    # Each run has a secret split of its own, so all are scored on all the rows.
    unsplit = scenario.data.model_copy(update={"test_fraction": 0.0})
    rows = load_population(unsplit, None, seed=scenario.seed).train

    def scored(run):
        return scores(run.model.predict_proba(rows.features), rows.targets)

    exact = scored(result)
    simulated = [scored(execute(prepare(scenario), save=False)) for _ in range(20)]
    for name in ("accuracy", "auc"):
        values = [metrics[name] for metrics in simulated]
        mean, spread = statistics.mean(values), statistics.stdev(values)
        noised, margin = result.metrics[name], result.noised_score.margins[name]
        print(f"{name} {exact[name]:.3f}; simulated {mean:.3f} +- {spread:.3f}", end="; ")
        print(f"as the sites reported it {noised:.3f} +- {margin:.3f}")
        assert abs(exact[name] - mean) < 3.5 * spread
        assert abs(noised - exact[name]) < 2 * margin + 0.05  # few bins blur the AUC


@pytest.mark.slow
def test_a_run_outlives_random_kills_of_every_process():
    soak = [sys.executable, Path(__file__).parents[2] / "benchmarks/resilience.py", "soak"]
    assert b"all 16 rounds with all 3 sites" in subprocess.check_output([*soak, "--kills", "8"])


@pytest.mark.slow
def test_a_dead_site_is_waited_for_once_and_rejoins(study, tmp_path):
    with rehearsal(study(tmp_path, sites=3, rounds=7)) as stage:

        def on_round(record):
            if record.round == 1:
                stage.processes.stop("site2")
            if record.round == 3:
                stage.start_site(2)
                stage.wait_for_sites([2])
                time.sleep(2 * BEAT_SECONDS)

        federation, scenario = stage.cast.coordinator.path, stage.cast.scenario
        result = deploy(federation, scenario, out=tmp_path / "run", on_round=on_round, patience=20)
    assert [record.participants for record in result.rounds] == [3, 2, 2, 2, 3, 3, 3]
    assert result.rounds[1].seconds > 15 > result.rounds[2].seconds


@pytest.mark.slow
def test_a_site_that_hangs_is_dropped_at_the_timeout_and_rejoins(study, tmp_path):
    with rehearsal(study(tmp_path, sites=3, rounds=7, round_timeout=8)) as stage:
        signals = {1: signal.SIGSTOP, 2: signal.SIGCONT}

        def on_round(record):
            os.kill(stage.processes.pid("site2"), signals.get(record.round, 0))

        federation, scenario = stage.cast.coordinator.path, stage.cast.scenario
        result = deploy(federation, scenario, out=tmp_path / "run", on_round=on_round)
        print([(record.seconds, record.participants) for record in result.rounds])
        assert (result.rounds[1].dropped_sites, result.rounds[1].participants) == (("east",), 2)
        assert 8 < result.rounds[1].seconds < 30 and result.rounds[-1].participants == 3
        assert updates_of(stage.cast.sites[2]) <= result.privacy.sites[2].rounds


@pytest.fixture
def rehearse(study, tmp_path):
    """Starts the command in a session of its own, with nothing set to keep Flower quiet."""
    scratch = tmp_path / ("a deep folder " * 10).strip()
    scratch.mkdir()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("FLWR")}
    environment = plain | {"HOME": str(tmp_path), "TMPDIR": str(scratch)}
    scenario = saved(study(tmp_path, sites=2, rounds=1), tmp_path)

    def start(*options, under=()):
        command = [*under, *FEDSIM, "deploy", "rehearse", scenario, "--out", tmp_path / "run"]
        return subprocess.Popen([*command, *options], env=environment, start_new_session=True)

    start.leftovers = lambda: list(scratch.glob("fedsim-*"))
    return start


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_rehearsal_talks_on_loopback_alone(rehearse, tmp_path):
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-o", tmp_path / "trace"]
    with rehearse("--stock", under=[*strace, "-e", "trace=connect,bind,sendto"]) as process:
        assert process.wait(timeout=900) == 0
    calls = (tmp_path / "trace").read_text()
    addresses = re.findall(r'inet_addr\("(.*?)"\)|inet_pton\(AF_INET6, "(.*?)"', calls)
    assert {v4 or v6 for v4, v6 in addresses} - {"::1"} == {"127.0.0.1"}
    assert "htons(53)" not in calls
    assert live_processes_of(process) == rehearse.leftovers() == []
    assert load_result(tmp_path / "run").rounds[0].participants == 2


@pytest.mark.slow
def test_a_rehearsal_has_dropped_and_slow_sites_in_a_deep_folder(rehearse, study, tmp_path):
    # With this seed, south is some 3 s slow in round 1, and too slow in round 3.
    faults = {"drop": [{"site": "east", "round": 2}], "stragglers": 0.2, "straggler_seconds": 6}
    saved(study(tmp_path, sites=3, rounds=3, round_timeout=8, seed=2579, faults=faults), tmp_path)
    with rehearse() as process:
        assert process.wait(timeout=900) == 0
    rounds = load_result(tmp_path / "run").rounds
    assert [each.dropped_sites for each in rounds] == [(), ("east",), ("south",)]
    assert rounds[0].seconds > 2.5 and rounds[2].seconds > 8 and rehearse.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_rehearsal_leaves_no_process_and_no_rows(rehearse, interruption):
    with rehearse() as process:
        wait_for(lambda: len(live_processes_of(process)) >= 7)
        process.send_signal(interruption)
        assert process.wait(timeout=60) != 0
    wait_for(lambda: live_processes_of(process) == rehearse.leftovers() == [], seconds=30)


def test_a_process_that_fails_is_reported_and_all_is_cleaned_up():
    with pytest.raises(TrainingError, match="No such command"), Processes() as processes:
        processes.start("broken", "no-such-command", environment={})
        processes.wait_until(lambda: False)
    assert not processes.folder.exists()


@pytest.mark.slow
def test_a_rehearsal_that_is_killed_while_a_site_is_frozen_leaves_no_rows(tmp_path):
    script = """
import os, signal, time
from fedsim.deploy.processes import Processes

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
(processes := Processes()).start("site", "--help", environment={})
processes.pause("site", 60)
time.sleep(0.5)
os.killpg(os.getpgid(processes.pid("site")), signal.SIGHUP)  # as POSIX does to orphans
os._exit(0)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", script], env=environment, start_new_session=True, check=True
    )
    wait_for(lambda: not [*tmp_path.glob("fedsim-*")], seconds=10)


@pytest.mark.slow
def test_a_rehearsal_shows_the_error_that_a_site_keeps_to_its_log(study, tmp_path, caplog):
    with pytest.raises(ProtocolError), rehearsal(study(tmp_path, sites=2)) as stage:
        stage.cast.sites[0].table.write_text("age,ill\n50,yes\n")
        deploy(stage.cast.coordinator.path, stage.cast.scenario, out=tmp_path / "run")
    assert re.search("'site0':\n.*no column", caplog.text) and "site1" not in caplog.text
