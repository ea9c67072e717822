"""Groups jobs of like size into stacks, and draws each stack's batches and noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.batches import Batches, Piece
from fedsim.dp.sgd.gradients.book_keeping import Gradients
from fedsim.dp.sgd.jobs import Job
from fedsim.dp.sgd.noise import gaussians, seed_torch
from fedsim.dp.sgd.sampling import may_shuffle, poisson, shuffled

# In floats. On a CPU, a step that outgrows the cache gains nothing from more jobs or rows.
_STEP_SIZE = {"cpu": 1 << 20, "cuda": 1 << 26}
_PIECE_SIZE = {"cpu": 1 << 21, "cuda": 1 << 28}
_NOISE_SIZE = {"cpu": 1 << 17, "cuda": 1 << 23}
_GENERAL_PIECE_SIZE = 1 << 24
_POOL_SIZE = 1 << 25
_FLOATS_AN_INDEX = 16  # what sampling and laying out take for each row drawn
_ROWS_A_DRAW = 1 << 20


@dataclass(frozen=True)
class Stack:
    """Jobs that step together, longest first. `places` are their places in the caller's list."""

    places: list[int]
    jobs: list[Job]
    gradients: Gradients
    size: int
    device: torch.device

    def steps(self, counts: Sequence[int]) -> Iterator[tuple[int, Iterator[Piece], Tensor | None]]:
        """For each step: how many jobs take it, their batch, and their standard normal noise.

        A job's stream is read in an order that its own plan fixes, whatever else is in the stack.
        """
        if self.gradients.is_random:
            keys = [job.stream.bytes(32) for job in self.jobs]
            seed_torch(SecretStream(keys[0]), self.device)
        steps_a_draw = max(1, _ROWS_A_DRAW >> _size_class(self.jobs[0]))
        draw = shuffled if may_shuffle(self.jobs[0]) else poisson
        for first in range(0, counts[0], steps_a_draw):
            steps = np.minimum([count - first for count in counts if count > first], steps_a_draw)
            jobs = self.jobs[: len(steps)]
            active = np.searchsorted(-steps, -np.arange(steps[0]))
            batches = Batches(
                [job.shard for job in jobs],
                draw(jobs, steps),
                active=active,
                rows_a_piece=rows_a_piece(self.gradients, self.size, self.device),
                device=self.device,
            )
            step = 0
            while step < len(active):
                count = int(active[step])
                for noise in self._noise(jobs[:count], at_most=int(steps[count - 1]) - step):
                    yield count, batches.pieces(step), noise
                    step += 1

    def _noise(self, jobs: Sequence[Job], *, at_most: int) -> Sequence[Tensor | None]:
        if not jobs[0].plan.noise_multiplier:
            return [None] * at_most
        steps = min(at_most, max(1, _NOISE_SIZE[self.device.type] // (len(jobs) * self.size)))
        streams = [job.stream for job in jobs]
        return gaussians(streams, steps=steps, count=self.size, device=self.device).unbind(1)


def rows_a_piece(gradients: Gradients, size: int, device: torch.device) -> int:
    # Every piece reads all the weights, and the general paths have a high fixed cost besides.
    least = 4 * size if gradients.stacks else max(4 * size, _GENERAL_PIECE_SIZE)
    return max(1, max(_PIECE_SIZE[device.type], least) // gradients.floats_a_row)


def group_jobs(jobs: Sequence[Job]) -> list[list[int]]:
    """The places of jobs that may share a stack, longest first.

    Their batches are within a factor of two, so a large site never pads a small one.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for place, job in enumerate(jobs):
        plan = job.plan
        kind = plan.clip_norm is None, plan.noise_multiplier > 0, may_shuffle(job), _size_class(job)
        groups.setdefault(kind, []).append(place)
    return [sorted(places, key=lambda place: -jobs[place].plan.steps) for places in groups.values()]


def jobs_a_stack(jobs: Sequence[Job], gradients: Gradients, size: int, device: torch.device) -> int:
    """How many of a group to stack, for stacks of even size and bounded memory."""
    if not gradients.stacks:
        return 1
    longest = jobs[0]
    batch = 1 << _size_class(longest)
    drawn = min(batch * max(longest.plan.steps, 1), max(_ROWS_A_DRAW, batch))
    rows = min(drawn, max(len(job.shard.features) for job in jobs))
    pooled = rows * longest.shard.features[:1].size + drawn * _FLOATS_AN_INDEX
    fitting = _STEP_SIZE[device.type] // (size + batch * gradients.floats_a_row)
    if fitting < 4:
        return 1  # for steps this large, padding costs more than stacking saves
    most = min(fitting, _POOL_SIZE // pooled)
    return math.ceil(len(jobs) / math.ceil(len(jobs) / max(most, 1)))


def _size_class(job: Job) -> int:
    """The binary logarithm of the rows in a step, rounded up. Tiny batches count as one class."""
    return max(3, (round(job.plan.sampling_rate * len(job.shard.features)) - 1).bit_length())
