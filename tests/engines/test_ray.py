"""Real Ray workers. One instance serves the whole file, since starting it takes seconds."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import ray

from fedsim.engines.grid import WrappedGrid
from fedsim.engines.ray_grid import RayGrid, balance
from fedsim.engines.ray_runtime import _short_folder, allowed_cores, ray_session

pytestmark = pytest.mark.skipif(allowed_cores() < 2, reason="needs two cores")

UNEQUAL = {
    "reproducible": True,
    "partition": {"kind": "sizes", "sizes": [200, 100, 50, 30, 20]},
    "training": {"batch_size": 16, "learning_rate": 0.2},
    "model__hidden": [8],
    "strategy__name": "scaffold",
}


@pytest.fixture(scope="module", autouse=True)
def session():
    with ray_session(workers=2):
        yield


@pytest.mark.parametrize("workers", [1, 2])
def test_every_engine_and_worker_count_gives_the_same_model(simulate, weights_of, workers):
    local = simulate(faults__dropout=0.1, **UNEQUAL)
    on_ray = simulate(faults__dropout=0.1, engine={"name": "ray", "workers": workers}, **UNEQUAL)
    np.testing.assert_allclose(weights_of(on_ray), weights_of(local), atol=1e-6)
    assert on_ray.privacy.sites == local.privacy.sites


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_lost_worker_is_dropouts_and_its_sites_come_back(simulate, weights_of, tmp_path, fault):
    def die_once_asked(weights, start):
        # The worker that hosts the three smaller sites, in the middle of its training.
        with (tmp_path / str(os.getpid())).open("a") as calls:
            calls.write(".")
            has_several_sites = calls.tell() > 4  # a site takes two steps a round
        if has_several_sites and (tmp_path / "now").exists():
            (tmp_path / "now").unlink()
            os.kill(os.getpid(), fault)
        return weights * 0

    class Trigger(WrappedGrid):
        def exchange(self, messages, timeout):
            if messages[0].metadata.group_id == "2":
                (tmp_path / "now").touch()
            return self.forward(messages, timeout)

    settings = {
        **UNEQUAL,
        "partition": {"kind": "sizes", "sizes": [2000, 50, 50, 50]},
        "data__generate__rows": 2150,
        "training": {"sampling_rate": 0.5, "local_steps": 2, "learning_rate": 0.2},
        "secure_aggregation__enabled": False,
        "rounds": 4,
    }
    started = time.monotonic()
    result = simulate(
        tap=Trigger,
        **settings,
        engine={"name": "ray", "workers": 2},
        training__correction=die_once_asked,
        round_timeout=20,
    )
    assert time.monotonic() - started < 120
    assert [record.dropped for record in result.rounds] == [0, 3, 0, 0]
    # With their variates and spending back, it is as if the network had lost them for a round.
    drops = [{"site": f"site-{number}", "round": 2} for number in (2, 3, 4)]
    expected = simulate(**settings, faults__drop=drops)
    np.testing.assert_allclose(weights_of(result), weights_of(expected), atol=1e-6)
    # A death that the seed did not fix may depend on the outputs, so the whole plan is reported.
    assert result.privacy.sites == simulate(**settings).privacy.sites


@pytest.mark.parametrize(
    ("settings", "exchanges"),
    [
        ({"strategy__fraction": 0.8}, [4, 2, 2, 2]),
        ({"stopping": {"every": 2, "keep_best": True}}, [4, 2, 4, 2]),  # a check comes between
    ],
)
def test_a_rounds_keys_ride_on_the_round_before(
    simulate, weights_of, monkeypatch, settings, exchanges
):
    rounds, exchange = [], RayGrid.exchange

    def counting(self, messages, timeout):
        if messages[0].metadata.message_type == "train":
            rounds.append(messages[0].metadata.group_id)
        return exchange(self, messages, timeout)

    monkeypatch.setattr(RayGrid, "exchange", counting)
    settings = {**UNEQUAL, **settings, "rounds": 4, "tap": None}
    on_ray, local = simulate(engine={"workers": 2}, **settings), simulate(**settings)
    assert [*Counter(rounds).values()] == exchanges
    np.testing.assert_allclose(weights_of(on_ray), weights_of(local), atol=1e-6)
    assert on_ray.privacy == local.privacy
    assert [each.bytes for each in on_ray.rounds] == [each.bytes for each in local.rounds]


@pytest.mark.slow
def test_a_worker_lost_with_the_next_rounds_keys_costs_only_its_own_round(simulate, tmp_path):
    def die_once(weights, start):
        with suppress(FileNotFoundError):
            (tmp_path / "now").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return weights * 0

    result = simulate(
        tap=None,
        engine={"workers": 2},
        training__correction=die_once,
        callback=lambda record: record.round == 1 and (tmp_path / "now").touch(),
        rounds=4,
    )
    assert [record.dropped for record in result.rounds] == [0, 2, 0, 0]


NOTING = """
import os, pathlib
from bare.inner import helper

