"""The small files that the parties keep and pass to each other."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.durable import sync_folder, write_through
from fedsim.errors import InputError
from fedsim.settings import Model, parse

OWNER_ONLY = 0o600


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(model: type[Model], path: Path) -> Model:
    data = read_bytes(path)
    try:
        values = json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(f"{path} is not the JSON file that fedsim wrote.") from None
    return parse(model, values, source=str(path))


def create_file(path: Path, data: bytes, *, mode: int = OWNER_ONLY) -> None:
    """Never overwrites, and is never open to more than `mode` allows."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        write_through(file, data)
    path.chmod(mode)
    sync_folder(path.parent)


def check_unused(*folders: Path) -> None:
    for folder in folders:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is in use, and keys are never overwritten. Name another.")


def create_folder(folder: Path, *, mode: int) -> None:
    try:
        folder.mkdir(mode=mode, parents=True, exist_ok=True)
        folder.chmod(mode)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}.") from None


@contextmanager
def exclusively(folder: Path, *, holder: str) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{holder} is using {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()
