import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from fedsim.federation.metrics import final_scores, scores, scores_by
from fedsim.report.run import diagnostics


def classified(seed, rows, classes, *, levels=None):
    """Calibrated probabilities and labels drawn from them; `levels` makes ties."""
    rng = np.random.default_rng(seed)
    weights = (
        rng.integers(1, levels + 1, (rows, classes)) if levels else rng.random((rows, classes))
    )
    probabilities = weights**2 / (weights**2).sum(axis=1, keepdims=True)
    targets = (rng.random((rows, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    return probabilities, targets


@given(st.integers(0, 999), st.integers(2, 5), st.sampled_from([None, 3]))
def test_classification_scores_match_scikit_learn(seed, classes, levels):
    probabilities, targets = classified(seed, 200, classes, levels=levels)
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    assert scores(probabilities, targets) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(targets, probabilities.argmax(axis=1)),
            "auc": reference.roc_auc_score(targets, ranked, multi_class="ovr"),
            "loss": reference.log_loss(targets, probabilities),
        }
    )


def test_regression_scores_match_scikit_learn():
    targets = np.random.default_rng(0).normal(1e6, 3, 100)
    predictions = targets + np.random.default_rng(1).normal(size=100)
    error = reference.mean_squared_error(targets, predictions)
    assert scores(predictions, targets) == pytest.approx(
        {"r2": reference.r2_score(targets, predictions), "rmse": error**0.5, "loss": error}
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_calibration_scores_match_scikit_learn(classes):
    probabilities, targets = classified(0, 2000, classes)
    bold = probabilities**2 / (probabilities**2).sum(axis=1, keepdims=True)
    found = final_scores(bold, targets)
    claimed = bold[:, 1] if classes == 2 else bold.max(axis=1)
    happened = targets == (1 if classes == 2 else bold.argmax(axis=1))
    log_odds = np.log(claimed.clip(1e-15) / (1 - claimed).clip(1e-15))[:, None]
    slope = LogisticRegression(C=1e12, tol=1e-10).fit(log_odds, happened).coef_.item()
    assert found["calibration_slope"] == pytest.approx(slope, rel=1e-3)
    assert found["calibration_slope"] == pytest.approx(0.5, abs=0.12)
    ranked = claimed if classes == 2 else bold
    assert found["brier"] == pytest.approx(reference.brier_score_loss(targets, ranked))
    expected = reference.average_precision_score(targets, ranked)
    assert found["average_precision"] == pytest.approx(expected)
    means = [found.get("mean_predicted"), found.get("mean_observed")]
    assert means == ([claimed.mean(), happened.mean()] if classes == 2 else [None, None])


def test_a_regression_that_understates_shows_in_its_mean_and_slope():
    targets = np.linspace(0, 2e6, 50)
    found = final_scores(targets / 2, targets)
    names = ("mean_predicted", "mean_observed", "calibration_slope")
    assert [found[name] for name in names] == pytest.approx([5e5, 1e6, 2])


@pytest.mark.parametrize("positive", [[0.3] * 4, [0.1, 0.2, 0.8, 0.9], [0.9, 0.5, 0.5, 0.1]])
def test_a_constant_or_separating_model_has_no_slope(positive):
    predictions = np.column_stack([1 - np.array(positive), positive])
    assert "calibration_slope" not in final_scores(predictions, np.array([0, 0, 1, 1]))


def test_undefined_scores_are_left_out():
    assert set(scores(np.array([[0.2, 0.8], [1.0, 0.0]]), np.array([1, 1]))) == {"accuracy", "loss"}
    assert set(scores(np.array([1.0, 2.0, 3.0]), np.full(3, 0.1))) == {"rmse", "loss"}
    assert scores(np.empty((0, 2)), np.empty(0, int)) == {}
    assert scores(np.array([[np.nan, np.nan]]), np.array([0])) == {}
    assert scores(np.array([1e200, 0.0]), np.array([0.0, 1.0])) == {}


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 60))
def test_scores_by_part_equal_each_part_scored_alone(seed, classes, rows):
    predictions, targets = classified(seed, rows, max(2, classes), levels=3)
    if classes == 1:
        predictions, targets = predictions[:, 0], targets * 0.1
    parts = np.random.default_rng(seed).integers(0, 7, rows)
    table = scores_by(predictions, targets, parts, count=8)
    assert table.pop("rows").tolist() == np.bincount(parts, minlength=8).tolist()
    for name in ("calibration_error", "sensitivity", "false_positive_rate"):
        table.pop(name, None)
    for part in range(8):
        found = {name: column[part] for name, column in table.items() if not np.isnan(column[part])}
        own = predictions[parts == part], targets[parts == part]
        final, shared = final_scores(*own), ("mean_predicted", "mean_observed", "brier")
        assert found == pytest.approx(scores(*own) | {n: final[n] for n in shared if n in final})


