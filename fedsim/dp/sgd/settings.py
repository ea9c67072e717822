"""What a training run will do, fixed before it starts. Nothing here imports torch."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.events import Gaussian
from fedsim.errors import InputError

Way = Literal["fastest", "opacus"]  # of finding per-example gradients
Decay = Literal["none", "linear", "cosine"]


def require(holds: bool, name: str, rule: str, value: object) -> None:
    if not holds:
        raise InputError(f"{name} must be {rule}, not {value!r}.")


@dataclass(frozen=True)
class StepPlan:
    """The steps that the trainer runs, which are also the steps that the accountant books.

    With a clip norm, each step takes a Poisson sample of the units, clips each unit's gradient,
    sums them and adds Gaussian noise of deviation `noise_multiplier * clip_norm` (Abadi et al.
    2016). Without one, training is plain. Either way the sum is divided by the public
    `sampling_rate * units`, never by the size of the sample.
    """

    sampling_rate: float
    steps: int
    noise_multiplier: float = 0.0
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        rate, steps, noise = self.sampling_rate, self.steps, self.noise_multiplier
        require(0 < rate <= 1, "sampling_rate", "above 0 and at most 1", rate)
        require(isinstance(steps, Integral) and steps >= 0, "steps", "a whole number", steps)
        require(0 <= noise < math.inf, "noise_multiplier", "finite and at least 0", noise)
        if self.clip_norm is None:
            require(noise == 0, "noise_multiplier", "0 when there is no clip_norm", noise)
        else:
            # Further out, float32 cannot square a norm near the clip norm.
            clip = self.clip_norm
            require(1e-12 <= clip <= 1e12, "clip_norm", "between 1e-12 and 1e12", clip)

    @property
    def noise_deviation(self) -> float:
        """Of the noise on each coordinate of one step's sum."""
        return self.noise_multiplier * (self.clip_norm or 0.0)

    def event(self) -> Gaussian:
        return Gaussian(
            noise_multiplier=self.noise_multiplier,
            sampling_rate=self.sampling_rate,
            count=self.steps,
        )


@dataclass(frozen=True)
class OptimiserSettings:
    """As `torch.optim.SGD` or `AdamW`. For Adam, a momentum above 0 replaces beta1 = 0.9."""

    kind: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        decay = self.weight_decay
        require(self.kind in ("sgd", "adam"), "The optimiser", "'sgd' or 'adam'", self.kind)
        require(0 <= self.momentum < 1, "momentum", "at least 0 and below 1", self.momentum)
        require(0 <= decay < math.inf, "weight_decay", "finite and at least 0", decay)


def learning_rates(
    *, peak: float, steps: int, warmup: float = 0.0, decay: Decay = "none"
) -> NDArray[np.float64]:
    """A rate for each step: a straight rise over the fraction `warmup`, then `decay` towards 0."""
    require(0 < peak < math.inf, "learning_rate", "finite and above 0", peak)
    require(0 <= warmup <= 1, "warmup", "a fraction between 0 and 1", warmup)
    require(decay in get_args(Decay), "decay", "'none', 'linear' or 'cosine'", decay)
    rising = round(warmup * steps)
    done = np.linspace(0, 1, steps - rising, endpoint=False)
    falls = {
        "none": np.ones_like(done),
        "linear": 1 - done,
        "cosine": (1 + np.cos(np.pi * done)) / 2,
    }
    return peak * np.concatenate([np.linspace(0, 1, rising + 1)[1:], falls[decay]])
