"""`fedsim flower` on small apps of both of Flower's APIs."""

import io
import os
import random
import sys
import textwrap

import numpy as np
import pytest

import fedsim
from fedsim.clients.masking import MASKED
from fedsim.clients.messages import MASKING
from fedsim.engines.local import LocalGrid
from fedsim.engines.ray_runtime import allowed_cores
from fedsim.workflows.flower import run_flower

PROJECT = """
[project]
name = "tiny"
version = "1.0"
dependencies = ["flwr", "absent-library>=2"]

[tool.flwr.app]
publisher = "us"
components = { serverapp = "tiny.server:app", clientapp = "tiny.client:app" }

[tool.flwr.app.config]
rounds = 2
step.size = 1.0
note = "none"
"""
IMPORTS = """
import os, random, sys, time
import numpy as np
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
"""
# Site p has p + 1 examples, and adds p times the number of its calls so far.
CLIENT = """
def count_calls(message, context, call_next):
    context.state.setdefault("calls", MetricRecord({"n": 0}))["n"] += 1
    return call_next(message, context)

app = ClientApp()

def hook(site, calls, context): ...

@app.train(mods=[count_calls])
def train(message, context):
    site, calls = context.node_config["partition-id"], context.state["calls"]["n"]
    hook(site, calls, context)
    weights = message.content["arrays"].pop("0").numpy()
    trained = ArrayRecord([weights + site * calls * context.run_config["step.size"]])
    metrics = MetricRecord({"num-examples": site + 1, "calls": calls})
    return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    site = context.node_config["partition-id"]
    metrics = MetricRecord({"num-examples": 1, "site": site, "both": [site, 2 * site]})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""
SERVER = """
from flwr.serverapp.strategy import *

app = ServerApp()

def strategy(): return FedAvg()

@app.main()
def main(grid, context):
    strategy().start(grid, ArrayRecord([np.zeros(2)]), context.run_config["rounds"])
"""
LEGACY_CLIENT = """
from flwr.client import NumPyClient

class Site(NumPyClient):
    def __init__(self, context):
        self.site, self.state = context.node_config["partition-id"], context.state

    def get_parameters(self, config):
        return [np.zeros(2), np.ones((1, 3), np.float32)]

    def fit(self, parameters, config):
        calls = self.state.setdefault("calls", MetricRecord({"n": 0}))
        calls["n"] += 1
        return [parameters[0] + self.site * calls["n"], parameters[1]], self.site + 1, {}

    def evaluate(self, parameters, config):
        return float(self.site), 1, {"loss": 10 * self.site, "name": "text"}

app = ClientApp(lambda context: Site(context).to_client())
"""
LEGACY_SERVER = """
from flwr.server import *
from flwr.server.strategy import *

def mean(results):
    return {"loss": sum(n * each["loss"] for n, each in results) / sum(n for n, _ in results)}

def parts(): return {"strategy": FedAvg()}

