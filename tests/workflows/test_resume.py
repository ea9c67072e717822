import contextlib
import ctypes
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import InputError

STATEFUL = [
    {"strategy__name": "scaffold", "faults__dropout": 0.15, "training__average_last": 0.5},
    {"strategy__name": "fedadam"},
    {"strategy__name": "fedavgm"},
    {"privacy__noise": "shared", "training__local_steps": None, "training__optimizer": "adam"},
    {
        "privacy__unit": "site",
        "privacy__noise": "central",
        "privacy__clip_quantile": 0.5,
        "strategy__fraction": 0.5,
    },
]


class Crash(BaseException):
    pass


def crashing_after(number):
    """Stops the coordinator once the sites have been charged for this round, before it is saved."""

    class Crashing(WrappedGrid):
        def exchange(self, messages, timeout):
            replies = self.forward(messages, timeout)
            content = messages[0].content
            has_input = "arrays" in content or content["fedsim.masking"]["stage"] == "input"
            if has_input and messages[0].metadata.group_id == str(number):
                raise Crash
            return replies

    return Crashing


@pytest.fixture
def run(simulate, tmp_path):
    def run(name="run", *, crash=None, **settings):
        arguments = {"out": tmp_path / name, "resume": True, "rounds": 6, "report__pages": False}
        if crash is None:
            return simulate(**arguments, **settings)
        with pytest.raises(Crash):
            simulate(**arguments, **settings, tap=crashing_after(crash))
        return None

    return run


@pytest.mark.parametrize("settings", STATEFUL)
def test_a_resumed_reproducible_run_is_the_unbroken_one(run, weights_of, settings):
    unbroken = run("unbroken", reproducible=True, **settings)
    run(crash=5, reproducible=True, **settings)
    resumed = run(reproducible=True, **settings)
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
    assert resumed.privacy == unbroken.privacy
    assert [record.loss for record in resumed.rounds] == [record.loss for record in unbroken.rounds]


@pytest.mark.parametrize(
    "settings",
    [{}, {"privacy__unit": "site", "privacy__noise": "central", "strategy__fraction": 0.999}],
)
def test_a_private_round_lost_in_a_crash_stays_charged_and_is_not_played_again(run, settings):
    run(crash=3, **settings)
    resumed = run(**settings)
    assert [record.status == "aborted" for record in resumed.rounds] == [0, 0, 1, 0, 0, 0]
    assert [site.rounds for site in resumed.privacy.sites] == [6] * 4
    assert 2.97 < resumed.privacy.epsilon <= 3


def test_an_older_checkpoint_does_not_rewind_the_spending(run, tmp_path):
    checkpoint = tmp_path / "run" / "checkpoint.safetensors"
    run(crash=2)
    shutil.copy(checkpoint, tmp_path / "old")
    run(crash=5)
    shutil.copy(tmp_path / "old", checkpoint)
    resumed = run()
    assert [record.status == "aborted" for record in resumed.rounds] == [0, 1, 1, 1, 1, 0]
    assert resumed.privacy.epsilon <= 3


def test_other_noise_cannot_resume_a_run(run):
    run(crash=3)
    for change in ({"privacy__epsilon": 8}, {"reproducible": True}):
        with pytest.raises(InputError, match="other settings"):
            run(**change)


def test_rows_in_another_order_cannot_resume_a_run(run):
    rows = pd.DataFrame({"x": np.arange(100.0), "y": ["no", "yes"] * 50})
    run(crash=2, rows=rows, data__target="y")
    with pytest.raises(InputError, match="other settings or rows"):
        run(rows=rows.sort_values("y"), data__target="y")
    assert run(rows=rows, data__target="y").completed_rounds == 5


def test_resuming_a_finished_run_spends_nothing(run, weights_of):
    first, again = run(), run()
    np.testing.assert_array_equal(weights_of(first), weights_of(again))
    assert (first.privacy, first.noised_score) == (again.privacy, again.noised_score)


def test_columns_are_not_discovered_again_after_a_crash(run, tmp_path):
    rows = pd.DataFrame({"x": np.arange(100.0), "y": ["no", "yes"] * 50})
    run(crash=0, rows=rows, data__target="y")
    kept = json.loads(next(tmp_path.rglob("preparation.json")).read_text())
    result = run(rows=rows, data__target="y")
    assert result.model.encoder.model_dump(mode="json") == kept["encoder"]
    assert [event.count for event in result.privacy.stages[0].events] == [1, 1]


def test_a_damaged_checkpoint_is_a_clear_error(small_study, run, tmp_path):
    from fedsim.computations.training.checkpoint import Checkpoints
    from fedsim.strategies.choice import strategy_of

    run(crash=4, strategy__name="fedadam")
    plan = small_study(rounds=6, strategy__name="fedadam").plan
    path = tmp_path / "run" / "checkpoint.safetensors"
    whole = path.read_bytes()
    checkpoints = Checkpoints(path.parent, plan=plan.settings_digest)
    saved = checkpoints.load(strategy_of(plan))

    @settings(max_examples=150)
    @given(
        st.integers(0, len(whole)),
        st.binary(min_size=1, max_size=2) | st.sampled_from([b"0", b"[", b"x"]),
        st.booleans(),
    )
    def load_damaged(place, junk, truncate):
        path.write_bytes(whole[:place] + (b"" if truncate else junk + whole[place + len(junk) :]))
        with contextlib.suppress(InputError):
            progress = checkpoints.load(strategy_of(plan))
            np.testing.assert_array_equal(progress.weights, saved.weights)
            assert (progress.rounds, progress.encoder) == (saved.rounds, saved.encoder)
            assert len(progress.rounds) == 3

    load_damaged()


@pytest.mark.slow
def test_memory_stays_flat_over_200_rounds_of_dropouts(simulate, tmp_path):
    memory = []

    def measure(record):
        if record.round in (50, 200):
            gc.collect()
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # free pages are no leak
            memory.append(psutil.Process().memory_info().rss)

    result = simulate(
        rounds=200,
        faults__dropout=0.3,
        strategy__name="scaffold",
        model__hidden=[256, 64],
        training__learning_rate=0.01,
        report__pages=False,
        out=tmp_path,
        callback=measure,
    )
    assert {record.status for record in result.rounds} == {"completed", "aborted"}
    # Keeping one model a round would add 11 MB.
    assert memory[1] - memory[0] < 4e6


@pytest.mark.slow
@pytest.mark.parametrize("reproducible", [True, False])
def test_twenty_kills_at_random_moments(tmp_path, weights_of, reproducible):
    settings = ["rounds=400", "strategy.name=scaffold", "training.average_last=0.5"]
    command = [sys.executable, "-m", "fedsim", "run", "hospitals", "--engine", "local", "--resume"]
    command += [f"--set={each}" for each in settings] + ["--reproducible"] * reproducible
    log, rng = tmp_path / "killed" / "rounds.jsonl", random.Random(0)
    for _ in range(20):
        size = log.stat().st_size if log.exists() else 0
        with subprocess.Popen([*command, "--out", log.parent]) as process:
            while process.poll() is None and not (log.exists() and log.stat().st_size > size):
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            os.kill(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
    subprocess.run([*command, "--out", log.parent], check=True)
    resumed = fedsim.load_result(log.parent)
    assert [record.round for record in resumed.rounds] == list(range(1, 401))
    assert resumed.privacy.epsilon <= 3
    if reproducible:
        subprocess.run([*command, "--out", tmp_path / "unbroken"], check=True)
        unbroken = fedsim.load_result(tmp_path / "unbroken")
        np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
        assert resumed.privacy == unbroken.privacy
