"""`fedsim.run_flower`: an unchanged Flower app on our engines."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from flwr.app import ArrayRecord, Context, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import NUM_PARTITIONS_KEY, PARTITION_ID_KEY, SUPERLINK_NODE_ID
from flwr.server import History
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result

from fedsim.engines.launch import open_engine
from fedsim.errors import FedsimError, InputError, TrainingError
from fedsim.plan.scenario import Engine
from fedsim.reprs import shown, summary
from fedsim.settings import parse
from fedsim.workflows.flower.app import AppFolder, Config, parse_config
from fedsim.workflows.flower.grid import AppGrid, MaskedAppGrid
from fedsim.workflows.flower.legacy import in_whole_rounds
from fedsim.workflows.flower.nodes import FIRST_NODE, AppNodes

NO_NOISE = "fedsim adds no noise to a Flower app, so it gives this run no differential privacy."
_SEEN = {
    False: "The server sees each site's own reply.",
    True: "Replies are masked: the server sees each round's weighted mean, as one result.",
}


@dataclass(frozen=True)
class FlowerResult:
    """What a Flower app came to. fedsim added no noise to any of it.

    Args:
        arrays: The final weights, if one of Flower's loops drove the rounds.
        result: That loop's record of metrics: a strategy's `Result`, or a legacy app's `History`.
        state: The ServerApp's `Context.state`.
        failures: How many messages were answered by an error, for each type that had any.
    """

    arrays: ArrayRecord | None = field(repr=False)
    result: Result | History | None = field(repr=False)
    state: RecordDict = field(repr=False)
    failures: Mapping[str, int]

    def __repr__(self) -> str:
        arrays = "no final arrays" if self.arrays is None else f"{len(self.arrays):,} final arrays"
        failures = f"failures: {shown(self.failures)}" * bool(self.failures)
        return summary(f"FlowerResult: {arrays}", f"NOT PRIVATE. {NO_NOISE}", failures)


def run_flower(
    app: str | PathLike[str],
    *,
    sites: int,
    run_config: Config | Sequence[str] = (),
    node_config: Config | Sequence[Config] = (),
    masked: bool = False,
    needs_only_mean: bool = False,
    engine: str | None = None,
    workers: int | None = None,
) -> FlowerResult:
    """Runs an unchanged Flower app. It adds no noise, and installs nothing.

    A config is a mapping, or text as `flwr run` takes it: 'key=1 other="text"', or a TOML file.

    Args:
        app: The folder that holds the app's pyproject.toml.
        sites: How many nodes run its ClientApp.
        run_config: Values for keys of its [tool.flwr.app.config].
        node_config: One config for every node, or a list with one for each. Nodes also have
            `partition-id` and `num-partitions`.
        masked: Whether the server gets only each round's weighted mean, by secure aggregation.
        needs_only_mean: Your word that this mean is enough for the app's own code that reads
            replies. Without it, such an app is refused masking.
        engine: Where the sites run, as for `fedsim.run`.
        workers: How many Ray workers: one a core by default.

    Returns:
        The final weights and the metrics.

    Example:
        >>> import pathlib, fedsim
        >>> _ = pathlib.Path("pyproject.toml").write_text('''
        ... project = { name = "count", version = "1.0" }
        ... tool.flwr.app.publisher = "me"
        ... tool.flwr.app.components = { serverapp = "count:server", clientapp = "count:client" }
        ... ''')
        >>> _ = pathlib.Path("count.py").write_text('''
        ... import flwr
        ... server, client = flwr.serverapp.ServerApp(), flwr.clientapp.ClientApp()
        ... server.main()(lambda grid, context: print(len(grid.get_node_ids()), "nodes"))
        ... ''')
        >>> fedsim.run_flower(".", sites=3, engine="local").failures
        3 nodes
        {}
    """
    if isinstance(sites, bool) or not isinstance(sites, int) or sites < 1 + masked:
        need = "2 or more for masking" if masked else "1 or more"
        raise InputError(f"sites must be a whole number, {need}, not {sites!r}.")
    if needs_only_mean and not masked:
        raise InputError("--needs-only-mean is about masking. Add --masked (masked=True).")
    chosen = {"name": engine, "workers": workers}
    settings = parse(Engine, {k: v for k, v in chosen.items() if v is not None}, source="engine")
    overrides = parse_config(run_config, what="run config")
    folder = AppFolder.read(Path(app).expanduser(), overrides)
    nodes = AppNodes(folder, _node_configs(node_config, sites), secrets.randbits(63), masked)
    context = Context(nodes.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), dict(folder.run_config))
    with folder.importable():
        server = in_whole_rounds(folder.load(ServerApp), masked=masked)
        folder.load(ClientApp)  # so that a fault in it is found before workers start
        print(NO_NOISE, _SEEN[masked], file=sys.stderr)
        with open_engine(settings, nodes) as hosts:
            grid = MaskedAppGrid(hosts, vouched=needs_only_mean) if masked else AppGrid(hosts)
            grid.set_run(replace(grid.run, run_id=nodes.run_id, override_config=overrides))
            try:
                server(grid, context)
            except FedsimError:
                raise
            except Exception as error:  # a user's code may fail in any way
                problem = f"The ServerApp failed.\n{folder.explain(error)}\n{grid.unanswered()}"
                raise TrainingError(problem.rstrip()) from error
    if problem := grid.unanswered():
        raise TrainingError(problem)
    result, state = grid.result, context.state
    arrays = result.arrays if isinstance(result, Result) else None
    if isinstance(result, History):
        arrays = state.array_records.get(MAIN_PARAMS_RECORD)
    return FlowerResult(arrays, result, state, dict(grid.failures))


def _node_configs(given: Config | Sequence[Config], sites: int) -> dict[int, UserConfig]:
    listed = [given] if isinstance(given, str | Mapping) else list(given) or [{}]
    if len(listed) not in (1, sites):
        raise InputError(
            f"There are {len(listed)} node configs for {sites} sites. Give one for them all, or "
            "one for each."
        )
    own = [parse_config(each, what="node config") for each in listed]
    return {
        FIRST_NODE + site: {PARTITION_ID_KEY: site, NUM_PARTITIONS_KEY: sites}
        | own[site % len(own)]
        for site in range(sites)
    }
