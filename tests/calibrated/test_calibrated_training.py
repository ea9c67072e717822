"""What default settings give, against the truth that made the rows."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score

import fedsim
from fedsim.clients.messages import ROW_SUM, TRAIN
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import FedsimError, InputError, StopTraining
from fedsim.plan.files import load_scenario, plain_values
from fedsim.workflows.preparation import prepare
from fedsim.workflows.run import assemble
from fedsim.workflows.study import execute

pytestmark = pytest.mark.end_to_end

OPEN = {"rounds": None, "training": {}, "privacy__clip_norm": None}


def train(table, *, masked=False, **settings):
    overrides = {"engine.name": "local", "secure_aggregation.enabled": masked}
    overrides |= {"data.test_fraction": 0}
    overrides |= {key.replace("__", "."): value for key, value in settings.items()}
    sites = "site" if "site" in table else None
    scenario, rows = assemble(table, target="y", site_column=sites, overrides=overrides)
    return execute(prepare(scenario, rows, reproducible=True), save=False).model


def patients(rows=12_000, base=-3.6):
    """Twelve unlike sites, and each row's true risk."""
    rng = np.random.default_rng(0)
    site = rng.integers(12, size=rows)
    causes = rng.normal(size=(rows, 4)) + rng.normal(0, 0.6, (12, 4))[site]
    risk = expit(base + causes @ [0.9, -0.6, 0.4, 0])
    table = pd.DataFrame(50 + 8 * causes).add_prefix("lab ").assign(site=site.astype(str))
    return table.assign(y=np.where(rng.random(rows) < risk, "yes", "no")), risk


def chances(model, table):
    return model.predict_proba(table)[:, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data__columns": {"*": {"bounds": [0, 160]}}},
        {"privacy__noise": "central"},
        pytest.param({"model__kind": "mlp"}, marks=pytest.mark.slow),
        {"strategy__name": "scaffold"},
        {"strategy__fraction": 0.5, "faults__dropout": 0.1},
    ],
    ids=str,
)
def test_a_rare_outcome_at_unlike_sites_is_calibrated(settings):
    table, risk = patients()
    found = chances(train(table, **settings), table)
    assert found.mean() == pytest.approx(risk.mean(), rel=0.12)
    assert np.polyfit(logit(found), logit(risk), 1)[0] == pytest.approx(1, abs=0.17)
    assert np.corrcoef(logit(found), logit(risk))[0, 1] > 0.92


