"""Strategies in whole runs, on objectives whose optimum is known."""

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower

from fedsim.clients import messages as wire
from fedsim.clients.training.algorithm import ControlVariates, SiteRound
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import InputError
from fedsim.strategies import FedAvg

# Site i's loss is curvature x (w - centre)^2 / 2.
CURVATURES, CENTRES, ROWS = (
    np.array([0.2, 1, 3, 0.5, 2]),
    np.array([4, 2, -3, 3, -1]),
    [2, 4, 2, 6, 2],
)
OPTIMUM = np.average(CENTRES, weights=CURVATURES * ROWS)


class Quadratic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return rows[:, :1] * (self.w - rows[:, 1:]) ** 2 / 2


@pytest.fixture
def minimise(simulate, weights_of):
    sites = {
        f"s{number}": (np.tile(np.float32(site), (rows, 1)), np.arange(rows) % 2)
        for number, (*site, rows) in enumerate(zip(CURVATURES, CENTRES, ROWS, strict=True))
    }

    def run(**settings):
        defaults = {
            "rounds": 40,
            "data__test_fraction": 0,
            "model__factory": Quadratic,
            "training": {"sampling_rate": 1, "local_steps": 5, "learning_rate": 0.1},
            "training__loss": lambda outputs, targets: outputs[:, 0],
            "privacy__epsilon": float("inf"),
        }
        return float(weights_of(simulate(sites, **{**defaults, **settings}))[0])

    return run


@pytest.mark.parametrize(
    "conditions",
    [
        {"secure_aggregation__enabled": False},
        {"faults__dropout": 0.25, "secure_aggregation__threshold": 3},
        {"strategy__fraction": 0.6, "faults__stragglers": 0.2, "round_timeout": 1},
    ],
)
def test_scaffold_reaches_the_optimum_where_fedavg_stalls(minimise, conditions):
    assert minimise(strategy__name="scaffold", **conditions) == pytest.approx(OPTIMUM, abs=2e-3)
    assert abs(minimise(**conditions) - OPTIMUM) > 0.1


def test_fedprox_with_no_pull_is_fedavg_exactly(simulate, weights_of):
    plain, none, some = (
        weights_of(simulate(reproducible=True, strategy=strategy))
        for strategy in ({}, {"name": "fedprox", "mu": 0}, {"name": "fedprox", "mu": 1})
    )
    np.testing.assert_array_equal(plain, none)
    assert np.abs(plain - some).max() > 1e-3


def test_a_users_correction_can_be_fedprox(simulate, weights_of):
    own = simulate(reproducible=True, training__correction=lambda now, start: now - start)
    built_in = simulate(reproducible=True, strategy={"name": "fedprox", "mu": 1})
    assert weights_of(own) == pytest.approx(weights_of(built_in), abs=1e-3)


def test_a_variate_is_the_mean_gradient_over_all_steps():
    def site(server, own):
        vectors, state = {"control": np.float32([server])}, {"control": np.float32([own])}
        return SiteRound(1, np.float32([1]), np.full(6, 0.1), {}, vectors, state)

    reply = ControlVariates().after(site(0, 0), np.float32([0.4 - 1]))
    assert reply.sent["control"] == reply.state["control"] == pytest.approx([1])
    assert ControlVariates().before(site(0.25, 1)).offset == pytest.approx([-0.75])


def test_the_variates_change_is_masked_too(simulate):
    seen = []

    class Tap(WrappedGrid):
        def exchange(self, messages, timeout):
            seen.extend(replies := self.forward(messages, timeout))
            return replies

    simulate(strategy__name="scaffold", tap=Tap)
    assert seen
    assert not any(wire.ARRAYS in reply.content for reply in seen)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_flowers_server_optimisers_learn_under_masking(simulate, name):
    assert simulate(strategy__name=name, rounds=6, reproducible=True).metrics["auc"] > 0.9


@pytest.mark.parametrize("poison", [{"scale": -30}, {"flip_labels": True, "scale": 10}])
def test_robust_strategies_resist_a_poisoning_site(simulate, poison):
    def auc(name):
        return simulate(
            reproducible=True,
            partition__sites=7,
            privacy__epsilon=float("inf"),
            secure_aggregation__enabled=False,
            faults__poison=[{"site": "site-1", **poison}],
            strategy__name=name,
        ).metrics["auc"]

    assert auc("fedavg") < 0.6
    assert min(map(auc, ["median", "trimmed_mean", "krum"])) > 0.85


class Halfway(FedAvg):
    def next_model(self, server_round, mean, total):
        return wire.pack({name: array.numpy() / 2 for name, array in mean.items()})


def test_a_users_strategy_plugs_in_once_it_is_declared(simulate, weights_of):
    with pytest.raises(InputError, match="needs_only_mean"):
        simulate(strategy__name=Halfway())
    settings = {"rounds": 1, "reproducible": True}
    own = simulate(strategy={"name": Halfway(), "needs_only_mean": True}, **settings)
    assert weights_of(own) == pytest.approx(weights_of(simulate(**settings)) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy__name": "median"}, "masking hides"),
        ({"strategy__name": "fedprocs"}, "Did you mean 'fedprox'"),
        ({"strategy__name": "no_such_module:Strategy"}, "Cannot import"),
        ({"strategy__name": "scaffold", "training__momentum": 0.9}, "plain SGD"),
        ({"strategy__name": flower.FedAvg(min_available_nodes=9)}, "wait for ever"),
        ({"strategy__options": {"fraction": 1}}, "cannot make FedAvg"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused_before_the_run(small_study, settings, message):
    with pytest.raises(InputError, match=message):
        small_study(**settings)
