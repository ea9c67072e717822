"""The sizes of a model's per-example gradients, and a clip norm to suit them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import nn

from fedsim.dp.events import Event, Gaussian, PureDP, checked_number
from fedsim.dp.mechanisms.additive import geometric
from fedsim.dp.mechanisms.arguments import checked_stream
from fedsim.dp.mechanisms.release import Price, checked_epsilon
from fedsim.dp.mechanisms.selection import exponential
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.central import default_loss, own_copy, shard_of
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.trainer import Trainer
from fedsim.dp.sgd.weights import get_weights
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

# Four bins to each doubling, from about a millionth to a million. Norms beyond join the end bins.
_EDGES = 2.0 ** (np.arange(-80, 81) / 4)
_MIDDLES = np.sqrt(_EDGES[:-1] * _EDGES[1:])
_LEAST_NORM = 1e-12  # the trainer's norms are upper bounds, so that of a zero gradient is not 0


@dataclass(frozen=True, kw_only=True, eq=False)
class NormProfile(Price):
    """What `profile_gradient_norms` gives. It also has `epsilon`, `events` and `guarantee`.

    Attributes:
        clip_norm: The proposed clip norm.
        edges: The bins of a histogram of the norms.
        counts: The units in each bin. Noised counts may be negative.
        norms: The exact norms of public data, and otherwise None.
    """

    clip_norm: float
    edges: NDArray[np.float64]
    counts: NDArray[np.int64]
    norms: NDArray[np.float32] | None

    def __str__(self) -> str:
        cost = self.guarantee if self.norms is None else "exact, for public data"
        return f"clip norm {self.clip_norm:.3g}; {cost}"

    __repr__ = __str__


def profile_gradient_norms(
    *,
    model: nn.Module,
    features: ArrayLike,
    targets: ArrayLike,
    epsilon: float | None = None,
    public: bool = False,
    quantile: float = 0.5,
    loss: Loss | None = None,
    persons: ArrayLike | None = None,
    budget: "Spendable | None" = None,
    device: str = "cpu",
    stream: SecretStream | None = None,
) -> NormProfile:
    """Proposes a clip norm: a quantile of the gradient norms at the model's present weights.

    It is epsilon-DP for adding or removing a record or person. Zero gradients are left out.

    Args:
        model: Its weights must be public, or have been released privately.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.
        epsilon: Half goes to the histogram, and half to choosing the quantile's bin by the
            exponential mechanism, which wants about 50 / epsilon units or more.
        public: In place of `epsilon`, gives exact figures and charges nothing.
        quantile: The share of the units that the clip norm should leave unclipped.
        loss: A function from outputs and targets to one loss a row. By default cross-entropy for
            whole-number targets, and else squared error.
        persons: A name for each row, to protect all of a person's rows together. Rows with no name
            are left out.
        budget: Charged before any private value is read. With None, nothing is charged.
        device: "cpu", "cuda" or "cuda:N".
        stream: The secret randomness. By default a fresh stream; a seeded one is not private.

    Returns:
        The clip norm and a histogram, with their cost.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import sgd
        >>> model = nn.Linear(1, 1, bias=False)
        >>> sgd.set_weights(model, np.zeros(1))
        >>> rows = {"features": np.ones((3, 1)), "targets": np.array([1.0, 2.0, 3.0])}
        >>> print(sgd.profile_gradient_norms(model=model, **rows, public=True))
        clip norm 4; exact, for public data
    """
    if public == (epsilon is not None):
        raise InputError("Give an epsilon, or public=True for data that needs no protection.")
    quantile = checked_number("quantile", quantile, at_most=1)
    model, stream = own_copy(model, features), checked_stream(stream)
    shard = shard_of(model, features, targets, persons)
    trainer = Trainer(model, loss or default_loss(shard), device=device)
    trainer.check(shard, private=True)
    total = math.inf if public else checked_epsilon(epsilon)
    event: Event = Gaussian(noise_multiplier=0.0) if public else PureDP(epsilon=total)
    unit = "record" if persons is None else "person"
    cost = Price(events=(event,), epsilon=total, delta=0.0, neighbours="add_remove", unit=unit)
    cost.charge(None if public else budget, "profile of gradient norms")
    norms = trainer.gradient_norms(get_weights(model), shard, stream=stream)
    moving = norms[norms > _LEAST_NORM]
    counts = np.bincount(np.searchsorted(_EDGES[1:-1], moving), minlength=len(_MIDDLES))
    if public:
        clip_norm = float(np.quantile(moving, quantile)) if len(moving) else 1.0
    else:
        scores = _rank_scores(counts, quantile)
        chosen = exponential(scores, sensitivity=1, epsilon=total / 2, stream=stream).value
        clip_norm = float(_MIDDLES[cast(int, chosen)])
        counts = np.asarray(geometric(counts, epsilon=total / 2, stream=stream).value)
    return NormProfile(
        **vars(cost),
        clip_norm=clip_norm,
        edges=_EDGES.copy(),
        counts=counts,
        norms=norms if public else None,
    )


def _rank_scores(counts: NDArray[np.int64], quantile: float) -> NDArray[np.int64]:
    """Minus how many ranks each bin lies from the quantile. One unit moves a score by at most 1."""
    through, rank = np.cumsum(counts), math.floor(quantile * counts.sum())
    away: NDArray[np.int64] = np.maximum(through - counts - rank, rank - through)
    return -away.clip(min=0)
