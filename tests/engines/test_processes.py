"""The `fedsim` command as a whole process: whom it talks to, and what it leaves behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import fedsim
from fedsim.engines.ray_runtime import stop_idle_ray

pytestmark = pytest.mark.end_to_end

RUN = [sys.executable, "-m", "fedsim", "run"]
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture
def environment(tmp_path):
    """None of the settings that would keep Flower and Ray quiet."""
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY", "FLWR"))
    }
    return plain | {"HOME": str(tmp_path)}


def processes_of(leader):
    """The live processes in the session that `leader` began."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_default_run_talks_on_loopback_alone_and_leaves_no_process(tmp_path, environment):
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,bind,sendto,sendmsg",
        "-s0",
    ]
    command = [*trace, "-o", tmp_path / "trace", *RUN, "hospitals", "--out", tmp_path / "run"]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        assert process.wait(timeout=280) == 0
    calls = (tmp_path / "trace").read_text()
    addresses = re.findall(r'inet_addr\("(.*?)"\)|inet_pton\(AF_INET6, "(.*?)"', calls)
    assert "bind(" in calls
    assert {v4 or v6 for v4, v6 in addresses} <= LOOPBACK
    assert "htons(53)" not in calls
    assert processes_of(process) == []
    assert fedsim.load_result(tmp_path / "run").privacy.private


def training_has_begun(folder, process):
    return (folder / "rounds.jsonl").exists()


def ray_is_starting(folder, process):
    return len(processes_of(process)) > 2


