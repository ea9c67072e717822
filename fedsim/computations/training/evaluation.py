"""Exact scores on held-out rows, for the analyst of a simulation, who holds them all anyway."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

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
    def __init__(self, rows: Rows, encoder: Encoder, module: nn.Module) -> None:
        # A copy, since a layer could keep something of the rows that it sees in its buffers.
        self._rows, self.encoder, self.module = rows, encoder, copy_module(module)
        sample = rows
        if len(rows) > ROWS_A_ROUND:
            picked = np.random.default_rng(0).choice(len(rows), ROWS_A_ROUND, replace=False)
            sample = rows.take(np.sort(picked))
        self._features, self._targets = encoder.features(sample.features), sample.targets

    def round_scores(self, weights: NDArray[np.float32]) -> dict[str, float]:
        return scores(self._predict(weights, self._features), self._targets)

    def held_out(self, weights: NDArray[np.float32]) -> HeldOut:
        rows = self._rows
        predictions = self._predict(weights, self.encoder.features(rows.features))
        return HeldOut(predictions, rows.targets, rows.sites, rows.groups, rows.persons)

    def of_units(
        self, weights: NDArray[np.float32], unit: str, *, apart: bool
    ) -> tuple[Floats, NDArray[Any]]:
        """The prediction and target of one row for each unit. See `outputs_of` for `apart`."""
        rows = self._rows.take(self._rows.one_a_unit(unit))
        return self._predict(
            weights, self.encoder.features(rows.features), apart=apart
        ), rows.targets

    def _predict(
        self, weights: NDArray[np.float32], features: NDArray[np.float32], *, apart: bool = False
    ) -> NDArray[np.float64]:
        set_weights(self.module, weights)
        classes = len(self.encoder.layout.classes)
        return self.encoder.predictions(
            outputs_of(self.module, features, classes=classes, apart=apart)
        )
