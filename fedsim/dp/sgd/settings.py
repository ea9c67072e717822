"""What a training run will do, fixed before it starts. Nothing here imports torch.

Each setting's range is stated once, in a type that the classes here and a scenario's `[training]`
share.
"""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, ConfigDict, Field, validate_call
from pydantic.dataclasses import dataclass

from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError
from fedsim.settings import with_input_errors

BatchSize = Annotated[int, Field(ge=1)]
SamplingRate = Annotated[float, Field(gt=0, le=1)]
Steps = Annotated[int, Field(ge=0)]
ClipNorm = Annotated[float, Field(ge=1e-12, le=1e12)]  # further out, float32 cannot square a norm
LearningRate = Annotated[float, Field(gt=0)]
Warmup = Annotated[float, Field(ge=0, le=1)]
Decay = Literal["none", "linear", "cosine"]
OptimizerKind = Literal["sgd", "adam"]
Momentum = Annotated[float, Field(ge=0, lt=1)]
WeightDecay = Annotated[float, Field(ge=0)]
GradientMode = Literal["fastest", "opacus"]
Precision = Literal["float32", "bfloat16"]

_CHECKS = ConfigDict(extra="forbid", allow_inf_nan=False)
_MOST_STEPS = 10**8


@with_input_errors
@dataclass(frozen=True, config=_CHECKS)
class StepPlan:
    """The steps that the trainer runs, which are also the steps that the accountant books.

    With a clip norm, each step takes a Poisson sample of the units, clips each unit's gradient,
    sums them and adds Gaussian noise (Abadi et al. 2016). Without one, training is plain. Either
    way the sum is divided by the public `sampling_rate * units`, never by the size of the sample.

    Args:
        sampling_rate: Each unit's chance of being in a step's batch.
        steps: How many steps are taken.
        noise_multiplier: The noise's standard deviation, over the clip norm.
        clip_norm: The largest L2 norm that one unit adds to a step's sum, or None.

    Example:
        >>> from fedsim.dp.sgd import StepPlan
        >>> plan = StepPlan(sampling_rate=0.01, steps=500, noise_multiplier=1.2, clip_norm=0.5)
        >>> plan.noise_deviation, plan.event().count
        (0.6, 500)
    """

    sampling_rate: SamplingRate
    steps: Steps
    noise_multiplier: Annotated[float, Field(ge=0)] = 0.0
    clip_norm: ClipNorm | None = None

    def __post_init__(self) -> None:
        if self.noise_multiplier and self.clip_norm is None:
            raise InputError("noise_multiplier must be 0 when there is no clip_norm.")

    @property
    def noise_deviation(self) -> float:
        """The standard deviation of the noise on each coordinate of one step's sum."""
        return self.noise_multiplier * (self.clip_norm or 0.0)

    def event(self) -> Gaussian:
        """What the steps cost, for an accountant or a budget."""
        return Gaussian(
            noise_multiplier=self.noise_multiplier,
            sampling_rate=self.sampling_rate,
            count=self.steps,
        )


@with_input_errors
@dataclass(frozen=True, config=_CHECKS)
class OptimizerSettings:
    """The update rule, which sees only noised gradients.

    Args:
        kind: "sgd" as `torch.optim.SGD`, or "adam" as `torch.optim.AdamW`.
        momentum: SGD's momentum. For Adam, a value above 0 replaces beta1 = 0.9.
        weight_decay: As in those two classes.

    Example:
        >>> from fedsim.dp.sgd import OptimizerSettings
        >>> OptimizerSettings("sgd", momentum=0.9)
        OptimizerSettings(kind='sgd', momentum=0.9, weight_decay=0.0)
    """

    kind: OptimizerKind = "sgd"
    momentum: Momentum = 0.0
    weight_decay: WeightDecay = 0.0


OptimiserSettings = OptimizerSettings  # as release 0.1.0 spelt it


@with_input_errors
@validate_call(config=_CHECKS)
def learning_rates(
    *, peak: LearningRate, steps: Steps, warmup: Warmup = 0.0, decay: Decay = "none"
) -> NDArray[np.float64]:
    """A schedule of learning rates: a straight rise, and then a fall towards 0.

    Args:
        peak: The highest rate.
        steps: The length of the schedule.
        warmup: The share of the steps over which the rate rises.
        decay: How it falls over the rest: "none", "linear" or "cosine".

    Returns:
        A rate for each step.

    Example:
        >>> from fedsim.dp.sgd import learning_rates
        >>> learning_rates(peak=1, steps=4, warmup=0.5, decay="linear").tolist()
        [0.5, 1.0, 1.0, 0.5]
    """
    rising = round(warmup * steps)
    done = np.linspace(0, 1, steps - rising, endpoint=False)
    falls = {
        "none": np.ones_like(done),
        "linear": 1 - done,
        "cosine": (1 + np.cos(np.pi * done)) / 2,
    }
    return peak * np.concatenate([np.linspace(0, 1, rising + 1)[1:], falls[decay]])


@with_input_errors
@dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Recipe:
    """How `train_private` trains.

    Args:
        epochs: The expected passes over the data, which need not be whole.
        batch_size: The expected size of a Poisson sample: by default 256, or a fiftieth of a
            larger data set.
        learning_rate: The peak rate.
        clip_norm: The largest L2 norm that one unit adds to a step's sum.
        optimizer: The update rule. Adam is the default because its steps do not scale with the
            clip norm.
        warmup: The share of the steps over which the rate rises.
        decay: How the rate then falls: "none", "linear" or "cosine".
        gradients: "fastest", or "opacus" to have Opacus find every per-example gradient.
        precision: "float32", or "bfloat16" for convolutions and large dense layers. Weights,
            clipping and noise stay in float32.

    Example:
        >>> from fedsim.dp.sgd import Recipe
        >>> plan = Recipe(epochs=2, batch_size=100).plan(units=1000, epsilon=3, delta=1e-5)
        >>> plan.sampling_rate, plan.steps, round(plan.noise_multiplier, 1)
        (0.1, 20, 1.1)
    """

    epochs: Annotated[float, Field(gt=0)] = 10
    batch_size: BatchSize | None = None
    learning_rate: LearningRate = 0.01
    clip_norm: ClipNorm = 1.0
    optimizer: OptimizerSettings = Field(
        default_factory=lambda: OptimizerSettings("adam"),
        validation_alias=AliasChoices("optimizer", "optimiser"),
    )
    warmup: Warmup = 0.0
    decay: Decay = "none"
    gradients: GradientMode = "fastest"
    precision: Precision = "float32"

    def plan(self, *, units: int, epsilon: float, delta: float) -> StepPlan:
        """Works out the steps, and the least noise that meets a target.

        Args:
            units: The number of records or persons, which must be public.
            epsilon: The target. `math.inf` gives plain training, without clipping or noise.
            delta: The target's delta.

        Returns:
            The steps to run and to book.
        """
        batch = min(units, self.batch_size or max(256, units // 50))
        rate, steps = batch / units, max(1, round(self.epochs * units / batch))
        if steps > _MOST_STEPS:
            raise InputError(f"The number of steps must be at most {_MOST_STEPS:,}, not {steps:,}.")
        if epsilon == math.inf:
            return StepPlan(rate, steps)
        noise = accounting.calibrate(
            target_epsilon=epsilon, delta=delta, sampling_rate=rate, steps=steps
        )
        return StepPlan(rate, steps, noise, self.clip_norm)
