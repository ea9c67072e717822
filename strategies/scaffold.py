"""SCAFFOLD (Karimireddy et al. 2020): control variates cancel the drift of unlike sites."""

from collections.abc import Mapping

from fedsim.clients.training.algorithm import ControlVariates
from fedsim.strategies.algorithm import ServerAlgorithm, ServerRound, Vector


class Scaffold(ServerAlgorithm):
    """Keeps the server's variate equal to the weighted mean of all sites' variates.

    Args:
        total_weight: The weight of every site, whether it is in a round or not.
        **options: Those of Flower's FedAvg.

    Example:
        >>> from fedsim.strategies import Scaffold
        >>> Scaffold(total_weight=1200).broadcast(1)
        {'control': 0.0}
    """

    client = ControlVariates
    server_state = ("control",)

    def __init__(self, *, total_weight: float, **options: object) -> None:
        super().__init__(client=None, **options)
        self.total_weight = total_weight
        self.control: float | Vector = 0.0

    def broadcast(self, number: int) -> Mapping[str, float | Vector]:
        return {"control": self.control}

    def combine(self, replies: ServerRound) -> Vector:
        self.control = self.control + replies.sent["control"] * (replies.weight / self.total_weight)
        return replies.mean
