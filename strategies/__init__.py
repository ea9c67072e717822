"""Flower strategies for the Message API, and the two halves from which to write an algorithm.

The strategies also run under Flower's own `Strategy.start`.
"""

from fedsim.clients.training.algorithm import ClientAlgorithm, GradientTerms, SiteReply, SiteRound
from fedsim.strategies.algorithm import ServerAlgorithm, ServerRound
from fedsim.strategies.fedavg import FedAvg
from fedsim.strategies.feddyn import FedDyn
from fedsim.strategies.fednova import FedNova
from fedsim.strategies.fedprox import FedProx
from fedsim.strategies.scaffold import Scaffold

__all__ = [
    "ClientAlgorithm",
    "FedAvg",
    "FedDyn",
    "FedNova",
    "FedProx",
    "GradientTerms",
    "Scaffold",
    "ServerAlgorithm",
    "ServerRound",
    "SiteReply",
    "SiteRound",
]
