"""How to train centrally, in the terms that people use, and the plan that follows from it."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from fedsim.dp.accounting import calibrate
from fedsim.dp.sgd.settings import Decay, OptimiserSettings, StepPlan, Way, learning_rates, require

_ADAM = OptimiserSettings("adam")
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
    optimiser: OptimiserSettings = _ADAM
    warmup: float = 0.0
    decay: Decay = "none"
    gradients: Way = "fastest"

    def __post_init__(self) -> None:
        size, optimiser = self.batch_size, self.optimiser
        require(0 < self.epochs < math.inf, "epochs", "finite and above 0", self.epochs)
        is_size = size is None or (isinstance(size, Integral) and size > 0)
        require(is_size, "batch_size", "a whole number above 0", size)
        require(
            isinstance(optimiser, OptimiserSettings), "optimiser", "an OptimiserSettings", optimiser
        )
        require(self.gradients in get_args(Way), "gradients", "fastest or opacus", self.gradients)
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
        noise = calibrate(target_epsilon=epsilon, delta=delta, sampling_rate=rate, steps=steps)
        return StepPlan(rate, steps, noise, self.clip_norm)
