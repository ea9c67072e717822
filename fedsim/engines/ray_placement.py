"""What workers ask of Ray, so that they get their GPU and never wait for a core."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedsim.engines.ray_runtime import cluster_has, is_private
from fedsim.errors import InputError

# Seconds. Ray grants what is free within a small part of these.
_WAIT_FOR_CORES, _WAIT_FOR_GPUS = 2.0, 10.0


@contextmanager
def places(workers: int, device: str) -> Iterator[list[dict[str, Any]]]:
    """Each worker's actor options, whose resources are held for as long as the block lasts.

    On another's Ray a worker takes a core if one is free, and otherwise shares those in use. A
    private Ray counts nothing, since runs in several threads may share it.
    """
    if not is_private():
        gpus = _gpu_share(workers) if device.startswith("cuda") else 0.0
        for cores, wait in [(1, _WAIT_FOR_CORES), *([(0, _WAIT_FOR_GPUS)] if gpus else [])]:
            group = placement_group([{"CPU": cores, "GPU": gpus}] * workers, "SPREAD")
            try:
                if group.wait(wait):
                    yield [
                        {
                            "num_cpus": cores,
                            "num_gpus": gpus,
                            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
                        }
                        for index in range(workers)
                    ]
                    return
            finally:
                remove_placement_group(group)
        if gpus:
            raise InputError(f"engine.device is {device!r}, but this Ray's GPUs are all in use.")
    yield [{"num_cpus": 0, "scheduling_strategy": "SPREAD"}] * workers


def _gpu_share(workers: int) -> float:
    """Workers share evenly the GPUs that are free, or else those that there are."""
    total = cluster_has("GPU")
    if not total:
        raise InputError(
            "engine.device asks for a GPU, but this Ray has none. Start it with num_gpus, or "
            'use "cpu".'
        )
    free = int(ray.available_resources().get("GPU", 0))  # type: ignore[no-untyped-call]
    return (10_000 // math.ceil(workers / (free or total))) / 10_000  # Ray counts in such parts
