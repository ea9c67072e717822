"""The Ray engine: a resident actor a core, each hosting many sites; one call an actor a stage."""

import mmap
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
import ray
from flwr.app import Message
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fedsim.clients.host import Hostable
from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.clients.messages import Failure, failure
from fedsim.engines.grid import ExchangeGrid
from fedsim.engines.ray_runtime import is_private, warm_workers
from fedsim.engines.ray_worker import Surroundings, Worker
from fedsim.errors import InputError, TrainingError

START_TIMEOUT = 600.0
_FORGET_TIMEOUT = 10.0

Found = TypeVar("Found")


def on_a_worker(work: Callable[[], Found]) -> Found:
    """The result of `work`, or its InputError. Needs a `ray_session`."""
    try:
        pickled = ray.cloudpickle.dumps(work)  # type: ignore[no-untyped-call]
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise _unsendable(error) from None
    if warm := _warm_worker():
        with suppress(InputError, TrainingError):  # some modules cannot be imported twice
            return cast(Found, _call(warm, pickled))
    return cast(Found, _call(ray.remote(Worker).options(num_cpus=0).remote(), pickled))


def _call(actor: Any, pickled: bytes) -> object:
    finish: Callable[[Any], object] = ray.kill
    try:
        actor.begin.remote(Surroundings.here(threads=1, same_machine=is_private()))
        found, problem = ray.get(actor.call.remote(pickled), timeout=START_TIMEOUT)
        if problem:
            raise InputError(problem)
        finish = _leave_warm if is_private() else finish
        return found
    except RayError as error:
        raise _unloaded(error) from None
    finally:
        finish(actor)


def _leave_warm(actor: Any) -> None:
    warm_workers().append((actor, actor.forget.remote()))


def _warm_worker() -> Any:
    """One that an earlier run left, and that has forgotten it; or None."""
    while left := warm_workers():
        with suppress(IndexError):  # another thread took the last one
            actor, has_forgotten = left.pop()
            with suppress(RayError):
                if ray.get(has_forgotten, timeout=_FORGET_TIMEOUT):
                    return actor
            ray.kill(actor)
    return None


def _unsendable(error: Exception) -> InputError:
    return InputError(
        f"Your code cannot be sent to a Ray worker ({str(error).splitlines()[0]:.200}). "
        'Name it by an import path, or use the "local" engine.'
    )


def _unloaded(error: RayError) -> TrainingError:
    cause = error.cause if isinstance(error, RayTaskError) else error
    return TrainingError(f"A Ray worker could not load its sites: {cause}")


def send_maps_by_reference() -> None:
    ray.util.register_serializer(np.memmap, serializer=_by_its_file, deserializer=_mapped_again)


