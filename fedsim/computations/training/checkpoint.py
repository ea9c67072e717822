"""Saves and restores a run's progress and its strategy. Spending is not here: see the journal."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.numpy
from flwr.serverapp.strategy import Strategy

from fedsim import durable
from fedsim.clients.journal import Journal
from fedsim.clients.messages import SCORE, TRAIN, VALUES
from fedsim.computations.training.progress import Progress
from fedsim.computations.training.snapshot import Arrays, restore, snapshot
from fedsim.data.encoding import Encoder
from fedsim.errors import InputError
from fedsim.federation.folder import CHECKPOINT
from fedsim.federation.result import NoisedScore, RoundRecord, StoppingCheck
from fedsim.federation.statement import Record
from fedsim.strategies import Scaffold


class _Header(Record):
    format: Literal[1] = 1
    plan: str
    last_round: RoundRecord | None
    averaged: int
    noised_score: NoisedScore | None
    strategy: str  # JSON by Python's rules, which keep infinities
    # Version 0.1.0 wrote none of these.
    ledger: str | None = None  # its id
    releases: int = 0  # that the ledger held
    aborted: tuple[int, ...] = ()  # so that a round's status outlives the log
    checks: tuple[StoppingCheck, ...] = ()
    stopped: bool = False


class Checkpoints:
    """One file, replaced whole after each round, and a log of the rounds that only grows.

    `journal` is that of a run with noise. Loading refuses one that is older than either file.
    """

    def __init__(self, folder: Path, *, plan: str, journal: Journal | None = None) -> None:
        self._path, self._log = folder / CHECKPOINT, folder / "rounds.jsonl"
        self._plan, self._journal = plan, journal

    def save(self, progress: Progress, strategy: Strategy) -> None:
        arrays: Arrays = {"weights": progress.weights}
        if progress.average is not None:
            arrays["average"] = progress.average
        if progress.velocity is not None:
            arrays["velocity"] = progress.velocity
        if progress.best is not None:
            arrays["best"] = progress.best
        header = _Header(
            checks=tuple(progress.checks),
            stopped=progress.stopped,
            plan=self._plan,
            last_round=progress.rounds[-1] if progress.rounds else None,
            averaged=progress.averaged,
            noised_score=progress.noised_score,
            strategy=json.dumps(snapshot(strategy, arrays)),
            ledger=self._journal.run_id if self._journal else None,
            releases=self._journal.size if self._journal else 0,
            aborted=tuple(each.round for each in progress.rounds if each.status == "aborted"),
        )
        texts = {"header": header.model_dump_json(), "encoder": progress.encoder.model_dump_json()}
        texts["checksum"] = _checksum(texts, arrays)
        durable.write_atomically(self._path, safetensors.numpy.save(arrays, texts))

    def log(self, record: RoundRecord) -> None:
        """Adds a round whose checkpoint has been saved, now that its whole time is known."""
        with durable.writing(self._log), self._log.open("a", encoding="utf-8") as log:
            log.write(record.model_dump_json() + "\n")

    def load(self, strategy: Strategy) -> Progress | None:
        """The saved progress, if any, with the strategy put back as it was."""
        logged = self.logged()
        if not self._path.exists():
            self._check_ledger(None, logged)
            self._log.unlink(missing_ok=True)
            return None
        try:
            header, progress = self._read(strategy)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, OSError) as error:
            raise InputError(
                f"{self._path} is damaged, or from a newer fedsim or another run "
                f"({type(error).__name__}). Start a new run in another folder."
            ) from None
        self._check_ledger(header, logged)
        progress.rounds = _rounds_up_to(header, logged)
        # Going on from an older state of correlated noise would release its past a second time.
        latest = max([self._journal.last(TRAIN) - 1 if self._journal else 0, *logged])
        if getattr(strategy, "correlated", None) and latest > len(progress.rounds):
            raise InputError(
                f"{self._path} is older than the run's last round, and correlated noise cannot "
                "go back. Restore the latest one, or start a new run in another folder."
            )
        self.rewrite_log(progress.rounds)
        return progress

    def rewrite_log(self, rounds: Sequence[RoundRecord]) -> None:
        lines = "".join(record.model_dump_json() + "\n" for record in rounds)
        durable.write_atomically(self._log, lines.encode())

    def _read(self, strategy: Strategy) -> tuple[_Header, Progress]:
        with safetensors.safe_open(self._path, "np") as file:
            texts, names = file.metadata(), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        header = _Header.model_validate_json(texts["header"])
        if texts["checksum"] != _checksum(texts, arrays) or header.plan != self._plan:
            raise ValueError
        restore(strategy, json.loads(header.strategy), arrays)
        if isinstance(strategy, Scaffold) and isinstance(kept := vars(strategy)["control"], dict):
            strategy.control = kept.get(VALUES, 0.0)  # version 0.1.0 kept it by the array's name
        return header, Progress(
            Encoder.model_validate_json(texts["encoder"]),
            arrays["weights"],
            [],
            arrays.get("average"),
            header.averaged,
            header.noised_score,
            velocity=arrays.get("velocity"),
            checks=list(header.checks),
            best=arrays.get("best"),
            stopped=header.stopped,
        )

    def logged(self) -> dict[int, RoundRecord]:
        """The lines that can be read, by round. The log is not synced, so a crash may cut it."""
        lines = self._log.read_bytes().splitlines() if self._log.exists() else []
        found = {}
        for line in lines:
            with suppress(ValueError):
                record = RoundRecord.model_validate_json(line)
                found[record.round] = record
        return found

    def _check_ledger(self, header: _Header | None, logged: dict[int, RoundRecord]) -> None:
        if (journal := self._journal) is None:
            return
        # A line that is out of sequence may be damaged, and so is no evidence.
        played = [each for number, each in logged.items() if number == 1 or number - 1 in logged]
        played += [header.last_round] if header and header.last_round else []
        answered = [r.round for r in played if r.status == "completed" and r.participants != 0]
        older = journal.last(TRAIN) < max(answered, default=-1)
        if header:
            older |= header.ledger not in (None, journal.run_id) or journal.size < header.releases
            older |= header.noised_score is not None and journal.last(SCORE) < 0
        if older:
            raise InputError(
                f"The ledger {journal.path} lacks releases that this run has made, so it is an "
                f"older copy or another run's. {durable.LOST}."
            )


def _rounds_up_to(header: _Header, logged: dict[int, RoundRecord]) -> list[RoundRecord]:
    """Every round of the checkpoint. One whose line is lost has its status, and a later epsilon."""
    if (later := header.last_round) is None:
        return []
    rounds, aborted = [], set(header.aborted)
    for number in range(later.round, 0, -1):
        if number in logged:
            later = logged[number]
        elif number < later.round:
            later = RoundRecord(
                round=number,
                status="aborted" if number in aborted else "completed",
                seconds=None,
                participants=None,
                dropped=None,
                bytes=None,
                epsilon=later.epsilon,
                reason="Its record was lost." if number in aborted else "",
            )
        rounds.append(later)
    return rounds[::-1]


def _checksum(texts: dict[str, str], arrays: Arrays) -> str:
    checksum = zlib.crc32((texts["header"] + texts["encoder"]).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return f"{checksum:08x}"


def saved_encoder(folder: Path) -> Encoder | None:
    """The encoder of the folder's checkpoint, if it has one that can be read."""
    try:
        with safetensors.safe_open(folder / CHECKPOINT, "np") as file:
            return Encoder.model_validate_json(file.metadata()["encoder"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, OSError):
        return None
