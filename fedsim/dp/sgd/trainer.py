"""DP-SGD (Abadi et al. 2016), and the one training loop: central and federated, private and plain.

The steps of a `StepPlan` are what its event says, by these functions:

    poisson_sample   takes each unit with chance `sampling_rate`
    add_clipped      scales each unit's gradient by min(1, clip_norm / norm), and sums them
    noisy_steps      adds Gaussian noise of deviation `noise_multiplier * clip_norm` to each sum
    Trainer._descend divides by the public batch size, descends, and rounds what it returns

They take on trust only that a backend gives each unit's norm and a weighted sum, that `_batches`
gathers the sampled units, and that `gaussians` is standard normal.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any, cast, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.batches import Batches, Indices, Padding, Sample, as_tensor
from fedsim.dp.sgd.datasets import DatasetShard
from fedsim.dp.sgd.devices import find_device, full_precision, same_draws, warm_allocator
from fedsim.dp.sgd.gradients.book_keeping import Backend, PerExampleGradients
from fedsim.dp.sgd.gradients.datasets import DatasetBackend
from fedsim.dp.sgd.gradients.selection import select_backend
from fedsim.dp.sgd.jobs import Job, Shard
from fedsim.dp.sgd.losses import Loss
from fedsim.dp.sgd.modules.isolation import site_by_site
from fedsim.dp.sgd.modules.preparation import copy_module, set_training_mode
from fedsim.dp.sgd.noise import gaussians, round_to_noise_grid, seed_torch
from fedsim.dp.sgd.optimizers import Correction, Descent, update_deviation
from fedsim.dp.sgd.settings import GradientMode, OptimizerSettings, Precision
from fedsim.dp.sgd.stacks import (
    Stack,
    group_jobs,
    jobs_a_stack,
    may_shuffle,
    rows_a_piece,
    shuffled,
)
from fedsim.dp.sgd.weights import WeightLayout
from fedsim.errors import InputError

Weights = NDArray[np.floating]
# Standard normal values [jobs, count], each for a part of the weights or, with None, for them all.
Noise = Iterable[tuple[slice | None, Tensor]]

# Far more than the rounding of the sampler's logarithms, so the true rate is never the higher.
_RATE_MARGIN = 1 - 2.0**-32
_SMALL_MODEL = 1 << 14


def poisson_sample(jobs: Sequence[Job], steps: Indices) -> Sample:
    """Takes every unit at every step independently, with its job's sampling rate.

    The gaps between successes in a run of such trials are geometric, so drawing the gaps costs
    time in proportion to the batch, not to the data.
    """
    units = np.array([job.shard.unit_count for job in jobs])
    rates = np.array([job.plan.sampling_rate for job in jobs], float)
    trials = units * steps
    expected = rates * trials
    # By Bernstein's inequality, more successes than this have odds below 2^-64.
    draws = np.minimum(trials, expected + 10 * np.sqrt(expected) + 32).astype(np.int64)
    words = np.zeros((len(jobs), draws.max()), np.uint64)
    for job, own_words, count in zip(jobs, words, draws.tolist(), strict=True):
        job.stream.fill(own_words[:count])
    with np.errstate(divide="ignore", over="ignore"):
        log_miss = np.log1p(-np.where(rates < 1, rates * _RATE_MARGIN, 1))
        misses = np.log((words + 0.5) * 2.0**-64) / log_miss[:, None]
    positions = np.cumsum(np.minimum(misses, trials[:, None]).astype(np.int64) + 1, axis=1) - 1
    taken = (positions < trials[:, None]) & (np.arange(words.shape[1]) < draws[:, None])
    owner = np.repeat(np.arange(len(jobs)), taken.sum(axis=1))
    step, unit = np.divmod(positions[taken], units[owner])
    return Sample(owner, step, unit)


def add_clipped(gradients: PerExampleGradients, clip_norms: Tensor) -> None:
    """Adds every unit's gradient, cut to its job's clip norm. A non-finite one counts as zero."""
    squares = gradients.squared_norms()
    finite = math.isfinite(squares.sum().item())
    factors = squares.rsqrt_().mul_(clip_norms).clamp_max_(1.0)
    if not finite:
        factors.nan_to_num_(0.0)
        gradients.zero_non_finite()  # zero times NaN is NaN
    gradients.add_weighted(factors)


def add_whole(gradients: PerExampleGradients, factors: Tensor | None = None) -> None:
    """Adds every finite gradient, unclipped, times any factor of its job."""
    if not gradients.are_finite():
        finite = gradients.squared_norms().isfinite()
        factors = finite.float() if factors is None else finite * factors
        gradients.zero_non_finite()
    gradients.add_weighted(factors)


def noisy_steps(
    stack: Stack, weights: Tensor, sums: Tensor, counts: Sequence[int]
) -> Iterator[Tensor]:
    """Each step's clipped sums plus noise, at the `weights` [jobs, size] as they then are.

    `counts` are the jobs' numbers of steps, longest first, and each sum has a row for every job
    that is still stepping. It is written over `sums`. An empty batch is a step like any other.
    """
    plans = [job.plan for job in stack.jobs]
    clip_norms = weights.new_tensor([[plan.clip_norm or 0] for plan in plans])
    deviations = weights.new_tensor([[plan.noise_multiplier] for plan in plans]) * clip_norms
    gradients_of = None
    for active, batch, noise in _draws(stack, counts):
        if gradients_of is None or active < sums.shape[0]:
            sums, clip_norms, deviations = sums[:active], clip_norms[:active], deviations[:active]
            gradients_of = stack.backend.bind(weights[:active], sums)
        sums.zero_()
        for piece in batch:
            if plans[0].clip_norm is None:
                add_whole(gradients_of(piece))
            else:
                add_clipped(gradients_of(piece), clip_norms)
        for part, values in noise:
            (sums if part is None else sums[:, part]).addcmul_(values, deviations)
        yield sums


def plain_descent(stack: Stack, weights: Tensor, before: Tensor, factors: Tensor) -> None:
    """Plain SGD, with each step's gradient added straight to the `weights`, and never formed.

    `factors` [steps, jobs, 1] are minus the learning rate over the batch size. `before` is room for
    a copy of the weights.
    """
    bound = None
    draws = _draws(stack, [job.plan.steps for job in stack.jobs])
    for (active, batch, _), factor in zip(draws, factors, strict=True):
        first = list(islice(batch, 2))
        read = before.copy_(weights) if len(first) > 1 else weights  # all pieces read the same
        if bound != (bound := (active, len(first) > 1)):
            gradients_of = stack.backend.bind(read[:active], weights[:active])
        for piece in chain(first, batch):
            add_whole(gradients_of(piece), factor[:active])


def _draws(stack: Stack, counts: Sequence[int]) -> Iterator[tuple[int, Iterator[Any], Noise]]:
    """For each step: how many jobs take it, their batch, and their standard normal noise.

    Jobs share a stack only if all or none of them clip, add noise or may shuffle. A job's stream
    is read in an order that its own plan fixes, whatever else is in the stack.
    """
    device, plan = stack.device, stack.jobs[0].plan
    if stack.backend.is_random:
        keys = [job.stream.bytes(32) for job in stack.jobs]
        seed_torch(SecretStream(keys[0]), device)
    sample = shuffled if plan.clip_norm is None and may_shuffle(stack.jobs[0]) else poisson_sample
    most_steps = stack.steps_a_sample()
    for first in range(0, counts[0], most_steps):
        steps = np.minimum([count - first for count in counts if count > first], most_steps)
        jobs, active = stack.jobs[: len(steps)], np.searchsorted(-steps, -np.arange(steps[0]))
        shards, streams = [job.shard for job in jobs], [job.stream for job in jobs]
        pieces = _batches(
            stack.backend, shards, sample(jobs, steps), active, stack.pieces(), device
        )
        step = 0
        while step < len(active):
            count = int(active[step])
            ahead = min(int(steps[count - 1]) - step, stack.steps_of_noise(count))
            for noise in _noises(stack, streams[:count], ahead):
                yield count, pieces(step), noise
                step += 1


def _noises(stack: Stack, streams: Sequence[SecretStream], steps: int) -> Sequence[Noise]:
    """A small model's noise is drawn for several steps at once, and a large one's part by part."""
    size, device, parts = stack.size, stack.device, stack.parts_of_noise()
    if not stack.jobs[0].plan.noise_multiplier:
        return [()] * steps
    if len(parts) == 1:
        drawn = gaussians(streams, steps=steps, count=size, device=device)
        return [[(None, each)] for each in drawn.unbind(1)]

    def by_part() -> Noise:
        for part in parts:
            yield (
                part,
                gaussians(streams, steps=1, count=part.stop - part.start, device=device)[:, 0],
            )

    return [by_part() for _ in range(steps)]


def _batches(
    backend: Backend,
    shards: Sequence[Shard | DatasetShard],
    sample: Sample,
    active: Indices,
    pieces: tuple[int, Padding],
    device: torch.device,
) -> Callable[[int], Iterator[Any]]:
    """A function from a step to the sampled units, in the pieces that the backend takes."""
    if isinstance(backend, DatasetBackend):
        return backend.batches(cast(DatasetShard, shards[0]), sample)
    arrays, (most, padding) = cast(Sequence[Shard], shards), pieces
    return Batches(
        arrays, sample, active=active, rows_a_piece=most, padding=padding, device=device
    ).pieces


def _released(values: Tensor, deviations: NDArray[np.float64]) -> NDArray[np.float32]:
    """Rounds in place where it can."""
    array: NDArray[np.float32] = values.float().cpu().numpy()
    round_to_noise_grid(array, deviations[:, None], in_place=True)
    return array


class Trainer:
    """Runs jobs on its own copy of a model. Keep one for a whole run, in one thread.

    What a job returns is covered by its plan's event, for adding or removing one unit while the
    count of units stays public. Only trainable parameters are returned, never buffers or losses.
    The trainer charges no budget.

    Args:
        module: The model, which is not modified.
        loss: A function from outputs and targets to one loss a row.
        optimizer: The update rule. Its state lasts for one job.
        device: "cpu", "cuda" or "cuda:N".
        batch_invariant: Makes a job's result independent, to the bit, of which jobs share the
            call. Jobs then run one by one, but for small perceptrons, which stay stacked in double
            precision, where stacking changes only bits that the result does not keep.
        gradients: "fastest", or "opacus" to have Opacus find every per-example gradient.
        precision: "float32", or "bfloat16" for convolutions and large dense layers. Weights,
            clipping and noise stay in float32, so the clip norm bounds a unit just as exactly.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import SecretStream, sgd
        >>> model, shard = nn.Linear(3, 2), sgd.Shard(np.eye(3), np.array([0, 1, 1]))
        >>> plan = sgd.StepPlan(sampling_rate=0.5, steps=4, noise_multiplier=1.0, clip_norm=1.0)
        >>> trainer = sgd.Trainer(model, sgd.cross_entropy())
        >>> trainer.train(sgd.get_weights(model), [sgd.Job(shard, plan, SecretStream())]).shape
        (1, 8)
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        *,
        optimizer: OptimizerSettings = OptimizerSettings(),  # noqa: B008 (frozen)
        device: str = "cpu",
        batch_invariant: bool = False,
        gradients: GradientMode = "fastest",
        precision: Precision = "float32",
    ) -> None:
        if precision not in get_args(Precision):
            raise InputError(f"precision must be 'float32' or 'bfloat16', not {precision!r}.")
        warm_allocator()
        self._device = find_device(device)
        self._module = set_training_mode(copy_module(module).float().to(self._device))
        self._size = WeightLayout(self._module).size
        if not self._size:
            raise InputError("The model has no trainable weights. Leave some layer unfrozen.")
        self._loss, self._optimizer, self._batch_invariant = loss, optimizer, batch_invariant
        self._mode, self._coarse = gradients, precision == "bfloat16"
        self._backends: dict[tuple[object, ...], Backend] = {}

    def check(self, like: Shard, *, private: bool) -> None:
        """Raises InputError now if the model cannot be trained on such rows.

        Args:
            like: Rows of the right shape and type. Their values are not read.
            private: Whether gradients will be clipped, which needs a model that keeps rows apart.
        """
        self._backend(like, clipped=private)

    def train(
        self,
        weights: Weights,
        jobs: Sequence[Job],
        *,
        proximal_mu: float = 0.0,
        correction: Correction | None = None,
        on_step: Callable[[int, Tensor], object] | None = None,
    ) -> NDArray[np.float32]:
        """Takes every job's steps.

        Args:
            weights: Where to start: one flat vector, or one for each job.
            jobs: The parties' rows and plans.
            proximal_mu: FedProx's pull towards the start.
            correction: A function of (current, start), shown one job at a time, whose result is
                added to the noisy gradient.
            on_step: Called with the steps done and a stack's current weights, which it may read.

        Returns:
            Each job's update (end minus start), rounded near a thousandth of its noise. A job
            that diverges gives huge or non-finite values.
        """
        updates = np.empty((len(jobs), self._size), np.float32)
        for places, found in self.each_update(
            weights, jobs, proximal_mu=proximal_mu, correction=correction, on_step=on_step
        ):
            updates[places] = found
        return updates

    def each_update(
        self,
        weights: Weights,
        jobs: Sequence[Job],
        *,
        proximal_mu: float = 0.0,
        correction: Correction | None = None,
        on_step: Callable[[int, Tensor], object] | None = None,
    ) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Trains as `train` does, and hands over the updates as they are made, a few at a time.

        Args:
            weights: Where to start: one flat vector, or one for each job.
            jobs: The parties' rows and plans.
            proximal_mu: FedProx's pull towards the start.
            correction: A function of (current, start), as for `train`.
            on_step: Called with the steps done and a stack's current weights.

        Returns:
            Pairs of some jobs' places in `jobs` and their updates, in no set order. The caller may
            change the updates in place. The next pair may overwrite them.
        """
        memory = torch.empty(0, 0)  # for the weights and sums of one stack after another
        for stack, start in self._stacks(weights, jobs):
            count = len(stack.jobs)
            if memory.shape[1] < count or memory.dtype != start.dtype:
                memory = start.new_empty(2, count, self._size)
            with self._running():
                current = memory[0, :count].copy_(start)
                # Weights that no noise protects must not pass from one job to the next.
                exact = not stack.jobs[0].plan.noise_multiplier
                apart = site_by_site(correction, forgetful=exact) if correction else None
                descent = Descent(
                    current, start, self._optimizer, stack.offsets(), proximal_mu, apart
                )
                updates = self._descend(stack, descent, memory[1, :count], on_step)
            yield stack.places, updates

    def _descend(
        self,
        stack: Stack,
        descent: Descent,
        scratch: Tensor,
        on_step: Callable[[int, Tensor], object] | None,
    ) -> NDArray[np.float32]:
        current, start, rates = descent.weights, descent.start, stack.learning_rates()
        columns = torch.from_numpy(rates).to(self._device, torch.float32).unsqueeze(2)
        batches = np.array([job.expected_batch for job in stack.jobs])
        reciprocals = current.new_tensor(batches[:, None]).reciprocal()
        # Inference mode saves a tenth of a small step, but a user's code may not expect it.
        is_ours = not (stack.backend.uses_autograd or descent.correction or on_step)
        with torch.inference_mode() if is_ours else nullcontext():
            if descent.is_plain and stack.jobs[0].plan.clip_norm is None and on_step is None:
                plain_descent(stack, current, scratch, -columns * reciprocals)
            else:
                counts = [job.plan.steps for job in stack.jobs]
                for step, sums in enumerate(noisy_steps(stack, current, scratch, counts)):
                    if (active := sums.shape[0]) < reciprocals.shape[0]:
                        reciprocals, columns = reciprocals[:active], columns[:, :active]
                    descent.step(sums.mul_(reciprocals), columns[step])
                    if on_step is not None:
                        with same_draws(self._device):  # a seed that it set would not be secret
                            on_step(step + 1, descent.weights)
        noise = np.array([job.plan.noise_deviation for job in stack.jobs]) / batches
        return _released(current.sub_(start), update_deviation(rates, noise, self._optimizer))

    def noisy_sums(self, weights: Weights, jobs: Sequence[Job]) -> NDArray[np.float32]:
        """Samples, clips and noises for one step of each job, and does not descend.

        Args:
            weights: Where the gradients are taken: one flat vector, or one for each job.
            jobs: The parties' rows and plans.

        Returns:
            Each job's clipped sum plus its noise, undivided, and rounded as `train` rounds.
        """
        sums = np.empty((len(jobs), self._size), np.float32)
        with self._running():
            for stack, start in self._stacks(weights, jobs):
                count = len(stack.jobs)
                room = start.new_empty(count, self._size)
                (noisy,) = noisy_steps(stack, start.expand(count, -1), room, [1] * count)
                deviations = np.array([job.plan.noise_deviation for job in stack.jobs])
                sums[stack.places] = _released(noisy, deviations)
        return sums

    def gradient_norms(
        self, weights: Weights, shard: Shard | DatasetShard, *, stream: SecretStream | None = None
    ) -> NDArray[np.float32]:
        """Each unit's exact gradient norm, which is not private.

        Args:
            weights: The flat vector at which the gradients are taken.
            shard: The rows.
            stream: Drives dropout. By default a fresh one.

        Returns:
            The norms, with 0 for one that is not finite. Records come in order, and persons by
            their number of rows. A Dataset's come in no order, and only if they can be read.
        """
        norms = [torch.empty(0)]
        with self._running():
            backend, units = self._backend(shard, clipped=True), np.arange(shard.unit_count)
            seed_torch(stream or SecretStream(), self._device)
            start = self._tensor(weights, jobs=1).view(1, -1)
            gradients_of = backend.bind(start, torch.empty_like(start))
            everyone, one = Sample(0 * units, 0 * units, units), np.ones(1, np.int64)
            most = rows_a_piece(backend, self._device)
            pieces = _batches(backend, [shard], everyone, one, (most, "none"), self._device)
            norms += [gradients_of(piece).squared_norms()[0].cpu() for piece in pieces(0)]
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
            backend = self._backend(group[0].shard, clipped=group[0].plan.clip_norm is not None)
            start, count = starts, jobs_a_stack(group, backend, self._size, self._device)
            if self._batch_invariant:
                if backend.is_perceptron and self._size <= _SMALL_MODEL:
                    start = starts.double()
                else:
                    count = 1
            for first in range(0, len(group), count):
                part = slice(first, first + count)
                stack = Stack(places[part], group[part], backend, self._size, self._device)
                yield stack, start if start.ndim == 1 else start[places[part]]

    def _backend(self, shard: Shard | DatasetShard, *, clipped: bool) -> Backend:
        arrays = (shard.features, shard.targets) if isinstance(shard, Shard) else ()
        key = clipped, *((each.shape[1:], each.dtype) for each in arrays)
        if key not in self._backends:
            module, loss, coarse = self._module, self._loss, self._coarse
            with self._running():
                self._backends[key] = (
                    select_backend(
                        module, loss, shard, clipped=clipped, mode=self._mode, coarse=coarse
                    )
                    if isinstance(shard, Shard)
                    else DatasetBackend(module, loss, clipped=clipped, coarse=coarse)
                )
        return self._backends[key]

    def _tensor(self, weights: Weights, *, jobs: int) -> Tensor:
        if weights.shape not in ((self._size,), (jobs, self._size)):
            raise InputError(
                f"The model has {self._size} trainable weights, not shape {weights.shape}."
            )
        return as_tensor(np.ascontiguousarray(weights, np.float32), self._device)
