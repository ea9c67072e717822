"""A boosted model across sites that each price and guard its sums."""

import pytest

from fedsim.clients.messages import TRAIN
from fedsim.errors import FedsimError

BOOSTED = {"model.kind": "boosted", "rounds": 12}


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_sites_pay_for_the_sums_and_a_restart_loses_nothing(federate, noise):
    local = federate(**BOOSTED, **{"privacy.noise": noise})
    result = local.run(on_round=lambda record: record.round == 5 and local.restart(1))
    assert result.completed_rounds == 12 and not result.notes and result.noised_score
    assert local.released(0)["query.boosting"] == 17 and TRAIN not in local.released(0)
    assert result.rounds[-1].participants == 4
    assert 1.98 < result.privacy.epsilon <= 2
    assert local.spent(0) == pytest.approx(result.privacy.epsilon, abs=0.01)
    chances = result.model.predict_proba(local.folder / "north.csv")[:, 1]
    assert chances.mean() == pytest.approx(0.5, abs=0.1) and chances.std() > 0.2


def test_a_policy_that_does_not_list_the_model_refuses_it(federate):
    local = federate(**BOOSTED, policy={"models": ["linear"]})
    with pytest.raises(FedsimError, match="of the kind boosted"):
        local.run()
    assert local.spent(1) == 0
