"""What a training run will do, fixed before it starts. Nothing here imports torch."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError

GradientMode = Literal["fastest", "opacus"]  # of finding per-example gradients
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
class OptimizerSettings:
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


_ADAM = OptimizerSettings("adam")
_MOST_STEPS = 10**8


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Settings for `train_private`.

    `batch_size` is the expected size of a Poisson sample: by default 256, or a fiftieth of a larger
    data set. Adam is the default because its steps do not scale with the clip norm.
    """

    epochs: float = 10
    batch_size: int | None = None
    learning_rate: float = 0.01
    clip_norm: float = 1.0
    optimiser: OptimizerSettings = _ADAM
    warmup: float = 0.0
    decay: Decay = "none"
    gradients: GradientMode = "fastest"

    def __post_init__(self) -> None:
        size, optimiser = self.batch_size, self.optimiser
        require(0 < self.epochs < math.inf, "epochs", "finite and above 0", self.epochs)
        is_size = size is None or (isinstance(size, Integral) and size > 0)
        require(is_size, "batch_size", "a whole number above 0", size)
        require(
            isinstance(optimiser, OptimizerSettings), "optimiser", "an OptimizerSettings", optimiser
        )
        require(
            self.gradients in get_args(GradientMode),
            "gradients",
            "fastest or opacus",
            self.gradients,
        )
        StepPlan(1.0, 1, clip_norm=self.clip_norm)
        learning_rates(peak=self.learning_rate, steps=1, warmup=self.warmup, decay=self.decay)

    def plan(self, *, units: int, epsilon: float, delta: float) -> StepPlan:
        """For a public number of units, with the least noise that meets the target.

        An infinite epsilon gives plain training, without clipping or noise.
        """
        batch = min(units, self.batch_size or max(256, units // 50))
        rate, steps = batch / units, max(1, round(self.epochs * units / batch))
        require(steps <= _MOST_STEPS, "The number of steps", f"at most {_MOST_STEPS:,}", steps)
        if epsilon == math.inf:
            return StepPlan(rate, steps)
        noise = accounting.calibrate(
            target_epsilon=epsilon, delta=delta, sampling_rate=rate, steps=steps
        )
        return StepPlan(rate, steps, noise, self.clip_norm)


OptimiserSettings = OptimizerSettings  # its name in release 0.1.0
