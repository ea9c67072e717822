"""Who is using a Grid, and what they need of it. Flower never says, so the call stack is read."""

import traceback
from dataclasses import dataclass
from types import FrameType

from flwr.server import History, LegacyContext
from flwr.server import strategy as legacy
from flwr.server.workflow import default_workflows
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Result, Strategy, strategy_utils

from fedsim.errors import InputError
from fedsim.strategies.mean_only import needs_only_mean

_WORKFLOWS = {
    default_workflows.default_init_params_workflow.__code__,
    default_workflows.default_fit_workflow.__code__,
    default_workflows.default_evaluate_workflow.__code__,
}
_LEGACY_SAMPLERS = {legacy.FedAvg.configure_fit.__code__, legacy.FedAvg.configure_evaluate.__code__}
_MEAN_ONLY = ("FedAvg", "FedProx", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad")
_FAMILIES = {
    getattr(api, name) for api in (flower, legacy) for name in (*_MEAN_ONLY, "Strategy")
} | {legacy.FedOpt, flower.FedAdam.__base__}
_METRIC_FUNCTIONS = (
    *("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"),
    *("fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"),
)
_REMEDY = (
    "Masking gives it one reply a round, the sites' weighted mean. If that is all that it needs, "
    "say so with --needs-only-mean (needs_only_mean=True). Otherwise run it unmasked."
)


@dataclass(frozen=True)
class Caller:
    """The code that gets the replies. Without a `strategy`, that is the app's own."""

    strategy: Strategy | legacy.Strategy | None = None
    result: Result | History | None = None  # which Flower fills in as the rounds go

    @classmethod
    def at(cls, frame: FrameType) -> "Caller":
        names = frame.f_locals
        if frame.f_code is Strategy.start.__code__:
            return cls(names["self"], names["result"])
        if frame.f_code in _WORKFLOWS:
            context: LegacyContext = names["context"]
            return cls(context.strategy, context.history)
        return cls()

    def check_mean_is_enough(self, *, vouched: bool) -> None:
        """Raises InputError unless that is known, or the user has `vouched` and may be right."""
        strategy, name = self.strategy, type(self.strategy).__name__
        for kind in type(strategy).__mro__:
            if kind.__module__.startswith("flwr.") and kind not in _FAMILIES:
                raise InputError(
                    f"{kind.__name__} reads each site's own reply, which masking hides. Run it "
                    f"unmasked, or use one of {', '.join(_MEAN_ONLY)}."
                )
        if vouched or getattr(strategy, "needs_only_mean", False):
            return
        if strategy is None:
            raise InputError(f"The ServerApp's own code reads the sites' replies. {_REMEDY}")
        if not (needs_only_mean(strategy) if isinstance(strategy, Strategy) else _stock(strategy)):
            raise InputError(f"{name} has its own code that reads the sites' replies. {_REMEDY}")
        for key in _METRIC_FUNCTIONS:
            if getattr(strategy, key, None) not in (None, strategy_utils.aggregate_metricrecords):
                raise InputError(f"{name}'s {key} is the app's own. {_REMEDY}")


def _stock(strategy: legacy.Strategy) -> bool:
    """Whether both methods that see a legacy reply are Flower's."""
    methods = strategy.aggregate_fit, strategy.aggregate_evaluate
    return all(
        getattr(each, "__globals__", {}).get("__package__") == legacy.__name__ for each in methods
    )


def awaited_nodes(frame: FrameType) -> int:
    """How many nodes Flower's sampling is about to wait for, if it is what lists them."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is strategy_utils.sample_nodes.__code__:
            return int(each.f_locals["min_available_nodes"])
        if each.f_code in _LEGACY_SAMPLERS:
            return int(each.f_locals.get("min_num_clients", 0))
    return 0
