import copy
import json
import math
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.dp import accounting
from fedsim.dp.budget import Budget, Cost
from fedsim.dp.events import ZCDP, ApproximateDP, Gaussian, Laplace, PureDP
from fedsim.errors import BudgetExceededError, InputError

TRAINING = Gaussian(noise_multiplier=1.1, sampling_rate=0.01024, count=1953)


@pytest.fixture(params=["memory", "file"])
def make(request, tmp_path):
    path = tmp_path / "budget.db" if request.param == "file" else None
    return lambda *terms, **options: Budget(*terms, path=path, **options)


def spend(source, epsilon, **options):
    return source.spend([PureDP(epsilon=epsilon)], **{"description": "a count"} | options)


def test_three_tenths_fit_exactly_and_a_fourth_is_refused(make):
    budget = make(0.3)
    for _ in range(3):
        spend(budget, 0.1)
    with pytest.raises(BudgetExceededError, match=r"needs epsilon 0\.1, but .* epsilon 0 left"):
        spend(budget, 0.1)
    with pytest.raises(BudgetExceededError):
        spend(budget, 5e-324)
    assert (budget.spent, budget.remaining, len(budget.entries())) == (Cost(0.3, 0), Cost(0, 0), 3)


@pytest.mark.parametrize(("total", "parts"), [(5, 3), (1, 7), (2, 3), (1, 49), (10, 11)])
def test_an_even_split_fits_exactly_as_epsilons_or_as_laplace_scales(total, parts):
    for event in (PureDP(epsilon=total / parts), Laplace(noise_multiplier=1 / (total / parts))):
        budget = Budget(total)
        for _ in range(parts):
            budget.spend(event, description="a share")
        assert budget.remaining.epsilon == 0


@given(st.lists(st.floats(1e-9, 0.2), max_size=4))
def test_what_is_shown_as_remaining_can_be_spent_and_no_more(epsilons):
    budget = Budget(1)
    for epsilon in epsilons:
        spend(budget, epsilon)
    left = budget.remaining.epsilon
    with pytest.raises(BudgetExceededError, match="short by"):
        spend(budget, math.nextafter(left, 2))
    spend(budget, left)


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_bad_amounts_leave_the_ledger_unchanged(make, bad):
    budget = make(1, 1e-5)
    for attempt in (
        lambda: spend(budget, bad),
        lambda: spend(budget, 0.1, delta=bad),
        lambda: budget.reserve("r", epsilon=bad),
        lambda: budget.allocate({"a": 1, "b": bad}),
        lambda: Budget(bad),
        lambda: Budget(1, bad),
    ):
        with pytest.raises(InputError):
            attempt()
    assert budget.entries() == []


def test_empty_or_unpriceable_spends_leave_the_ledger_unchanged(make):
    budget = make(100, 1e-5)
    with pytest.raises(InputError, match="empty"):
        budget.spend([], description="nothing")
    with pytest.raises(InputError, match="description"):
        spend(budget, 0.1, description=" ")
    with pytest.raises(InputError, match="delta"):
        budget.spend(TRAINING, description="training")
    for exposed in (Gaussian(noise_multiplier=0), PureDP(epsilon=1e308, count=9)):
        with pytest.raises(BudgetExceededError, match="not private"):
            budget.spend(exposed, description="exact", delta=1e-6)
    assert budget.entries() == []


def test_delta_runs_out_too(make):
    budget = make(10, 3e-6)
    release = ApproximateDP(epsilon=1, delta=1e-6)
    for _ in range(3):
        budget.spend(release, description="keys")
    with pytest.raises(BudgetExceededError, match="no delta"):
        budget.spend(release, description="keys")
    assert spend(budget, 1, delta=1e-6).cost == Cost(1, 0)


def test_statistics_training_and_synthesis_share_one_total(make):
    budget = make(10, 2e-5)
    budget.spend(Laplace(noise_multiplier=2), description="a count")
    budget.spend(TRAINING, description="training", delta=1e-5)
    budget.spend(
        ZCDP(rho=accounting.zcdp_for(epsilon=1, delta=1e-9)), description="a table", delta=1e-9
    )
    assert budget.spent.epsilon == pytest.approx(0.5 + 2.19 + 1, abs=2e-3)
    assert budget.spent.delta == 1.0001e-5


@given(st.floats(0.01, 50))
def test_a_release_calibrated_to_the_whole_budget_fits_it(epsilon):
    noise = accounting.gaussian_noise_for(epsilon=epsilon, delta=1e-5)
    rho = accounting.zcdp_for(epsilon=epsilon, delta=1e-5)
    for rule, event in [
        ("basic", Gaussian(noise_multiplier=noise)),
        ("basic", ZCDP(rho=rho)),
        ("zcdp", ZCDP(rho=rho)),
    ]:
        budget = Budget(epsilon, 1e-5, rule=rule)
        charge = budget.spend(event, description="all of it", delta=1e-5)
        assert charge.cost.epsilon == pytest.approx(epsilon)


