"""Exact scores on held-out rows, for the analyst of a simulation, who holds them all anyway."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedsim.clients.training.algorithm import Vector
from fedsim.clients.training.examples import span_of
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.floats import Floats
from fedsim.dp.sgd import set_weights
from fedsim.dp.sgd.modules.preparation import copy_module
from fedsim.federation.metrics import scores
from fedsim.federation.result import HeldOut
from fedsim.models import outputs_of

# A round is scored on at most this many rows, and the final model on all.
ROWS_A_ROUND = 5000


class Evaluator:
    """`own_weights` gives sites' models from the shared one, where layers stay at the sites."""

    def __init__(
        self,
        rows: Rows,
        encoder: Encoder,
        module: nn.Module,
        own_weights: Callable[[Vector, Sequence[int]], Iterable[Vector]] | None = None,
    ) -> None:
        self._own_weights = own_weights
        # A copy, since a layer could keep something of the rows that it sees in its buffers.
        self._rows, self.encoder, self.module = rows, encoder, copy_module(module)
        self._lay_out(torch.channels_last)  # which halves the time of convolutions
        sample = rows
        if len(rows) > ROWS_A_ROUND:
            picked = np.random.default_rng(0).choice(len(rows), ROWS_A_ROUND, replace=False)
            sample = rows.take(np.sort(picked))
        self._sample, self._features = sample, encoder.features(sample.features)

    def round_scores(self, weights: NDArray[np.float32]) -> dict[str, float]:
        return scores(self._predict(weights, self._sample, self._features), self._sample.targets)

    def held_out(self, weights: NDArray[np.float32]) -> HeldOut:
        rows = self._rows
        predictions = self._predict(weights, rows, self.encoder.features(rows.features))
        return HeldOut(predictions, rows.targets, rows.sites, rows.groups, rows.persons)

    def of_units(
        self, weights: NDArray[np.float32], unit: str, *, apart: bool
    ) -> tuple[Floats, NDArray[Any]]:
        """The prediction and target of one row for each unit. See `outputs_of` for `apart`."""
        rows = self._rows.take(self._rows.one_a_unit(unit))
        features = self.encoder.features(rows.features)
        return self._predict(weights, rows, features, apart=apart), rows.targets

    def _lay_out(self, layout: torch.memory_format) -> None:
        for layer in self.module.modules():
            if type(layer) is nn.Conv2d:
                layer.weight.data = layer.weight.data.clone(memory_format=layout)

    def _predict(
        self,
        weights: NDArray[np.float32],
        rows: Rows,
        features: NDArray[np.float32],
        *,
        apart: bool = False,
    ) -> NDArray[np.float64]:
        def outputs(own: NDArray[np.float32], span: slice) -> NDArray[np.float32]:
            set_weights(self.module, own)
            classes = len(self.encoder.layout.classes)
            run = partial(outputs_of, self.module, features[span], classes=classes, apart=apart)
            try:
                return run()
            except RuntimeError:  # as from a `view` of maps that have their channels last
                self._lay_out(torch.contiguous_format)
                return run()

        if not self._own_weights:
            return self.encoder.predictions(outputs(weights, slice(None)))
        sites = np.unique(rows.sites).tolist()
        spans = (span_of(rows, site) for site in sites)
        by_site = [*map(outputs, self._own_weights(weights, sites), spans)]
        return self.encoder.predictions(np.concatenate(by_site))
