"""A record that is missing, emptied, cut short or old never makes anything report less."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim import dp, durable
from fedsim.dp.budget import Budget
from fedsim.dp.events import PureDP
from fedsim.errors import InputError

SMALL = {
    "rounds": 2,
    "data": {"generate": {"rows": 200, "features": 2}},
    "partition": {"sites": 2},
    "engine": {"name": "local"},
}


class Stop(BaseException):
    pass


@pytest.fixture
def run(simulate, tmp_path):
    def run(*, until=None, **settings):
        def stop(record):
            if record.round == until:
                raise Stop

        settings = {"out": tmp_path / "run", "rounds": 6, "report__pages": False, **settings}
        if until is None:
            return simulate(resume=True, **settings)
        with pytest.raises(Stop):
            simulate(resume=True, callback=stop, **settings)
        return None

    return run


@pytest.mark.parametrize("witness", ["tally", "checkpoint", "log"])
def test_a_run_does_not_resume_from_a_ledger_that_has_lost_rounds(run, tmp_path, lose, witness):
    folder = tmp_path / "run"
    ledger = folder / "ledger.sqlite"
    run(until=2)
    older = ledger.read_bytes()
    run(until=4)
    latest = ledger.read_bytes()
    others = {"tally": ".ledger.sqlite.tally", "checkpoint": "checkpoint.safetensors"}
    for kind, name in (others | {"log": "rounds.jsonl"}).items():
        if kind != witness:
            (folder / name).unlink()
    lose(ledger, older)
    with pytest.raises(InputError, match=r"latest copy|not empty"):
        run()
    ledger.write_bytes(latest)
    if witness == "checkpoint":
        assert [site.rounds for site in run().privacy.sites] == [6] * 4


def test_the_ledger_alone_holds_every_release_while_it_is_open(run, simulate, tmp_path):
    def copy(record):
        shutil.copy(tmp_path / "run" / "ledger.sqlite", tmp_path / "copy")
        with closing(sqlite3.connect(tmp_path / "copy")) as db:
            assert db.execute("SELECT count(*) FROM releases WHERE site >= 0").fetchone() == (
                4 * record.round,
            )

    assert simulate(out=tmp_path / "run", callback=copy, report__pages=False).completed_rounds == 3
    assert not list(tmp_path.glob("run/ledger.sqlite?*"))


def test_a_replaced_file_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    durable.write_atomically(path, b"new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_budget_that_has_lost_charges_is_neither_read_nor_renewed(tmp_path, lose):
    path = tmp_path / "budget"
    budget = Budget(1, path=path)
    budget.spend(PureDP(epsilon=0.1), description="a count")
    older = path.read_bytes()
    budget.spend(PureDP(epsilon=0.8), description="a mean")
    latest = path.read_bytes()
    lose(path, older)
    for use in (lambda: budget.spent, lambda: Budget.open(path), lambda: Budget(1, path=path)):
        with pytest.raises(InputError, match="budget"):
            use()
    path.write_bytes(latest)
    assert budget.spent.epsilon == 0.9


def test_an_emptied_budget_with_no_tally_is_not_renewed(tmp_path):
    (tmp_path / "budget").touch()
    with pytest.raises(InputError, match="is empty"):
        Budget(1, path=tmp_path / "budget")


def test_a_runs_folder_shows_that_its_budget_was_made_anew(run, tmp_path):
    path = Budget(10, 1e-4, path=tmp_path / "budget").path
    run(until=2, privacy__budget=path)
    for file in tmp_path.glob("*budget*"):
        file.unlink()
    budget = Budget(10, 1e-4, path=path)
    with pytest.raises(InputError, match="lacks the charge"):
        run(privacy__budget=path)
    assert not budget.entries()


def test_sites_answer_no_query_from_a_ledger_that_has_lost_some(tmp_path, lose):
    ledger, tables = tmp_path / "ledger", [tmp_path / "a.csv", tmp_path / "b.csv"]
    for table in tables:
        pd.DataFrame({"age": range(20, 40), "ward": table.stem}).to_csv(table, index=False)

    def ask():
        with fedsim.open_sites(tables, ledger=ledger) as sites:
            dp.count(sites, epsilon=1, delta=1e-5)
        return ledger.read_bytes()

    older, _ = ask(), ask()
    lose(ledger, older)
    with pytest.raises(InputError, match="latest copy"):
        ask()


def test_a_sweep_counts_runs_whose_lines_are_lost_or_refuses(tmp_path, lose):
    def sweep(seeds):
        return fedsim.sweep(SMALL, seeds=seeds, out=tmp_path)

    files = [tmp_path / "journal.jsonl", tmp_path / "spending.jsonl"]
    sweep(1)
    older = [file.read_bytes() for file in files]
    before = sweep(2).composed
    lose(files[1], older[1])
    assert sweep(2).composed == before
    files[0].write_bytes(older[0])
    assert sweep(2).composed[0].runs == 3
    for file, data in zip(files, older, strict=True):
        lose(file, data)
    with pytest.raises(InputError, match="latest copy"):
        sweep(2)


def test_a_sweep_counts_a_run_that_diverged(tmp_path):
    rates = {"training.learning_rate": [0.1, 1e9]}
    found = fedsim.sweep(SMALL, vary=rates, seeds=1, out=tmp_path)
    assert list(found.runs["status"]) == ["completed", "failed"]
    assert found.composed[0].runs == 2 and found.composed[0].epsilon > 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda log: None,
        lambda log: b"",
        lambda log: log[: len(log) // 3],
        lambda log: log[:20] + b"\xff\0" * 200 + log[420:],
    ],
    ids=["missing", "emptied", "cut short", "damaged"],
)
def test_a_run_resumes_whatever_became_of_its_log(run, tmp_path, damage):
    drops = [{"site": f"site-{site}", "round": 2, "stage": "keys"} for site in (1, 2, 3)]
    run(until=5, faults__drop=drops)
    log = tmp_path / "run" / "rounds.jsonl"
    left = damage(log.read_bytes())
    log.unlink() if left is None else log.write_bytes(left)
    result = run(faults__drop=drops, report__pages=True)
    assert [record.status == "aborted" for record in result.rounds] == [0, 1, 0, 0, 0, 0]
    assert len(log.read_text().splitlines()) == 6


@pytest.fixture
def disk_of():
    """Limits the size of each file that this process writes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=limits[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 10_000, 40_000])
