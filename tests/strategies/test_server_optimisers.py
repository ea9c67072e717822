"""A server optimiser of the user's own, where the server gets one noised sum a round."""

import numpy as np
import pytest
from flwr.serverapp import strategy as flower

from fedsim.errors import InputError
from fedsim.strategies import Scaffold, ServerAlgorithm

MODES = [
    {"privacy__noise": "shared", "training__local_steps": 1},
    {"privacy__unit": "site"},
    {"privacy__unit": "site", "privacy__noise": "central", "strategy__fraction": 0.5},
]


class Heavy(ServerAlgorithm):
    server_state = ("velocity",)
    velocity = 0.0

    def __init__(self):
        super().__init__()
        self.shown = []

    def configure_train(self, server_round, arrays, config, grid):
        self.shown.append(list(grid.get_node_ids()))
        return super().configure_train(server_round, arrays, config, grid)

    def combine(self, replies):
        self.velocity = 0.5 * self.velocity + replies.mean - replies.weights
        return replies.weights + self.velocity


@pytest.mark.parametrize("mode", MODES)
def test_it_steps_from_the_noised_sum_and_sees_no_cohort(simulate, weights_of, mode):
    key = "training__momentum" if "privacy__unit" not in mode else "strategy__server_momentum"
    settings, heavy = mode | {"reproducible": True}, Heavy()
    own, built_in, plain = (
        simulate(**settings | each) for each in ({"strategy__name": heavy}, {key: 0.5}, {})
    )
    assert weights_of(own) == pytest.approx(weights_of(built_in), abs=2e-3)
    assert np.abs(weights_of(own) - weights_of(plain)).max() > 0.05
    assert own.privacy.epsilon == plain.privacy.epsilon and own.strategy.endswith("with Heavy")
    assert heavy.shown == [[0]] * 3


def test_it_cannot_tell_an_empty_secret_cohort_by_the_records_that_it_gave(simulate):
    seen = set()

    class Peeking(ServerAlgorithm):
        def configure_train(self, server_round, arrays, config, grid):
            (self.message,) = super().configure_train(server_round, arrays, config, grid)
            del self.message.content["config"]["server-round"]
            return [self.message]

        def combine(self, replies):
            seen.add((*self.message.content, *self.message.content["config"]))
            return replies.mean

    settings = MODES[2] | {"strategy__fraction": 0.2, "rounds": 12, "reproducible": True}
    simulate(strategy__name=Peeking(), **settings)
    assert seen == {("arrays", "config")}


def test_flowers_optimiser_resumes_with_its_state(simulate, weights_of, tmp_path):
    class Crash(BaseException):
        pass

    crashes = [Crash]

    def crash_once(record):
        if record.round == 2 and crashes:
            raise crashes.pop()

    settings = MODES[1] | {"strategy__name": "fedadam", "reproducible": True, "rounds": 4}
    unbroken = simulate(**settings)
    settings |= {"out": tmp_path, "resume": True, "callback": crash_once, "report__pages": False}
    with pytest.raises(Crash):
        simulate(**settings)
    np.testing.assert_array_equal(weights_of(simulate(**settings)), weights_of(unbroken))


class Asking(ServerAlgorithm):
    def configure_train(self, server_round, arrays, config, grid):
        messages = super().configure_train(server_round, arrays, config, grid)
        return grid.send_and_receive(messages)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (flower.FedMedian(), "can only be its optimiser"),
        (Scaffold(total_weight=4), "can only be its optimiser"),
        ("median", "one noised sum"),
        (Asking(), "sends nothing"),
    ],
)
def test_a_strategy_that_needs_more_than_the_sum_is_refused(simulate, strategy, message):
    with pytest.raises(InputError, match=message):
        simulate(strategy__name=strategy, **MODES[2])