def _by_its_file(array: Any) -> Any:
    """A memory-mapped array travels as its place in its file, and not as a copy of it all."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole.base, mmap.mmap) and whole.mode != "c" and whole.filename
    if not is_mapped or not os.path.exists(whole.filename):  # noqa: PTH110
        return np.asarray(array)
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return whole.filename, array.shape, array.dtype, start, array.strides


def _mapped_again(sent: Any) -> Any:
    if isinstance(sent, np.ndarray):
        return sent
    filename, shape, dtype, start, strides = sent
    return np.ndarray(shape, dtype, np.memmap(filename, mode="r"), start, strides)


class RayGrid(ExchangeGrid):
    """Needs a `ray_session`. A worker that dies or overruns a timeout loses that exchange for its
    sites, and is started again from their data and the journal.

    Replies pass only once their entries are in the journal, so a dead worker has released nothing
    that is not booked. `workers` holds each one's actor options.
    """

    def __init__(
        self,
        sites: Hostable,
        journal: Journal | None = None,
        *,
        workers: Sequence[dict[str, Any]],
        threads: int = 1,
        cohorts: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__()
        self._sites, self._journal, self._threads = sites, journal or Journal(), threads
        self._hosted = balance(sites, len(workers), cohorts)
        self._options = workers
        self._worker_of = {site: w for w, hosted in enumerate(self._hosted) for site in hosted}
        self._actors: dict[int, Any] = {}
        self._loading: dict[int, tuple[Any, bool]] = {}
        send_maps_by_reference()
        try:
            for worker in range(len(self._hosted)):
                self._start(worker, _warm_worker())
        except BaseException:
            self.close()
            raise

    def get_node_ids(self) -> Sequence[int]:
        return self._sites.ids

    def wait_until_ready(self) -> None:
        while self._loading:
            worker, (loaded, was_warm) = self._loading.popitem()
            try:
                ray.get(loaded, timeout=START_TIMEOUT)
            except RayError as error:
                if not was_warm:
                    raise _unloaded(error) from None
                ray.kill(self._actors[worker])  # some modules cannot be imported twice
                self._start(worker)

    def inspect(self, question: object) -> list[Any]:
        """Every host's answer to the analyst. A worker that has died is started again, once."""
        self.wait_until_ready()
        found = []
        for worker, call in {
            w: a.inspect.remote(question) for w, a in self._actors.items()
        }.items():
            try:
                found += ray.get(call)
            except RayError:
                ray.kill(self._actors[worker])
                self._start(worker)
                try:
                    found += ray.get(self._actors[worker].inspect.remote(question))
                except RayError as error:
                    raise _unloaded(error) from None
        return found

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        self.wait_until_ready()
        batches = defaultdict(list)
        for message in messages:
            batches[self._worker_of[message.metadata.dst_node_id]].append(message)
        # Requests that share a record, such as the model, carry it to a worker once.
        calls = {
            w: self._actors[w].handle.remote(pickle.dumps(batches[w], pickle.HIGHEST_PROTOCOL))
            for w in sorted(batches)
        }
        deadline = time.monotonic() + (timeout or float("inf"))
        replies, entries = [], Entries()
        for worker, call in calls.items():
            left = max(0.001, deadline - time.monotonic()) if timeout else None
            try:
                answered, unwritten = pickle.loads(ray.get(call, timeout=left))
            except RayError as error:
                reason = (
                    "Its worker timed out."
                    if isinstance(error, GetTimeoutError)
                    else "Its worker died."
                )
                replies += [failure(message, Failure.LOST, reason) for message in batches[worker]]
                ray.kill(self._actors[worker])
                self._start(worker)
            else:
                replies += answered
                entries.releases += unwritten.releases
                entries.states += unwritten.states
        self._journal.append(entries)
        return replies

    def leave_warm(self) -> None:
        """After a run that ended well, hands the workers on to the next."""
        while self._actors:
            _leave_warm(self._actors.popitem()[1])

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _start(self, worker: int, warm: Any = None) -> None:
        hosted = self._hosted[worker]
        actor: Any = warm or ray.remote(Worker).options(**self._options[worker]).remote()
        self._actors[worker] = actor
        actor.begin.remote(Surroundings.here(threads=self._threads, same_machine=is_private()))
        try:
            loaded = actor.load.remote(self._sites.only(hosted), self._journal.history(hosted))
            self._loading[worker] = loaded, warm is not None
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise _unsendable(error) from None


def balance(
    sites: Hostable, workers: int, cohorts: Sequence[Sequence[int]] = ()
) -> list[list[int]]:
    """Deals the sites out, the heaviest first, each to the worker with least work in its rounds.

    A round lasts as long as its busiest worker, so any known `cohorts` are each split evenly.
    """
    hosted: list[list[int]] = [[] for _ in range(min(workers, len(sites.ids)))]
    rounds = {site: [0] for site in sites.ids}  # round 0 has them all, and breaks ties
    for number, cohort in enumerate(cohorts, start=1):
        for site in cohort:
            rounds[site].append(number)
    loads = np.zeros((len(cohorts) + 1, len(hosted)))
    for site in sorted(sites.ids, key=lambda each: -sites.work(each) * len(rounds[each])):
        worker = loads[rounds[site]].sum(axis=0).argmin()
        hosted[worker].append(site)
        loads[0, worker] += 1e-6 * sites.work(site)
        if own := rounds[site][1:]:
            loads[own, worker] += sites.work(site)
    return [sorted(each) for each in hosted]
