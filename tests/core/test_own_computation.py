"""A computation that is written once simulates, resumes and deploys."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing

import msgpack
import numpy as np
import pandas as pd
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import fedsim
from fedsim.clients.masking import field_of, stage_of
from fedsim.core import Aggregator, Cells, Computation, Query, Stage
from fedsim.core.answer_log import AnswerLog
from fedsim.dp import Budget, accounting
from fedsim.dp.queries import Bins, CodedTable, Counts
from fedsim.dp.queries.query import STEPS_PER_UNIT, clipped_steps
from fedsim.engines.local import LocalGrid


def booked(folder):
    with closing(sqlite3.connect(folder / "ledger.sqlite")) as ledger:
        return ledger.execute("SELECT site, number, events != '[]' FROM releases").fetchall()


EACH_ONCE = [(site, number, number == 0) for site in range(3) for number in range(8)]


def test_it_runs_locally_and_reads_back(clustering, check_centres, tmp_path):
    result = fedsim.run(clustering, out=tmp_path / "run")
    check_centres(result)
    check_centres(fedsim.load_result(tmp_path / "run"))
    assert sorted(booked(result.folder)) == EACH_ONCE
    assert not (result.folder / "answers" / "secret").exists()
    check_centres(fedsim.run(clustering, out=tmp_path / "run", resume=True))
    with pytest.raises(fedsim.InputError, match="settings"):
        fedsim.run(clustering, epsilon=1, out=tmp_path / "run", resume=True)


def test_ray_gives_what_one_process_does(clustering, check_centres):
    local, ray = (fedsim.run(clustering, engine=e, reproducible=True) for e in ("local", "ray"))
    check_centres(ray)
    pd.testing.assert_frame_equal(local.tables["centres"], ray.tables["centres"])


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_it_carries_on_through_dropouts(clustering, noise):
    faults = {"partition.sites": 8, "faults.dropout": 0.3, "privacy.noise": noise}
    result = fedsim.run(clustering, overrides=faults, reproducible=True)
    assert 2000 < result.tables["centres"]["rows"].sum() < 6200
    assert result.privacy.epsilon <= 4


@pytest.fixture
def unmaskings(monkeypatch):
    """By sum, the different lists of survivors that sites were asked to give out shares for."""
    found, exchange = defaultdict(set), LocalGrid.exchange

    def watching(self, messages, timeout):
        for message in (each for each in messages if stage_of(each) == "unmask"):
            survivors, *_ = msgpack.unpackb(field_of(message, "request", bytes))[-1]
            found[message.metadata.group_id].add(tuple(survivors))
        return exchange(self, messages, timeout)

    monkeypatch.setattr(LocalGrid, "exchange", watching)
    return found


def test_the_same_shares_of_noise_are_never_unmasked_in_two_sums(clustering, unmaskings):
    faults = {"partition.sites": 8, "faults.dropout": 0.3, "privacy.noise": "shared"}
    fedsim.run(clustering, overrides=faults)
    assert [len(each) for each in unmaskings.values()] == [1] * 8


def test_a_sum_that_lacks_only_shares_is_lost_under_shared_noise(clustering, unmaskings, tmp_path):
    drops = [{"site": f"site-{number}", "stage": "unmask"} for number in (1, 2)]
    clustering |= {"faults": {"drop": drops}, "privacy": {"noise": "shared"}}
    for is_resumed in (False, True):
        unmaskings.clear()
        with pytest.raises(fedsim.TrainingError, match="cannot be asked again"):
            fedsim.run(clustering, out=tmp_path / "run", resume=is_resumed)
        assert bool(unmaskings) != is_resumed


def test_an_answer_that_was_booked_and_lost_comes_again_the_same(clustering, tmp_path, monkeypatch):
    Budget(5, 1e-4, path=tmp_path / "budget")
    clustering["privacy"]["budget"], seen, write = str(tmp_path / "budget"), [], AnswerLog.write

    def die_once(self, stage, number, request, answer):
        seen.append((number, answer.values))
        if len(seen) == 3:
            raise KeyboardInterrupt
        write(self, stage, number, request, answer)

    monkeypatch.setattr(AnswerLog, "write", die_once)
    with pytest.raises(KeyboardInterrupt):
        fedsim.run(clustering, out=tmp_path / "run")
    fedsim.run(clustering, out=tmp_path / "run", resume=True)
    assert [number for number, _ in seen] == [0, 1, 2, *range(2, 8)]
    assert (seen[2][1] == seen[3][1]).all()
    assert sorted(booked(tmp_path / "run")) == EACH_ONCE
    assert 3.5 < Budget.open(tmp_path / "budget").spent.epsilon <= 4.001


@pytest.mark.slow
def test_it_survives_being_killed(clustering, tmp_path):
    clustering["computation"]["steps"], rng = 400, random.Random(0)
    (tmp_path / "centres.toml").write_text(tomli_w.dumps(clustering))
    command = [sys.executable, "-m", "fedsim", "run", "centres.toml", "--out", "run", "--resume"]
    for kill in range(1, 6):
        with subprocess.Popen(command) as process:
            while not (tmp_path / "run" / "answers" / f"lloyd-{kill * 50}.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.02))
            os.kill(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
    subprocess.run(command, check=True)
    expected = [(site, number, number == 0) for site in range(3) for number in range(400)]
    assert sorted(booked(tmp_path / "run")) == expected
    assert fedsim.load_result(tmp_path / "run").privacy.epsilon <= 4


@pytest.mark.slow
def test_it_runs_in_a_rehearsal(clustering, check_centres, tmp_path):
    (tmp_path / "centres.toml").write_text(tomli_w.dumps(clustering))
    command = [sys.executable, "-m", "fedsim", "deploy", "rehearse", "centres.toml", "--out", "run"]
    subprocess.run(command, check=True)
    check_centres(fedsim.load_result(tmp_path / "run"))


class Given(Query):
    """Adds whatever it is told to."""

    bound: float = 1.0
    cells: int = 3

    @property
    def shape(self):
        return (self.cells,)

    @property
    def l2_bound(self):
        return self.bound

    def per_row(self, rows, public):
        own = rows.numbers("row").astype(int)
        if "places" in public:
            return Cells(public["places"][own], public["values"][own])
        return public["values"][own] if "values" in public else np.zeros((len(own), self.cells))


@given(
    values=arrays(float, (4, 3), elements=st.floats()),
    places=st.none() | arrays(np.int64, (4, 3), elements=st.integers(-2, 4)),
    bound=st.floats(1e-6, 1e6),
)
def test_whatever_a_query_returns_a_row_moves_the_sum_by_its_bound_at_most(values, places, bound):
    public = {"values": values} | ({} if places is None else {"places": places})
    tables = (CodedTable(pd.DataFrame({"row": range(first, 4)})) for first in (0, 1))
    whole, rest = (clipped_steps(Given(bound=bound), table, public)[0] for table in tables)
    assert sum(int(step) ** 2 for step in whole - rest) <= STEPS_PER_UNIT**2


class Asking(Computation):
    shares: tuple[float, ...] = (1.0,)
    planned: float = 1.0
    value: float = 0.0
    cells: int = 20_000

    def plan(self, metadata, privacy):
        return (Stage("given", (Given,), privacy.cost(self.planned), max_calls=5),)

    def run(self, aggregator):
        public = {"values": np.full((12, self.cells), self.value)} if self.value else {}
        query = Given(bound=3, cells=self.cells)
        return [aggregator.sum("given", [query], public=public, shares=[s])[0] for s in self.shares]


def ask(computation, **settings):
    data = {"columns": {"row": {"kind": "number"}}} | settings.pop("data", {})
    return fedsim.run(
        {"data": data, "privacy": {"epsilon": 1, **settings}},
        data=pd.DataFrame({"row": np.arange(12.0), "who": np.arange(12) // 3}),
        sites=4,
        computation=computation,
        engine="local",
        overrides={"data.ignore": [] if "person_column" in data else ["who"]},
    )


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 2),  # four sites' own noise
        ({"noise": "shared"}, 2**0.5),  # any two shares make the whole
        ({"noise": "central"}, 1),
        ({"data": {"person_column": "who"}, "max_rows_per_person": 3}, 6),
    ],
)
def test_each_sum_has_the_noise_that_its_share_buys(settings, factor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = 3 * factor * accounting.calibrate(target_epsilon=1, delta=1e-5)
    answers = ask(Asking(shares=(0.8, 0.2)), **settings).value
    for answer, share in zip(answers, (0.8, 0.2), strict=True):
        due = whole / share**0.5
        assert answer.deviation == pytest.approx(due, rel=1e-4)
        tails = [
            stats.chi2.cdf(np.sum((answer.values / d) ** 2), 20_000) for d in (due, due * 1.06)
        ]
        assert 1e-7 < tails[0] < 1 - 1e-7 and tails[1] < 1e-3


def test_huge_values_are_cut_to_the_bound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (answer,) = ask(Asking(value=1e100, cells=1), epsilon=float("inf")).value
    assert answer.values == pytest.approx([12 * 3])


def test_nothing_past_the_plan_is_answered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fedsim.InputError, match="stages cost epsilon"):
        ask(Asking(planned=1.1))
    with pytest.raises(fedsim.BudgetExceededError, match="add up to 1"):
        ask(Asking(shares=(0.6, 0.6), cells=1))
    # A coordinator that does not hold itself back is refused by the sites.
    numbers = iter(range(5))
    monkeypatch.setattr(Aggregator, "_take", lambda *_: next(numbers))
    with pytest.raises(fedsim.TrainingError, match="costs more than the plan leaves"):
        ask(Asking(shares=(0.6, 0.6), cells=1))


class AskingSome(Asking):
    sites: tuple[int, ...]

    def run(self, aggregator):
        queries, shares = [Given(), Given()], np.array([0.5, 0.5])
        return aggregator.sum("given", queries, shares=shares, sites=np.array(self.sites, int))


def test_a_sum_is_over_just_the_sites_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ask(AskingSome(sites=(3, 1))).value[0].sites == (1, 3)
    for sites in [(), (0, 4), (1, 1, 2)]:
        with pytest.raises(fedsim.InputError, match="distinct sites"):
            ask(AskingSome(sites=sites))


class Tally(Computation):
    def plan(self, metadata, privacy):
        return (Stage("tally", (Counts,), privacy.cost()),)

    def run(self, aggregator):
        return aggregator.sum("tally", [Counts(axes=(Bins(column="a", edges=(50,)),))])[0].values


@pytest.mark.parametrize("people", [{}, {"person_column": "who"}])
def test_blanking_a_row_of_the_file_moves_a_sum_by_its_bound(people, tmp_path):
    def exact(name, first_row):
        (tmp_path / name).write_text(f"at,who,a,b\n{first_row}\nX,2,70,1\nY,3,70,1\nY,4,30,1\n")
        data = {"site_column": "at", "features": ["a", "b"], **people}
        terms = {"computation": Tally(), "engine": "local", "out": tmp_path / f"{name}.run"}
        return fedsim.run({"data": data}, data=tmp_path / name, epsilon=np.inf, **terms).value

    assert (exact("whole.csv", "X,1,30,1") - exact("blank.csv", "X,1,,")).tolist() == [1, 0, 0]


@pytest.mark.parametrize("noise", ["local", "central"])
def test_a_run_that_has_lost_its_answers_gets_no_fresh_noise(clustering, noise, tmp_path):
    clustering["computation"], clustering["privacy"]["noise"] = {"kind": Tally}, noise
    folder = fedsim.run(clustering, out=tmp_path / "run").folder
    shutil.rmtree(folder / "answers")
    (folder / "result.json").unlink()
    with pytest.raises(fedsim.TrainingError, match="never answers again"):
        fedsim.run(clustering, out=folder, resume=True)
