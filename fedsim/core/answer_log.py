"""The noised answers that a run has had, so that a resumed run replays them and pays once."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedsim.durable import sync_folder, write_atomically
from fedsim.errors import InputError

ANSWERS, _SECRET = "answers", "secret"


class Logged(NamedTuple):
    """A sum, its noise over a whole allowance, and the sites in it. With none, `why` it failed."""

    values: NDArray[np.float64]
    noise: float
    sites: tuple[int, ...]
    why: str = ""


class AnswerLog:
    """A file for each sum in the run's `folder`, or nothing if there is none.

    `key` is the run's secret, from which a simulation's noise follows. It is the analyst's alone.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.key = folder and folder / ANSWERS, os.urandom(32)
        if self._folder is None:
            return
        if not (path := self._folder / _SECRET).exists():
            self._folder.mkdir(exist_ok=True)
            sync_folder(self._folder.parent)
            write_atomically(path, self.key)
        self.key = path.read_bytes()
        if len(self.key) != 32:
            raise InputError(f"{path} is damaged. Start a new run in another folder.")

    def holds(self, stage: str, number: int) -> bool:
        return self._folder is not None and self._path(stage, number).exists()

    def read(self, stage: str, number: int, request: bytes) -> Logged | None:
        if not self.holds(stage, number):
            return None
        path = self._path(stage, number)
        try:
            with safetensors.safe_open(path, "np") as file:
                facts, values = json.loads(file.metadata()["answer"]), file.get_tensor("values")
            found = Logged(values, facts["noise"], tuple(facts["sites"]), facts["why"])
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, OSError):
            raise InputError(f"{path} is damaged. Start a new run in another folder.") from None
        if facts["request"] != request.hex():
            raise InputError(
                f"{path} answers another request than the resumed run now makes. A computation "
                "must ask the same again, and draw only from aggregator.stream."
            )
        return found

    def write(self, stage: str, number: int, request: bytes, answer: Logged) -> None:
        if self._folder is not None:
            facts = {"format": 1, "request": request.hex(), **answer._asdict(), "values": None}
            data = safetensors.numpy.save({"values": answer.values}, {"answer": json.dumps(facts)})
            write_atomically(self._path(stage, number), data)

    def _path(self, stage: str, number: int) -> Path:
        assert self._folder is not None
        return self._folder / f"{stage}-{number}.safetensors"


def forget_secret(folder: Path) -> None:
    """For a finished run, whose folder must not hold the means to take its noise off."""
    (folder / ANSWERS / _SECRET).unlink(missing_ok=True)
