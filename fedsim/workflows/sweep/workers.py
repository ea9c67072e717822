"""Runs a sweep's trials side by side, each on the local engine inside a resident Ray worker."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from pickle import PicklingError
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from fedsim.engines.ray_placement import places
from fedsim.errors import FedsimError, InputError
from fedsim.workflows.sweep.journal import Outcome
from fedsim.workflows.sweep.trials import Bench, Trial


class Worker:
    def __init__(self, search_path: list[str], bench: Bench) -> None:
        sys.path += search_path  # where the user's own modules are
        self._bench = bench

    def run(self, trial: Trial) -> Outcome:
        import torch

        torch.set_num_threads(1)
        return self._bench.run(trial)


def run_on_ray(
    trials: Sequence[Trial], bench: Bench, *, workers: int, record: Callable[[Outcome], None]
) -> None:
    """Needs a `ray_session`. A worker that dies fails its trial, and another takes its place."""
    devices = [trial.scenario.engine.device for trial in trials]
    with places(workers, max(devices, key=lambda device: device != "cpu")) as options:
        _run(trials, bench, options, record)


def _run(
    trials: Sequence[Trial],
    bench: Bench,
    options: Sequence[dict[str, Any]],
    record: Callable[[Outcome], None],
) -> None:
    arguments = [*sys.path, str(Path.cwd())], ray.put(bench)
    place_of: dict[Any, dict[str, Any]] = {}

    def start(place: dict[str, Any]) -> Any:
        worker = ray.remote(Worker).options(**place).remote(*arguments)
        place_of[worker] = place
        return worker

    idle = [start(place) for place in options]
    waiting, busy = deque(trials), dict[Any, tuple[Any, Trial]]()
    try:
        while waiting or busy:
            while waiting and idle:
                call = _send(idle[-1], waiting[0])
                busy[call] = idle.pop(), waiting.popleft()
            call = ray.wait(list(busy))[0][0]
            worker, trial = busy.pop(call)
            idle.append(worker)
            try:
                outcome = ray.get(call)
            except RayTaskError as error:
                raise (error.cause if isinstance(error.cause, FedsimError) else error) from None
            except RayError:
                reason = "Its worker died. If memory ran out, lower engine.workers."
                outcome = Outcome(key=trial.key, error=reason, seconds=0)
                ray.kill(idle.pop())
                idle.append(start(place_of.pop(worker)))
            record(outcome)
    finally:
        for worker in (*idle, *(worker for worker, _ in busy.values())):
            ray.kill(worker)


def _send(worker: Any, trial: Trial) -> Any:
    try:
        return worker.run.remote(trial)
    except (TypeError, RuntimeError, PicklingError):
        raise InputError(
            "An object in the scenario cannot be sent to a Ray worker. Name it by an import path, "
            'or use the "local" engine.'
        ) from None
