"""Child processes that cannot outlive this one, however it ends."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from fedsim.deploy.packing import plain
from fedsim.errors import TrainingError

# Leads the children's process group. Its input closes only when this process has died. If a child
# is frozen just then, the system hangs the whole group up.
_WATCHDOG = 'trap "" HUP TERM; read _; kill -TERM 0; sleep 1; rm -rf "$0"; kill -KILL 0'
_LOGGED_ERROR = re.compile(r"^\S+ \S+ ERROR .*(?:\n  .*)*", re.MULTILINE)


class Processes:
    """Runs `fedsim` commands by name. Their logs are in `folder`, which goes when they do."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="fedsim-"))
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, self.folder], stdin=subprocess.PIPE, process_group=0
        )
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(
        self,
        name: str,
        *arguments: object,
        environment: Mapping[str, str],
        under: Sequence[str] = (),
    ) -> None:
        """`under` is a command that runs it, such as one that enters a namespace."""
        self.stop(name)
        with self._log(name).open("ab") as log:
            self._children[name] = subprocess.Popen(
                [*under, sys.executable, "-m", "fedsim", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**os.environ, **environment},
                process_group=self._watchdog.pid,
            )

    def stop(self, name: str, how: signal.Signals = signal.SIGKILL) -> None:
        """Signals the process and all that it started, and waits for it."""
        if child := self._children.pop(name, None):
            for process in _family(child.pid) if child.poll() is None else ():
                with suppress(psutil.Error):
                    process.send_signal(how)
            child.wait()

    def pause(self, name: str, seconds: float) -> None:
        """Freezes the process for so long, and returns at once."""
        child = self._children[name]
        child.send_signal(signal.SIGSTOP)
        thaw = threading.Timer(seconds, child.send_signal, [signal.SIGCONT])
        thaw.daemon = True
        thaw.start()

    def pid(self, name: str) -> int:
        return self._children[name].pid

    def log(self, name: str) -> str:
        return self._log(name).read_text(errors="replace")

    def failures(self) -> dict[str, str]:
        """By name: the first error that a process logged, or its last words if it has exited."""
        found = {}
        for name, child in self._children.items():
            log = self.log(name)
            if child.poll() is not None:
                found[name] = _end_of(log) or f"It exited with {child.returncode}."
            elif error := _LOGGED_ERROR.search(log):
                found[name] = _end_of(error[0])
        return found

    def wait_until(self, condition: Callable[[], object], *, seconds: float = 600) -> None:
        """Raises TrainingError as soon as any of the processes has exited."""
        deadline = time.monotonic() + seconds
        while not condition():
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise TrainingError(f"The process {name!r} stopped:\n{_end_of(self.log(name))}")
            if time.monotonic() > deadline:
                raise TrainingError(f"The processes were not ready in {seconds:g} s.")
            time.sleep(0.05)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        for child in self._children.values():
            child.wait()
        self._watchdog.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.log"


def _end_of(log: str) -> str:
    return "\n".join(map(plain, log.splitlines()[-8:]))


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]