def test_a_full_disk_is_one_message_and_the_run_resumes_with_its_spending(cli, disk_of, room):
    budget = Budget(10, 1e-4, path="budget")
    command = ["run", "hospitals", "--engine=local", "--set=rounds=70", "--out=run", "--resume"]
    command += ["--set=privacy.budget=budget", "--set=training.local_steps=1"]
    command += ["--set=faults.dropout=0"]
    disk_of(room)
    failed = cli(*command)
    disk_of()
    assert failed.exit_code == 2 and failed.stderr.splitlines()[-1].startswith("Error: Cannot ")
    assert not list(Path("run").glob(".*.part"))
    assert cli(*command).exit_code == 0
    privacy = fedsim.load_result("run").privacy
    assert {site.rounds for site in privacy.sites} == {70}
    assert (len(budget.entries()), budget.spent.epsilon) == (1, pytest.approx(privacy.epsilon))


@pytest.mark.slow
def test_a_killed_run_has_all_its_spending_in_the_ledger_and_refuses_an_older_one(tmp_path):
    folder, ledger = tmp_path / "run", tmp_path / "run" / "ledger.sqlite"
    command = [sys.executable, "-m", "fedsim", "run", "hospitals", "--engine=local", "--resume"]
    command += ["--set=rounds=300", "--set=faults.dropout=0", "--out", folder]
    copies = []
    for lines in (20, 60):
        with subprocess.Popen(command) as process:
            log = folder / "rounds.jsonl"
            while not log.exists() or log.read_bytes().count(b"\n") < lines:
                assert process.poll() is None
            process.kill()
        with closing(sqlite3.connect(ledger)) as db:  # undoes a commit that the kill cut short
            booked = db.execute("SELECT max(number) FROM releases").fetchone()[0]
        assert booked >= log.read_bytes().count(b"\n")
        copies.append(ledger.read_bytes())
    (folder / ".ledger.sqlite.tally").unlink()
    ledger.write_bytes(copies[0])
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "older copy" in refused.stderr
    ledger.write_bytes(copies[1])
    subprocess.run(command, check=True)
    assert {site.rounds for site in fedsim.load_result(folder).privacy.sites} == {300}