seen = []

def correct(weights, start):
    seen.append(1)
    note = pathlib.Path("note")
    if not note.exists():
        secret = os.environ.get("A_SECRET")
        note.write_text(f"{os.getpid()} {len(seen)} VERSION {helper.version} {secret}")
    return weights * 0
"""


def test_a_warm_worker_serves_the_next_run_with_nothing_of_the_last(simulate, tmp_path):
    notes = []
    for version, secret in (("one", "hush"), ("two", None)):
        folder = tmp_path / version
        (folder / "bare" / "inner").mkdir(parents=True)  # with no __init__.py
        (folder / "bare" / "inner" / "helper.py").write_text(f"version = {version!r}")
        (folder / "noting.py").write_text(NOTING.replace("VERSION", version))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.syspath_prepend(folder)
            if secret:
                patch.setenv("A_SECRET", secret)
            simulate(engine={"workers": 1}, training__correction="noting:correct")
        for name in ("noting", "bare", "bare.inner", "bare.inner.helper"):
            del sys.modules[name]
        notes.append((folder / "note").read_text().split())
    worker = notes[0][0]
    assert notes == [[worker, "1", "one", "one", "hush"], [worker, "1", "two", "two", "None"]]


def test_a_worker_that_cannot_forget_its_run_is_replaced(simulate, tmp_path):
    def note(weights, start):
        (tmp_path / str(os.getpid())).touch()
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        return weights * 0

    for _ in range(2):
        simulate(engine={"workers": 1}, training__correction=note, rounds=1)
    assert len([*tmp_path.iterdir()]) == 2


def test_a_client_without_the_token_is_refused():
    # The call that every client makes first, here to the Ray that this file started.
    program = """
import sys, grpc
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services

stub = services.InternalKVGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
shown = [("authorization", f"Bearer {token}") for token in sys.stdin.read().split()]
try:
    stub.InternalKVKeys(messages.InternalKVKeysRequest(), timeout=20, metadata=shown)
    print("ANSWERED")
except grpc.RpcError as error:
    print(error.code().name)
"""

    def outcome(token):
        command = [sys.executable, "-c", program, ray.get_runtime_context().gcs_address]
        return subprocess.check_output(command, input=token, text=True).strip()

    token = ray.get(ray.remote(lambda: os.environ["RAY_AUTH_TOKEN"]).remote())
    assert (outcome(""), outcome(token)) == ("UNAUTHENTICATED", "ANSWERED")
    assert token not in os.environ.values()
    stored = Path.home() / ".ray" / "auth_token"
    assert not stored.exists() or token not in stored.read_text()


@pytest.mark.parametrize("unusable", ["/no/such", "/tmp/" + "long" * 20])
def test_rays_folder_is_one_that_can_hold_its_sockets(monkeypatch, unusable):
    monkeypatch.setenv("TMPDIR", "/var/tmp")
    with _short_folder() as folder:
        assert Path(folder).parent == Path("/var/tmp")
    monkeypatch.setenv("TMPDIR", unusable)
    with _short_folder() as folder:
        assert Path(folder).parent == Path("/tmp")


def test_workers_get_about_equal_work():
    class Sites:
        ids = range(6)
        work = staticmethod([10, 1, 1, 4, 3, 1].__getitem__)

    assert balance(Sites, 2) == [[0], [1, 2, 3, 4, 5]]
    assert len(balance(Sites, 50)) == 6


@pytest.mark.parametrize("workers", [2, 8])
def test_known_cohorts_are_each_split_more_evenly(workers):
    class Sites:
        ids = range(300)
        work = staticmethod(lambda site: 1.0)

    rng = np.random.default_rng(0)
    cohorts = [{*rng.choice(300, 48, replace=False).tolist()} for _ in range(30)]

    def waste(hosted):
        busiest = [max(len(cohort.intersection(own)) for own in hosted) for cohort in cohorts]
        return np.mean(busiest) - 48 / workers

    assert waste(balance(Sites, workers, cohorts)) < 0.5 * waste(balance(Sites, workers))
