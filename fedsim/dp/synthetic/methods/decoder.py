"""The half of a neural method that makes rows, in NumPy, so that sampling needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.graphical.bayesian_network import Cells

Layer = tuple[NDArray[np.float32], NDArray[np.float32]]
_ROWS_A_PASS = 8192


@dataclass(frozen=True)
class Decoder:
    """Dense layers with ReLU between, from normal noise to a score for each cell of each column.

    With `conditions`, the input ends with one cell drawn by those chances, one-hot.
    """

    sizes: tuple[int, ...]
    layers: tuple[Layer, ...]
    conditions: Floats

    def sample(self, rows: int, rng: np.random.Generator) -> Cells:
        cells = np.empty((len(self.sizes), rows), np.int64)
        for block in np.array_split(cells, rows // _ROWS_A_PASS + 1, axis=1):
            scores = self._scores(block.shape[1], rng)
            scores -= np.log(rng.standard_exponential(scores.shape, np.float32) + 1e-30)  # Gumbel
            columns = np.split(scores, np.cumsum(self.sizes)[:-1], axis=1)
            block[:] = [column.argmax(axis=1) for column in columns]
        return cells

    def matched_to(self, shares: Floats, rng: np.random.Generator) -> Self:
        """Shifts the last biases until every cell is drawn as often as its noisy histogram says."""
        starts, scores = np.cumsum([0, *self.sizes[:-1]]), self._scores(_ROWS_A_PASS, rng)
        odds, lift = np.exp(scores.clip(-40, 40)), np.ones(len(shares), np.float32)
        for _ in range(10):
            totals = np.add.reduceat(odds * lift, starts, axis=1).repeat(self.sizes, axis=1)
            lift *= (shares / ((odds * lift / totals).mean(axis=0) + 1e-12)).clip(0.1, 10)
        weight, bias = self.layers[-1]
        return replace(self, layers=(*self.layers[:-1], (weight, bias + np.log(lift))))

    def _scores(self, rows: int, rng: np.random.Generator) -> NDArray[np.float32]:
        width, cells = self.layers[0][0].shape[1], len(self.conditions)
        values = np.zeros((rows, width), np.float32)
        values[:, : width - cells] = rng.standard_normal((rows, width - cells), np.float32)
        if cells:
            values[np.arange(rows), width - cells + rng.choice(cells, rows, p=self.conditions)] = 1
        for index, (weight, bias) in enumerate(self.layers):
            values = (values.clip(0) if index else values) @ weight.T + bias
        return values

    def arrays(self) -> dict[str, NDArray[Any]]:
        stored: dict[str, NDArray[Any]] = {"conditions": self.conditions}
        for index, (weight, bias) in enumerate(self.layers):
            stored |= {f"{index}.weight": weight, f"{index}.bias": bias}
        return stored

    @classmethod
    def from_arrays(cls, sizes: Sequence[int], arrays: Mapping[str, NDArray[Any]]) -> Self:
        layers = [(arrays[f"{i}.weight"], arrays[f"{i}.bias"]) for i in range(len(arrays) // 2)]
        if layers[-1][1].shape != (sum(sizes),):
            raise ValueError("the last layer does not match the columns")
        return cls(tuple(sizes), tuple(layers), arrays["conditions"])
