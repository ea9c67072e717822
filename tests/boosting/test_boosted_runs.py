"""Whole runs of the boosted model."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy.special import expit

import fedsim
from fedsim.clients.journal import Journal
from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.errors import InputError, StopTraining, TrainingError

MASKED = {"secure_aggregation__enabled": True}


@pytest.fixture(scope="module")
def fitted(boost, loans):
    return boost(loans(12_000))


def test_it_learns_curves_and_interactions_that_a_linear_model_misses(fitted, boost, loans):
    linear = boost(loans(12_000), model__kind="linear")
    additive = boost(
        loans(12_000),
        model__monotone=dict.fromkeys(["debt", "luck"], "increasing"),
        data__ignore=["home", "income"],
    )
    assert fitted.model.module.trees and not additive.model.module.trees
    assert linear.metrics["auc"] + 0.05 < additive.metrics["auc"] < fitted.metrics["auc"] - 0.04
    assert fitted.metrics["calibration_slope"] == pytest.approx(1, abs=0.15)
    assert fitted.completed_rounds == len(fitted.rounds) <= 100


def test_it_spends_its_whole_target_and_no_more(fitted):
    privacy = fitted.privacy
    assert 2.97 < privacy.epsilon <= 3
    assert accounting.epsilon(privacy.events, delta=privacy.delta) == privacy.epsilon
    curve = [record.epsilon for record in fitted.rounds]
    assert curve == sorted(curve) and curve[0] < 1.2 and curve[-1] == pytest.approx(privacy.epsilon)
    assert fitted.noised_score.metrics["auc"] == pytest.approx(fitted.metrics["auc"], abs=0.03)


def test_the_ledger_holds_what_is_reported(boost, loans, tmp_path):
    result = boost(loans(1500), out=tmp_path / "run", privacy__noise="local")
    with closing(Journal(tmp_path / "run" / "ledger.sqlite", plan=None)) as journal:
        booked = journal.events(0, "query.scales", "query.boosting")
    assert accounting.epsilon(booked, delta=1e-5) == pytest.approx(result.privacy.epsilon)


def test_trees_follow_from_public_facts_alone(boosted_study, loans):
    def rounds(rows, **settings):
        return boosted_study(rows, **settings).plan.rounds

    rows = loans(8000)
    assert rounds(rows) == rounds(rows.assign(bad=rows.index % 3, age=1))
    assert rounds(rows) > rounds(rows, privacy__epsilon=0.5) == rounds(loans(1000))
    assert rounds(rows) > rounds(rows, privacy__noise="local", partition__sites=20)


def test_trees_can_be_refused(boost, loans):
    result = boost(loans(8000), model__trees=False, rounds=12)
    assert result.architecture == "an additive model"
    assert not result.model.module.leaves.numel()


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_rare_outcome_keeps_its_rate_under_any_noise(boost, loans, noise):
    rows = loans(10_000, level=-4.5)
    result = boost(rows, privacy__noise=noise, **MASKED, rounds=18)
    assert result.model.predict_proba(rows)[:, 1].mean() == pytest.approx(rows.bad.mean(), rel=0.12)
    assert result.metrics["auc"] > 0.66


def test_nearly_separable_classes_are_not_left_underconfident(boost):
    generate = {"rows": 12_000, "features": 6, "nonlinearity": 0.4}
    result = boost(None, data__generate=generate, data__target=None)
    assert result.metrics["auc"] > 0.93
    assert result.metrics["calibration_slope"] == pytest.approx(1, abs=0.15)


def test_three_classes_keep_their_shares(boost, loans):
    rows = loans()
    rows["bad"] = np.where(
        rows.bad, "late", np.where(rows.luck + rows.age / 30 > 2, "early", "due")
    )
    result = boost(rows)
    chances = pd.DataFrame(result.model.predict_proba(rows), columns=result.model.classes)
    assert (chances.mean() - rows.bad.value_counts(normalize=True)).abs().max() < 0.015
    assert result.metrics["accuracy"] > 0.7


@pytest.mark.parametrize("declared", [{}, {"bad": {"bounds": [0, 100_000]}}])
def test_a_mostly_zero_long_tailed_amount_keeps_its_mean(boost, loans, declared):
    rows = loans(10_000, level=-2.5)
    rows["bad"] = rows.bad * np.random.default_rng(0).lognormal(6.5, 0.7, len(rows))
    result = boost(rows, data__task="regression", data__columns=declared)
    assert result.model.predict(rows).mean() == pytest.approx(rows.bad.mean(), rel=0.1)
    assert result.metrics["r2"] > 0.05


@pytest.mark.parametrize("columns", [1, 12])
def test_columns_that_move_together_do_not_make_it_overshoot(boost, columns):
    random = np.random.default_rng(0)
    common = random.normal(size=4000)
    rows = pd.DataFrame({f"x{j}": common + 0.05 * random.normal(size=4000) for j in range(columns)})
    rows["bad"] = 1e6 + 3 * common + random.normal(size=4000)
    assert boost(rows, privacy__epsilon=math.inf).metrics["r2"] > 0.86


def test_monotone_constraints_hold_for_the_whole_model(boost, loans, fitted):
    rows, ways = loans(12_000), {"age": "increasing", "income": "decreasing"}
    model = boost(rows, model__monotone=ways).model
    assert model.module.trees

    def changes(model, column):
        grid = pd.concat([rows[:40].assign(**{column: value}) for value in range(10, 95)])
        return np.diff(model.predict_proba(grid)[:, 1].reshape(-1, 40), axis=0)

    assert changes(model, "age").min() > -1e-6 and changes(model, "age").sum(axis=0).min() > 0.05
    assert changes(model, "income").max() < 1e-6
    assert changes(fitted.model, "age").min() < -0.01 < 0.01 < changes(fitted.model, "income").max()


def test_sites_that_drop_out_bias_nothing(boost, loans, fitted):
    rows = loans(12_000)
    result = boost(rows, partition__sites=6, faults__dropout=0.35, **MASKED)
    assert 3 < result.completed_rounds < len(result.rounds)
    assert {4, 5} <= {record.participants for record in result.rounds}
    assert result.model.predict_proba(rows)[:, 1].mean() == pytest.approx(rows.bad.mean(), abs=0.01)
    assert result.metrics["auc"] > 0.72
    assert result.privacy.epsilon == pytest.approx(fitted.privacy.epsilon)


def test_a_named_dropout_falls_in_its_round_and_losing_all_is_a_failure(boost, loans):
    result = boost(loans(1000), faults__drop=[{"site": "site-2", "round": 3}])
    assert [(r.round, r.dropped_sites) for r in result.rounds if r.dropped] == [(3, ("site-2",))]
    with pytest.raises(TrainingError, match="No round completed"):
        boost(loans(1000), faults__dropout=1, **MASKED)


def test_rows_with_no_target_do_not_shrink_it(boost, loans):
    rows = loans(10_000)
    result = boost(rows.assign(bad=rows.bad.where(rows.index % 3 == 0)))
    assert result.model.predict_proba(rows)[:, 1].mean() == pytest.approx(
        rows.bad.mean(), abs=0.025
    )
    assert result.metrics["auc"] > 0.7


def test_a_person_with_many_rows_counts_once(boost, loans):
    rows = loans(4000).assign(person=range(4000))
    repeated = pd.concat([rows, *[rows[rows.bad == 1]] * 5])
    result = boost(repeated, data__person_column="person", privacy__max_sites_per_person=2)
    assert result.privacy.unit == "person" and 2.97 < result.privacy.epsilon <= 3
    assert result.model.predict_proba(rows)[:, 1].mean() == pytest.approx(rows.bad.mean(), abs=0.03)
    assert result.metrics["auc"] > 0.68


def test_arrays_are_binned_too(boost):
    random = np.random.default_rng(0)
    features = random.normal(size=(3000, 3))
    labels = (random.random(3000) < expit(3 * np.abs(features[:, 0]) - 2.4)).astype(int)
    result = boost((features, labels))
    assert (result.model.predict(features) == labels).mean() > 0.74


def test_declared_columns_bound_the_bins_and_name_the_categories(boost, loans):
    columns = {
        "age": {"bounds": [30, 70]},
        "debt": {"bounds": [0, 1e7]},
        "home": {"categories": ["own", "rent", "boat"]},
    }
    age, debt, home, *_ = boost(loans(), data__columns=columns).model.encoder.binned
    assert age.whole and 30 < min(age.edges) < max(age.edges) <= 70
    assert debt.labels[0] == "0 or less" and debt.shares[0] == pytest.approx(0.7, abs=0.04)
    assert sum(1000 < edge < 10_000 for edge in debt.edges) > 3
    assert home.labels[:3] == ("own", "rent", "boat")


def test_a_value_that_one_row_holds_is_nowhere_in_the_model(boost, loans, tmp_path):
    rows = loans(3000)
    rows.loc[:0, ["home", "income"]] = ["lighthouse", 987_654.0]
    result = boost(rows, out=tmp_path / "run", data__test_fraction=0)
    assert "lighthouse" not in (tmp_path / "run" / "model" / "encoder.json").read_text()
    assert max(result.model.encoder.binned[3].edges) < 200
    loaded = fedsim.load_model(tmp_path / "run")
    assert (loaded.predict_proba(rows) == result.model.predict_proba(rows)).all()
    with pytest.raises(InputError, match="income"):
        loaded.predict(rows.assign(income=rows.income * 1000))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"training__learning_rate": 0.1}, "training.learning_rate"),
        ({"strategy__name": "median"}, "strategy.name"),
        ({"strategy__fraction": 0.5}, "strategy.fraction"),
        ({"privacy__unit": "site"}, "records or persons"),
        ({"privacy__noise_multiplier": 1.0}, "privacy.noise_multiplier"),
        ({"privacy__clip_norm": 1.0}, "privacy.clip_norm"),
        ({"faults__poison": [{"site": "site-1", "scale": 2}]}, "faults.poison"),
        ({"rounds": 3}, "at least 10 rounds"),
        ({"model__monotone": {"agee": "increasing"}}, "Did you mean 'age'"),
        ({"model__monotone": {"home": "increasing"}}, "holds categories"),
        ({"model__monotone": {"age": "increasing"}, "data__target": "home"}, "two classes"),
        ({"model__monotone": {"age": "increasing"}, "model__kind": "mlp"}, "are for model.kind"),
        ({"data__task": "survival", "data__target": "age", "data__event": "bad"}, "survival"),
    ],
)
def test_what_cannot_apply_is_refused_before_anything_runs(boosted_study, loans, settings, named):
    with pytest.raises(InputError, match=named):
        boosted_study(loans(2000), **settings)


class Crash(Exception):
    pass


@pytest.mark.parametrize("stop", [5, 28])
def test_a_resumed_run_gives_the_same_model(boost, loans, fitted, weights_of, tmp_path, stop):
    def crash(record):
        if record.round == stop:
            raise Crash

    with pytest.raises(Crash):
        boost(loans(12_000), out=tmp_path / "run", on_round=crash)
    played = []
    resumed = boost(loans(12_000), out=tmp_path / "run", resume=True, on_round=played.append)
    assert played[0].round == stop + 1 and all(record.seconds for record in resumed.rounds)
    assert (weights_of(resumed) == weights_of(fitted)).all()
    assert resumed.privacy.epsilon == fitted.privacy.epsilon


def test_a_callback_sees_noised_scores_and_stopping_saves_no_epsilon(boost, loans):
    seen = []

    def stop(record):
        seen.append(record)
        if record.round == 12:
            raise StopTraining

    result = boost(loans(), callback=stop)
    assert result.completed_rounds == 12 and result.privacy.epsilon > 2.97
    assert seen[-1].metrics["auc"] != result.rounds[-1].metrics["auc"]
    assert seen[-1].metrics["auc"] == pytest.approx(result.metrics["auc"], abs=0.1)


def test_a_budget_is_charged_once(boost, loans, tmp_path):
    budget = Budget(4, 1e-4, path=tmp_path / "budget")
    settings = {"privacy__budget": str(tmp_path / "budget"), "reproducible": False}
    boost(loans(1000), out=tmp_path / "run", **settings)
    assert budget.spent.epsilon == pytest.approx(3, abs=0.05)
    with pytest.raises(fedsim.errors.BudgetExceededError):
        boost(loans(1000), **settings)


def test_the_report_draws_the_columns_that_matter_and_names_the_rest(fitted):
    figures = fitted.figures()
    assert {"How much each column matters", "age", "debt"} <= set(figures) and "luck" not in figures
    heights = figures["age"].axes[0].lines[0].get_ydata()
    assert heights[len(heights) // 2] + 1.5 < min(heights[0], heights[-1])


@pytest.fixture
def scenario_file(loans, tmp_path):
    loans(8000).to_csv(tmp_path / "loans.csv", index=False)
    scenario = {
        "data": {"files": ["loans.csv"], "target": "bad"},
        "partition": {"sites": 3},
        "model": {"kind": "boosted"},
        "privacy": {"noise": "shared", "colluders": 0},
        "engine": {"name": "local"},
    }
    (tmp_path / "loans.toml").write_text(tomli_w.dumps(scenario))
    return tmp_path / "loans.toml"


@pytest.mark.slow
def test_it_survives_being_killed(scenario_file, tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "fedsim", "run", scenario_file, "--out", run, "--resume"]
    for number in (1, 12, 31):
        with subprocess.Popen(command) as process:
            while not (run / "answers" / f"boosting-{number}.safetensors").exists():
                assert process.poll() is None
                time.sleep(0.002)
            os.kill(process.pid, signal.SIGKILL)
    subprocess.run(command, check=True)
    result = fedsim.load_result(run)
    assert result.completed_rounds == result.planned_rounds and result.privacy.epsilon <= 3
    assert result.metrics["auc"] > 0.75


@pytest.mark.slow
def test_it_runs_in_a_rehearsal(scenario_file, tmp_path):
    command = [sys.executable, "-m", "fedsim", "deploy", "rehearse", scenario_file]
    subprocess.run([*command, "--out", tmp_path / "run"], check=True)
    result = fedsim.load_result(tmp_path / "run")
    assert result.completed_rounds == result.planned_rounds and result.privacy.epsilon <= 3
    assert result.model.module.trees and result.metrics["auc"] > 0.72


@pytest.mark.slow
def test_it_runs_on_ray(boost, loans, fitted, weights_of):
    assert (weights_of(boost(loans(12_000), engine__name="ray")) == weights_of(fitted)).all()


@pytest.mark.slow
def test_a_sweep_sets_it_beside_its_baselines(scenario_file, tmp_path):
    swept = fedsim.sweep(scenario_file, baselines=True, seeds=1, out=tmp_path / "sweep")
    scores = swept.runs.set_index("training")["auc"]
    assert len(scores) == 5 and scores.min() > 0.72


@pytest.mark.slow
def test_an_audit_checks_every_sum(scenario_file, tmp_path):
    audit = fedsim.audit(scenario_file, out=tmp_path / "audit")
    assert audit.sums["boosting"] > 36 and audit.membership
    assert {"sum bound", "sum noise", "spending"} <= {check.name for check in audit.checks}
    assert all(check.passed for check in audit.checks)