app = ServerApp(server_fn=lambda context: ServerAppComponents(
    config=ServerConfig(context.run_config["rounds"]), **parts()
))
"""
# Of three sites, the weighted mean of p is 8/6. It is added once and then twice.
FINAL = 4.0
each_way = pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])


@pytest.fixture
def write(tmp_path):
    """Writes an app. Further code for either half follows the usual, and may replace its parts."""

    def write(client="", server="", *, legacy=False, project=PROJECT):
        (package := tmp_path / "app" / "tiny").mkdir(parents=True, exist_ok=True)
        (package.parent / "pyproject.toml").write_text(project)
        usual = (LEGACY_CLIENT, LEGACY_SERVER) if legacy else (CLIENT, SERVER)
        for name, first, more in zip(("client", "server"), usual, (client, server), strict=True):
            (package / f"{name}.py").write_text(IMPORTS + first + textwrap.dedent(more))
        return package.parent

    return write


@pytest.fixture
def run(write):
    def run(client="", server="", *, legacy=False, **options):
        folder = write(client, server, legacy=legacy)
        return run_flower(folder, **{"sites": 3, "engine": "local", **options})

    return run


def first_array(run):
    return np.load(io.BytesIO(run.arrays["0"].data))


def own_main(*lines):
    return "@app.main()\ndef main(grid, context):\n" + "".join(f"    {each}\n" for each in lines)


@each_way
def test_an_app_has_its_state_mods_configs_and_evaluation(run, masked):
    ran = run(masked=masked, run_config="step.size=0.5")
    assert first_array(ran) == pytest.approx([FINAL / 2] * 2)
    assert ran.result.train_metrics_clientapp[2]["calls"] == pytest.approx(2)
    scores = ran.result.evaluate_metrics_clientapp[2]
    assert [scores["site"], *scores["both"]] == pytest.approx([1, 1, 2])
    assert ran.failures == {}


@each_way
def test_a_legacy_app_runs_too(run, masked):
    parts = "def parts(): return {'strategy': FedAvg(evaluate_metrics_aggregation_fn=mean)}"
    ran = run("", parts, legacy=True, masked=masked, needs_only_mean=masked)
    assert first_array(ran) == pytest.approx([FINAL] * 2)
    assert dict(ran.result.losses_distributed) == pytest.approx({1: 1, 2: 1})
    assert dict(ran.result.metrics_distributed["loss"]) == pytest.approx({1: 10, 2: 10})


def test_a_legacy_apps_own_server_runs_but_cannot_be_masked(run, capsys):
    server = """
        class Own(Server):
            def fit(self, num_rounds, timeout):
                found = super().fit(num_rounds, timeout)
                from flwr.common import parameters_to_ndarrays
                print(parameters_to_ndarrays(self.parameters)[0].round(6))
                return found

        def parts(): return {"server": Own(client_manager=SimpleClientManager())}
    """
    run("", server, legacy=True)
    assert "[4. 4.]" in capsys.readouterr().out
    with pytest.raises(fedsim.InputError, match="own Server"):
        run("", server, legacy=True, masked=True, needs_only_mean=True)


def test_flowers_own_secure_aggregation_runs_as_any_other_app(run):
    client = """
        from flwr.client.mod import secaggplus_mod
        app = ClientApp(lambda context: Site(context).to_client(), mods=[secaggplus_mod])
    """
    server = "from flwr.server.workflow import *\napp = ServerApp()\n" + own_main(
        "legacy = LegacyContext(context, ServerConfig(1), FedAvg())",
        "DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=3))(grid, legacy)",
    )
    assert first_array(run(client, server, legacy=True)) == pytest.approx([8 / 6] * 2, abs=1e-3)


@pytest.mark.parametrize("legacy", [False, True])
def test_masked_sites_send_no_weights_counts_or_metrics_in_the_clear(run, monkeypatch, legacy):
    seen, exchange = [], LocalGrid.exchange

    def watched(*arguments):
        replies = exchange(*arguments)
        seen.extend((each.metadata.message_type, *sorted(each.content)) for each in replies)
        return replies

    monkeypatch.setattr(LocalGrid, "exchange", watched)
    run(legacy=legacy, masked=True)
    if legacy:
        assert seen.pop(0)[0] == "get_parameters"
    assert {each[0] for each in seen} == {"train", "evaluate"}
    assert {each[1:] for each in seen} == {(MASKING,), (MASKED, MASKING)}


@pytest.mark.parametrize(
    ("legacy", "made"),
    [
        (False, "FedAdam()"),
        (False, "FedAvgM(server_momentum=0.5)"),
        (False, "FedAvg(weighted_by_key='calls', fraction_evaluate=0)"),
        (True, "FedProx(proximal_mu=1)"),
        (True, "FedYogi(initial_parameters=first)"),
    ],
)
def test_strategies_of_the_mean_give_the_same_model_masked(run, legacy, made):
    server = f"""
        from flwr.common import ndarrays_to_parameters
        first = ndarrays_to_parameters([np.zeros(2), np.ones((1, 3), np.float32)])
        def strategy(): return {made}
        def parts(): return {{"strategy": {made}}}
    """
    plain, masked = (first_array(run("", server, legacy=legacy, masked=m)) for m in (False, True))
    assert plain.all() and masked == pytest.approx(plain)


OWN_STRATEGY = """
    class Own(FedAvg):
        def aggregate_train(self, *arguments): return super().aggregate_train(*arguments)
        def aggregate_fit(self, *arguments): return super().aggregate_fit(*arguments)
    def strategy(): return Own()
    def parts(): return {"strategy": Own()}
