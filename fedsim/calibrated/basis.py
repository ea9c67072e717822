"""The units that sites train in, and the way from a model in those units to the encoder's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsim.calibrated.whitening import Whitening
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Arrays
from fedsim.errors import ProtocolError

Weights = NDArray[np.float32]

_VALUES_A_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Basis:
    """Whitened features, an amount as (target - shift) / stretch, and the loss times `loss_scale`.

    Gradients are clipped after all three, so any basis is as private as any other.
    """

    whitening: Whitening
    shift: float = 0.0
    stretch: float = 1.0
    loss_scale: float = 1.0

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "chosen": self.whitening.chosen,
            "centre": self.whitening.centre.astype(np.float32),
            "matrix": self.whitening.matrix.astype(np.float32),
            "scales": np.array([self.shift, self.stretch, self.loss_scale]),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, *, features: int) -> Self:
        """Raises ProtocolError unless they are a basis for this many features."""
        count = arrays["chosen"].size if "chosen" in arrays else 0
        form = {
            "chosen": ("int64", (count,)),
            "centre": ("float32", (count,)),
            "matrix": ("float32", (count, count)),
            "scales": ("float64", (3,)),
        }
        if (
            {name: (each.dtype.name, each.shape) for name, each in arrays.items()} != form
            or not all((np.abs(each) < 1e9).all() for each in arrays.values())
            or not (np.diff(arrays["chosen"], prepend=-1, append=features) > 0).all()
            or not (arrays["scales"][1:] > 1e-9).all()
        ):
            raise ProtocolError("The request's basis does not fit the model's features.")
        whitening = Whitening(arrays["chosen"], arrays["centre"], arrays["matrix"])
        return cls(whitening, *arrays["scales"].tolist())

    def apply(self, features: NDArray[np.float32], targets: NDArray[Any]) -> None:
        """Changes encoded rows in place."""
        chosen, centre, matrix = self.whitening.chosen, self.whitening.centre, self.whitening.matrix
        step = _VALUES_A_BLOCK // features.shape[1] + 1
        whole = len(chosen) == features.shape[1]
        with np.errstate(all="ignore"):  # a warning would tell of a private value
            for start in range(0, len(features), step) if len(chosen) else ():
                block, columns = features[start : start + step], slice(None) if whole else chosen
                block[:, columns] = (block[:, columns] - centre) @ matrix
            if targets.dtype.kind == "f":
                targets[:] = (targets - self.shift) / self.stretch


@dataclass(frozen=True)
class Layers:
    """The flat weights of dense layers of these `widths`, from the inputs to the outputs."""

    widths: tuple[int, ...]

    def rescaled(self, weights: Weights, *, level: Floats | float, slope: float = 1.0) -> Weights:
        """The model whose outputs are level + slope * those of `weights`."""
        before, outputs = self.widths[-2:]
        changed = weights.copy()
        changed[-(before + 1) * outputs :] *= slope
        changed[-outputs:] += level
        return changed

    def folded(self, weights: Weights, basis: Basis) -> Weights:
        """The same model, for the encoder's own features and target."""
        whitening = basis.whitening
        folded = self.rescaled(weights, level=basis.shift, slope=basis.stretch)
        matrix, bias = self._first(folded)
        own = matrix[:, whitening.chosen] @ whitening.matrix.T
        matrix[:, whitening.chosen] = own
        bias -= own @ whitening.centre
        return folded

    def ridge_gradient(self, weights: Weights, whitening: Whitening) -> Weights:
        """Of half the squares of a linear model's folded weights, its bias apart."""
        gradient = weights.copy()
        matrix, bias = self._first(gradient)
        own = matrix[:, whitening.chosen] @ whitening.matrix.T
        matrix[:, whitening.chosen], bias[:] = own @ whitening.matrix, 0
        return gradient

    def _first(self, weights: Weights) -> tuple[Weights, Weights]:
        inputs, width = self.widths[:2]
        end = inputs * width
        return weights[:end].reshape(width, inputs), weights[end : end + width]
