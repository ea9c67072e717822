import numpy as np
import pytest

import fedsim
from fedsim.clients.training.metric_sums import MOST_LOSS

LARGE = {"data.generate.test_rows": 2000, "rounds": 40, "training.learning_rate": 1e-9}


def test_a_callbacks_loss_has_the_noise_that_is_booked(simulate):
    seen = []
    result = simulate(callback=seen.append, reproducible=True, **LARGE)
    booked = result.privacy.sites[0].held_out_events[0]
    assert booked.count == 2 * 40
    errors = np.subtract([each.loss for each in seen], [each.loss for each in result.rounds])
    share = result.rounds[0].loss / MOST_LOSS
    expected = booked.noise_multiplier * MOST_LOSS / 2000 * np.hypot(share, 1 - share)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(expected, rel=0.3)
    assert seen[0].metrics["accuracy"] != result.rounds[0].metrics["accuracy"]
    assert result.privacy.epsilon <= 3 and result.noised_score


def test_a_callback_can_stop_a_run_which_keeps_its_model_and_its_plans_epsilon(simulate, tmp_path):
    def stop(record):
        if record.round == 2:
            raise fedsim.StopTraining

    result = simulate(callback=stop, rounds=6, out=tmp_path)
    assert (result.status, result.completed_rounds) == ("completed", 2)
    assert 2.97 < result.privacy.epsilon <= 3
    assert fedsim.load_model(tmp_path).predict(np.zeros((1, 4))).shape == (1,)
    assert simulate(rounds=6, out=tmp_path, resume=True).completed_rounds == 2


def test_a_callback_sees_no_score_of_a_site_and_exact_ones_without_privacy(simulate):
    seen = []
    simulate(callback=seen.append, privacy__unit="site")
    assert {(each.loss, len(each.metrics)) for each in seen} == {(None, 0)}
    plain = simulate(callback=seen.append, privacy__epsilon=float("inf"))
    assert seen[-1].loss == plain.rounds[-1].loss
