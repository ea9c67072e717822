import json
import math
import os
import re
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fedsim
from fedsim.cli.main import main
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.errors import InputError
from fedsim.workflows.sweep import sweep

pytestmark = pytest.mark.end_to_end

SCENARIO = {
    "rounds": 2,
    "data": {"generate": {"rows": 600, "features": 4, "signal": 2, "groups": {"a": 3, "b": 1}}},
    "partition": {"sites": 3},
    "training": {"sampling_rate": 0.25, "local_steps": 4, "learning_rate": 0.5},
    "engine": {"name": "local"},
}
NO_DP = {"privacy.epsilon": math.inf}
RATES = {"training.learning_rate": [0.01, 0.5]}


def journal_lines(folder):
    return (folder / "journal.jsonl").read_text().split("\n")[1:]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return sweep(
        SCENARIO,
        vary={"privacy.epsilon": [0.5, 3, "none"]},
        seeds=2,
        baselines=True,
        reproducible=True,
        out=tmp_path_factory.mktemp("sweep"),
    )


def test_a_run_in_a_sweep_is_the_run_that_would_be_made_alone(swept, tmp_path):
    alone = fedsim.run(SCENARIO, epsilon=3, overrides={"seed": 1}, reproducible=True, out=tmp_path)
    row = swept.runs.query("`privacy.epsilon` == 3 and seed == 1 and training == 'federated'")
    assert row[list(alone.metrics)].to_dict("records") == [alone.metrics]
    assert row["epsilon"].item() == alone.privacy.epsilon


def test_the_tables_are_tidy_and_on_disk(swept):
    runs = pd.read_csv(swept.folder / "runs.csv")
    assert list(runs)[:3] == ["privacy.epsilon", "training", "seed"]
    assert len(runs) == len(runs.drop_duplicates(list(runs)[:3])) == 3 * 5 * 2
    assert runs["auc"].to_numpy() == pytest.approx(swept.runs["auc"].to_numpy())
    assert len(pd.read_csv(swept.folder / "sites.csv")) == 3 * len(runs)
    assert len(pd.read_csv(swept.folder / "groups.csv")) == 2 * len(runs)
    assert len(pd.read_csv(swept.folder / "joining.csv")) == 3 * 3
    rounds = pd.read_csv(swept.folder / "rounds.csv")
    assert set(rounds.query("training == 'federated'")["round"]) == {1, 2}


def test_each_baseline_has_its_own_epsilon_and_the_same_held_out_rows(swept):
    at_three = swept.runs[swept.runs["privacy.epsilon"] == 3].groupby("training")["epsilon"].max()
    assert at_three.to_dict() == pytest.approx(
        {"federated": 3, "pooled_dp": 3}
        | dict.fromkeys(["pooled", "federated_no_dp", "alone"], math.inf),
        rel=0.02,
    )
    assert swept.groups.groupby(["seed", "group"])["held_out_rows"].nunique().max() == 1


def test_a_baseline_that_settings_share_is_run_once(swept):
    # Two with DP for each finite epsilon, and one each of the four without.
    assert len(journal_lines(swept.folder)) == swept.runs["run"].nunique() == 2 * (2 * 2 + 4)


def test_the_report_s_charts_come_as_figures(swept):
    titles = re.findall("<svg[^>]*><title>(.*?)</title>", swept.report.read_text())
    assert list(swept.figures()) == titles != []


def test_the_report_states_the_cost_and_its_limits(swept):
    page = swept.report.read_text()
    for words in (
        "8 runs with DP would cost epsilon",
        "had their noise not come from the seed",
        "Choosing a winner by these exact scores is not covered",
        "Privacy against utility",
        "AUC by group",
        "Does joining beat training alone?",
    ):
        assert words in page


def test_the_composed_epsilon_is_a_close_bound_on_all_the_runs(tmp_path):
    noise = {"privacy.noise_multiplier": 2.0}
    found = sweep(SCENARIO, vary=RATES, seeds=2, overrides=noise, out=tmp_path)
    (composed,) = found.composed
    steps = Gaussian(sampling_rate=0.25, noise_multiplier=2.0, count=4 * 2 * 4)
    exact = accounting.epsilon([steps], delta=composed.delta)
    assert (composed.runs, composed.private) == (4, True)
    assert exact <= composed.epsilon <= 1.15 * exact

    again = sweep(SCENARIO, vary=RATES, seeds=2, overrides=noise, out=tmp_path, resume=False)
    assert (again.reused, again.composed[0].runs) == (0, 8)
    assert again.composed[0].epsilon > 1.3 * composed.epsilon


