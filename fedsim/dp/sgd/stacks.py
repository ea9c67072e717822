"""Groups jobs of like size into stacks, whose steps take bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.dp.sgd.batches import Indices, Padding, Sample, ranks
from fedsim.dp.sgd.gradients.book_keeping import Backend
from fedsim.dp.sgd.gradients.traced import TracedBackend
from fedsim.dp.sgd.jobs import Job, Shard

# In floats. On a CPU, a step that outgrows the cache gains nothing from more jobs or rows.
_STEP_SIZE = {"cpu": 1 << 20, "cuda": 1 << 26}
_PIECE_SIZE = {"cpu": 1 << 21, "cuda": 1 << 28}
_NOISE_SIZE = {"cpu": 1 << 17, "cuda": 1 << 23}
_POOL_SIZE = 1 << 25
_FLOATS_AN_INDEX = 16  # what sampling and laying out take for each row drawn
_ROWS_A_DRAW = 1 << 20


@dataclass(frozen=True)
class Stack:
    """Jobs that step together, longest first. `places` are their places in the caller's list."""

    places: list[int]
    jobs: list[Job]
    backend: Backend
    size: int
    device: torch.device

    def steps_a_sample(self) -> int:
        """How many steps' batches to draw at once. A job's own plan fixes it, not its stack."""
        return max(1, _ROWS_A_DRAW >> _size_class(self.jobs[0]))

    def steps_of_noise(self, jobs: int) -> int:
        """How many steps' noise to draw at once, which does not change the noise."""
        return max(1, _NOISE_SIZE[self.device.type] // (jobs * self.size))

    def parts_of_noise(self) -> list[slice]:
        """The runs of weights whose noise is drawn at once. The model's size alone fixes them."""
        most = _NOISE_SIZE[self.device.type]
        return [slice(first, min(first + most, self.size)) for first in range(0, self.size, most)]

    def pieces(self) -> tuple[int, Padding]:
        """The most rows in a piece of a step, and how pieces are padded.

        A kernel's order of addition depends on the shape of its batch. In float32 that moves only
        a gradient's last bits, but bfloat16 would magnify them, so that one more unit changed the
        gradients of all the others. There every piece has one shape, which public numbers fix.
        """
        job, most = self.jobs[0], rows_a_piece(self.backend, self.device)
        if job.plan.clip_norm is None or not isinstance(self.backend, TracedBackend):
            return most, "none"
        if self.backend.is_coarse:
            return min(most, 8 * math.ceil(job.expected_batch / 32)), "fixed"
        return most, "few" if len(self.jobs) == 1 else "none"  # oneDNN compiles for each shape

    def learning_rates(self) -> NDArray[np.float64]:
        """[steps, jobs], and 0 once a job has finished."""
        rates = np.zeros((self.jobs[0].plan.steps, len(self.jobs)))
        for column, job in enumerate(self.jobs):
            rates[: job.plan.steps, column] = job.learning_rate
        return rates

    def offsets(self) -> Tensor | None:
        if all(job.offset is None for job in self.jobs):
            return None
        offsets = np.zeros((len(self.jobs), self.size), np.float32)
        for row, job in zip(offsets, self.jobs, strict=True):
            if job.offset is not None:
                row[:] = job.offset
        return torch.from_numpy(offsets).to(self.device)


def rows_a_piece(backend: Backend, device: torch.device) -> int:
    return max(1, max(_PIECE_SIZE[device.type], backend.least_floats) // backend.floats_a_row)


def group_jobs(jobs: Sequence[Job]) -> list[list[int]]:
    """The places of jobs that may share a stack, longest first.

    Their batches are within a factor of two, so a large site never pads a small one.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for place, job in enumerate(jobs):
        plan = job.plan
        kind = plan.clip_norm is None, plan.noise_multiplier > 0, may_shuffle(job), _size_class(job)
        groups.setdefault((*kind, type(job.shard)), []).append(place)
    return [sorted(places, key=lambda place: -jobs[place].plan.steps) for places in groups.values()]


def jobs_a_stack(jobs: Sequence[Job], backend: Backend, size: int, device: torch.device) -> int:
    """How many of a group to stack, for stacks of even size and bounded memory."""
    longest = jobs[0]
    if not (backend.stacks and isinstance(longest.shard, Shard)):
        return 1
    batch = 1 << _size_class(longest)
    drawn = min(batch * max(longest.plan.steps, 1), max(_ROWS_A_DRAW, batch))
    rows = min(drawn, max(len(job.shard) for job in jobs))
    pooled = rows * longest.shard.features[:1].size + drawn * _FLOATS_AN_INDEX
    fitting = _STEP_SIZE[device.type] // (size + batch * backend.floats_a_row)
    if fitting < 4:
        return 1  # for steps this large, padding costs more than stacking saves
    most = min(fitting, _POOL_SIZE // pooled)
    return math.ceil(len(jobs) / math.ceil(len(jobs) / max(most, 1)))


def may_shuffle(job: Job) -> bool:
    """Whether a job is plain, and goes through most of its data in batches of a whole size."""
    plan = job.plan
    if plan.clip_norm is not None or 2 * plan.sampling_rate * plan.steps < 1:
        return False
    batch = plan.sampling_rate * job.shard.unit_count
    return abs(batch - round(batch)) < 1e-9 * batch


def shuffled(jobs: Sequence[Job], steps: Indices) -> Sample:
    """Batches of a fixed size, epoch after epoch. This amplifies no privacy."""
    sizes = [job.shard.unit_count for job in jobs]
    batches = np.rint([job.plan.sampling_rate for job in jobs] * np.array(sizes)).astype(np.int64)
    taken = []
    for job, units, count in zip(jobs, sizes, (batches * steps).tolist(), strict=True):
        keys = np.empty((-(-count // units), units), np.uint32)
        job.stream.fill(keys)
        taken.append(keys.argsort().ravel()[:count])
    owner = np.repeat(np.arange(len(jobs)), batches * steps)
    return Sample(owner, ranks(batches * steps) // batches[owner], np.concatenate(taken))


def _size_class(job: Job) -> int:
    """The binary logarithm of the rows in a step, rounded up. Tiny batches count as one class."""
    return max(3, (round(job.plan.sampling_rate * len(job.shard)) - 1).bit_length())
