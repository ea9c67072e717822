"""Runs a sweep's trials side by side as Ray tasks, each on the local engine."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from pickle import PicklingError
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from fedsim.engines.ray_grid import send_maps_by_reference
from fedsim.engines.ray_placement import places
from fedsim.errors import FedsimError, InputError
from fedsim.workflows.sweep.journal import TrialOutcome
from fedsim.workflows.sweep.trials import Bench, Trial

_DIED = "Its worker died. If memory ran out, lower engine.workers."


@lru_cache(maxsize=1)
def _bench(reference: "ray.ObjectRef[Bench]") -> Bench:
    """Each worker process keeps one, and so its loaded rows, from task to task."""
    return ray.get(reference)


def _run(search_path: list[str], references: tuple[Any, Any]) -> TrialOutcome:
    import torch

    torch.set_num_threads(1)
    # The trial may name the user's own modules, so it is fetched once they can be found.
    sys.path += [folder for folder in search_path if folder not in sys.path]
    return _bench(references[0]).run(ray.get(references[1]))


def run_on_ray(
    trials: Sequence[Trial], bench: Bench, *, workers: int, record: Callable[[TrialOutcome], None]
) -> None:
    """Needs a `ray_session`. A worker that dies fails its own trial alone."""
    # A retry would spend privacy unrecorded. Ray would end a GPU's worker after each call.
    task = ray.remote(max_retries=0, max_calls=0)(_run)
    send_maps_by_reference()
    path, shared = [*sys.path, str(Path.cwd())], _put(Bench(bench.supplied, bench.secret))
    device = max((trial.scenario.engine.device for trial in trials), key=lambda name: name != "cpu")
    waiting, running = deque(trials), dict[Any, tuple[Trial, dict[str, Any]]]()
    with places(workers, device) as options:
        free = list(options)
        try:
            while waiting or running:
                while waiting and free:
                    trial, place = waiting.popleft(), free.pop()
                    call = task.options(**place).remote(path, (shared, _put(trial)))
                    running[call] = trial, place
                (call,), _ = ray.wait(list(running))
                trial, place = running.pop(call)
                free.append(place)
                record(_outcome(call, trial, bench))
        finally:
            for call in running:
                ray.cancel(call, force=True)


def _outcome(call: "ray.ObjectRef[TrialOutcome]", trial: Trial, bench: Bench) -> TrialOutcome:
    try:
        # A key counts Python objects by their identities, which are others at a worker.
        return ray.get(call).model_copy(update={"key": trial.key})
    except RayTaskError as error:
        raise (error.cause if isinstance(error.cause, FedsimError) else error) from None
    except RayError:
        return TrialOutcome(key=trial.key, **bench.failure(trial, _DIED))


def _put(value: object) -> Any:
    try:
        return ray.put(value)
    except (TypeError, RuntimeError, PicklingError):
        raise InputError(
            "An object in the scenario cannot be sent to a Ray worker. Name it by an import path, "
            'or use the "local" engine.'
        ) from None
