"""One Flower app on Flower's own simulation and on `fedsim flower`: its results and its speed.

Run: python benchmarks/flower_apps.py APP [--sites 10] [--run-config "num-server-rounds=10"]

A copy of the app is wrapped, the same way for both, so that each call of its ClientApp is seeded
by its site and its number, and every array and metric that the call gets and gives is recorded.
A legacy strategy that samples only some sites picks others in each run, so have it take them all.
The runs have a home folder of their own, so point the app at its data by absolute paths.
"""

import argparse
import io
import logging
import os
import pickle
import pkgutil
import random
import re
import shutil
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

WHICH_SITE, CALLS = "query.which_site", "benchmark.calls"


def component(name):
    return pkgutil.resolve_name(os.environ[f"BENCHMARK_{name.upper()}"])


def seed(number):
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(number)


def numbers_in(message):
    found = {}
    for name, record in message.content.items() if message.has_content() else ():
        for key, value in record.items():
            if isinstance(record, ArrayRecord) and value.data.startswith(b"\x93NUMPY"):
                found[name, key] = np.load(io.BytesIO(value.data))
            elif isinstance(value, list | int | float) and np.array(value).dtype.kind in "if":
                found[name, key] = np.array(value)
    return found


class Recorded(ClientApp):
    def __call__(self, message, context):
        site, app = context.node_config["partition-id"], component("clientapp")
        if message.metadata.message_type == WHICH_SITE:
            return Message(RecordDict({"site": ConfigRecord({"id": site})}), reply_to=message)
        calls = context.state.setdefault(CALLS, ConfigRecord({"count": 0}))
        calls["count"] += 1
        seed(site * 100_000 + calls["count"])
        asked, reply = numbers_in(message), app(message, context)
        record = Path(os.environ["BENCHMARK_RECORDS"], f"{site}-{calls['count']}")
        record.write_bytes(pickle.dumps((asked, numbers_in(reply))))
        return reply


class Ticks(logging.Handler):
    def emit(self, record):
        if re.match(r"\[ROUND |Starting round ", str(record.msg)):
            print("tick", time.perf_counter(), flush=True)


class Seeded(ServerApp):
    """The app's own ServerApp, with its nodes listed in the order of their partitions."""

    def __init__(self):
        vars(self).update(vars(component("serverapp")))

    def __call__(self, grid, context):
        if sites := int(os.environ.get("BENCHMARK_UNORDERED", 0)):
            while len(nodes := list(grid.get_node_ids())) < sites:
                time.sleep(0.1)
            replies = grid.send_and_receive(Message(RecordDict(), n, WHICH_SITE) for n in nodes)
            replies = sorted(replies, key=lambda reply: reply.content["site"]["id"])
            grid.get_node_ids = lambda: [reply.metadata.src_node_id for reply in replies]
        logging.getLogger("flwr").addHandler(Ticks())
        seed(0)
        super().__call__(grid, context)


def wrapped_copy(app, folder):
    """Gives the environment by which the wrappers find the app's own components."""
    import tomli_w

    shutil.copytree(app, folder, ignore=shutil.ignore_patterns(".*"))
    shutil.copy(__file__, folder / "benchmark_wrappers.py")
    for name, kind in (("server", "Seeded"), ("client", "Recorded")):
        code = f"import benchmark_wrappers\napp = benchmark_wrappers.{kind}()\n"
        (folder / f"benchmark_{name}.py").write_text(code)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    components = project["tool"]["flwr"]["app"]["components"]
    environment = {f"BENCHMARK_{name.upper()}": each for name, each in components.items()}
    components.update(serverapp="benchmark_server:app", clientapp="benchmark_client:app")
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
    return environment


def stock(app, sites, run_config):
    """What `flwr run` starts, less its SuperLink, and with a worker for each core."""
    from flwr.common.config import get_fused_config_from_dir, parse_config_args
    from flwr.simulation.run_simulation import NOOP_FEDERATION_ID, EventType, _run_simulation

    from fedsim.engines.flower_internals import adopt_run

    os.environ["BENCHMARK_UNORDERED"] = str(sites)
    run = adopt_run()
    run.primary_task_id, run.federation_id = 1, NOOP_FEDERATION_ID
    run.override_config = parse_config_args(run_config)
    settings = get_fused_config_from_dir(app, run.override_config)
    _run_simulation(
        sites,
        EventType.FLWR_SIMULATION_RUN_LEAVE,
        client_app_attr="benchmark_client:app",
        server_app_attr="benchmark_server:app",
        server_app_context=Context(run.run_id, 1, {}, RecordDict(), settings),
        app_dir=str(app),
        run=run,
        is_app=True,
        backend_config={
            "init_args": {"num_cpus": len(os.sched_getaffinity(0))},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
    )


def difference(folder, reference):
    """The largest, over all that sites got and gave. It is infinite if the calls were others."""
    ours, theirs = (
        {
            (file.name, part, *key): values
            for file in each.iterdir()
            for part, numbers in enumerate(pickle.loads(file.read_bytes()))
            for key, values in numbers.items()
        }
        for each in (folder, reference)
    )
    if not ours or ours.keys() != theirs.keys():
        return np.inf
    return np.max([np.abs(ours[key] * 1.0 - theirs[key]).max(initial=0) for key in ours])


def main():
    from measuring import FEDSIM, measure
    from workloads import QUIET

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("app", type=Path)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--run-config", action="append", default=[])
    parser.add_argument("--masked", action="store_true", help="Also run it masked, on Ray.")
    parser.add_argument("--stock", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.stock:
        return stock(given.app, given.sites, given.run_config)
    ours = [*FEDSIM, "flower", "--engine"]
    commands = {
        "Flower": [sys.executable, Path(__file__).resolve(), "--stock"],
        "fedsim, Ray": [*ours, "ray"],
        "fedsim, local": [*ours, "local"],
        **({"fedsim, Ray, masked": [*ours, "ray", "--masked"]} if given.masked else {}),
    }
    print("| Runtime | Seconds in all | A round | Times faster | Largest difference |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        app, first = Path(scratch, "app"), None
        search_path = os.pathsep.join([str(app), *filter(None, [os.getenv("PYTHONPATH")])])
        environment = os.environ | QUIET | wrapped_copy(given.app, app)
        environment |= {"PYTHONPATH": search_path, "HOME": scratch}
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # see `workloads.run_peer`
        options = [app, "--sites", given.sites, *(f"--run-config={c}" for c in given.run_config)]
        for name, command in commands.items():
            (records := Path(scratch, name)).mkdir()
            environment["BENCHMARK_RECORDS"] = str(records)
            ran = measure([*command, *options], cwd=app, env=environment)
            seconds = ran.round if ran.output.count("tick ") > 1 else np.nan
            first = first or seconds
            apart = difference(records, Path(scratch, "Flower"))
            figures = f"{ran.seconds:.1f} | {seconds:.4f} | {first / seconds:.1f} | {apart:.1g}"
            print(f"| {name} | {figures} |", flush=True)
    return None


if __name__ == "__main__":
    main()
