"""Unmasked rounds whose replies are added up at the hosts."""

import tracemalloc

import numpy as np
import pytest

from fedsim.clients.host import Host
from fedsim.clients.messages import TRAIN
from fedsim.errors import TrainingError

UNMASKED = {
    "reproducible": True,
    "secure_aggregation__enabled": False,
    "partition": {"kind": "sizes", "sizes": [160, 100, 60, 50, 30]},
    "model__hidden": [8],
}
SITE_LEVEL = {"unit": "site", "noise": "central", "noise_multiplier": 0.1, "clip_norm": 0.2}
ONE_STEP = {"training": {"sampling_rate": 0.25, "learning_rate": 0.5}}


@pytest.fixture
def reply_counts(monkeypatch):
    """How many replies the host gives to each batch of training requests."""
    counts, handle = [], Host.handle

    def counting(self, messages):
        replies, entries = handle(self, messages)
        if messages[0].metadata.message_type == TRAIN:
            counts.append(len(replies))
        return replies, entries

    monkeypatch.setattr(Host, "handle", counting)
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"faults": {"dropout": 0.3, "poison": [{"site": "site-2", "scale": 3}]}},
        {"faults__stragglers": 0.5, "round_timeout": 20},
        {"strategy__name": "scaffold", "faults__dropout": 0.3},
        {"strategy__name": "fednova"},
        {"strategy__name": "fedadam"},
        {"strategy__name": "fedbuff", "strategy__buffer": 3, "clock__spread": 3},
        {"privacy__noise": "central", **ONE_STEP},
        {"privacy": {**SITE_LEVEL, "clip_quantile": 0.5}, "strategy__fraction": 0.6},
        {"privacy": {**SITE_LEVEL, "noise": "local"}},
    ],
    ids=str,
)
def test_a_hosts_one_sum_gives_the_run_that_its_sites_own_replies_do(
    simulate, weights_of, reply_counts, settings
):
    summed = simulate(tap=None, **UNMASKED, **settings)
    assert set(reply_counts) == {1}
    apart = simulate(tap=lambda grid: grid, **UNMASKED, **settings)
    assert max(reply_counts) > 1
    np.testing.assert_allclose(weights_of(summed), weights_of(apart), atol=2e-6)
    assert summed.privacy == apart.privacy
    counted = {"status", "participants", "dropped_sites", "bytes", "epsilon"}
    for one, other in zip(summed.rounds, apart.rounds, strict=True):
        assert one.model_dump(include=counted) == other.model_dump(include=counted)


def test_a_strategy_that_reads_each_update_gets_each(simulate, reply_counts):
    simulate(tap=None, strategy__name="median", **UNMASKED)
    assert set(reply_counts) == {5}


def test_a_site_that_diverges_is_named(simulate):
    def ruin(weights, start):
        return weights * float("nan")

    with pytest.raises(TrainingError, match=r"site 'site-.' has no usable update"):
        simulate(tap=None, training__correction=ruin, **UNMASKED)


@pytest.mark.parametrize("privacy", [{"epsilon": float("inf")}, SITE_LEVEL])
def test_a_rounds_memory_does_not_grow_with_its_cohort(simulate, privacy):
    def peak(sites):
        settings = {**UNMASKED, "partition": {"sites": sites}, "model__hidden": [500, 500]}
        tracemalloc.start()
        try:
            simulate(tap=None, rounds=1, privacy=privacy, **settings)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model_bytes = 4 * 500 * 500
    peak(2)  # which imports
    assert peak(40) - peak(4) < model_bytes
