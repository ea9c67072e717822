"""The one training loop: central and federated, private and plain, FedProx and SCAFFOLD."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.batches import Batches
from fedsim.dp.sgd.devices import find_device, full_precision, same_draws
from fedsim.dp.sgd.gradients.book_keeping import Gradients, squared_norms
from fedsim.dp.sgd.gradients.perceptron import Perceptron
from fedsim.dp.sgd.gradients.selection import choose_gradients
from fedsim.dp.sgd.jobs import Job, Shard
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import site_by_site
from fedsim.dp.sgd.modules.preparation import copy_module, set_training_mode
from fedsim.dp.sgd.noise import round_to_noise_grid, seed_torch
from fedsim.dp.sgd.optimizers import update_deviation
from fedsim.dp.sgd.private_step import Correction, Descent, StackedDPOptimizer
from fedsim.dp.sgd.sampling import Sample
from fedsim.dp.sgd.settings import OptimizerSettings, Way
from fedsim.dp.sgd.stacks import Stack, group_jobs, jobs_a_stack, rows_a_piece
from fedsim.dp.sgd.weights import Slots
from fedsim.errors import InputError

Weights = NDArray[np.floating[Any]]

_SMALL_MODEL = 1 << 14


def _released(values: Tensor, deviations: NDArray[np.float64]) -> Weights:
    return round_to_noise_grid(values.float().cpu().numpy(), deviations[:, None])


class Trainer:
    """Runs jobs on a private copy of `module`. Keep one for a whole run, in one thread.

    What a job returns is covered by its plan's event, for adding or removing one unit while the
    count of units stays public. Only trainable parameters are returned, never buffers or losses.

    With `batch_invariant`, a job's result does not depend on which jobs share the call. Jobs then
    run one by one. Small perceptrons, for which that would be 30 times slower, stay stacked in
    double precision, where stacking changes only bits that the result does not keep.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        *,
        optimiser: OptimizerSettings = OptimizerSettings(),  # noqa: B008 (frozen)
        device: str = "cpu",
        batch_invariant: bool = False,
        gradients: Way = "fastest",
    ) -> None:
        self._device = find_device(device)
        self._module = set_training_mode(copy_module(module).float().to(self._device))
        self._size = Slots(self._module).size
        if not self._size:
            raise InputError("The model has no trainable weights. Leave some layer unfrozen.")
        self._loss, self._settings, self._batch_invariant = loss, optimiser, batch_invariant
        self._way = gradients
        self._chosen: dict[tuple[object, ...], Gradients] = {}

    def check(self, like: Shard, *, private: bool) -> None:
        """Raises InputError now if rows of this shape and type cannot be trained on."""
        with self._running():
            self._gradients(like, clipped=private)

    def train(
        self,
        weights: Weights,
        jobs: Sequence[Job],
        *,
        proximal_mu: float = 0.0,
        correction: Correction | None = None,
        on_step: Callable[[int, Tensor], object] | None = None,
    ) -> NDArray[np.float32]:
        """Each job's update (end minus start), rounded near a thousandth of its noise.

        `weights` is one flat vector, or one for each job. `correction(current, start)` is shown
        one job at a time, and added to its noisy gradient. `on_step(steps done, current)` may read
        a stack's weights. A job that diverges gives huge or non-finite values.
        """
        updates = np.empty((len(jobs), self._size), np.float32)
        with self._running():
            for stack, start in self._stacks(weights, jobs):
                current = start.expand(len(stack.jobs), -1).clone()
                # Weights that no noise protects must not pass from one job to the next.
                exact = not stack.jobs[0].plan.noise_multiplier
                apart = site_by_site(correction, forgetful=exact) if correction else None
                descent = Descent(
                    current, start, self._settings, self._offsets(stack), proximal_mu, apart
                )
                rates = np.zeros((stack.jobs[0].plan.steps, len(stack.jobs)))
                for column, job in enumerate(stack.jobs):
                    rates[: job.plan.steps, column] = job.learning_rate
                # Inference mode saves a tenth of a small step, but a user's code may not expect it.
                is_ours = not (stack.gradients.uses_autograd or correction or on_step)
                with torch.inference_mode() if is_ours else nullcontext():
                    self._descend(stack, descent, rates, on_step)
                noise = np.array(
                    [job.plan.noise_deviation / job.expected_batch for job in stack.jobs]
                )
                deviations = update_deviation(rates, noise, self._settings)
                updates[stack.places] = _released(current.sub_(start), deviations)
        return updates

    def _descend(
        self,
        stack: Stack,
        descent: Descent,
        rates: NDArray[np.float64],
        on_step: Callable[[int, Tensor], object] | None,
    ) -> None:
        columns = torch.from_numpy(rates).to(self._device, torch.float32).unsqueeze(2)
        optimiser, stepping = None, 0
        for step, (active, batch, noise) in enumerate(
            stack.steps([job.plan.steps for job in stack.jobs])
        ):
            if optimiser is None or active != stepping:
                descent.keep_first(active)
                optimiser = StackedDPOptimizer(descent, stack.gradients, stack.jobs[:active])
                columns, stepping = columns[:, :active], active
            optimiser.batch, optimiser.noise, descent.learning_rate = batch, noise, columns[step]
            optimiser.step()
            if on_step is not None:
                on_step(step + 1, descent.weights)

    def noisy_sums(self, weights: Weights, jobs: Sequence[Job]) -> NDArray[np.float32]:
        """For each job, one step's clipped sum plus its noise: undivided, then rounded."""
        sums = np.empty((len(jobs), self._size), np.float32)
        with self._running():
            for stack, start in self._stacks(weights, jobs):
                descent = Descent(start.expand(len(stack.jobs), -1), start)
                optimiser = StackedDPOptimizer(descent, stack.gradients, stack.jobs)
                _, optimiser.batch, optimiser.noise = next(stack.steps([1] * len(stack.jobs)))
                optimiser.clip_and_accumulate()
                optimiser.add_noise()
                deviations = np.array([job.plan.noise_deviation for job in stack.jobs])
                sums[stack.places] = _released(descent.gradient, deviations)
        return sums

    def gradient_norms(
        self, weights: Weights, shard: Shard, *, stream: SecretStream | None = None
    ) -> NDArray[np.float32]:
        """Each unit's gradient norm, 0 where it is not finite. These are exact, and not private.

        Records come in order, and persons by their number of rows. `stream` drives dropout.
        """
        norms = [torch.empty(0)]
        with self._running():
            gradients, units = self._gradients(shard, clipped=True), np.arange(shard.unit_count)
            seed_torch(stream or SecretStream(), self._device)
            start = self._tensor(weights, jobs=1).view(1, -1)
            terms = gradients.bind(start, torch.empty_like(start))
            batches = Batches(
                [shard],
                Sample(np.zeros_like(units), np.zeros_like(units), units),
                active=np.ones(1, np.int64),
                rows_a_piece=rows_a_piece(gradients, self._size, self._device),
                device=self._device,
            )
            norms += [squared_norms(terms(piece))[0].cpu() for piece in batches.pieces(0)]
        return torch.cat(norms).sqrt_().nan_to_num_(0.0, 0.0).numpy()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with same_draws(self._device), torch.no_grad(), full_precision(self._device):
            yield

    def _stacks(self, weights: Weights, jobs: Sequence[Job]) -> Iterator[tuple[Stack, Tensor]]:
        """Each stack, and the weights that it starts from."""
        starts = self._tensor(weights, jobs=len(jobs))
        for places in group_jobs(jobs):
            group = [jobs[place] for place in places]
            gradients = self._gradients(group[0].shard, clipped=group[0].plan.clip_norm is not None)
            start, count = starts, jobs_a_stack(group, gradients, self._size, self._device)
            if self._batch_invariant:
                is_small = isinstance(gradients, Perceptron) and self._size <= _SMALL_MODEL
                if is_small and not gradients.is_random:
                    start = starts.double()
                else:
                    count = 1
            for first in range(0, len(group), count):
                part = slice(first, first + count)
                stack = Stack(places[part], group[part], gradients, self._size, self._device)
                yield stack, start if start.ndim == 1 else start[places[part]]

    def _gradients(self, shard: Shard, *, clipped: bool) -> Gradients:
        key = clipped, *((each.shape[1:], each.dtype) for each in (shard.features, shard.targets))
        if key not in self._chosen:
            self._chosen[key] = choose_gradients(
                self._module, self._loss, shard, clipped=clipped, way=self._way
            )
        return self._chosen[key]

    def _tensor(self, weights: Weights, *, jobs: int) -> Tensor:
        if weights.shape not in ((self._size,), (jobs, self._size)):
            raise InputError(
                f"The model has {self._size} trainable weights, not shape {weights.shape}."
            )
        return torch.tensor(weights, dtype=torch.float32, device=self._device)

    def _offsets(self, stack: Stack) -> Tensor | None:
        if all(job.offset is None for job in stack.jobs):
            return None
        offsets = np.zeros((len(stack.jobs), self._size), np.float32)
        for row, job in zip(offsets, stack.jobs, strict=True):
            if job.offset is not None:
                row[:] = job.offset
        return torch.from_numpy(offsets).to(self._device)