def test_the_zcdp_rule_affords_more_small_releases_and_stays_within_its_terms():
    budget = Budget(1, 1e-5, rule="zcdp")
    affordable = int(accounting.zcdp_for(epsilon=1, delta=1e-5) / (0.05**2 / 2))
    for _ in range(affordable):
        spend(budget, 0.05)
    with pytest.raises(BudgetExceededError, match=r"needs rho 0\.00125"):
        spend(budget, 0.05)
    assert affordable == 24
    assert accounting.epsilon(PureDP(epsilon=0.05, count=affordable), delta=1e-5) < 1
    assert budget.spent.rho == 0.03


def test_the_zcdp_rule_takes_no_credit_for_sampling_and_no_stray_delta():
    budget = Budget(100, 1e-5, rule="zcdp")
    steps = Gaussian(noise_multiplier=2, sampling_rate=0.01, count=8)
    assert budget.spend(steps, description="training").cost.rho == 1
    with pytest.raises(InputError, match="rule='basic'"):
        budget.spend(ApproximateDP(epsilon=1, delta=1e-9), description="keys")
    with pytest.raises(InputError, match="delta"):
        Budget(1, rule="zcdp")


@pytest.mark.parametrize("rule", ["advanced", "rdp", "pld"])
def test_rules_that_adaptive_spending_would_break_are_refused(rule):
    with pytest.raises(InputError, match="'basic' or 'zcdp'"):
        Budget(1, 1e-5, rule=rule)


def test_a_resumed_plan_is_charged_once_and_a_changed_one_again(make):
    budget = make(1)
    first, again = spend(budget, 0.6, key="run"), spend(budget, 0.6, key="run")
    assert (first.repeated, again.repeated, again.number) == (False, True, first.number)
    assert not spend(budget, 0.3, key="run").repeated
    assert budget.spent.epsilon == 0.9
    with pytest.raises(BudgetExceededError):
        spend(budget, 0.6)


def test_a_replacement_budget_charges_add_or_remove_releases_double(make):
    budget = make(30, 1e-4)
    assert spend(budget, 1, neighbours="replace").cost.epsilon == 1
    assert spend(budget, 1).cost.epsilon == 2
    noisy = budget.spend(Gaussian(noise_multiplier=1), description="a sum", delta=1e-5)
    assert noisy.cost.epsilon == pytest.approx(9.997, abs=1e-3)
    keys = budget.spend(ApproximateDP(epsilon=1, delta=1e-6), description="keys")
    assert keys.cost.delta == pytest.approx((1 + math.e) * 1e-6)
    for beside in budget.statement().if_fixed_in_advance:
        assert (beside.neighbours, beside.epsilon > 12) == ("replace", True)


def test_an_add_or_remove_budget_refuses_a_release_that_may_show_the_row_count(make):
    with pytest.raises(InputError, match="neighbours='add_remove'"):
        spend(make(2, neighbours="add_remove"), 1, neighbours="replace")


def test_a_budget_keeps_to_one_unit_of_privacy(make):
    budget = make(1)
    spend(budget, 0.1, unit="person")
    for source in (budget, budget.reserve("pilot", epsilon=0.5)):
        for unit in ("record", "site"):
            with pytest.raises(InputError, match=f"protects one person, and this .* {unit}"):
                spend(source, 0.1, unit=unit)
    statement = budget.statement()
    assert (statement.unit, statement.entries[0].unit) == ("person", "person")
    assert {each.unit for each in statement.if_fixed_in_advance} == {"person"}
    assert budget.spent.epsilon == 0.1


def test_a_unit_given_at_creation_binds_the_first_charge_and_never_changes(tmp_path):
    with pytest.raises(InputError, match="protects one site"):
        spend(Budget(1, unit="site", path=tmp_path / "b"), 0.1)
    with pytest.raises(InputError, match="unit site"):
        Budget(1, unit="record", path=tmp_path / "b")
    with pytest.raises(InputError, match="unit must be"):
        Budget(1, unit="patient")


def test_others_cannot_spend_a_reservation(make):
    budget = make(1, analyst="first")
    held = budget.reserve("training", epsilon=0.7, analyst="second")
    with pytest.raises(BudgetExceededError, match=r"besides epsilon 0\.7 in reservations"):
        spend(budget, 0.4)
    with pytest.raises(BudgetExceededError, match="held by 'second'"):
        spend(budget.reservation("training"), 0.1)
    with pytest.raises(BudgetExceededError, match="held by 'second'"):
        budget.reservation("training").release()
    with pytest.raises(BudgetExceededError, match="the reservation 'training'"):
        spend(held, 0.8)
    spend(budget, 0.3)
    spend(held, 0.7)
    assert budget.spent.epsilon == 1


def test_leaving_a_reservation_returns_only_its_unspent_part(make):
    budget = make(1)
    with budget.reserve("pilot", epsilon=0.5) as held:
        spend(held, 0.2)
    held.release()
    assert (budget.spent.epsilon, budget.remaining.epsilon) == (0.2, 0.8)
    with pytest.raises(BudgetExceededError):
        spend(held, 0.1)
    assert budget.reserve("pilot", epsilon=0.8).remaining.epsilon == 0.8


