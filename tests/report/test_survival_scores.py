"""The C-index and survival's calibration, against slow or independent implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.encoding.baseline import Baseline
from fedsim.data.follow_up import signed
from fedsim.federation import metrics
from fedsim.report.run.diagnostics import estimates, gain_over_constant
from fedsim.report.run.survival import kaplan_meier

UNIT_HAZARD = Baseline(horizon=1.0)


def harrell(rows):
    """Of (risk, time, event), pair by pair."""
    right = compared = 0
    for risk, time, event in rows:
        for other_risk, other_time, other_event in rows:
            if event and (time < other_time or (time == other_time and not other_event)):
                compared += 1
                right += 1 if risk > other_risk else 0.5 if risk == other_risk else 0
    return right / compared if compared else np.nan


def follow(rows, seed=0):
    rng = np.random.default_rng(seed)
    risks = rng.normal(size=rows)
    times, ends = rng.exponential(size=rows) / np.exp(risks), rng.uniform(0, 1.5, rows)
    return risks, np.minimum(times, ends), times < ends


@given(
    st.lists(
        st.tuples(st.integers(-3, 3), st.integers(0, 6), st.booleans(), st.integers(0, 2)),
        min_size=1,
        max_size=60,
    )
)
def test_the_c_index_is_harrells_with_ties_in_time_and_risk_and_within_parts(rows):
    risks, times, events, parts = map(np.array, zip(*rows, strict=True))
    curves, targets = UNIT_HAZARD.curves(risks.astype(float)), signed(times, events)
    whole = metrics.scores(curves, targets).get("c_index", np.nan)
    np.testing.assert_allclose(whole, harrell([row[:3] for row in rows]))
    by_part = [harrell([row[:3] for row in rows if row[3] == part]) for part in range(4)]
    np.testing.assert_allclose(
        metrics.scores_by(curves, targets, parts, count=4)["c_index"], by_part
    )


def test_the_c_index_of_many_distinct_rows_and_its_interval_match_the_slow_ways():
    risks, times, events = follow(300)
    curves, targets = UNIT_HAZARD.curves(risks), signed(times, events)
    found = estimates(curves, targets)["c_index"]
    assert found.estimate == pytest.approx(harrell([*zip(risks, times, events, strict=True)]))
    picks = np.random.default_rng(1).integers(300, size=(300, 300))
    redrawn = [metrics.scores(curves[pick], targets[pick])["c_index"] for pick in picks]
    assert found.upper - found.lower == pytest.approx(3.92 * np.std(redrawn), rel=0.12)


def test_calibration_tells_true_hazards_from_extreme_and_shifted_ones():
    risks, times, events = follow(8000)
    targets = signed(times, events)
    true, extreme, high = (
        metrics.final_scores(UNIT_HAZARD.curves(each), targets)
        for each in (risks, 2 * risks, risks + np.log(2))
    )
    assert true["mean_predicted"] == pytest.approx(true["mean_observed"], rel=0.04)
    assert high["mean_predicted"] == pytest.approx(2 * true["mean_predicted"])
    assert true["calibration_slope"] == pytest.approx(1, abs=0.05)
    assert extreme["calibration_slope"] == pytest.approx(true["calibration_slope"] / 2)
    assert true["loss"] < min(extreme["loss"], high["loss"])
    assert gain_over_constant(UNIT_HAZARD.curves(risks), targets).lower > 0
    assert gain_over_constant(UNIT_HAZARD.curves(0 * risks), targets).lower < 0


def test_kaplan_meier_by_hand_and_nothing_past_the_last_row():
    targets = signed([0, 1, 2, 2, 3], [0, 1, 1, 0, 0])
    value, low, high = kaplan_meier(targets, np.array([0, 1, 2.5, 4]))
    np.testing.assert_allclose(value, [1, 0.75, 0.5, np.nan])
    assert (low[1:3] < value[1:3]).all() and (value[1:3] < high[1:3]).all()


def test_each_groups_errors_by_hand():
    claimed = np.array([0.9, 0.3, 0.4, 0.1, 0.2, 0.2, 0.6])
    targets, groups = np.array([1, 1, 0, 0, 1, 0, 0]), np.array([*"aaaabbb"])
    found = metrics.group_scores(
        np.column_stack([1 - claimed, claimed]), targets, groups, threshold=0.3
    )
    names = ("rows", "sensitivity", "false_positive_rate", "mean_predicted", "mean_observed")
    assert [found["a"][name] for name in names] == pytest.approx([4, 1, 0.5, 0.425, 0.5])
    assert [found["b"][name] for name in names] == pytest.approx([3, 0, 0.5, 1 / 3, 1 / 3])
