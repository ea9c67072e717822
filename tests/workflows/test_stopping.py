"""[stopping], on a run that its own strategy spoils after its third round."""

import math

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.clients.messages import SCORE
from fedsim.clients.training.metric_sums import MOST_LOSS
from fedsim.computations.training.checks import Checks
from fedsim.computations.training.progress import Progress
from fedsim.dp import sgd
from fedsim.errors import InputError
from fedsim.federation.result import StoppingCheck
from fedsim.strategies import ServerAlgorithm
from fedsim.workflows.audit.runs import tap


class Spoiling(ServerAlgorithm):
    def combine(self, replies):
        return replies.mean if replies.number <= 3 else -np.abs(replies.weights) * 1.5 - 1


def spoilt(**settings):
    usual = {"rounds": 10, "data__generate__test_rows": 4000, "reproducible": True}
    return usual | {"strategy__name": Spoiling(), "stopping": {"patience": 2}} | settings


@pytest.mark.parametrize(
    "settings", [{}, {"stopping__metric": "auc"}, {"privacy__epsilon": math.inf}]
)
def test_it_stops_and_goes_back_to_the_best_round(simulate, weights_of, settings):
    seen = []
    result = simulate(callback=seen.append, **spoilt(**settings))
    assert (len(result.rounds), result.kept_round, result.status) == (5, 3, "completed")
    assert [each.failed for each in result.checks] == [False] * 3 + [True] * 2
    np.testing.assert_array_equal(weights_of(result), sgd.get_weights(seen[2].model.module))
    assert result.metrics["loss"] == pytest.approx(result.rounds[2].loss)
    assert any("that of round 3" in note for note in result.notes)
    if result.privacy.epsilon < math.inf:
        assert 2.97 < result.privacy.epsilon <= 3 and result.noised_score
        scores = [each.metrics.get("auc", each.loss) for each in seen]
        assert scores == [each.score for each in result.checks]


def test_the_checks_have_the_noise_that_is_booked_and_do_not_stop_a_flat_run(simulate):
    flat = {"rounds": 40, "stopping": {"patience": 3, "every": 1}, "training__learning_rate": 1e-9}
    result = simulate(**spoilt(strategy__name="fedavg", **flat))
    assert len(result.checks) == 40
    (booked,), loss = result.privacy.sites[0].held_out_events, result.rounds[0].loss
    each = booked.noise_multiplier * math.sqrt(40 / 0.6) * math.sqrt(4)  # four sites' own noise
    expected = each * MOST_LOSS / 4000 * math.hypot(loss / MOST_LOSS, 1 - loss / MOST_LOSS)
    errors = np.array([check.score for check in result.checks]) - loss
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(expected, rel=0.3)
    assert result.checks[0].margin == pytest.approx(1.96 * expected, rel=0.1)
    assert result.noised_score.epsilon < 0.81 * result.privacy.epsilon


def test_a_check_that_gets_no_answer_says_nothing(simulate):
    def lose_the_fifth(messages, send):
        address = messages[0].metadata
        return [] if (address.message_type, address.group_id) == (SCORE, "4") else send(messages)

    result = simulate(tap=tap(lose_the_fifth), **spoilt())
    assert (result.checks[4].score, len(result.rounds), result.kept_round) == (None, 6, 3)
    assert any("1 of the 6 checks for stopping gave no score" in note for note in result.notes)


def test_a_metric_may_presume_a_task_that_is_still_to_be_discovered(small_study):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 2)), columns=["x", "cost"])
    stopping = {"patience": 1, "metric": "r2"}
    plan = small_study(rows, data__target="cost", stopping=stopping, reproducible=True).plan
    assert plan.metadata.discovered
    assert (plan.metadata.layout.task, plan.scenario.stopping.metric) == ("regression", "r2")


def test_noise_alone_seldom_fails_a_check(small_study):
    plan, rng, failed = (
        small_study(**spoilt(strategy__name="fedavg")).plan,
        np.random.default_rng(0),
        0,
    )
    for scores in rng.normal(size=(500, 10)).tolist():
        checks = [StoppingCheck(round=1, score=s, margin=1.96, failed=False) for s in scores]
        judges = (
            Checks(plan, None, Progress(None, None, checks=checks[:n]), ()) for n in range(10)
        )
        failed += any(each._is_worse(s, 1.96) for each, s in zip(judges, scores, strict=True))
    assert 0.01 < failed / 500 < 0.07


def test_every_site_is_checked_though_it_trains_in_few_rounds(simulate):
    few = {"partition__sites": 12, "strategy__fraction": 0.25, "rounds": 4}
    few |= {"privacy__noise": "shared", "training__local_steps": 1}
    sites = simulate(**spoilt(strategy__name="fedavg", **few)).privacy.sites
    assert min(site.rounds for site in sites) == 0
    assert all(site.held_out_events and 2.39 < site.epsilon <= 3 for site in sites)


def test_a_resumed_run_decides_alike_and_pays_once(simulate, weights_of, tmp_path):
    class Crash(BaseException):
        pass

    def crash(record):
        raise Crash

    unbroken, settings = simulate(**spoilt()), {"out": tmp_path, "resume": True}
    for _ in range(5):
        with pytest.raises(Crash):
            simulate(callback=crash, **spoilt(**settings))
    for _ in range(2):
        resumed = simulate(**spoilt(**settings))
        np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))
        assert (resumed.checks, resumed.privacy) == (unbroken.checks, unbroken.privacy)
    assert "Checks for stopping" in (tmp_path / "report.html").read_text()
    assert fedsim.load_result(tmp_path).kept_round == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stopping": {"every": 2}}, "does nothing without"),
        ({"stopping": {"patience": 1, "metric": "r2"}}, "no score named 'r2'"),
        ({"stopping__patience": 1, "privacy__unit": "site"}, "nothing to score"),
    ],
)
def test_what_cannot_be_checked_is_refused(simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**settings)
