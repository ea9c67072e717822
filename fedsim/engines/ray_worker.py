"""A Ray worker: it hosts some sites for a run, and can then forget them and serve another."""

import gc
import importlib
import os
import pickle
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable
from importlib.machinery import NamespaceLoader
from typing import Any, NamedTuple, Self

from fedsim.clients.host import Hostable
from fedsim.clients.ledger import Entries
from fedsim.engines.ray_runtime import QUIET_FLOWER
from fedsim.errors import InputError


class Surroundings(NamedTuple):
    """What a process would inherit if the coordinator started it now."""

    search_path: list[str]
    threads: int
    folder: str | None = None
    environment: dict[str, str] | None = None

    @classmethod
    def here(cls, *, threads: int, same_machine: bool) -> Self:
        path = [*map(os.path.abspath, sys.path)]
        if not same_machine:
            return cls(path, threads)
        return cls(path, threads, os.getcwd(), _without_rays(os.environ))  # noqa: PTH109


class Worker:
    def __init__(self) -> None:
        self._first_path, self._first_modules = [*sys.path], {*sys.modules}
        self._sites: Callable[[], object] = lambda: None

    def begin(self, surroundings: Surroundings) -> None:
        """Comes first, so that the user's own modules import here as they do in the coordinator."""
        path, threads, folder, environment = surroundings
        # A warm worker's first path is that of an earlier run.
        sys.path[:] = dict.fromkeys([*path, *self._first_path] if folder else [*sys.path, *path])
        importlib.invalidate_caches()
        if folder and environment:
            os.chdir(folder)
            for name in _without_rays(os.environ):
                del os.environ[name]
            os.environ.update(environment | QUIET_FLOWER)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self._threads = {*threading.enumerate()}

    def load(self, sites: Hostable, history: Entries) -> None:
        self._host, self._sites = sites.host(history), weakref.ref(sites)
        gc.freeze()  # or each full collection walks all of torch's objects, in mid-round

    def handle(self, messages: bytes) -> bytes:
        """Bytes pass through Ray as they are, and its own pickler is slow on Flower's records."""
        return pickle.dumps(self._host.handle(pickle.loads(messages)), pickle.HIGHEST_PROTOCOL)

    def inspect(self, question: object) -> list[Any]:
        return self._host.inspect(question)

    def call(self, pickled: bytes) -> tuple[Any, str]:
        try:
            return pickle.loads(pickled)(), ""
        except InputError as error:
            return None, str(error)

    def forget(self) -> bool:
        """Drops the run's rows, secrets and modules. False if any may remain: then end it."""
        vars(self).pop("_host", None)
        only_python = True
        modules = {name: getattr(each, "__dict__", {}) for name, each in [*sys.modules.items()]}
        for name, members in sorted(modules.items(), reverse=True):  # a package after its parts
            if name.partition(".")[0] == "fedsim":
                for each in [*members.values()]:
                    if callable(each) and hasattr(type(each), "cache_clear"):
                        each.cache_clear()
            elif name not in self._first_modules and _is_users(file := _file_of(members)):
                only_python &= file.endswith(".py")  # compiled code cannot be unloaded
                del sys.modules[name]
        gc.unfreeze()
        gc.collect()
        started = {*threading.enumerate()} - self._threads
        is_still = all(each.name == "tqdm_monitor" for each in started)  # which Flower starts
        return only_python and is_still and self._sites() is None


def _file_of(members: dict[str, Any]) -> str:
    """A folder with no `__init__.py` is a module too, which holds on to those in it."""
    if not members.get("__file__") and isinstance(members.get("__loader__"), NamespaceLoader):
        return f"{next(iter(members['__path__']))}/__init__.py"
    return f"{members.get('__file__')}"


def _is_users(file: str) -> bool:
    if not os.path.isabs(file):  # noqa: PTH117
        return False
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(sysconfig.get_path("stdlib")))


def _without_rays(environment: Any) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith("RAY_")}
