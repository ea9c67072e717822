"""Starts a private Ray: on loopback alone, behind a token, and leaving nothing behind.

It stays up for the next run, until the program exits, forks or starts a Ray of its own.
"""

import atexit
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, MutableMapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import psutil

from fedsim.engines import ray_reaper
from fedsim.errors import InputError

QUIET_FLOWER = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
_ENVIRONMENT = QUIET_FLOWER | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # workers keep sight of the GPUs
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # which answers SIGTERM with a C++ stack dump
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "max_direct_call_object_size": 1 << 20,  # larger replies take a detour through the store
    "worker_niceness": 0,  # at Ray's own 15, any other busy program stalls the run
}
# A socket's path may take 107 bytes, of which Ray adds up to 68 and our folder's name 16.
_LONGEST_PARENT = 23


@dataclass
class _Opened:
    """The Ray that fedsim started or joined. A process has only one, so its threads share it."""

    address: str | None
    users: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)
    node: Any = None
    is_kept: bool = True
    warm: list[tuple[Any, Any]] = field(default_factory=list)
    owner: int = field(default_factory=os.getpid)
    folder: Path = field(default_factory=Path.cwd)
    folder_then: os.stat_result = field(default_factory=Path().stat)

    def can_serve_again(self) -> bool:
        """New workers start in the folder that Ray did, and fail there if it has been removed."""
        with suppress(OSError):
            is_there = os.path.samestat(self.folder.stat(), self.folder_then)
            return is_there and bool(self.node.remaining_processes_alive())
        return False


_lock = threading.Lock()
_opened: _Opened | None = None


def allowed_cores() -> int:
    """The cores that this process may use, under its affinity mask and its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def worker_count(asked: int | None, *, most: int, address: str | None = None) -> int:
    """One worker a core unless a number is asked for, and never more than `most`."""
    if address is not None:
        return min(asked or max(1, cluster_has("CPU")), most)
    cores = allowed_cores()
    if asked is not None and asked > cores:
        raise InputError(
            f"engine.workers is {asked}, but this process may use only {cores} cores. Lower it."
        )
    if not asked and callers_ray():
        cores = min(cores, max(1, cluster_has("CPU")))
    return min(asked or cores, most)


def cluster_has(resource: str) -> int:
    import ray

    return int(ray.cluster_resources().get(resource, 0))  # type: ignore[no-untyped-call]


def is_private() -> bool:
    """Whether the Ray in use is one that fedsim started."""
    return _opened is not None and _opened.address is None


def warm_workers() -> list[tuple[Any, Any]]:
    """Actors that earlier runs left, each with the call that says if it has forgotten its run."""
    return _opened.warm if _opened else []


def callers_ray() -> bool:
    """Whether the program has started a Ray of its own."""
    with _lock:
        if _opened and not _opened.users and _node() is not _opened.node:  # it shut ours down
            _close()
        return _opened is None and "ray" in sys.modules and _is_initialised()


def _is_initialised() -> bool:
    import ray

    return bool(ray.is_initialized())


def _node() -> Any:
    from ray._private import worker

    return worker._global_node


@contextmanager
def ray_session(*, workers: int, address: str | None = None, keep: bool = False) -> Iterator[None]:
    """Ray, for as long as the block lasts: the caller's own, a cluster's, or a private one.

    With `keep`, a private one may come from an earlier block and stay for a later one. That is only
    for a block that runs no Ray task, since a task's process is used again as it was left.
    """
    if callers_ray():
        yield
        return
    with ExitStack() as cleanup:
        in_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGTERM)
        if in_main:  # Ray replaces this handler
            cleanup.callback(signal.signal, signal.SIGTERM, handler)
        cleanup.enter_context(_shared(workers, address, keep and address is None))
        if in_main:
            signal.signal(signal.SIGTERM, _unwind if handler == signal.SIG_DFL else handler)
        yield


def _unwind(number: int, _: object) -> None:
    sys.exit(128 + number)


@contextmanager
def _shared(workers: int, address: str | None, keep: bool) -> Iterator[None]:
    """The first thread to enter opens Ray, and the last to leave closes it unless all keep it."""
    global _opened
    with _lock:
        if _opened and _opened.owner != os.getpid():
            raise InputError(
                "This process was forked while a run was using Ray, and so cannot use it. Start "
                'processes by "spawn", or use the "local" engine.'
            )
        if _opened and not _opened.users and not (keep and _opened.can_serve_again()):
            _close()
        if _opened is None:
            with ExitStack() as cleanup:
                _open(workers, address, cleanup)
                _opened = _Opened(address, cleanup=cleanup.pop_all(), node=_node())
        elif _opened.address != address:
            raise InputError(
                "Another run in this process uses a different Ray, and a process can use only "
                'one. Give both the same engine.address, or use the "local" engine.'
            )
        opened = _opened
        opened.users += 1
        opened.is_kept &= keep
    try:
        yield
    finally:
        with _lock:
            opened.users -= 1
            if not (opened.users or opened.is_kept):
                _close()


def _close() -> None:
    global _opened
    opened, _opened = _opened, None
    if opened:
        opened.warm.clear()
        opened.cleanup.close()


def stop_idle_ray() -> None:
    """Ends the Ray that is kept for the next run, if no run is using it."""
    if _opened and _opened.owner == os.getpid() and _lock.acquire(blocking=False):
        try:
            if _opened and not _opened.users:
                _close()
        finally:
            _lock.release()


def _give_way(cleanup: ExitStack) -> None:
    """A process has one Ray, which a forked copy of it can neither use nor replace."""
    import ray

    init = ray.init

    @wraps(init)
    def init_own(*arguments: Any, **options: Any) -> Any:
        stop_idle_ray()
        return init(*arguments, **options)

    cleanup.enter_context(_replaced(vars(ray), {"init": init_own}))
    atexit.unregister(stop_idle_ray)
    atexit.register(stop_idle_ray)  # after Ray's own, and so run before it


os.register_at_fork(before=stop_idle_ray)


def _open(workers: int, address: str | None, cleanup: ExitStack) -> None:
    with _replaced(os.environ, _ENVIRONMENT):
        from ray._private import ray_constants

        # Under `uv run`, Ray would copy the working folder, tables and all, for its workers.
        no_copy = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
        cleanup.enter_context(_replaced(vars(ray_constants), no_copy))
        if address is not None:
            _connect(address, cleanup)
            return
        if threading.current_thread() is threading.main_thread():
            _start(workers, cleanup)
        else:
            _start_apart(workers, cleanup)
    _give_way(cleanup)


def _start_apart(workers: int, cleanup: ExitStack) -> None:
    """Ray's processes die with the thread that started them, which another run may outlast."""
    started, stopped = Future[None](), threading.Event()
    cleanup.callback(stopped.set)

    def keep() -> None:
        try:
            _start(workers, cleanup)
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
        stopped.wait()

    threading.Thread(target=keep, daemon=True).start()
    started.result()


