"""Which strategies can work from the weighted mean, which is all that masking gives them."""

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy

from fedsim.strategies.algorithm import ServerAlgorithm
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.fedprox import FedProx
from fedsim.strategies.scaffold import Scaffold

_KNOWN = (
    *(FedAvg, ServerAlgorithm, FedProx, Scaffold),
    *(flower.FedAvg, flower.FedProx, flower.FedAvgM),
    *(flower.FedAdam, flower.FedYogi, flower.FedAdagrad),
)
_SEE_NO_REPLY = frozenset(
    {"configure_train", "configure_evaluate", "summary", "client", "broadcast", "combine"}
)


def needs_only_mean(strategy: Strategy) -> bool:
    """True if it says so, or is a known strategy changed only in methods that see no reply.

    Being a subclass shows nothing, since Flower's median is a subclass of its FedAvg.
    """
    if getattr(strategy, "needs_only_mean", False):
        return True
    family = type(strategy).__mro__
    base = next((each for each in family if each in _KNOWN), None)
    if base is None:
        return False
    own = [vars(strategy), *(vars(each) for each in family if each not in base.__mro__)]
    return not any(
        callable(getattr(base, name, None))
        for names in own
        for name in names
        if name not in _SEE_NO_REPLY and not name.startswith("__")
    )
