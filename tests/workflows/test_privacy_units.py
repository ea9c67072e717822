"""Shared and central noise, and privacy for people and for whole sites."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from fedsim.dp import accounting
from fedsim.workflows.audit.runs import tap

ONE_STEP = {"training__local_steps": None}
WIDTH = 3000


def test_shared_noise_beats_local_noise_over_many_sites(simulate):
    def loss(noise):
        return simulate(
            reproducible=True,
            rounds=15,
            training={},
            privacy={"epsilon": 0.3, "noise": noise},
            partition__sites=20,
            data__generate={"rows": 1000, "features": 20, "test_rows": 1000},
        ).metrics["auc"]

    local, shared, central = map(loss, ["local", "shared", "central"])
    assert local + 0.05 < shared
    assert shared == pytest.approx(central, abs=0.04)


def test_the_result_says_what_is_left_if_masking_fails(simulate):
    privacy = simulate(privacy__noise="shared", partition__sites=10, **ONE_STEP).privacy
    (event,) = privacy.events
    alone = type(event)(
        sampling_rate=event.sampling_rate,
        noise_multiplier=event.noise_multiplier / math.sqrt(6),
        count=3,
    )
    assert privacy.epsilon_if_masking_fails == pytest.approx(
        accounting.epsilon([alone], delta=1e-5)
    )
    assert "rests on the masking" in privacy.holds_against


@pytest.fixture
def one_round(simulate, weights_of):
    """The weights after one round, in which a row's gradient is its features."""

    def zeros(inputs):
        layer = torch.nn.Linear(inputs, 1, bias=False)
        torch.nn.init.zeros_(layer.weight)
        return layer

    def run(rows, **settings):
        result = simulate(
            rows,
            rounds=1,
            data__test_fraction=0,
            data__classes=[0, 1],
            model__factory=zeros,
            training={"sampling_rate": 1, "learning_rate": 1, "loss": lambda out, _: out[:, 0]},
            **settings,
        )
        return weights_of(result), result

    return run


def blank_sites(count):
    return {f"s{n}": (np.zeros((2, WIDTH), np.float32), np.arange(2)) for n in range(count)}


def test_a_trusted_server_adds_the_noise_booked(one_round):
    weights, result = one_round(blank_sites(4), privacy__noise="central", privacy__clip_norm=0.7)
    booked = result.privacy.events[0].noise_multiplier * 0.7 / 8
    assert weights.std() == pytest.approx(booked, rel=0.07)


def test_an_empty_secret_cohort_is_noised_charged_and_not_shown(one_round):
    weights, result = one_round(
        blank_sites(4),
        privacy__unit="site",
        privacy__noise="central",
        strategy__fraction=1e-3,
        privacy__noise_multiplier=1.0,
        reproducible=True,
    )
    assert weights.std() == pytest.approx(1.0 / (4 * 1e-3), rel=0.07)
    (record,) = result.rounds
    assert (record.participants, record.dropped, record.bytes) == (None, None, None)
    assert {site.events for site in result.privacy.sites} == {result.privacy.events}
    assert result.privacy.events[0].sampling_rate == 1e-3


@pytest.mark.parametrize(("weighting", "most"), [(None, 0.1), ("size", 0.991)])
def test_a_large_site_moves_the_model_no_further_than_its_noise_allows(one_round, weighting, most):
    sites = {f"s{n}": (np.zeros((1, WIDTH), np.float32), np.array([0])) for n in range(9)}
    sites["large"] = (np.tile(np.eye(1, WIDTH, dtype=np.float32) * 50, (991, 1)), np.ones(991, int))
    weights, _ = one_round(
        sites,
        privacy__unit="site",
        privacy__noise="central",
        privacy__noise_multiplier=0.001,
        strategy__weighting=weighting,
    )
    assert -weights[0] == pytest.approx(most, rel=0.01)
    assert weights[1:].std() == pytest.approx(0.001 * most, rel=0.07)