def loans(rows, sites):
    """One row in twenty defaults, at unequal sites. Six columns measure each of three causes."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(rows, 3))
    risk = expit(-3.4 + causes @ [0.8, -0.5, 0.3])
    table = pd.DataFrame(np.repeat(causes, 6, axis=1) + rng.normal(0, 0.5, (rows, 18)))
    sizes = rng.lognormal(0, 1, sites)
    table = table.add_prefix("x").assign(site=rng.choice(sites, rows, p=sizes / sizes.sum()))
    return table.assign(y=np.where(rng.random(rows) < risk, "yes", "no")), risk


@pytest.mark.parametrize(
    ("rows", "sites"), [pytest.param(8000, 50, marks=pytest.mark.slow), (2500, 5)]
)
def test_a_rare_outcome_under_heavy_local_noise_keeps_its_ranking(rows, sites):
    table, risk = loans(rows, sites)
    found = [logit(chances(train(table, seed=seed), table)) for seed in range(3)]
    assert np.mean([np.corrcoef(each, logit(risk))[0, 1] for each in found]) > 0.94
    assert [np.polyfit(each, logit(risk), 1)[0] for each in found] == pytest.approx(
        [1] * 3, abs=0.4
    )


@pytest.mark.parametrize(
    ("settings", "whitens"),
    [
        ({}, False),
        ({"data.columns": {"*": {"bounds": [-9, 30]}}}, True),
        ({"privacy.noise": "central"}, True),
        ({"privacy.epsilon": 30}, True),
    ],
    ids=str,
)
def test_many_noisy_sites_whiten_only_columns_that_nothing_else_centres(settings, whitens):
    scenario, rows = assemble(
        loans(6000, 25)[0], target="y", site_column="site", overrides=settings
    )
    assert bool(prepare(scenario, rows).plan.method.whitening_shares) == whitens


def test_rows_without_a_target_change_nothing_but_the_noise():
    table, risk = patients(base=-2)
    found = chances(train(table.assign(y=table["y"].where(table.index % 2 == 0))), table)
    assert found.mean() == pytest.approx(risk.mean(), rel=0.08)
    assert np.polyfit(logit(found), logit(risk), 1)[0] == pytest.approx(1, abs=0.12)


def test_persons_with_several_rows_are_calibrated():
    table, risk = patients(base=-2.5)
    table["who"] = table["site"] + "-" + (table.groupby("site").cumcount() // 3).astype(str)
    found = chances(train(table, data__person_column="who", data__classes=["no", "yes"]), table)
    assert found.mean() == pytest.approx(risk.mean(), rel=0.12)
    assert np.polyfit(logit(found), logit(risk), 1)[0] == pytest.approx(1, abs=0.17)


@pytest.mark.parametrize("epsilon", [3, math.inf])
def test_class_weights_multiply_the_odds_and_are_not_calibrated_away(epsilon):
    table, risk = patients()
    model = train(table, training__class_weights={"yes": 5}, privacy__epsilon=epsilon)
    assert chances(model, table).mean() == pytest.approx(
        expit(logit(risk) + np.log(5)).mean(), rel=0.12
    )


def test_800_rows_with_50_positives_need_no_setting():
    table, risk = patients(800)
    table["y"] = np.where(risk > np.sort(risk)[-51], "yes", "no")
    found = chances(train(table.drop(columns="site")), table)
    assert roc_auc_score(table["y"], found) > 0.9
    assert found.mean() == pytest.approx(50 / 800, abs=0.03)


@pytest.mark.parametrize("columns", [{}, {"y": {"bounds": [0, 100_000]}}], ids=["found", "loose"])
def test_the_mean_of_mostly_zero_claims_is_kept(columns):
    table, risk = patients(20_000, base=-2.5)
    sizes = np.random.default_rng(1).lognormal(6.5, 0.5, len(table))
    table["y"] = sizes * (table["y"] == "yes")
    found = train(table, data__columns=columns, data__task="regression").predict(table)
    assert found.mean() == pytest.approx(table["y"].mean(), rel=0.1)
    assert np.corrcoef(found, risk)[0, 1] > 0.8


def test_a_small_signal_on_a_large_offset_is_learnt():
    table, risk = patients(2000)
    table = table.drop(columns="site").assign(y=5e6 + logit(risk))
    assert r2_score(table["y"], train(table).predict(table)) > 0.9


@pytest.mark.parametrize(
    ("scale", "offset", "bounds"),
    [(1e200, 0, None), (1e200, 0, [-1e201, 1e201]), (1e-200, 0, None), (1, 5e6, [0, 9e6])],
)
def test_a_target_that_cannot_be_learnt_stops_and_names_its_bounds(scale, offset, bounds):
    table, risk = patients(4000)
    table = table.drop(columns="site").assign(y=offset + scale * logit(risk))
    with pytest.raises(FedsimError, match=r"'y'.*bounds|bounds of 'y'"):
        train(table, data__columns={"y": {"bounds": bounds}} if bounds else {})


def test_the_difference_between_near_duplicates_is_found():
    rng = np.random.default_rng(0)
    before, change, other = rng.standard_normal((3, 1500))
    table = pd.DataFrame({"before": 80 + 14 * before, "after": 80 + 14 * before + 2 * change})
    table = table.assign(lab=other, y=0.6 * other - 1.5 * change > rng.logistic(size=1500))
    model = train(table, masked=True, privacy__epsilon=1, privacy__noise="shared")
    best = roc_auc_score(table["y"], 0.6 * other - 1.5 * change)
    assert roc_auc_score(table["y"], chances(model, table)) > best - 0.03


@pytest.mark.parametrize("task", ["binary", "classes", "amount"])
def test_training_with_no_privacy_converges(task):
    table, risk = patients(1500, base=-1)
    table["twin"] = table["lab 0"] + 0.3 * logit(risk)
    noisy = logit(risk) + np.random.default_rng(1).logistic(size=len(table))
    table["y"] = {"binary": noisy > 0, "classes": np.digitize(noisy, [-2, 0]), "amount": noisy}[
        task
    ]
    model = train(table, privacy__epsilon=math.inf, data__columns={"*": {"bounds": [0, 120]}})
    inputs = model.encoder.features(table).astype(float)
    if task == "amount":
        best = Ridge().fit(inputs, table["y"]).predict(inputs)
        assert model.predict(table) == pytest.approx(best, abs=0.01)
    else:
        best = LogisticRegression(solver="newton-cg", tol=1e-8).fit(inputs, table["y"])
        assert model.predict_proba(table) == pytest.approx(best.predict_proba(inputs), abs=0.003)


@pytest.mark.parametrize(
    "settings",
    [
        {"training__learning_rate": 0.1},
        {"training__local_steps": 4},
        {"training__batch_size": 20},
        {"training__calibrated": False},
        {"rounds": 5},
        {"privacy__clip_norm": 1.0},
        {"privacy__unit": "site"},
        {"strategy__name": "fedprox", "strategy__mu": 0.5},
        {"strategy__name": "median", "secure_aggregation__enabled": False},
    ],
    ids=str,
)
def test_a_scenario_that_says_how_to_train_is_left_to_it(small_study, settings):
    plan = small_study(**OPEN | settings).plan
    assert plan.method is None and not plan.sites[0].costs.row_sums


def test_calibration_that_is_asked_for_and_cannot_be_had_is_refused(small_study):
    with pytest.raises(InputError, match=r"training\.weight_decay"):
        small_study(**OPEN, training__calibrated=True, training__weight_decay=0.1)


@pytest.mark.parametrize(
    "settings", [{}, {"strategy__name": "scaffold"}, {"privacy__epsilon": math.inf}], ids=str
)
def test_the_scenario_that_a_run_writes_makes_the_same_plan(small_study, settings):
    plan = small_study(**OPEN, **settings).plan
    again = prepare(load_scenario(plain_values(plan.scenario))).plan
    assert plan.method is not None
    assert (again.method, again.sites, again.digest) == (plan.method, plan.sites, plan.digest)


class Crash(BaseException):
    pass


def crashing_at(purpose, number):
    """Stops the coordinator once the sites have been charged, before it has saved their answer."""

    class Crashing(WrappedGrid):
        def exchange(self, messages, timeout):
            replies, address = self.forward(messages, timeout), messages[0].metadata
            if (address.message_type, address.group_id) == (purpose, str(number)):
                raise Crash
            return replies

    return Crashing


@pytest.mark.parametrize("reproducible", [True, False])
def test_a_run_resumes_after_a_kill_at_every_stage(simulate, weights_of, tmp_path, reproducible):
    settings = OPEN | {"reproducible": reproducible, "secure_aggregation__enabled": False}
    settings |= {"report__pages": False, "data__generate": {"rows": 4000, "features": 4}}
    stages = [(ROW_SUM, 0), (ROW_SUM, 3), (TRAIN, 1), (TRAIN, 30), (ROW_SUM, 6), (ROW_SUM, 8)]
    for stage in stages:
        with pytest.raises(Crash):
            simulate(out=tmp_path / "run", resume=True, tap=crashing_at(*stage), **settings)
    result = simulate(out=tmp_path / "run", resume=True, **settings)
    assert 2.97 < result.privacy.epsilon <= 3 and result.metrics["auc"] > 0.8
    if reproducible:
        assert np.array_equal(weights_of(result), weights_of(simulate(**settings)))
    assert not any("no answer" in note for note in result.notes)  # each was given again
    again = simulate(out=tmp_path / "run", resume=True, **settings)
    assert np.array_equal(weights_of(again), weights_of(result))


def test_a_run_that_is_stopped_early_still_takes_its_last_step(simulate):
    def stop(record):
        if record.round == 3:
            raise StopTraining

    asked = []

    class Listening(WrappedGrid):
        def exchange(self, messages, timeout):
            asked.append(messages[0].metadata.message_type)
            return self.forward(messages, timeout)

    result = simulate(tap=Listening, callback=stop, secure_aggregation__enabled=False, **OPEN)
    assert asked[-7:-1] == [TRAIN] * 3 + [ROW_SUM] * 3
    assert 2.97 < result.privacy.epsilon <= 3


@pytest.mark.slow
def test_ray_gives_the_same_model_as_one_process(tmp_path):
    table, _ = patients(3000)
    options = {"target": "y", "site_column": "site", "reproducible": True}
    here, there = (
        fedsim.run(table, engine=engine, out=tmp_path / engine, **options).model
        for engine in ("local", "ray")
    )
    assert chances(there, table) == pytest.approx(chances(here, table), abs=1e-4)


def test_opacus_gradients_give_what_the_stacked_step_does_without_calibration(simulate, weights_of):
    settings = {"reproducible": True, "privacy__noise_multiplier": 1e-3, "privacy__epsilon": None}
    settings |= {"report__pages": False, "training": {"sampling_rate": 1.0, "local_steps": 2}}
    fastest, opacus = (
        weights_of(simulate(**settings, training__gradients=way)) for way in ("fastest", "opacus")
    )
    assert opacus == pytest.approx(fastest, abs=0.01 * float(np.abs(fastest).max()))
    with pytest.raises(InputError, match=r"training\.gradients"):
        simulate(**OPEN, training__gradients="opacus", training__calibrated=True)


@pytest.mark.parametrize("declared", [False, True])
def test_a_category_that_training_never_saw_scores_like_an_ordinary_one(declared):
    rng = np.random.default_rng(0)
    wards = {name: rng.choice([*"abc"], 12_000) for name in ("ward", "shift", "payer")}
    table = pd.DataFrame({**wards, "age": rng.normal(size=12_000)})
    table["building"] = np.where(table.ward == "a", "old", "new")  # which the ward gives away
    table["y"] = np.where(rng.random(12_000) < expit(table.age - 1), "yes", "no")
    texts = [*wards, "building"]
    columns = {name: {"categories": sorted({*table[name]})} for name in texts if declared}
    model, rows = train(table, data__columns=columns, partition__sites=3), table.head(500)
    usual = model.predict_proba(rows)[:, 1].mean()
    for name in texts:
        new = model.predict_proba(rows.assign(**{name: "annexe"}), allow_drift=True)
        assert new[:, 1].mean() == pytest.approx(usual, abs=0.08)


@pytest.mark.parametrize("setting", [{"precision": "bfloat16"}, {"gradients": "fastest"}], ids=str)
def test_a_setting_for_speed_leaves_training_calibrated(small_study, setting):
    keys = {f"training__{key}": value for key, value in setting.items()}
    plan = small_study(**OPEN, **keys).plan
    assert plan.method is not None
    assert plan.scenario.training.model_dump(include={*setting}) == setting
