"""Default training across sites that each price and guard its sums."""

import pytest

from fedsim.clients.messages import ROW_SUM, SCORE, TRAIN


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_sites_pay_for_the_sums_and_a_restart_loses_nothing(federate, noise):
    local = federate(rounds=20, **{"privacy.noise": noise})
    restarted = []

    def restart(record):
        if record.round == 5:
            restarted.append(local.restart(1))

    result = local.run(on_round=restart)
    assert restarted and result.completed_rounds == 20 and not result.notes
    assert local.released(0) == {ROW_SUM: 9, TRAIN: 20, SCORE: 1}
    assert local.released(1)[ROW_SUM] == 9
    assert 1.98 < result.privacy.epsilon <= 2
    assert local.spent(0) == pytest.approx(result.privacy.epsilon, abs=0.01)
    chances = result.model.predict_proba(local.folder / "north.csv")[:, 1]
    assert chances.mean() == pytest.approx(0.5, abs=0.1) and chances.std() > 0.25