def test_pooled_dp_matches_the_epsilon_that_a_noise_multiplier_implies(tmp_path):
    noise = {"privacy.noise_multiplier": 2.0}
    found = sweep(SCENARIO, seeds=1, baselines=["pooled_dp"], overrides=noise, out=tmp_path)
    federated, pooled = found.runs["epsilon"]
    assert 0.98 * federated <= pooled <= federated


def test_an_interrupted_sweep_runs_only_what_is_missing(tmp_path):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(SCENARIO, vary=RATES, seeds=2, out=tmp_path, progress=interrupt)
    first, second, third = journal_lines(tmp_path)
    (tmp_path / "journal.jsonl").write_text(f"\n{first}\n{second}\n{third[:50]}")

    found = sweep(SCENARIO, vary=RATES, seeds=2, out=tmp_path)
    assert found.reused == 2
    assert json.loads(first)["metrics"]["auc"] in set(found.runs["auc"])
    assert sweep(SCENARIO, vary=RATES, seeds=3, out=tmp_path).reused == 4


def table(seed=0):
    rng = np.random.default_rng(seed)
    x, site = rng.normal(size=400), rng.choice(["=cmd()", "<b>usual</b>"], 400, p=[0.25, 0.75])
    return pd.DataFrame({"x": x, "site": site, "y": (x > 0) == (site != "=cmd()")})


def test_changed_data_is_not_resumed(tmp_path):
    path, settings = tmp_path / "rows.csv", {"seeds": 1, "out": tmp_path / "out"}
    settings |= {"target": "y", "overrides": NO_DP | {"rounds": 1}}
    for data in (table(0), table(1)):
        data.to_csv(path, index=False)
        assert sweep(path, **settings).reused == 0
        assert sweep(data, **settings).reused == 0
    assert sweep(path, **settings).reused == 1


@pytest.mark.parametrize(
    ("personalise", "joined", "verdict"), [(False, 0, "no"), (True, 1, "unclear")]
)
def test_a_site_that_differs_gains_nothing_by_joining(personalise, joined, verdict, tmp_path):
    settings = {"overrides": NO_DP | {"rounds": 2, "data.site_column": "site"}, "engine": "local"}
    found = sweep(
        table(), target="y", baselines=["alone"], personalise=personalise, out=tmp_path, **settings
    )
    contrary = found.joining().set_index("site").loc["=cmd()"]
    assert contrary[["alone", "shared", "joined", "verdict"]].tolist() == [1, 0, joined, verdict]
    assert ("Personalised" in found.report.read_text()) == personalise
    for name in ("sites.csv", "joining.csv"):
        assert "'=cmd()" in set(pd.read_csv(tmp_path / name)["site"])
    assert "<b>" not in found.report.read_text()


def test_train_fraction_varies_the_size_and_keeps_the_held_out_rows(tmp_path):
    found = sweep(SCENARIO, vary={"train_fraction": [0.1, 1]}, seeds=1, out=tmp_path)
    assert found.runs["training_rows"].tolist() == [48, 480]
    assert set(found.sites["held_out_rows"]) == {40}


def test_a_run_that_diverges_is_listed_and_the_rest_go_on(tmp_path):
    overrides = NO_DP | {"data.task": "regression"}
    vary = {"training.learning_rate": [0.1, 1e12]}
    found = sweep(SCENARIO, vary=vary, seeds=1, overrides=overrides, out=tmp_path)
    assert found.runs["status"].tolist() == ["completed", "failed"]
    assert found.runs["r2"][0] > 0.5
    assert "1 run failed." in found.report.read_text()


def test_the_command_fails_when_nothing_trains(tmp_path):
    arguments = ["sweep", "five-hospitals", "--seeds", "1", "--epsilon", "inf", "--out", tmp_path]
    arguments += ["--set", "data.task=regression", "--set", "training.learning_rate=1e12"]
    result = CliRunner().invoke(main, [*arguments, "--engine", "local", "--baselines", "alone"])
    assert result.exit_code == 1
    assert "1 of 2 runs failed" in result.output


@pytest.mark.parametrize(
    "overrides",
    [
        {"privacy.noise": "shared"},
        {"privacy.unit": "person", "data.generate.rows_per_person": 3},
        {"privacy.unit": "site", "privacy.noise": "central", "strategy.fraction": 0.7},
    ],
)
def test_every_baseline_runs_beside_every_kind_of_privacy(tmp_path, overrides):
    runs = sweep(
        SCENARIO, seeds=1, baselines=True, overrides={**overrides, "training": {}}, out=tmp_path
    ).runs
    assert runs["private"].tolist() == [True, False, True, False, False]
    assert runs["auc"][1:].min() > 0.75


