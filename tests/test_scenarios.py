"""Every bundled scenario against its [expect]."""

import pytest

import fedsim
from fedsim.plan.files import bundled_names

pytestmark = pytest.mark.end_to_end

QUICK = {"hospitals", "heart", "five-hospitals", "label-sorted", "silos", "devices"}


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in bundled_names()
    ],
)
def test_scenario(name):
    outcome = fedsim.check(name)
    if outcome.skipped:
        pytest.skip(outcome.skipped)
    assert not outcome.failures


def test_the_four_hospitals_beat_flambys_fedavg_at_epsilon_one(real_data):
    from fedsim.plan.files import load_scenario
    from fedsim.workflows.preparation import prepare
    from fedsim.workflows.study import execute

    scenarios = [load_scenario("heart", {"seed": s, "engine.name": "local"}) for s in range(10)]
    results = [execute(prepare(each, reproducible=True), save=False) for each in scenarios]
    assert sum(result.metrics["accuracy"] for result in results) / 10 >= 0.77
    assert sum(result.metrics["auc"] for result in results) / 10 >= 0.85
    assert max(result.privacy.epsilon for result in results) <= 1
