"""Torch's threads in the coordinator, which spin while they wait for one another."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch
from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.engines.grid import WrappedGrid

_SECONDS_A_LOOK = 0.2  # the system counts busy time in hundredths of a second


@contextmanager
def torch_threads(count: int | None) -> Iterator[int]:
    """That many, or as many as there are. However the block changes them, they are put back."""
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield count or before
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


class OnFreeCores(WrappedGrid):
    """Keeps torch to the cores that other programs leave free.

    A thread that has lost its core holds up all the others, at every operation. That makes a small
    model ten times slower than it is on one thread.
    """

    def __init__(self, inner: Grid) -> None:
        super().__init__(inner)
        self._most, self._seen = torch.get_num_threads(), _clocks()

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        if time.monotonic() - self._seen[0] > _SECONDS_A_LOOK:
            (before, had), self._seen = self._seen, _clocks()
            free = (self._seen[1] - had) / (self._seen[0] - before)
            if (threads := min(self._most, max(1, int(free + 0.3)))) != torch.get_num_threads():
                torch.set_num_threads(threads)
        return self.forward(messages, timeout)


def _clocks() -> tuple[float, float]:
    """The time, and the seconds that this process's cores have been idle or its own."""
    cores, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = {*process.cpu_affinity()} if hasattr(process, "cpu_affinity") else None
    if allowed and max(allowed) < len(cores):  # a container may number them anew
        cores = [cores[number] for number in allowed]
    # By what is busy, since some sandboxes count nothing.
    busy, now = sum(core.user + core.nice + core.system for core in cores), time.monotonic()
    return now, now * len(cores) - busy + time.process_time()
