"""Simulated time. It follows from the seed and the public counts, and is never waited for."""

import heapq
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from fedsim.dp.floats import Floats
from fedsim.plan.faults import Faults
from fedsim.settings import Settings

_SPEED_STREAM, _ARRIVAL_STREAM = 0xC1, 0xC2


class Clock(Settings):
    """How long a simulation's sites take. With any of these, a result gives simulated time."""

    spread: float = Field(
        default=1.0,
        ge=1,
        le=1e6,
        description="How many times slower the slowest site is than the fastest, whose speed is 1. "
        "The others lie between, evenly on a log scale.",
    )
    speeds: dict[str, Annotated[float, Field(ge=1e-6, le=1e6)]] = Field(
        default={}, description="A speed of their own for named sites."
    )
    examples_a_second: float = Field(
        default=100.0, ge=1e-6, le=1e12, description="What a site of speed 1 trains on."
    )
    latency: float = Field(
        default=0.0, ge=0, le=1e6, description="Seconds to fetch a model and send an update."
    )

    def durations(self, names: Sequence[str], examples: Sequence[float], *, seed: int) -> Floats:
        """The seconds that each site takes over a round of so many examples."""
        drawn = np.geomspace(1, 1 / self.spread, len(names))
        np.random.default_rng([seed, _SPEED_STREAM]).shuffle(drawn)
        speeds = np.array([self.speeds.get(*each) for each in zip(names, drawn, strict=True)])
        seconds: Floats = self.latency + np.asarray(examples) / self.examples_a_second / speeds
        return seconds


class Buffer(NamedTuple):
    """The updates of one asynchronous round, and the time at which the last of them arrives.

    `starts` gives each site the round whose first model it trained from.
    """

    starts: dict[int, int]
    seconds: float


def fill_buffers(
    durations: Floats,
    sites: Sequence[int],
    *,
    at_work: int,
    size: int,
    rounds: int,
    faults: Faults,
    seed: int,
) -> tuple[Buffer, ...]:
    """Keeps up to `at_work` sites training. One that has finished waits until its buffer is full.

    So no site is in a buffer twice, and a buffer is a cohort that masking can sum over.
    """
    rng, idle = np.random.default_rng([seed, _ARRIVAL_STREAM]), list(sites)
    arrivals: list[tuple[float, int, int]] = []
    buffers: list[Buffer] = []
    starts: dict[int, int] = {}
    now = 0.0
    while len(buffers) < rounds:
        while idle and len(arrivals) < at_work:
            place = int(rng.integers(len(idle)))
            idle[place], idle[-1] = idle[-1], idle[place]
            site = idle.pop()
            delay = faults.delays(rng, 1)[0] if faults.stragglers else 0.0
            heapq.heappush(arrivals, (now + durations[site] + delay, len(buffers) + 1, site))
        now, start, site = heapq.heappop(arrivals)
        starts[site] = start
        if len(starts) == size:
            buffers.append(Buffer(dict(sorted(starts.items())), float(now)))
            idle, starts = [*idle, *starts], {}
    return tuple(buffers)