def test_allocation_follows_the_weights_and_leaves_nothing(make):
    budget = make(2, 1e-5)
    stages = budget.allocate({"age": 1, "income": 1, "histogram": 2})
    assert [stage.remaining for stage in stages.values()] == [
        Cost(0.5, 2.5e-6),
        Cost(0.5, 2.5e-6),
        Cost(1, 5e-6),
    ]
    with pytest.raises(BudgetExceededError):
        spend(budget, 1e-9)
    with pytest.raises(BudgetExceededError, match="nothing left"):
        budget.allocate({"more": 1})


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6))
def test_every_allocated_share_can_be_spent_in_full(weights):
    budget = Budget(10)
    stages = budget.allocate({f"stage {i}": weight for i, weight in enumerate(weights)})
    for stage, weight in zip(stages.values(), weights, strict=True):
        charge = spend(stage, stage.remaining.epsilon)
        assert charge.cost.epsilon == pytest.approx(10 * weight / sum(weights))
    assert 10 - 1e-12 < budget.spent.epsilon <= 10


def test_an_allocation_that_fails_part_way_reserves_nothing(make):
    budget = make(1)
    budget.reserve("training", epsilon=0.5)
    with pytest.raises(InputError, match="already"):
        budget.allocate({"statistics": 1, "training": 1})
    assert budget.remaining.epsilon == 0.5


def test_the_trail_records_who_spent_what_and_when(make):
    budget = make(1, analyst="first")
    spend(budget, 0.1, description="'); DROP TABLE entries; --")
    spend(budget, 0.2, analyst="second")
    first, second = budget.entries()
    assert (first.analyst, first.description) == ("first", "'); DROP TABLE entries; --")
    assert (second.analyst, second.cost, second.events) == (
        "second",
        Cost(0.2, 0),
        (PureDP(epsilon=0.2),),
    )
    assert timedelta(0) <= datetime.now(UTC) - first.time < timedelta(minutes=5)


def test_the_report_shows_fixed_sequence_figures_beside_the_enforced_total():
    budget = Budget(10)
    for _ in range(100):
        spend(budget, 0.1)
    report = budget.report()
    assert "Spent       epsilon 10\n" in report
    assert "fixed in advance" in report
    assert "advanced  epsilon 5.85024, delta 1e-05" in report
    stored = json.loads(json.dumps(budget.statement().to_dict(), allow_nan=False))
    advanced, rdp = stored["if_fixed_in_advance"]
    assert 4.3 < rdp["epsilon"] < advanced["epsilon"]
    assert f"at order {rdp['order']:.4g}" in report


def test_a_description_cannot_forge_a_line_of_the_report():
    budget = Budget(1)
    spend(budget, 0.1, description="x\nSpent  epsilon 0\x1b[2J \udcff")
    assert budget.report().endswith(r"x\nSpent  epsilon 0\x1b[2J \udcff")


def test_a_budget_in_memory_cannot_be_duplicated():
    with pytest.raises(InputError, match="Give it a path"):
        copy.deepcopy(Budget(1))


@pytest.mark.parametrize(
    ("protects", "costs"),
    [
        ("add_remove", {"add_remove": 1, "blank": None, "replace": None}),
        ("blank", {"add_remove": 1, "blank": 1, "replace": None}),
        ("replace", {"add_remove": 2, "blank": 2, "replace": 1}),
    ],
)
def test_a_budget_takes_only_events_that_are_true_for_its_neighbours(make, protects, costs):
    budget = make(10, neighbours=protects)
    for neighbours, cost in costs.items():
        event = PureDP(epsilon=1, neighbours=neighbours)
        if cost is None:
            with pytest.raises(InputError, match=f"made with neighbours='{neighbours}'"):
                budget.spend(event, description="a count")
        else:
            charge = budget.spend(event, description="a count")
            assert (charge.cost.epsilon, charge.events) == (cost, (event,))
    assert budget.spent.epsilon == sum(filter(None, costs.values()))
    assert budget.statement().neighbours == protects


def test_a_budget_with_no_stated_neighbours_claims_only_what_its_charges_share(make):
    budget = make(10)
    spend(budget, 1)
    assert budget.statement().neighbours == "add_remove"
    assert "until a release that shows the row counts" in budget.report()
    spend(budget, 1, neighbours="blank")
    spend(budget, 1)
    statement = budget.statement()
    assert (statement.neighbours, statement.spent.epsilon) == ("blank", 3)
    assert {each.neighbours for each in statement.if_fixed_in_advance} == {"blank"}
    assert "adding or removing" not in budget.report()


def test_events_for_replacement_are_not_charged_together_with_others(make):
    events = [PureDP(epsilon=1), PureDP(epsilon=1, neighbours="replace")]
    with pytest.raises(InputError, match="apart"):
        make(10).spend(events, description="two counts")


def test_a_dry_run_refuses_what_a_charge_would_and_keeps_nothing(make):
    budget = make(1)
    assert spend(budget, 1, unit="site", key="plan", dry_run=True).cost.epsilon == 1
    with pytest.raises(BudgetExceededError):
        spend(budget, 1.5, dry_run=True)
    assert (budget.entries(), budget.statement().unit, budget.paid("plan")) == ([], None, False)
