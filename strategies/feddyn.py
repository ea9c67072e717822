"""FedDyn (Acar et al. 2021): each site's objective is bent until its optimum is the shared one."""

import math
from collections.abc import Mapping

from fedsim.clients.training.algorithm import DynamicRegulariser
from fedsim.errors import InputError
from fedsim.strategies.algorithm import ServerAlgorithm, ServerRound, Vector


class FedDyn(ServerAlgorithm):
    """Adds to the sites' mean model the weighted mean of all the updates that each has made.

    Args:
        alpha: The strength of the regulariser.
        total_weight: The weight of every site, whether it is in a round or not.
        **options: Those of Flower's FedAvg.

    Example:
        >>> from fedsim.strategies import FedDyn
        >>> FedDyn(alpha=0.1, total_weight=1200).broadcast(1)
        {'dynamic-alpha': 0.1}
    """

    client = DynamicRegulariser
    server_state = ("moved",)

    def __init__(self, *, alpha: float, total_weight: float, **options: object) -> None:
        if not 0 < alpha < math.inf:
            raise InputError(f"alpha must be finite and above 0, not {alpha}.")
        super().__init__(client=None, **options)
        self.alpha, self.total_weight = float(alpha), total_weight
        self.moved: float | Vector = 0.0  # the paper's h, over minus alpha

    def broadcast(self, number: int) -> Mapping[str, float]:
        return {"dynamic-alpha": self.alpha}

    def combine(self, replies: ServerRound) -> Vector:
        share = replies.weight / self.total_weight
        self.moved = self.moved + share * (replies.mean - replies.weights)
        return replies.mean + self.moved
