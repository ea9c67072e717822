import math

import numpy as np
import pytest

from fedsim.data.population import ArrayForm, Layout
from fedsim.dp import accounting
from fedsim.dp.events import sized_for
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.planner import make_plan

LAYOUT = Layout(array=ArrayForm(shape=(3,)), target="y", task="classification", classes=("a", "b"))
FIVE = [1000, 500, 200, 100, 50]


def plan_for(rows, **settings):
    names = tuple(f"s{number}" for number in range(len(rows)))
    metadata = PublicMetadata(names=names, rows=rows, held_out_rows=[0] * len(rows), layout=LAYOUT)
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    return make_plan(load_scenario({"rounds": 10}, overrides), metadata)


def shares(plan):
    weights = np.array([site.weight for site in plan.sites])
    return weights / weights.sum()


def spent(plan, site):
    return accounting.epsilon(plan.planned_events(site), delta=plan.delta)


def test_no_settings_mean_epsilon_three_local_noise_and_masking():
    plan = plan_for([100, 100, 100])
    assert 2.97 < spent(plan, 0) <= 3
    assert (plan.delta, plan.aggregation.noise, plan.aggregation.masked) == (1e-5, "local", True)
    assert plan_for([500_000, 500_000]).delta == 1e-5  # or it would give the count away


def test_the_rate_that_is_sampled_is_the_rate_that_is_booked():
    site = plan_for([100, 100], training__batch_size=64).sites[0]
    assert site.steps.sampling_rate == site.costs.round.sampling_rate == 0.64
    assert sized_for("blank", site.steps.event()) == (site.costs.round,)


def test_an_epoch_is_rows_over_batch_steps():
    steps = plan_for([930, 930], training__batch_size=10).sites[0].steps
    assert (steps.steps, steps.sampling_rate) == (93, pytest.approx(1 / 93))


def test_each_site_gets_its_own_noise_for_the_whole_run():
    plan = plan_for(FIVE, training__batch_size=32, privacy__epsilon=2)
    assert len({site.steps.noise_multiplier for site in plan.sites}) == 5
    assert all(1.98 < spent(plan, site) <= 2 for site in range(5))


def test_public_cohorts_amplify_nothing():
    plan = plan_for([100] * 10, strategy__fraction=0.3, training__sampling_rate=0.5)
    for number, site in enumerate(plan.sites):
        joined = sum(number in plan.cohorts.eligible(each) for each in range(1, 11))
        booked = [(event.sampling_rate, event.count) for event in plan.planned_events(number)]
        assert booked == ([(0.5, joined * site.steps.steps)] if joined else [])


def test_a_site_may_have_its_own_epsilon():
    plan = plan_for(FIVE, privacy__site_epsilon={"s4": 8.0}, privacy__epsilon=1)
    assert (spent(plan, 0), spent(plan, 4)) == pytest.approx((1, 8), rel=0.01)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5405, 0.2703, 0.1081, 0.0541, 0.0270]),
        ({"strategy__weighting": "uniform"}, [0.2] * 5),
        ({"strategy__weighting": "power"}, [0.3712, 0.2625, 0.1660, 0.1174, 0.0830]),
        ({"strategy__weighting": "capped"}, [0.2667, 0.2667, 0.2667, 0.1333, 0.0667]),
        (
            {"strategy__weighting": "inverse_variance", "training__sampling_rate": 0.1},
            [0.7678, 0.1919, 0.0307, 0.0077, 0.0019],
        ),
        ({"strategy__weighting": dict(s0=1, s1=1, s2=1, s3=1, s4=4)}, [0.125] * 4 + [0.5]),  # noqa: C408
        ({"strategy__weighting": lambda site: site.rows < 300}, [0, 0, 1 / 3, 1 / 3, 1 / 3]),
    ],
)
def test_weightings(settings, expected):
    assert shares(plan_for(FIVE, **settings)) == pytest.approx(expected, abs=6e-5)


def test_shared_noise_is_sized_for_the_threshold_less_the_colluders():
    site = plan_for([100] * 10, privacy__noise="shared").sites[0]
    assert site.steps.noise_multiplier**2 * (7 - 1) == pytest.approx(
        site.costs.round.noise_multiplier**2
    )


def test_a_person_at_three_sites_composes_three_sites_under_local_noise():
    plan = plan_for(FIVE, privacy__unit="person", privacy__max_sites_per_person=3)
    three = [event for site in range(3) for event in plan.planned_events(site)]
    assert 2.97 < accounting.epsilon(three, delta=plan.delta) <= 3


def test_a_person_at_three_sites_counts_three_times_in_a_shared_sum():
    settings = {"privacy__unit": "person", "privacy__noise": "shared"}
    plan = plan_for(FIVE, **settings, privacy__max_sites_per_person=3, training__sampling_rate=0.1)
    site = plan.sites[0]
    whole_noise = site.steps.noise_multiplier * math.sqrt(4 - 1)
    assert site.costs.round.noise_multiplier == pytest.approx(whole_noise / 3)
    assert site.costs.round.sampling_rate == pytest.approx(1 - 0.9**3)


@pytest.mark.parametrize(("noise", "rate"), [("central", 0.2), ("shared", 1), ("local", 1)])
def test_only_a_trusted_server_can_amplify_by_sampling_sites(noise, rate):
    plan = plan_for([10] * 50, privacy__unit="site", privacy__noise=noise, strategy__fraction=0.2)
    assert plan.sites[0].costs.round.sampling_rate == rate


SHARED = {"privacy__noise": "shared"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({**SHARED, "secure_aggregation__enabled": False}, "rests on masking"),
        ({**SHARED, "training__local_steps": 2}, "local_steps"),
        ({**SHARED, "training__local_epochs": 1}, "local_epochs"),
        ({**SHARED, "strategy__weighting": "uniform"}, "weighting"),
        ({**SHARED, "strategy__name": "scaffold"}, "strategy.name"),
        ({**SHARED, "strategy__server_momentum": 0.9}, "server_momentum"),
        ({**SHARED, "faults__poison": [{"site": "s0", "scale": 10}]}, "faults.poison"),
        ({**SHARED, "privacy__colluders": 4}, "colluders"),
        ({**SHARED, "privacy__site_epsilon": {"s0": 1}}, "site_epsilon"),
        ({**SHARED, "secure_aggregation__neighbours": 2}, "neighbours"),
        ({"secure_aggregation__threshold": 2}, "from 3 to 5"),
        ({"secure_aggregation__threshold": 6}, "from 3 to 5"),
        ({"strategy__weighting": lambda site: -1}, "not negative"),
        ({"strategy__weighting": "unifrom"}, "Did you mean 'uniform'"),
        ({"strategy__weighting": {"s0": 1}}, "no weight for site 's1'"),
        ({"faults__drop": [{"site": "s9"}]}, "no site named 's9'"),
        ({"training__class_weights": {"c": 2}}, "no class named 'c'"),
        ({"training__local_steps": 10**9}, "the limit is"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(FIVE, **settings)
