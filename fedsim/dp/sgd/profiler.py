"""The sizes of a model's per-example gradients, and a clip norm to suit them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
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
    """A proposed clip norm, and a histogram of the norms, whose noisy counts may be negative.

    `norms` holds the exact norms of public data, and is otherwise None.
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
    features: Any,
    targets: Any,
    epsilon: float | None = None,
    public: bool = False,
    quantile: float = 0.5,
    loss: Loss | None = None,
    persons: Any = None,
    budget: "Spendable | None" = None,
    device: str = "cpu",
    stream: SecretStream | None = None,
) -> NormProfile:
    """Proposes the `quantile` of the gradient norms at the model's present weights.

    It is epsilon-DP for adding or removing a record or person, if the weights are public or were
    themselves released privately. Half of epsilon goes to the histogram, and half to choosing the
    quantile's bin by the exponential mechanism, which wants about 50 / epsilon units or more.
    With `public=True`, the figures are exact and nothing is charged. Zero gradients are left out.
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
        clip_norm = float(_MIDDLES[chosen])
        counts = geometric(counts, epsilon=total / 2, stream=stream).value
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
