"""Training, as the coordinator runs it: discovery, Flower rounds, calibration and a score."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flwr.serverapp.strategy import Strategy
from pydantic import InstanceOf

from fedsim.core import Computation, PublicMetadata
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.federation.result import Result, RoundRecord
from fedsim.plan.plan import Plan
from fedsim.plan.planner import make_plan
from fedsim.plan.scenario import Scenario

if TYPE_CHECKING:
    from fedsim.core import Aggregator

OnRound = Callable[[RoundRecord], object]


class ModelTraining(Computation[Result]):
    """The computation whose rounds a Flower `strategy` drives: by default, the scenario's.

    The `encoder` and the `held_out_rows`, for exact scores, are a simulation's. So is `inspect`,
    which asks its hosts for those of a Dataset.
    """

    strategy: InstanceOf[Strategy] | None = None
    encoder: InstanceOf[Encoder] | None = None
    held_out_rows: InstanceOf[Rows] | None = None
    inspect: Callable[[Any], list[Any]] | None = None
    listeners: tuple[OnRound, ...] = ()

    def whole_plan(
        self, scenario: Scenario, metadata: PublicMetadata, *, reproducible: bool, deployed: bool
    ) -> Plan:
        """Beside its stages it has rounds of local DP-SGD, which no other computation may have."""
        return make_plan(scenario, metadata, reproducible=reproducible, deployed=deployed)

    def run(self, aggregator: "Aggregator") -> Result:
        from fedsim.computations.training.coordinator import coordinate  # which needs torch

        return coordinate(self, aggregator)
