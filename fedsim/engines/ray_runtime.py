"""Starts a private Ray: on loopback alone, behind a token, and leaving nothing behind."""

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from fedsim.engines import ray_reaper
from fedsim.errors import InputError

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # workers keep sight of the GPUs
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # which answers SIGTERM with a C++ stack dump
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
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
    if not asked and _callers_ray():
        cores = min(cores, max(1, cluster_has("CPU")))
    return min(asked or cores, most)


def cluster_has(resource: str) -> int:
    import ray

    return int(ray.cluster_resources().get(resource, 0))  # type: ignore[no-untyped-call]


def is_private() -> bool:
    """Whether the Ray in use is one that fedsim started."""
    return _opened is not None and _opened.address is None


def _callers_ray() -> bool:
    with _lock:
        return _opened is None and "ray" in sys.modules and _is_initialised()


def _is_initialised() -> bool:
    import ray

    return bool(ray.is_initialized())


@contextmanager
def ray_session(*, workers: int, address: str | None = None) -> Iterator[None]:
    """Ray, for as long as the block lasts: the caller's own, a cluster's, or a private one."""
    if _callers_ray():
        yield
        return
    with ExitStack() as cleanup:
        in_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGTERM)
        if in_main:  # Ray replaces this handler
            cleanup.callback(signal.signal, signal.SIGTERM, handler)
        cleanup.enter_context(_shared(workers, address))
        if in_main:
            signal.signal(signal.SIGTERM, _unwind if handler == signal.SIG_DFL else handler)
        yield


def _unwind(number: int, _: object) -> None:
    sys.exit(128 + number)


@contextmanager
def _shared(workers: int, address: str | None) -> Iterator[None]:
    """The first thread to enter opens Ray, and the last to leave closes it."""
    global _opened
    with _lock:
        if _opened is None:
            with ExitStack() as cleanup:
                _open(workers, address, cleanup)
                _opened = _Opened(address, cleanup=cleanup.pop_all())
        elif _opened.address != address:
            raise InputError(
                "Another run in this process uses a different Ray, and a process can use only "
                'one. Give both the same engine.address, or use the "local" engine.'
            )
        opened = _opened
        opened.users += 1
    try:
        yield
    finally:
        with _lock:
            opened.users -= 1
            if not opened.users:
                _opened = None
                opened.cleanup.close()


def _open(workers: int, address: str | None, cleanup: ExitStack) -> None:
    cleanup.enter_context(_replaced(os.environ, _ENVIRONMENT))
    from ray._private import ray_constants

    # Under `uv run`, Ray would copy the working folder, tables and all, for its workers.
    cleanup.enter_context(_replaced(vars(ray_constants), {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}))
    if address is not None:
        _connect(address, cleanup)
    elif threading.current_thread() is threading.main_thread():
        _start(workers, cleanup)
    else:
        # Ray's processes die with the thread that started them, which another run may outlast.
        keeper = cleanup.enter_context(ThreadPoolExecutor(1))
        keeper.submit(_start, workers, cleanup).result()


def _start(workers: int, cleanup: ExitStack) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    folder = cleanup.enter_context(_short_folder())
    reaper = [sys.executable, "-P", ray_reaper.__file__, folder]
    cleanup.enter_context(subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True))
    cleanup.enter_context(_replaced(os.environ, _LOOPBACK_ONLY | {"RAY_TMPDIR": folder}))
    cleanup.enter_context(_replaced(vars(ray_constants), {"ENABLE_RAY_CLUSTER": False}))
    cleanup.callback(_reread_authentication)
    cleanup.callback(_stop, folder)
    with ExitStack() as restore:
        # Ray's processes inherit the token, and this one keeps it in memory.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        restore.enter_context(_replaced(os.environ, token))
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


def _stop(folder: str) -> None:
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
        ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, ours)) and time.monotonic() < deadline:
            time.sleep(0.005)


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
