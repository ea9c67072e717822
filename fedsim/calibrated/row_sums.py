"""The one kind of sum that calibrated training asks for, and what a row adds to each.

A function gives a row a few blocks of values, from that row and public arrays alone. Its sum is
private whatever the function does, since `bounded_steps` has the last word.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries.query import STEPS_PER_UNIT, Arrays, bounded_steps, cut


class Seen(NamedTuple):
    """Some rows. Targets and scores have a column for each class, or one for an amount."""

    features: NDArray[np.float32]
    targets: Floats
    scores: Floats  # the model's, if the sum comes with one


class Block(NamedTuple):
    """`width` values a row, cut to a length of `bound`, for a `share` of the sum's cost."""

    width: int
    bound: float
    share: float = 1.0


class Mean(NamedTuple):
    values: Floats
    deviation: float  # of the noise on each

    @property
    def value(self) -> float:
        return float(self.values.item())


@dataclass(frozen=True, eq=False)
class RowSum:
    """A sum of `FUNCTIONS[function]` over a Poisson sample of the rows."""

    function: str
    blocks: tuple[Block, ...]
    public: Arrays = field(default_factory=dict)
    sampling_rate: float = 1.0

    @property
    def is_outer(self) -> bool:
        """Whether each row adds its vector's outer product."""
        return self.function == "moments"

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def size(self) -> int:
        return self.width * self.width if self.is_outer else self.width

    def vectors(self, rows: Seen, *, bounded: bool) -> Floats:
        """What each row adds: its blocks side by side, of a length of at most 1 if `bounded`."""
        with np.errstate(all="ignore"):  # a warning would tell of a private value
            found = FUNCTIONS[self.function](rows, self.public)
            return np.hstack([
                (cut(values, block.bound) if bounded else values)
                * (math.sqrt(block.share) / block.bound)
                for values, block in zip(found, self.blocks, strict=True)
            ])  # fmt: skip

    def steps(self, rows: Seen, shares: Floats, *, bounded: bool) -> NDArray[np.int64]:
        """These rows' exact sum. Only a run with no privacy may leave it unbounded."""
        vectors = self.vectors(rows, bounded=bounded)
        if bounded:
            return bounded_steps(vectors, shares, outer=self.is_outer)
        total = (vectors.T * shares) @ vectors if self.is_outer else shares @ vectors
        steps: NDArray[np.int64] = np.rint(total.ravel() * STEPS_PER_UNIT).astype(np.int64)
        return steps

    def means(self, mean: Mean) -> list[Mean]:
        """Each block's mean in its own units, from the noisy sum over the number of rows."""
        ends = np.cumsum([block.width for block in self.blocks])[:-1]
        parts = [mean.values] if self.is_outer else np.split(mean.values, ends)
        units = [
            (block.bound / math.sqrt(block.share)) ** (1 + self.is_outer) / self.sampling_rate
            for block in self.blocks
        ]
        return [
            Mean(part * unit, mean.deviation * unit)
            for part, unit in zip(parts, units, strict=True)
        ]


# Asks for the plan's next sum, and gives its blocks' means, or None if the sum was lost.
Ask = Callable[[RowSum], list[Mean] | None]


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    chances: Floats = odds / odds.sum(axis=-1, keepdims=True)
    return chances


def _dot(left: Floats, right: Floats) -> Floats:
    products: Floats = np.einsum("ij,ij->i", left, right)[:, None]
    return products


def _predictions(scores: Floats) -> Floats:
    return scores if scores.shape[-1] == 1 else softmax(scores)


def _signal(rows: Seen, public: Arrays) -> Floats:
    """How a row's scores differ from the constant model's."""
    signal: Floats = rows.scores - public["constant"]
    return signal if signal.shape[1] == 1 else signal - signal.mean(axis=1, keepdims=True)


def _classes(rows: Seen, _: Arrays) -> Sequence[Floats]:
    return [rows.targets]


def _location(rows: Seen, public: Arrays) -> Sequence[Floats]:
    return [np.ones_like(rows.targets), rows.targets - public["shift"]]


def _spread(rows: Seen, public: Arrays) -> Sequence[Floats]:
    offsets = rows.targets - public["shift"]
    return [np.sign(offsets), np.abs(offsets)]


def _moments(rows: Seen, public: Arrays) -> Sequence[Floats]:
    whitened = (rows.features[:, public["chosen"]] - public["centre"]) @ public["matrix"]
    return [np.hstack([whitened, np.ones((len(whitened), 1))])]


def _scores(rows: Seen, public: Arrays) -> Sequence[Floats]:
    signal, chances = _signal(rows, public), _predictions(rows.scores)
    other = signal if signal.shape[1] == 1 else 1 - _dot(chances, chances)
    return [np.sqrt(_dot(signal, signal)), other]


def _slope(rows: Seen, public: Arrays) -> Sequence[Floats]:
    """What the model leaves of the target along its own signal, and what it takes."""
    signal = _signal(rows, public)
    direction = signal / np.maximum(public["spread"], np.sqrt(_dot(signal, signal)))
    if signal.shape[1] == 1:
        return [(rows.targets - signal) * direction, signal * direction]
    chances = softmax(rows.scores)
    gained = chances - softmax(public["constant"])
    return [_dot(rows.targets - chances, direction), _dot(gained, direction)]


def _errors(rows: Seen, public: Arrays) -> Sequence[Floats]:
    return [rows.targets - _predictions(public["level"] + public["slope"] * rows.scores)]


def _phases(rows: Seen, public: Arrays) -> Sequence[Floats]:
    centre, frequency = public["outputs"]
    angles = frequency * (rows.scores - centre)
    return [np.hstack([np.cos(angles), np.sin(angles)]), np.ones_like(angles)]


def _residuals(rows: Seen, public: Arrays) -> Sequence[Floats]:
    """Events less those expected. A target gives the time as the `trained` baseline's hazard."""
    centre, deviation, spread, middle, cap = public["outputs"]
    # A search of unsorted values can depend on the row before.
    trained, fitted = (np.sort(np.nan_to_num([0, *public[name]])) for name in ("trained", "fitted"))
    standard, reached = (rows.scores - centre) / deviation, np.abs(rows.targets)
    own = np.minimum(np.interp(reached, trained, fitted), fitted) * np.exp(spread * standard)
    is_in = trained[1:-1].searchsorted(reached) == np.arange(len(trained) - 1)
    residuals = (is_in & (rows.targets > 0) & (own[:, -1:] < cap)) - np.diff(np.minimum(own, cap))
    along = residuals.sum(axis=1, keepdims=True) * (standard - middle).clip(-1, 1)
    return [residuals @ public["matrix"], along]


FUNCTIONS: dict[str, Callable[[Seen, Arrays], Sequence[Floats]]] = {
    "classes": _classes,
    "location": _location,
    "spread": _spread,
    "moments": _moments,
    "scores": _scores,
    "slope": _slope,
    "errors": _errors,
    "phases": _phases,
    "residuals": _residuals,
}
