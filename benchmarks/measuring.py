"""Times a whole command as a user would wait for it, and finds its peak memory."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

FEDSIM = [sys.executable, "-m", "fedsim"]


@dataclass
class Measured:
    seconds: float
    gigabytes: float  # over all its processes, with shared pages counted once
    output: str
    result: dict | None = None
    engine: str = ""

    @property
    def round(self):
        """The median of the rounds after the first, as peers report it."""
        if ticks := [float(each) for each in re.findall(r"^tick (\S+)$", self.output, re.M)]:
            return statistics.median(later - tick for tick, later in pairwise(ticks))
        return statistics.median(each["seconds"] for each in self.result["rounds"][1:])


def tick(record):
    """A callback that times rounds, for runs whose secret cohorts keep the seconds off record."""
    print("tick", time.perf_counter(), flush=True)


def measure(command, *, memory=False, **options):
    """Watching memory takes a few percent of a core, so it is off unless asked for."""
    peak, finished = 0, threading.Event()

    def watch(root):
        nonlocal peak
        while not finished.wait(0.2):
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))

    started = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([str(word) for word in command], **pipes, **options) as process:
        if memory:
            threading.Thread(target=watch, args=(process,), daemon=True).start()
        output, errors = process.communicate()
    seconds = time.perf_counter() - started
    finished.set()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{errors[-3000:]}")
    return Measured(seconds, peak / 1e9, output)


def measure_run(*arguments, settings=(), memory=False):
    """`fedsim run`, with its result."""
    with tempfile.TemporaryDirectory() as folder:
        assignments = [f"--set={each}" for each in settings]
        command = [*FEDSIM, "run", *arguments, *assignments, "--out", folder]
        measured = measure(command, memory=memory, cwd=Path(__file__).parent)
        measured.result = json.loads((Path(folder) / "result.json").read_text())
        scenario = tomllib.loads((Path(folder) / "scenario.toml").read_text())
        measured.engine = scenario["engine"]["name"]
    return measured