def test_calibration_error_weighs_each_bin_by_its_rows():
    positive = np.array([0.25, 0.25, 0.25, 1.0, 0.5])
    table = scores_by(
        np.column_stack([1 - positive, positive]),
        np.array([1, 1, 0, 0, 1]),
        np.array([0, 0, 0, 0, 1]),
        count=2,
    )
    assert table["calibration_error"] == pytest.approx([(1.25 + 1) / 4, 0.5])


@pytest.mark.parametrize("levels", [None, 4])
def test_curves_match_scikit_learn(levels):
    probabilities, targets = classified(0, 300, 2, levels=levels)
    found = diagnostics.curves(probabilities[:, 1], targets == 1)
    false, true, thresholds = reference.roc_curve(
        targets, probabilities[:, 1], drop_intermediate=False
    )
    assert found.false_positive_rate == pytest.approx(false)
    assert found.sensitivity == pytest.approx(true)
    assert found.thresholds == pytest.approx(thresholds)
    expected = reference.average_precision_score(targets, probabilities[:, 1])
    assert final_scores(probabilities, targets)["average_precision"] == pytest.approx(expected)


def sample(seed, rows, classes):
    if classes > 1:
        return classified(seed, rows, classes)
    predictions, errors = np.random.default_rng(seed).normal(size=(2, rows))
    return predictions, predictions + errors


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_intervals_cover_the_truth_nineteen_times_in_twenty(classes):
    truth = final_scores(*sample(1000, 200_000, classes))
    trials = [diagnostics.estimates(*sample(seed, 300, classes)) for seed in range(600)]
    for name, value in truth.items():
        covered = np.mean([trial[name].lower <= value <= trial[name].upper for trial in trials])
        assert 0.92 <= covered <= 0.975, name


@pytest.mark.parametrize("classes", [1, 2])
def test_copies_of_a_persons_row_do_not_narrow_an_interval(classes):
    predictions, targets = sample(0, 200, classes)
    persons = np.repeat(np.arange(200), 9)
    copied = diagnostics.estimates(predictions[persons], targets[persons], persons)
    for name, once in diagnostics.estimates(predictions, targets).items():
        assert copied[name].upper - copied[name].lower == pytest.approx(
            once.upper - once.lower, rel=0.01
        )


def test_a_perfect_score_on_few_rows_keeps_a_wide_interval():
    found = diagnostics.estimates(np.array([[0.9, 0.1], [0.2, 0.8]] * 3), np.array([0, 1] * 3))
    assert found["auc"].estimate == found["accuracy"].estimate == 1
    assert found["auc"].lower < 0.5
    assert found["accuracy"].lower == pytest.approx(0.6097, abs=1e-4)


@pytest.mark.parametrize("rows", range(40, 400, 40))
def test_a_part_ranked_perfectly_or_backwards_has_an_auc_of_exactly_one_or_zero(rows):
    parts = np.arange(rows) % 7
    targets = np.random.default_rng(rows).permutation(rows) % 2
    targets[:14] = np.arange(14) // 7
    right = parts % 2 == 0
    predictions = np.eye(2)[np.where(right, targets, 1 - targets)]
    assert scores_by(predictions, targets, parts, count=7)["auc"].tolist() == [1, 0, 1, 0, 1, 0, 1]
