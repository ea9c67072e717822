"""A strategy's state is resumed, is not carried into another run, and its requests are met."""

import itertools
import json
import random
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import MetricRecord
from flwr.serverapp import strategy as flower

from fedsim.clients.messages import VALUES, pack
from fedsim.computations.training.snapshot import restore, snapshot
from fedsim.dp.budget import Budget
from fedsim.errors import InputError
from fedsim.strategies import FedAvg


@dataclass
class Best:
    value: float = 0.0


class Stateful(FedAvg):
    """Each round's model depends on every kind of state that it keeps."""

    needs_only_mean = True

    def __init__(self):
        super().__init__()
        self.recent, self.seen, self.votes = deque(maxlen=2), set(), defaultdict(lambda: 1.0)
        self.python, self.numpy, self.best = random.Random(0), np.random.default_rng(0), Best()
        self.lock, self.folder, self.me = threading.Lock(), Path("logs"), self
        self.shift = torch.nn.Parameter(torch.zeros(()))
        self.optimizer = torch.optim.Adam([self.shift], lr=0.1)

    def next_model(self, server_round, mean, total):
        self.recent.append(mean[VALUES].numpy())
        self.seen.add(server_round)
        self.votes[server_round % 2] *= 1.5
        self.best.value += self.python.random() + self.numpy.random()
        self.shift.grad = torch.tensor(float(server_round))
        self.optimizer.step()
        scale = len(self.seen) + sum(self.votes.values()) + self.best.value + self.shift.item()
        return pack({VALUES: np.mean(self.recent, axis=0) * np.float32(scale / 10)})


def stop_after_round_2(record):
    if record.round == 2:
        raise KeyboardInterrupt


def interrupted_and_resumed(simulate, make, folder):
    settings = {"rounds": 4, "reproducible": True, "out": folder}
    with pytest.raises(KeyboardInterrupt):
        simulate(strategy__name=make(), callback=stop_after_round_2, **settings)
    return simulate(strategy__name=make(), resume=True, **settings)


def test_a_resumed_strategy_has_all_its_state(simulate, weights_of, tmp_path):
    resumed = interrupted_and_resumed(simulate, Stateful, tmp_path / "run")
    whole = simulate(strategy__name=Stateful(), rounds=4, reproducible=True)
    np.testing.assert_array_equal(weights_of(resumed), weights_of(whole))


def through_a_checkpoint(saved, made):
    arrays = {}
    restore(made, json.loads(json.dumps(snapshot(saved, arrays))), arrays)
    return made


@pytest.mark.parametrize(
    "value",
    [
        Counter("aab"),
        frozenset({(1, "a")}),
        b"\x00\xff",
        MetricRecord({"a": [1.5]}),
        {(1, 2): [()]},
    ],
)
def test_values_come_back_with_their_types(value):
    saved = FedAvg()
    saved.kept = value
    kept = through_a_checkpoint(saved, FedAvg()).kept
    assert (kept, type(kept)) == (value, type(value))


@pytest.mark.parametrize(
    ("made", "later"),
    [
        (None, Best(1.0)),
        ([], [Best(1.0)]),
        (itertools.count(0), itertools.count(2)),
        ((each for each in "ab"), (each for each in "b")),
        (None, lambda: 0),
    ],
)
def test_state_that_cannot_be_put_back_is_refused_by_name(made, later):
    saved, fresh = FedAvg(), FedAvg()
    saved.kept, fresh.kept = later, made
    with pytest.raises(InputError, match=r"cannot be resumed: FedAvg\.kept"):
        through_a_checkpoint(saved, fresh)


@pytest.mark.parametrize("make", [flower.FedAdam, Stateful])
def test_one_object_starts_each_run_fresh(simulate, weights_of, make):
    strategy = make()
    first, second = (simulate(strategy__name=strategy, reproducible=True) for _ in range(2))
    np.testing.assert_array_equal(weights_of(first), weights_of(second))


def test_what_the_user_sets_between_runs_stays(simulate, weights_of):
    strategy = flower.FedAdam()
    simulate(strategy__name=strategy)
    assert strategy.m_t is not None
    strategy.eta = 0.5
    reused, new = (
        weights_of(simulate(strategy__name=each, reproducible=True))
        for each in (strategy, flower.FedAdam(eta=0.5))
    )
    np.testing.assert_array_equal(reused, new)


class Sending(FedAvg):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def configure_train(self, server_round, arrays, config, grid):
        config.update(self.config)
        return super().configure_train(server_round, arrays, config, grid)


def test_sites_train_at_the_rate_that_a_strategy_sends(simulate, weights_of):
    sent = simulate(strategy__name=Sending({"lr": 0.01}), reproducible=True)
    planned = simulate(training__learning_rate=0.01, reproducible=True)
    np.testing.assert_array_equal(weights_of(sent), weights_of(planned))


@pytest.mark.parametrize(
    "config", [{"local-epochs": 5}, {"clip-norm": 2.0}, {"lr": "fast"}, {"lr": -1.0}]
)
def test_a_request_that_sites_cannot_meet_is_refused(simulate, config):
    with pytest.raises(InputError, match=next(iter(config))):
        simulate(strategy__name=Sending(config))


def test_such_a_request_is_refused_before_a_budget_is_charged(simulate, tmp_path):
    budget = Budget(5, 1e-4, path=tmp_path / "budget", neighbours="blank")
    with pytest.raises(InputError, match="local-epochs"):
        simulate(strategy__name=Sending({"local-epochs": 5}), privacy__budget=tmp_path / "budget")
    assert budget.remaining.epsilon == 5