def test_a_run_with_secret_cohorts_is_not_timed(tmp_path):
    privacy = {"privacy.unit": "site", "privacy.noise": "central", "training": {}}
    found = sweep(
        SCENARIO, vary={"strategy.fraction": [0.7, 1]}, seeds=1, overrides=privacy, out=tmp_path
    )
    assert pd.read_csv(found.folder / "runs.csv")["seconds"].isna().tolist() == [True, False]
    assert sum(json.loads(line)["seconds"] is None for line in journal_lines(tmp_path)) == 1


def test_objects_with_one_name_are_different_runs(tmp_path):
    weightings = {
        "first": {"strategy.weighting": lambda site: site.name == "site-1"},
        "rest": {"strategy.weighting": lambda site: site.name != "site-1"},
    }
    found = sweep(SCENARIO, vary={"trusting": weightings}, seeds=1, overrides=NO_DP, out=tmp_path)
    assert found.runs["loss"].nunique() == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"privacy.epsilom": [1]}}, "Did you mean 'epsilon'"),
        ({"vary": {"privacy.epsilon": [1, -1]}}, "privacy.epsilon"),
        ({"vary": {"strategy.name": ["fedavg", "median"]}}, "(?i)mask"),
        ({"vary": {"rounds": [1, 1]}}, "are the same"),
        ({"vary": {"rounds": []}}, "at least one"),
        ({"vary": {"rounds": 3}}, "a list"),
        ({"vary": {"seed": [1, 2]}}, "number of seeds"),
        ({"vary": {"train_fraction": [2]}}, "at most 1"),
        ({"vary": {"rounds": range(1, 1000)}, "seeds": 1000}, "limit is 100,000"),
        ({"seeds": 0}, "whole number"),
        ({"baselines": ["poled"]}, "Did you mean 'pooled'"),
        ({"baselines": True, "overrides": {"privacy.budget": "budget.db"}}, "cannot pay"),
        ({"overrides": {"data.test_fraction": 0}}, "held-out"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_run(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        sweep(SCENARIO, out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


def test_files_that_no_sweep_wrote_are_left_alone(tmp_path):
    (tmp_path / "sites.csv").write_text("mine")
    with pytest.raises(InputError, match="not from a sweep"):
        sweep(SCENARIO, out=tmp_path)
    assert (tmp_path / "sites.csv").read_text() == "mine"


def test_the_command_prints_the_table_and_the_cost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["sweep", "five-hospitals", "--vary", "model.hidden=[4],[4,2]", "--seeds", "1"]
    arguments += ["--set", "rounds=1", "--engine", "local", "--baselines", "pooled"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert "[4, 2]" in result.output
    assert "2 runs with DP would cost epsilon" in result.output
    assert len(pd.read_csv("runs/five-hospitals-sweep/runs.csv")) == 4
    assert CliRunner().invoke(main, [*arguments, "--vary", "rounds"]).exit_code == 2


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core runs a sweep in process")
def test_a_ray_worker_keeps_its_bench_and_finds_the_users_module(tmp_path, monkeypatch):
    (tmp_path / "own_spy.py").write_text(
        "import gc, os\n"
        "def note(record):\n"
        "    held = [id(x) for x in gc.get_objects() if type(x).__name__ == 'Bench']\n"
        f"    with open({str(tmp_path / 'seen')!r}, 'a') as file:\n"
        "        file.write(f'{os.getpid()} {held}\\n')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    overrides = {"callback": import_module("own_spy").note, "engine.workers": 2, "rounds": 1}
    vary = {"privacy.epsilon": [1, 2, 3, 4, 5, 6]}
    sweep(SCENARIO, vary=vary, seeds=1, overrides=overrides, engine="ray", out=tmp_path / "out")
    seen = (tmp_path / "seen").read_text().splitlines()
    assert len(seen) == 6 and len(set(seen)) <= 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core runs a sweep in process")
@pytest.mark.slow
def test_ray_gives_the_same_runs_and_outlives_a_worker(swept, tmp_path):
    parent = os.getpid()

    def die(record):
        assert os.getpid() != parent
        os._exit(1)

    # The first is the run that `swept` made in this process.
    kinds = {"plain": {}, "fatal": {"callback": die, "rounds": 1}}
    found = sweep(
        SCENARIO,
        vary={"kind": kinds},
        seeds=1,
        overrides={"privacy.epsilon": 3, "engine.workers": 2},
        engine="ray",
        reproducible=True,
        out=tmp_path,
    )
    plain, fatal = found.runs.to_dict("records")
    (loss,) = set(swept.runs["loss"][swept.runs["run"] == plain["run"]])
    assert plain["loss"] == pytest.approx(loss, abs=1e-6)
    assert "worker died" in fatal["error"]
    (composed,) = found.composed
    assert composed.runs == 2 and composed.epsilon > 3.5
