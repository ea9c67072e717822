import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from fedsim.dp import ledger_file
from fedsim.dp.budget import Budget
from fedsim.dp.events import PureDP
from fedsim.errors import BudgetExceededError, FedsimError, InputError

# Spends until refused, and prints each charge once `spend` has returned: that is its release.
SPENDER = """
import os, signal, sys, time
from fedsim.dp.budget import Budget, ledger
from fedsim.dp.events import PureDP
from fedsim.dp import ledger_file
from fedsim.errors import BudgetExceededError

path, name, epsilon, fate = sys.argv[1:]
budget = Budget(1, path=path, analyst=name)
append = ledger.BudgetLedger._append

def append_and_die(self, *args, **columns):
    self._db.execute("PRAGMA cache_size = 1")  # so that half-done pages reach the file
    append(self, *args, **columns | {"description": "x" * 200_000})
    os.kill(os.getpid(), signal.SIGKILL)

if fate == "inside":
    ledger.BudgetLedger._append = append_and_die
print("ready", flush=True)
sys.stdin.read()
try:
    while True:
        charge = budget.spend(PureDP(epsilon=float(epsilon)), description="a count")
        if fate == "after":
            os.kill(os.getpid(), signal.SIGKILL)
        print(charge.number, flush=True)
        time.sleep(0.02)  # SQLite's lock is not fair, so leave the others a turn
except BudgetExceededError:
    pass
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a budget?#%.db"


@pytest.fixture
def race(path):
    started = []

    def start(epsilon, fates):
        for name, fate in enumerate(fates):
            command = [sys.executable, "-c", SPENDER, str(path), str(name), str(epsilon), fate]
            started.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        assert [each.stdout.readline() for each in started] == ["ready\n"] * len(fates)
        for process in started:
            process.stdin.close()
        return started

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def test_of_two_processes_asking_for_most_of_a_budget_exactly_one_succeeds(race, path):
    assert sorted(process.stdout.read() for process in race(0.6, ["lives"] * 2)) == ["", "1\n"]
    assert Budget.open(path).spent.epsilon == 0.6


def test_eight_racing_processes_some_killed_never_overspend_or_lose_a_charge(race, path):
    fates = ["inside", "inside", "after", "shot", "shot", "lives", "lives", "lives"]
    processes = race(0.01, fates)
    released = ["" for _ in fates]
    for name in (3, 4):
        released[name] = processes[name].stdout.readline()
        processes[name].kill()
    released = [first + each.stdout.read() for first, each in zip(released, processes, strict=True)]
    codes = [process.wait() for process in processes]
    assert (codes[:3], codes[5:]) == ([-9] * 3, [0] * 3)

    budget = Budget.open(path)
    entries = budget.entries()
    assert (len(entries), budget.spent.epsilon, budget.remaining.epsilon) == (100, 1, 0)
    unreleased = {"inside": {0}, "after": {1}, "shot": {0, 1}, "lives": {0}}
    for name, fate in enumerate(fates):
        charged = {entry.number for entry in entries if entry.analyst == str(name)}
        seen = set(map(int, released[name].split()))
        assert seen <= charged
        assert len(charged - seen) in unreleased[fate]
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_threads_share_a_budget_in_memory():
    budget = Budget(1)

    def succeeds(_):
        with suppress(BudgetExceededError):
            return bool(budget.spend(PureDP(epsilon=0.01), description="a count"))
        return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(succeeds, range(160))) == 100


def test_spending_and_reservations_outlive_the_process_that_made_them(path):
    Budget(1, path=path).reserve("later", epsilon=0.5).spend(PureDP(epsilon=0.2), description="x")
    for reopened in (Budget.open(path), Budget(1, path=path)):
        assert (reopened.spent.epsilon, reopened.remaining.epsilon) == (0.2, 0.5)
        assert reopened.reservation("later").remaining.epsilon == 0.3


@pytest.mark.parametrize("change", [{"epsilon": 2}, {"delta": 1e-4}, {"rule": "zcdp"}])
def test_terms_are_fixed_at_creation(path, change):
    terms = {"epsilon": 1, "delta": 1e-5, "path": path}
    Budget(**terms)
    with pytest.raises(InputError, match="terms never change"):
        Budget(**terms | change)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM entries",
        "UPDATE entries SET spent = '0 0'",
        "REPLACE INTO entries SELECT * FROM entries",
        "UPDATE terms SET total = '9 0'",
        "DELETE FROM terms",
        "INSERT INTO terms SELECT * FROM terms",
    ],
)
def test_the_file_itself_refuses_rewriting(path, statement):
    Budget(1, path=path).spend(PureDP(epsilon=0.5), description="a count")
    with closing(sqlite3.connect(path)) as db, pytest.raises(sqlite3.Error, match="append-only"):
        db.execute(statement)


def test_a_deleted_budget_is_not_silently_renewed(path):
    budget = Budget(1, path=path)
    path.unlink()
    with pytest.raises(InputError, match="no budget at"):
        budget.spend(PureDP(epsilon=0.5), description="a count")
    assert not path.exists()


@pytest.mark.parametrize("kind", ["text", "database"])
def test_another_kind_of_file_is_refused_and_left_alone(path, kind):
    if kind == "text":
        path.write_text("age,ward\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE patients (age)")
    before = path.read_bytes()
    with pytest.raises(InputError, match="budget"):
        Budget(1, path=path)
    assert path.read_bytes() == before


def test_a_later_format_is_refused(path):
    Budget(1, path=path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format 2"):
        Budget.open(path)


def test_a_stuck_lock_ends_in_a_clear_error(path, monkeypatch):
    budget = Budget(1, path=path)
    monkeypatch.setattr(ledger_file, "LOCK_WAIT_SECONDS", 0.01)
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(FedsimError, match="Nothing was charged"):
            budget.spend(PureDP(epsilon=0.5), description="a count")
    assert budget.entries() == []