"""
ASK_ALL = "[Message(RecordDict(), node, 'evaluate') for node in grid.get_node_ids()]"


@pytest.mark.parametrize(
    ("legacy", "server", "problem"),
    [
        (False, OWN_STRATEGY, "Own has its own code"),
        (True, OWN_STRATEGY, "Own has its own code"),
        (
            False,
            "def strategy(): return FedAvg(train_metrics_aggr_fn=lambda *_: None)",
            "train_metrics_aggr_fn is the app's own",
        ),
        (
            True,
            "def parts(): return {'strategy': FedAvg(evaluate_metrics_aggregation_fn=mean)}",
            "evaluate_metrics_aggregation_fn is the app's own",
        ),
        (False, own_main(f"grid.send_and_receive({ASK_ALL})"), "ServerApp's own code"),
    ],
)
def test_own_code_that_reads_replies_is_masked_only_on_the_users_word(run, legacy, server, problem):
    with pytest.raises(fedsim.InputError, match=f"{problem}.*--needs-only-mean"):
        run("", server, legacy=legacy, masked=True)
    assert run("", server, legacy=legacy, masked=True, needs_only_mean=True).failures == {}


@pytest.mark.parametrize(
    ("legacy", "server", "problem"),
    [
        (False, "def strategy(): return FedMedian()", "FedMedian reads each site's own"),
        (True, "def parts(): return {'strategy': Krum()}", "Krum reads each site's own"),
        (
            False,
            "def strategy(): return DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 3)",
            "Clipping reads each site's own",
        ),
        (False, own_main(f"grid.push_messages({ASK_ALL})"), "pushes messages"),
        (False, "def strategy(): return FedAvg(0.1, min_train_nodes=1)", "one site alone"),
    ],
)
def test_what_needs_each_reply_is_never_masked(run, legacy, server, problem):
    with pytest.raises(fedsim.InputError, match=problem):
        run("", server, legacy=legacy, masked=True, needs_only_mean=True)
    # Flower's clipping divides by an update's length, so no site's may be zero.
    assert run("", server, legacy=legacy, node_config="partition-id=1").failures == {}


@each_way
def test_a_site_that_fails_is_left_out_and_its_state_goes_back(run, masked, capsys):
    client = """
        failed = []
        def hook(site, calls, context):
            if site == 2 and not failed:
                failed.append(site)
                raise OSError("no disk")
    """
    ran = run(client, masked=masked)
    assert first_array(ran) == pytest.approx([2 / 3 + (2 * 2 + 3 * 2) / 6] * 2)
    assert ran.failures == {"train": 1}
    shown = capsys.readouterr().err
    assert "(node 1002) failed to answer 'train'" in shown and 'raise OSError("no disk")' in shown


@each_way
@pytest.mark.parametrize("fault", ["1 / 0", "sys.exit(0)"])
def test_a_run_in_which_no_site_ever_trains_is_an_error(run, masked, fault):
    with pytest.raises(fedsim.TrainingError, match=r"No 'train' .* site 0: (ZeroDiv|SystemExit)"):
        run(f"def hook(*_): {fault}", masked=masked)


def test_an_app_need_not_evaluate(run):
    ran = run("del app._registered_funcs['evaluate.default']")
    assert (first_array(ran), ran.failures) == (pytest.approx([FINAL] * 2), {"evaluate": 6})


def test_sites_that_seed_the_global_generators_leave_the_servers_alone(run):
    server = own_main(
        "for number in range(3):",
        "    content = RecordDict({'arrays': ArrayRecord([np.zeros(1)])})",
        "    grid.send_and_receive([Message(content, grid.get_node_ids()[0], 'train')])",
        "    context.state[str(number)] = MetricRecord({'x': [random.random(), np.random.rand()]})",
    )
    state = run("def hook(*_): random.seed(0), np.random.seed(0)", server).state
    assert len({value for record in state.values() for value in record["x"]}) == 6


def test_pushed_messages_are_pulled_by_their_ids(run):
    server = own_main(
        f"ids = grid.push_messages({ASK_ALL})",
        "(reply,) = grid.pull_messages(ids[2:])",
        "context.state['got'] = reply.content['metrics']",
    )
    assert run("", server).state["got"]["site"] == 2


def test_the_command_takes_flowers_configs_and_says_that_it_adds_no_noise(cli, write, tmp_path):
    folder = write("def hook(site, calls, context): print(context.node_config, context.run_config)")
    command = "flower", folder, "--sites", 2, "--engine", "local"
    nodes = "--node-config", 'ward="north"', "--node-config", 'ward="south" beds=3'
    ran = cli(*command, "-c", "rounds=1 note='a b'", "--run-config", "step.size=2", *nodes)
    assert ran.exit_code == 0, ran.output
    settings = {"rounds": 1, "step.size": 2, "note": "a b"}
    assert ran.stdout.splitlines()[:2] == [
        f"{ {'partition-id': 0, 'num-partitions': 2, 'ward': 'north'} } {settings}",
        f"{ {'partition-id': 1, 'num-partitions': 2, 'ward': 'south', 'beds': 3} } {settings}",
    ]
    assert "adds no noise" in ran.stdout and "sees each site's own reply" in ran.stderr
    (tmp_path / "more.toml").write_text("[step]\nsize = 7")
    ran = cli(*command, "-c", "more.toml", "--node-config", "beds=1", "--masked")
    assert ran.stdout.count("'beds': 1} {'rounds': 2, 'step.size': 7,") == 4


@pytest.mark.parametrize(
    ("app", "options", "problem"),
    [
        ({"project": "[project"}, [], "is not valid TOML"),
        ({"project": "tool = 3"}, [], "does not describe a ServerApp"),
        ({"project": PROJECT.replace("clientapp", "client")}, [], '"clientapp" missing'),
        ({"project": PROJECT + "sizes = [1]"}, [], "key sizes needs to be of type"),
        ({"project": PROJECT.replace("tiny.client", "tiny.site")}, [], "named 'tiny.site'"),
        ({"project": PROJECT.replace("client:app", "client:ap")}, [], "no attribute 'ap'"),
        ({"client": "app = 3"}, [], "is a int, not a ClientApp"),
        ({"client": "def ("}, [], "SyntaxError"),
        ({"client": "import absent_library"}, [], "The app lists: flwr, absent-library>=2"),
        ({"client": "def hook(*_): import absent_library"}, [], "fedsim installs nothing"),
        ({"server": "def strategy(): return {}['odd']"}, [], "in strategy"),
        ({"server": "def strategy(): return FedAvg(min_train_nodes=4)"}, [], "at least 4 sites"),
        ({"legacy": True}, ["--sites", 1], "at least 2 sites"),
        (
            {"server": own_main("grid.send_and_receive([Message(RecordDict(), 5, 'train')])")},
            [],
            "wrote to node 5",
        ),
        ({}, ["-c", "round=3"], "Did you mean 'rounds'?"),
        ({}, ["-c", "rounds = 3"], "is not key=value"),
        ({}, ["-c", "note=bare"], "Cannot read the run config"),
        ({}, ["-c", "absent.toml"], "Cannot read the run config"),
        ({}, ["--node-config", "a=1", "--node-config", "a=2"], "2 node configs for 3 sites"),
        ({}, ["--sites", 0], "1 or more"),
        ({}, ["--sites", 1, "--masked"], "2 or more for masking"),
        ({}, ["--needs-only-mean"], "Add --masked"),
    ],
)
def test_mistakes_are_named(cli, write, app, options, problem):
    ran = cli("flower", write(**app), "--sites", 3, "--engine", "local", *options)
    assert ran.exit_code == 2 and problem in ran.stderr, ran.output


def test_a_folder_with_no_app_is_named(cli):
    assert "is not a Flower app" in cli("flower", "absent", "--sites", 2).stderr


def test_an_app_has_telemetry_off_and_leaves_no_modules_behind(run, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.setitem(sys.modules, "tiny", random)
    search_path = sys.path[:]
    run("assert os.environ['FLWR_TELEMETRY_ENABLED'] == '0'")
    assert sys.modules["tiny"] is random and "tiny.client" not in sys.modules
    assert sys.path == search_path


@pytest.mark.slow
@pytest.mark.skipif(allowed_cores() < 2, reason="needs two cores")
def test_on_ray_sites_print_and_keep_their_state_when_a_worker_dies(run, capsys, tmp_path):
    client = """
        def hook(site, calls, context):
            print("in", os.getpid())
            if site == 1 and calls == 2 and not os.path.exists(context.run_config["note"]):
                open(context.run_config["note"], "w").close()
                os._exit(1)
    """
    settings = {"rounds": 3, "note": str(tmp_path / "died")}
    ran = run(client, engine="ray", workers=2, masked=True, run_config=settings)
    # Site 1 misses the second round, and so makes its second call in the third.
    assert first_array(ran) == pytest.approx([8 / 6 + 3 * 4 / 4 + (2 * 2 + 3 * 6) / 6] * 2)
    assert ran.failures == {"train": 1}
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("in ")]
    assert len(lines) == 8 and len(set(lines) - {f"in {os.getpid()}"}) == 3


def test_a_reply_too_large_to_mask_stops_the_run_and_names_its_site(run):
    with pytest.raises(fedsim.InputError, match="Site 1's reply cannot be masked"):
        run(masked=True, run_config="step.size=1e13")
