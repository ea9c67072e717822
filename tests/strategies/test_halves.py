"""Algorithms written as a client half and a server half."""

import json

import numpy as np
import pytest
import safetensors

from fedsim.errors import InputError, TrainingError
from fedsim.strategies import ClientAlgorithm, GradientTerms, ServerAlgorithm, SiteReply

PLAIN = {"reproducible": True, "training__momentum": 0.0, "training__calibrated": False}


class Pulled(ClientAlgorithm):
    numbers, vectors, state, sends = ("pull",), ("drift",), ("own",), ("change",)

    def before(self, site):
        return GradientTerms(site.vectors["drift"] - site.state["own"], site.numbers["pull"])

    def after(self, site, update):
        change = -site.vectors["drift"] - update / site.learning_rates.sum()
        return SiteReply(update, {"change": change}, {"own": site.state["own"] + change})


class Pulling(ServerAlgorithm):
    client, server_state = Pulled, ("drift",)

    def __init__(self, pull=0.0):
        super().__init__()
        self.pull, self.drift, self.scratch = pull, 0.0, (each for each in "not saved")

    def broadcast(self, number):
        return {"pull": self.pull, "drift": self.drift}

    def combine(self, replies):
        self.drift = self.drift + replies.sent["change"]
        return replies.mean


class Counting(ClientAlgorithm):
    state = sends = ("rounds",)

    def after(self, site, update):
        rounds = {"rounds": site.state["rounds"] + 1}
        return SiteReply(update, rounds, rounds)


class Halving(ClientAlgorithm):
    def after(self, site, update):
        return SiteReply(update / 2)


def test_a_users_two_halves_can_be_scaffold(simulate, weights_of):
    own, built_in, pulled = (
        weights_of(simulate(strategy__name=name, **PLAIN))
        for name in (Pulling(), "scaffold", Pulling(pull=1.0))
    )
    assert own == pytest.approx(built_in, abs=2e-3)
    assert np.abs(own - pulled).max() > 0.02


def test_a_client_half_alone_changes_each_update(simulate, weights_of):
    start, whole, half = (
        weights_of(simulate(rounds=1, **PLAIN, **each))
        for each in ({"training__learning_rate": 1e-12}, {}, {"strategy__client": Halving})
    )
    assert half - start == pytest.approx((whole - start) / 2, abs=1e-5)


def test_a_lost_update_leaves_no_trace_in_the_state(simulate):
    heard = []

    class Listening(ServerAlgorithm):
        client = Counting

        def combine(self, replies):
            heard.append(replies.sent["rounds"][0])
            return replies.mean

    simulate(
        rounds=3,
        strategy={"name": Listening(), "weighting": "uniform"},
        faults__drop=[{"site": "site-1", "round": 2, "stage": "input"}],
    )
    assert heard == pytest.approx([1, 2, (3 + 3 + 3 + 2) / 4], abs=1e-4)


def test_both_halves_resume_from_their_declared_state(simulate, weights_of, tmp_path):
    class Crash(BaseException):
        pass

    crashes = [Crash]

    def crash_once(record):
        if record.round == 2 and crashes:
            raise crashes.pop()

    settings = {"rounds": 4, "report__pages": False, **PLAIN}
    unbroken = simulate(strategy__name=Pulling(0.5), **settings)
    settings |= {"out": tmp_path / "run", "resume": True, "callback": crash_once}
    with pytest.raises(Crash):
        simulate(strategy__name=Pulling(0.5), **settings)
    with safetensors.safe_open(tmp_path / "run" / "checkpoint.safetensors", "np") as file:
        assert {*json.loads(json.loads(file.metadata()["header"])["strategy"])} == {
            "drift",
            "counted",
        }
    resumed = simulate(strategy__name=Pulling(0.5), **settings)
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))


class Reserved(ClientAlgorithm):
    numbers = ("lr",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy__client": Counting, "strategy__name": "fedadam"}, "needs a ServerAlgorithm"),
        ({"strategy__client": Halving, "privacy__unit": "site"}, "remove strategy.client"),
        ({"strategy__client": dict}, "must be a ClientAlgorithm"),
        ({"strategy__client": Reserved}, "distinct names, other than"),
        ({"strategy__client": Pulled}, "broadcast gives"),
    ],
)
def test_halves_that_cannot_work_are_refused(simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**settings)


def test_a_half_must_send_what_it_declares(simulate):
    class Silent(ClientAlgorithm):
        sends = ("more",)

    with pytest.raises(TrainingError, match=r"Silent\.after must give"):
        simulate(strategy__client=Silent)
