"""FedNova (Wang et al. 2020): a site that takes more steps does not count for more."""

from collections.abc import Mapping
from typing import ClassVar

from fedsim.clients.training.algorithm import NormalisedSteps
from fedsim.strategies.algorithm import ServerAlgorithm, ServerRound, Vector


class FedNova(ServerAlgorithm):
    """Averages updates that are scaled to one length of steps, and goes the sites' mean length.

    Args:
        **options: Those of Flower's FedAvg.

    Example:
        >>> from fedsim.strategies import FedNova
        >>> FedNova().client.reports
        ('length',)
    """

    client = NormalisedSteps
    server_state: ClassVar[tuple[str, ...]] = ()

    def broadcast(self, number: int) -> Mapping[str, float]:
        return {"common-length": 1.0}

    def combine(self, replies: ServerRound) -> Vector:
        return replies.weights + replies.reported["length"] * (replies.mean - replies.weights)
