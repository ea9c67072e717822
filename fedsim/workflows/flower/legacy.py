"""Flower's older API, of `server_fn` and `NumPyClient`: its rounds, and its replies as numbers."""

import copy
from functools import partial

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitRes,
    Scalar,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext, Server, ServerAppComponents
from flwr.server.compat import start_grid
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp

from fedsim.clients.messages import WEIGHT
from fedsim.errors import InputError

# The one MetricRecord of a summable reply. Its name tells the server how to turn it back.
_FIT, _EVALUATE = "fedsim.fit", "fedsim.evaluate"
_OWN = "own."  # before the names of the app's metrics, so that none is taken for the loss or weight


def in_whole_rounds(app: ServerApp, *, masked: bool) -> ServerApp:
    """The same app. A legacy one is driven by Flower's workflow, and not by its `Server`.

    That sends each message from a thread of its own, so no engine would see a whole round.
    """
    if app._main is None:
        app = copy.copy(app)
        app._main = partial(_legacy_main, app, masked)
    return app


def _legacy_main(app: ServerApp, masked: bool, grid: Grid, context: Context) -> None:
    parts = ServerAppComponents(app._server, app._config, app._strategy, app._client_manager)
    parts = app._server_fn(context) if app._server_fn else parts
    server, strategy, clients = parts.server, parts.strategy, parts.client_manager
    if server is None or type(server) is Server:
        if server:
            strategy, clients = server.strategy, server.client_manager()
        DefaultWorkflow()(grid, LegacyContext(context, parts.config, strategy, clients))
    elif masked:
        raise InputError(
            f"{type(server).__name__}, the app's own Server, asks each site alone, and so cannot "
            "be masked. Run it unmasked."
        )
    else:
        start_grid(grid=grid, server=server, config=parts.config)


def as_summable(reply: Message, request: Message) -> Message:
    """A legacy reply as typed arrays and metrics, less metrics of text. Any other as it is."""
    content, result = RecordDict(), None
    if reply.has_content() and "fitres.status" in reply.content:
        fit = compat.recorddict_to_fitres(reply.content, keep_input=False)
        content["arrays"] = ArrayRecord(parameters_to_ndarrays(fit.parameters))
        content[_FIT], result = _numbers(fit), fit.status
    elif reply.has_content() and "evaluateres.status" in reply.content:
        score = compat.recorddict_to_evaluateres(reply.content)
        content[_EVALUATE], result = _numbers(score, loss=score.loss), score.status
    if result is None:
        return reply
    if result.code != Code.OK:
        return Message(Error(ErrorCode.UNKNOWN, result.message), reply_to=request)
    return Message(content, reply_to=request)


def _numbers(result: FitRes | EvaluateRes, **others: float) -> MetricRecord:
    own = {
        _OWN + name: float(value)
        for name, value in result.metrics.items()
        if not isinstance(value, str | bytes)
    }
    # A sum keeps no record that holds only the weight.
    return MetricRecord({**own, **others, "kept": 0, WEIGHT: result.num_examples})


def from_summable(mean: RecordDict) -> RecordDict:
    """Undoes `as_summable`, for the sites' weighted mean."""
    numbers: dict[str, float] = dict(mean.get(_FIT) or mean.get(_EVALUATE) or {})  # type: ignore[arg-type]
    if not numbers:
        return mean
    count, status = round(numbers[WEIGHT]), Status(Code.OK, "Success")
    metrics: dict[str, Scalar] = {
        name.removeprefix(_OWN): value for name, value in numbers.items() if name.startswith(_OWN)
    }
    if _EVALUATE in mean:
        return compat.evaluateres_to_recorddict(
            EvaluateRes(status, numbers["loss"], count, metrics)
        )
    arrays = mean.array_records.get("arrays", ArrayRecord()).to_numpy_ndarrays()
    fit = FitRes(status, ndarrays_to_parameters(arrays), count, metrics)
    return compat.fitres_to_recorddict(fit, keep_input=False)
