"""FedProx (Li et al. 2020): local steps are pulled towards the global model."""

import math
from collections.abc import Mapping
from typing import ClassVar

from fedsim.clients.training.algorithm import Proximal
from fedsim.errors import InputError
from fedsim.strategies.algorithm import ServerAlgorithm


class FedProx(ServerAlgorithm):
    """Sites add `mu * (weights - global)` to each gradient, after clipping and noise.

    Args:
        mu: The strength of the pull. With 0 this is FedAvg.
        **options: Those of Flower's FedAvg.

    Example:
        >>> from fedsim.strategies import FedProx
        >>> FedProx(mu=0.1).broadcast(1)
        {'proximal-mu': 0.1}
    """

    client = Proximal
    server_state: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *, mu: float, **options: object) -> None:
        if not 0 <= mu < math.inf:
            raise InputError(f"mu must be finite and not negative, not {mu}.")
        super().__init__(client=None, **options)
        self.mu = float(mu)

    def broadcast(self, number: int) -> Mapping[str, float]:
        return {"proximal-mu": self.mu}
