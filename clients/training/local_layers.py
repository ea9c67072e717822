"""Layers that stay at a site. They end its stored state, after what its halves keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Ledger
from fedsim.clients.training.algorithm import Vector
from fedsim.dp.sgd.weights import WeightLayout
from fedsim.errors import InputError
from fedsim.models.building import parameters_of


@dataclass(frozen=True)
class LocalLayers:
    """Their `places` in the flat vector of trained weights. There may be none."""

    places: NDArray[np.intp]

    @classmethod
    def of(cls, module: nn.Module, names: Sequence[str]) -> "LocalLayers":
        if not names:
            return cls(np.zeros(0, np.intp))
        parameters = WeightLayout(module).parameters
        own = {*map(id, parameters_of(module, names, setting="local_layers"))}
        stays = np.repeat([id(each) in own for each in parameters], [p.numel() for p in parameters])
        if stays.all() or not stays.any():
            raise InputError("local_layers must hold some of the trained weights, and not all.")
        return cls(np.flatnonzero(stays))

    def __bool__(self) -> bool:
        return bool(self.places.size)

    def within(self, weights: Vector, state: bytes | None) -> Vector:
        """The site's own model. Until it has a state, its layers are the shared model's."""
        if not (self and state):
            return weights
        own = weights.copy()
        own[self.places] = np.frombuffer(state, np.float32)[-self.places.size :]
        return own

    def in_journal(
        self, journal: Journal, weights: Vector, sites: Sequence[int]
    ) -> Iterator[Vector]:
        """Each site's own model, by the last state that the journal has for it."""
        ledger = Ledger(journal.history(sites))
        return (self.within(weights, ledger.last_state(site)) for site in sites)
