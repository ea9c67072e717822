"""One step of DP-SGD for a stack of jobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fedsim.dp.sgd.batches import Piece
from fedsim.dp.sgd.gradients.book_keeping import Gradients, add_clipped
from fedsim.dp.sgd.jobs import Job
from fedsim.dp.sgd.optimizers import descend
from fedsim.dp.sgd.settings import OptimizerSettings

Correction = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Descent:
    """Everything that follows clipping and noise.

    The FedProx term (Li et al. 2020) and SCAFFOLD's offset (Karimireddy et al. 2020) read only
    released values, so they cost no privacy here. In the loss they would be clipped or dropped.
    """

    weights: Tensor
    start: Tensor
    settings: OptimizerSettings = field(default_factory=OptimizerSettings)
    offsets: Tensor | None = None
    proximal_mu: float = 0.0
    correction: Correction | None = None
    state: dict[str, Tensor] = field(default_factory=dict)
    learning_rate: float | Tensor = 0.0

    def __post_init__(self) -> None:
        self.gradient = self.weights.new_empty(self.weights.shape)

    def keep_first(self, jobs: int) -> None:
        """Leaves out the jobs that have taken all their steps."""
        self.weights, self.gradient = self.weights[:jobs], self.gradient[:jobs]
        self.start = self.start if self.start.ndim == 1 else self.start[:jobs]
        self.offsets = None if self.offsets is None else self.offsets[:jobs]
        self.state = {name: each[:jobs] if each.ndim else each for name, each in self.state.items()}

    def step(self) -> None:
        weights, gradient = self.weights, self.gradient
        if self.offsets is not None:
            gradient += self.offsets
        if self.proximal_mu:
            gradient.add_(weights - self.start, alpha=self.proximal_mu)
        if self.correction is not None:
            gradient += self.correction(weights, self.start)
        descend(
            weights, gradient, self.state, settings=self.settings, learning_rate=self.learning_rate
        )


class StackedDPOptimizer:
    """Opacus's step (clip and sum, add noise, divide, descend) on [jobs, parameters].

    Its noise multiplier, clip norm and expected batch size are columns with a row for each job.
    Set `batch` and standard normal `noise` before each step. An empty batch is a step like any
    other.
    """

    batch: Iterable[Piece]
    noise: Tensor | None

    def __init__(self, descent: Descent, gradients: Gradients, jobs: Sequence[Job]) -> None:
        rows = [
            (job.plan.noise_multiplier, job.plan.clip_norm or 0, job.expected_batch) for job in jobs
        ]
        table = descent.weights.new_tensor(rows)
        multipliers, clip_norms, batches = table.T.contiguous().unsqueeze(2)
        self._descent = descent
        self._clip_norms = None if jobs[0].plan.clip_norm is None else clip_norms
        self._deviations, self._reciprocals = multipliers * clip_norms, batches.reciprocal()
        self._sums = descent.gradient
        self._terms = gradients.bind(descent.weights, self._sums)

    def step(self) -> None:
        self.clip_and_accumulate()
        self.add_noise()
        self._sums.mul_(self._reciprocals)
        self._descent.step()

    def clip_and_accumulate(self) -> None:
        self._sums.zero_()
        for piece in self.batch:
            add_clipped(self._terms(piece), self._clip_norms)

    def add_noise(self) -> None:
        if self.noise is not None:
            self._sums.addcmul_(self.noise, self._deviations)
