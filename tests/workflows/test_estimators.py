import copy
import math
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

import fedsim
from fedsim import FederatedClassifier, FederatedRegressor
from fedsim.dp import Budget, SecretStream
from fedsim.errors import BudgetExceededError, InputError
from fedsim.workflows.estimators.labels import slots_of

QUICK = {"epsilon": 3, "sites": 2, "overrides": {"rounds": 6, "report.pages": False}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def clients():
    rng, rows = np.random.default_rng(0), 3000
    X = pd.DataFrame(
        {
            "debt": rng.normal(5000, 900, rows),
            "job": rng.choice(["cook", "nurse", None], rows),
            "luck": rng.normal(size=rows),
        },
        index=rng.permutation(rows),
    )
    risk = (X["debt"] - 5000) / 900 + (X["job"] == "cook") + rng.normal(0, 0.3, rows)
    return X, pd.Series(np.where(risk > 0.3, "bad", "good"), X.index, name="loan"), risk


@pytest.fixture(scope="module")
def fitted(clients):
    return FederatedClassifier(**QUICK).fit(*clients[:2])


def test_each_fold_of_a_pipeline_is_charged_to_the_one_budget_and_nothing_is_written(clients):
    budget = Budget(7, 1e-3)
    steps = FunctionTransformer(), FederatedClassifier(budget=budget, **QUICK)
    with warnings.catch_warnings(action="error", category=UserWarning):
        scores = cross_val_score(make_pipeline(*steps), *clients[:2], cv=2, scoring="roc_auc")
    assert scores.min() > 0.85
    assert budget.spent.epsilon == pytest.approx(6, abs=0.1)
    with pytest.raises(BudgetExceededError):
        clone(steps[1]).fit(*clients[:2])
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_folds_in_other_processes_share_a_budgets_file(clients):
    budget = Budget(7, 1e-3, path="budget.sqlite")
    estimator = FederatedRegressor(budget=budget, **QUICK)
    assert cross_val_score(estimator, clients[0], clients[2], cv=2, n_jobs=2).min() > 0.5
    assert budget.spent.epsilon == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_cannot_spend_a_budget_in_memory(clients, duplicate):
    with pytest.raises(InputError, match="Give the budget a path"):
        clone(duplicate(FederatedClassifier(budget=Budget(7, 1e-3)))).fit(*clients[:2])


def test_a_copy_spends_from_the_same_file(clients):
    budget = Budget(7, 1e-3, path="budget.sqlite")
    pickle.loads(pickle.dumps(FederatedClassifier(budget=budget, **QUICK))).fit(*clients[:2])
    assert budget.spent.epsilon == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("options", [{"epsilon": math.inf}, {"reproducible": True}])
def test_a_budget_covers_only_private_fits(clients, options):
    budget = Budget(7, 1e-3)
    with pytest.raises(InputError, match="cannot cover"):
        FederatedClassifier(budget=budget, **options).fit(*clients[:2])
    assert budget.spent.epsilon == 0


def test_a_repeated_fit_with_no_budget_says_that_it_spends_again(clients, fitted):
    with pytest.warns(UserWarning, match="spends its epsilon again"):
        clone(fitted).fit(*clients[:2])


@pytest.mark.filterwarnings("ignore:Every fit")
def test_rows_that_do_not_fit_stop_a_prediction_but_a_paid_fold_is_scored(clients, fitted):
    X, y, _ = clients
    in_cents = X.assign(debt=X["debt"] * 100)
    with pytest.raises(InputError, match="'debt'"):
        fitted.predict(in_cents)
    fold = clone(fitted).fit(X, y)
    with pytest.warns(UserWarning, match="'debt'"):
        assert (fold.predict(in_cents) == "bad").all()
    with pytest.raises(InputError, match="no column"):
        fold.predict(X.drop(columns="debt"))
    with pytest.raises(InputError, match="'debt'"):
        fold.set_params(allow_drift=False).predict(in_cents)


def test_permutation_importance_finds_the_columns_that_matter(clients, fitted):
    for estimator in (fitted, fitted.model_):
        found = permutation_importance(estimator, *clients[:2], scoring="roc_auc", n_repeats=1)
        debt, job, luck = found.importances_mean
        assert debt > job > abs(luck)


def test_sites_hold_their_own_rows_and_no_pickle_names_them_or_a_rare_label(clients):
    X, y, _ = clients
    sites = np.where(np.arange(len(X)) < 1000, "Northtown", "Southtown")
    estimator = FederatedClassifier(**QUICK).fit(X, y.mask(y.index == 7, "one's own"), sites)
    held = [(site.name, site.rows) for site in estimator.result_.privacy.sites]
    assert held == [("Northtown", 1000), ("Southtown", 2000)]
    assert {"bad", "good"} <= {*estimator.classes_} <= {"bad", "good", "(other)"}
    assert list(estimator.feature_names_in_) == list(X) == list(estimator.model_.columns)
    stored = pickle.dumps(estimator)
    assert b"Northtown" not in stored and b"one's own" not in stored
    assert (pickle.loads(stored).predict(X) == estimator.predict(X)).all()


@pytest.mark.parametrize("form", [list, tuple, pd.DataFrame])
def test_one_word_among_unnamed_numbers_stops_a_fit_rather_than_change_its_plan(form):
    X, y = [[each, each**2] for each in range(300)], np.arange(301) % 2
    with pytest.raises(InputError, match="rename"):
        FederatedClassifier(**QUICK).fit(form([["?", 0], *X]), y)


def test_one_blank_label_does_not_rename_the_classes():
    X = np.random.default_rng(0).normal(size=(600, 2)).tolist()
    y = [row[0] > 0 for row in X]
    for first in (True, math.nan, None):
        estimator = FederatedClassifier(reproducible=True, **QUICK).fit(X, [first, *y[1:]])
        assert estimator.model_.encoder.layout.classes == ("false", "true")
        assert estimator.score(X, y) > 0.8


def test_a_clone_keeps_its_request_for_sites():
    budget = Budget(7, 1e-3)
    with sklearn.config_context(enable_metadata_routing=True):
        twin = clone(FederatedClassifier(budget=budget).set_fit_request(sites=True))
        assert twin.get_metadata_routing().fit.requests == {"sites": True}
    assert twin.budget is budget


@pytest.mark.parametrize(
    "labels", [("0", "1"), (0.0, 1.0), (False, True), (" Normal.", " Abnormal.")], ids=str
)
def test_classes_are_sorted_and_spelt_as_in_y(clients, labels):
    X, y = clients[0], np.array(labels)[(clients[1] == "bad").to_numpy(int)]
    estimator = FederatedClassifier(classes=labels, reproducible=True, **QUICK).fit(X, y)
    assert estimator.classes_.tolist() == sorted(labels)
    assert estimator.classes_.dtype.kind == y.dtype.kind
    assert estimator.score(X, y) > 0.8 < get_scorer("roc_auc")(estimator, X, y)


def test_too_few_rows_to_find_classes_give_a_model_that_knows_no_label():
    X, y = np.arange(24.0).reshape(12, 2), np.array(["cat", "dog", "one's own"] * 4)
    with pytest.warns(UserWarning, match="Declare classes"):
        estimator = FederatedClassifier(**QUICK).fit(X, y)
    assert estimator.classes_.tolist() == ["cat", "dog", "one's own"]
    assert estimator.model_.classes == tuple(range(10))
    assert estimator.predict_proba(X).sum(axis=1) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:These rows")
def test_among_few_rows_no_two_labels_share_a_class():
    X, words = np.eye(10).repeat(2, axis=0), [*"abcdefghij"]
    estimator = FederatedClassifier(**QUICK).fit(X, ["A", *np.repeat(words, 2)[1:]])
    assert [each.lower() for each in estimator.classes_] == words
    assert len({*estimator.predict_proba(X)[0]}) == 10
    for labels in ([10, 20], [*words, "k"]):
        with pytest.raises(InputError, match="Declare them"):
            FederatedClassifier(**QUICK).fit(X.repeat(2, axis=0), np.resize(labels, 40))


def test_a_further_label_does_not_change_the_chances_of_anothers_slot():
    streams = (SecretStream.from_seed(seed) for seed in range(2000))
    for keys in (["cat", "dog"], ["ant", "cat", "dog"]):
        drawn = [slots_of(keys, next(streams))["dog"] for _ in range(1000)]
        assert np.abs(np.bincount(drawn, minlength=10) - 100).max() < 40
    assert slots_of(["0", "1", "-1"], SecretStream()) == {"0": 0, "1": 1, "-1": 9}


def test_a_loaded_model_is_a_fitted_estimator(clients):
    X, y, risk = clients
    estimator = FederatedRegressor(out="run", **QUICK).fit(X, risk)
    model = fedsim.load_model("run")
    check_is_fitted(model)
    assert is_regressor(model) and not hasattr(model, "classes_")
    assert make_pipeline(FunctionTransformer(), model).score(X, risk) == estimator.score(X, risk)
    assert FederatedRegressor.from_model("run").score(X, risk) == estimator.score(X, risk) > 0.5
    assert (estimator.explain(X)["reason_1"] == "debt").mean() > 0.5
    assert estimator.explain(X).index.equals(X.index)
    with pytest.raises(InputError, match="already trained"):
        model.fit(X, y)
    with pytest.raises(InputError, match="task is regression"):
        FederatedClassifier.from_model(model)


def test_a_frozen_model_can_be_recalibrated(clients, fitted):
    assert is_classifier(fitted.model_)
    calibrated = CalibratedClassifierCV(FrozenEstimator(fitted.model_)).fit(*clients[:2])
    assert calibrated.score(*clients[:2]) > 0.8


def test_a_model_whose_classes_are_unsorted_is_never_scored_upside_down(clients):
    X, y, _ = clients
    model = FederatedClassifier(classes=["good", "bad"], **QUICK).fit(X, y).model_
    with pytest.raises(InputError, match="from_model"):
        get_scorer("roc_auc")(model, X, y)
    assert get_scorer("roc_auc")(FederatedClassifier.from_model(model), X, y) > 0.85


RULED_OUT_BY_NOISE = {
    "check_fit_idempotent": "two fits on the same rows draw different noise",
    "check_supervised_y_2d": "it compares a fit on y as a column with another on y as a vector",
    "check_regressors_int": "it compares a fit on integers with another on floats",
    "check_classifier_data_not_an_array": "it compares fits on two forms of X",
    "check_regressor_data_not_an_array": "it compares fits on two forms of X",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeded", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [FederatedClassifier, FederatedRegressor])
def test_scikit_learns_own_checks_pass_but_for_those_that_noise_rules_out(kind, seeded):
    # On a few dozen rows, noise often hides an amount's range, and fit asks for bounds.
    schema = {"y": {"bounds": (-5, 5)}} if kind is FederatedRegressor else None
    estimator = kind(reproducible=seeded, schema=schema, overrides={"rounds": 2})
    results = check_estimator(estimator, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert set(failed) <= set(() if seeded else RULED_OUT_BY_NOISE), failed
    assert sum(each["status"] == "passed" for each in results) > 40
