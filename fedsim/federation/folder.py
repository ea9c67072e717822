"""A run's folder. One run has it at a time, and no run overwrites another."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.durable import LOST, Tally, sync_folder
from fedsim.errors import InputError

RUNS = Path("runs")
LEDGER = "ledger.sqlite"
CHECKPOINT = "checkpoint.safetensors"
SCENARIO = "scenario.toml"
PREPARATION = "preparation.json"
_LOCK = ".lock"


@contextmanager
def claim_folder(out: Path | None, *, name: str, resume: bool) -> Iterator[Path]:
    """`out`, or a new folder under runs/; when resuming without `out`, the latest of that name."""
    try:
        folder = out or (_latest(name) if resume else _new(name))
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)
        _check_free(folder, resume=resume)
        lock = FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {out or RUNS}: {error.strerror}.") from None
    try:
        _check_free(folder, resume=resume)
        yield folder
    finally:
        lock.release()


def check_folder(out: Path | None, *, name: str, resume: bool) -> Path | None:
    """Refuses a folder that `claim_folder` could not use, and leaves nothing behind.

    Returns the folder if it holds a run to resume.
    """
    folder = out or (_latest(name) if resume else None)
    try:
        if folder and folder.exists():
            _check_free(folder, resume=resume)
        wanted = (folder or RUNS).absolute()
        nearest = next(each for each in (wanted, *wanted.parents) if os.path.lexists(each))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {out or RUNS}: {error.strerror}.") from None
    begun = folder and (folder / LEDGER).exists() and (folder / LEDGER).stat().st_size
    return folder if begun else None


def _check_free(folder: Path, *, resume: bool) -> None:
    ledger = folder / LEDGER
    tally, is_run = Tally(ledger), ledger.exists()
    unused = {_LOCK, PREPARATION, *([] if tally.read() else [tally.path.name])}
    if (resume and is_run) or all(path.name in unused for path in folder.iterdir()):
        return
    if resume and (tally.read() or (folder / CHECKPOINT).exists()):
        raise InputError(f"The ledger {ledger} is missing. {LOST}.")
    remedy = ", or pass --resume to continue that run" if is_run else ""
    raise InputError(
        f"{folder} is not empty, and a run never overwrites. Choose another --out{remedy}."
    )


def _stem(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:80] or "run"


def _new(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    stamped = f"{_stem(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        folder = RUNS / (stamped if attempt == 1 else f"{stamped}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _latest(name: str) -> Path:
    pattern = re.compile(re.escape(_stem(name)) + r"-\d{8}-\d{6}(-\d+)?")
    earlier = [path for path in RUNS.glob("*") if pattern.fullmatch(path.name)]
    if not earlier:
        raise InputError(
            f"There is no run of {name!r} under {RUNS}/ to resume. Name one with --out."
        )
    return max(
        earlier, key=lambda path: (path.name[: len(_stem(name)) + 16], len(path.name), path.name)
    )
