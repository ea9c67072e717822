"""A boosted model, as the coordinator fits it: discovery, rounds of noisy sums, and a score."""

from typing import TYPE_CHECKING

from fedsim.computations.training import ModelTraining
from fedsim.federation.result import Result

if TYPE_CHECKING:
    from fedsim.core import Aggregator


class Boosting(ModelTraining):
    """Planned and reported as training is. It has no strategy, and no site takes a step."""

    def run(self, aggregator: "Aggregator") -> Result:
        from fedsim.computations.boosting.coordinator import coordinate  # which needs torch

        return coordinate(self, aggregator)