@pytest.mark.parametrize(
    "settings",
    [{"privacy__clip_quantile": 0.5}, {"training__weight_decay": 0.5, "model__kind": "mlp"}],
)
def test_blanking_a_sites_rows_takes_all_that_it_adds_away(simulate, settings):
    def first_sites_vector(target):
        vectors = []

        def watch(messages, send):
            replies = send(messages)
            vectors.append(replies[0].content["arrays"]["values"].numpy())
            return replies

        rows = pd.DataFrame({"site": [*"aabb"], "x": [1.0] * 4, "y": [target, target, 0, 1]})
        data = {"target": "y", "site_column": "site", "classes": [0, 1], "test_fraction": 0}
        simulate(
            rows,
            tap=tap(watch),
            rounds=1,
            data=data | {"columns": {"x": {"bounds": [0, 1]}}},
            training={"sampling_rate": 1, "learning_rate": 1},
            privacy={"unit": "site", "noise": "central", "clip_norm": 1e-3},
            secure_aggregation__enabled=False,
            **settings,
        )
        return vectors[0]

    assert np.linalg.norm(first_sites_vector(1)) == pytest.approx(1)
    assert not first_sites_vector(None).any()


@pytest.mark.parametrize("first_norm", [0.01, 30.0])
def test_the_clip_norm_adapts_to_the_updates(simulate, first_norm):
    from fedsim.engines.grid import WrappedGrid

    norms = []

    class Tap(WrappedGrid):
        def exchange(self, messages, timeout):
            norms.extend(m.content["config"]["clip-norm"] for m in messages[:1])
            return self.forward(messages, timeout)

    result = simulate(
        tap=Tap,
        reproducible=True,
        rounds=60,
        partition__sites=100,
        strategy__fraction=0.3,
        data__generate__rows=1000,
        privacy={
            "unit": "site",
            "noise": "central",
            "clip_quantile": 0.5,
            "clip_norm": first_norm,
            "epsilon": 8,
        },
    )
    assert 0.1 < norms[-1] < 0.6
    assert result.metrics["auc"] > 0.9


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_one_person_with_500_rows_moves_a_step_by_the_clip_norm_at_most(
    simulate, weights_of, noise
):
    def step(value):
        rows = pd.DataFrame(
            {
                "x": [value] * 500 + [0.0] * 39,
                "y": ["b"] * 500 + ["a", "b", "a"] * 13,
                "who": ["heavy"] * 500 + [f"p{n}" for n in range(39)],
                "site": ["one"] * 519 + ["two"] * 20,
            }
        )
        result = simulate(
            rows,
            reproducible=True,
            rounds=1,
            data={
                "target": "y",
                "person_column": "who",
                "site_column": "site",
                "test_fraction": 0,
                "columns": {"x": {"bounds": [-1, 1]}},
            },
            training={"sampling_rate": 1, "learning_rate": 1},
            privacy={"unit": "person", "noise": noise, "noise_multiplier": 1e-3, "clip_norm": 0.1},
        )
        assert [site.rows for site in result.privacy.sites] == [20, 20]
        return weights_of(result) * 40

    # From one extreme to the other is one removal and one addition.
    assert 0.1 < np.linalg.norm(step(1.0) - step(-1.0)) <= 2 * 0.1 * (1 + 1e-3)


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_a_person_at_several_sites_counts_at_those_declared_and_is_the_headline(simulate, noise):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "x": rng.normal(size=200),
            "y": rng.choice(["a", "b"], 200),
            "who": np.arange(200) // 2,
            "site": np.tile(["a", "b", "c", "d"], 50),
        }
    )
    settings = {
        "data": {
            "target": "y",
            "classes": ["a", "b"],
            "person_column": "who",
            "site_column": "site",
        },
        "privacy__noise": noise,
        **ONE_STEP,
    }
    capped = simulate(rows, **settings)
    assert capped.privacy.unit == "person"
    assert any(note.startswith("100 rows add nothing") for note in capped.notes)
    privacy = simulate(rows, privacy__max_sites_per_person=2, **settings).privacy
    assert 2.97 < privacy.epsilon <= 3
    if noise == "local":
        two_sites = [*privacy.sites[0].events, *privacy.sites[1].events]
        assert privacy.epsilon == pytest.approx(accounting.epsilon(two_sites, delta=1e-5))