@pytest.mark.parametrize(
    ("moment", "interruption"),
    [
        (ray_is_starting, signal.SIGINT),
        (training_has_begun, signal.SIGINT),
        pytest.param(training_has_begun, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_run_leaves_no_process(tmp_path, environment, moment, interruption):
    command = [
        *RUN,
        "hospitals",
        "--set",
        "rounds=5000",
        "--workers",
        "1",
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not moment(tmp_path / "run", process):
            time.sleep(0.05)
        os.killpg(process.pid, interruption)  # as a terminal does
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "Traceback" not in errors
    assert processes_of(process) == []


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_run_that_alone_is_killed_ends_quietly_and_takes_ray_along(tmp_path, environment, ending):
    command = [*RUN, "hospitals", "--set", "rounds=5000", "--workers", "1", "--out", tmp_path / "a"]
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while process.poll() is None and not training_has_begun(tmp_path / "a", process):
            time.sleep(0.05)
        arguments = " ".join(word for each in processes_of(process) for word in each.cmdline())
        (folder,) = set(re.findall(r"--temp[-_]dir=(\S+)", arguments))
        process.send_signal(ending)
        errors = process.communicate(timeout=60)[1]
    deadline = time.monotonic() + 10
    while processes_of(process) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes_of(process) == []
    assert not Path(folder).exists()
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert not re.search(r"Traceback|SIGTERM|PC: @", errors)


def run_program(program, environment, folder, *runner):
    (folder / "program.py").write_text(program)
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    command = [*runner, sys.executable, "program.py"]
    subprocess.run(command, env=environment | on_loopback, cwd=folder, check=True, timeout=280)


SMALL_RUN = """
import os, sys, ray, fedsim
from ray._private.node import Node

def train(name, **options):
    scenario = {"rounds": 2, "data": {"generate": {"rows": 200, "features": 2}}}
    assert fedsim.run(scenario, sites=2, out=name, **options).completed_rounds == 2

def start_own_ray(**resources):
    Node.start_api_server = lambda *_, **__: None  # it would ask the cloud's metadata addresses
    ray.init(address="local", include_dashboard=False, **resources)
"""


@pytest.mark.slow
def test_runs_in_threads_share_a_ray_that_outlives_the_thread_that_started_it(
    tmp_path, environment
):
    program = """
import threading
from concurrent.futures import ThreadPoolExecutor

started, joined = threading.Event(), threading.Event()
options = {"callback": lambda _: (started.set(), joined.wait(120)), "engine": "ray"}
first = threading.Thread(target=train, args=["first"], kwargs=options)
first.start()
started.wait(120)
with ThreadPoolExecutor() as pool:
    options = {"callback": lambda _: (joined.set(), first.join()), "engine": "ray"}
    pool.submit(train, "second", **options).result()
assert fedsim.load_result("first").completed_rounds == 2
train("third", engine="ray")

start_own_ray(num_cpus=1)  # which fedsim's Ray and its token must give way to
assert ray.cluster_resources()["CPU"] == 1
assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.DISABLED
assert not os.path.exists(os.path.expanduser("~/.ray/auth_token"))
"""
    run_program(SMALL_RUN + program, environment, tmp_path)


@pytest.mark.slow
def test_a_callers_ray_serves_with_few_cores_or_none_free_and_lends_its_gpu(tmp_path, environment):
    program = """
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from fedsim.clients.flower_apps import FlowerSites
from fedsim.engines.launch import open_engine
from fedsim.plan.scenario import Engine

start_own_ray(num_cpus=1, num_gpus=1)
train("one core")
busy = ray.remote(num_cpus=1)(type("Busy", (), {})).remote()
ray.get(busy.__ray_ready__.remote())
train("no core")

app = ClientApp()

@app.query()
def visible(message, context):
    found = ConfigRecord({"gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "")})
    return Message(RecordDict({"found": found}), reply_to=message)

for device, expected in [("cuda", "0"), ("cpu", "")]:
    with open_engine(Engine(device=device), FlowerSites(app, range(2))) as grid:
        replies = grid.send_and_receive(Message(RecordDict(), site, "query") for site in range(2))
    assert [reply.content["found"]["gpus"] for reply in replies] == [expected] * 2
assert ray.is_initialized()
"""
    run_program(SMALL_RUN + program, environment, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_under_uv_ray_copies_nothing_of_the_working_folder(tmp_path, environment):
    program = """
from fedsim.engines.ray_runtime import ray_session

with ray_session(workers=1):
    assert not ray.get_runtime_context().runtime_env
    assert ray.get(ray.remote(lambda: os.getcwd()).remote()) == os.getcwd()
"""
    runner = "uv", "run", "--offline", "--no-project", "--python", sys.executable
    run_program(SMALL_RUN + program, environment, tmp_path, *runner)


@pytest.mark.slow
def test_twenty_runs_in_one_process_leave_nothing_behind(simulate):
    def interrupt(record):
        raise KeyboardInterrupt

    stop_idle_ray()
    before, memory, counts = set(psutil.Process().children(recursive=True)), [], []
    for number in range(20):
        with suppress(KeyboardInterrupt):
            simulate(engine__name="ray", callback=interrupt if number == 7 else None)
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        with suppress(psutil.NoSuchProcess):  # the interrupted run's workers are on their way out
            memory.append(sum(each.memory_info().rss for each in ours))
            counts.append(len(ours))
    assert counts[-1] <= counts[4]
    assert memory[-1] - memory[4] < 100e6
    stop_idle_ray()
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_kept_ray_survives_a_shutdown_and_a_fork_and_ends_with_the_program(
    tmp_path, environment, ending
):
    program = f"""
import multiprocessing

on_ray = {{"overrides": {{"engine.workers": 1, "report.pages": False}}}}
train("first", **on_ray)
ray.shutdown()
train("second", **on_ray)
child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(ray.is_initialized()))
child.start()
child.join()
assert child.exitcode == 0
train("third", **on_ray)
print(ray._private.worker._global_node.get_temp_dir_path(), flush=True)
{ending}
"""
    command = [sys.executable, "-c", SMALL_RUN + program]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, **options) as process:
        folder = process.communicate(timeout=280)[0].strip()
    deadline = time.monotonic() + 10
    while (processes_of(process) or Path(folder).exists()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert "fedsim-" in folder
    assert not Path(folder).exists()
    assert processes_of(process) == []


@pytest.mark.slow
def test_a_run_follows_one_whose_working_folder_is_gone(tmp_path, environment):
    program = """
import contextlib, tempfile

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    train("first", overrides={"engine.workers": 1, "report.pages": False})
train("second", overrides={"engine.workers": 2, "report.pages": False})
"""
    run_program(SMALL_RUN + program, environment, tmp_path)


@pytest.mark.slow
def test_a_cluster_of_two_nodes_gives_the_one_node_result(tmp_path, environment):
    program = """
import numpy as np, ray, fedsim
from ray._private.node import Node
from ray.cluster_utils import Cluster
from fedsim.dp.sgd import get_weights

Node.start_api_server = lambda *_, **__: None  # it would ask the cloud's metadata addresses
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1)
free = []
try:
    shared = fedsim.run(
        "hospitals", overrides={"engine.address": cluster.address}, reproducible=True,
        callback=lambda _: free.append(ray.available_resources().get("CPU", 0)),
    )
finally:
    cluster.shutdown()
assert min(free) == 0  # a worker on each node
# A callback is given noised scores, which are booked.
alone = fedsim.run("hospitals", engine="local", reproducible=True, callback=lambda _: None)
assert np.abs(get_weights(shared.model.module) - get_weights(alone.model.module)).max() < 1e-6
assert shared.privacy == alone.privacy
"""
    run_program(program, environment, tmp_path)