def _start(workers: int, cleanup: ExitStack) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    folder, node = cleanup.enter_context(_short_folder()), None
    reaper = [sys.executable, "-P", ray_reaper.__file__, folder]
    cleanup.enter_context(subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True))
    cleanup.enter_context(_replaced(vars(ray_constants), {"ENABLE_RAY_CLUSTER": False}))
    cleanup.callback(_reread_authentication)
    cleanup.callback(lambda: _stop(folder, node))
    with ExitStack() as restore:
        # Ray's processes inherit the token, and this one keeps it in memory.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        restore.enter_context(
            _replaced(os.environ, _LOOPBACK_ONLY | {"RAY_TMPDIR": folder} | token)
        )
        _reread_authentication()
        # Ray has no setting against these. Its API server asks the cloud's metadata addresses
        # even with the dashboard and statistics off; the two monitors only take time.
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            restore.callback(setattr, Node, service, getattr(Node, service))
            setattr(Node, service, lambda *_, **__: None)
        ray.init(
            address="local",
            num_cpus=workers,
            num_gpus=0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
            _system_config=dict(_SYSTEM_CONFIG),
            _skip_env_hook=True,
        )
        node = _node()


def _short_folder() -> "tempfile.TemporaryDirectory[str]":
    """Short, since Ray's sockets lie in it; and removed, since rows may be spilled to it."""
    for name in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")):
        parent = Path(name).absolute()
        if len(bytes(parent)) <= _LONGEST_PARENT:
            with suppress(OSError):
                return tempfile.TemporaryDirectory(
                    "", "fedsim-", parent, ignore_cleanup_errors=True
                )
    raise InputError(
        f"Ray needs a writable folder whose path has at most {_LONGEST_PARENT} characters. "
        'Set TMPDIR to one, or use the "local" engine.'
    )


def _reread_authentication() -> None:
    """Ray reads its mode and token from the environment once, and then keeps them."""
    from ray import _raylet

    internals: Any = _raylet
    internals.Config.initialize("")
    internals.AuthenticationTokenLoader.instance().reset_cache()


def _connect(address: str, cleanup: ExitStack) -> None:
    import ray

    cleanup.callback(ray.shutdown)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"engine.address: cannot join a Ray cluster at {address}: {error}"
        ) from None


def _stop(folder: str, node: Any) -> None:
    """Ends this instance's processes, even if it was interrupted while starting."""
    import ray

    ours: list[psutil.Process] = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                if not ray.is_initialized():
                    child.suspend()  # or it could start another process behind our back
                ours += [child, *child.children(recursive=True)]
    try:
        if node is None or node is _node():  # the program may have put its own in its place
            if node:  # whose gentle way takes over a second, and nothing of theirs is to be saved
                node.kill_all_processes = lambda **_: None
            ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, ours)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for started in node.all_processes.values() if node else ():
            started[0].process.poll()  # or it stays a zombie


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _replaced(mapping: MutableMapping[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values:
            mapping.pop(key, None)
        mapping.update(before)
