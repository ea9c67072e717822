"""A plain Flower ClientApp, with our mod, behind the secure Grid."""

from itertools import combinations, product

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy
from flwr.serverapp.strategy import FedAvg
from scipy import stats

from fedsim.clients.flower_apps import FlowerSites
from fedsim.clients.masking import MASKED, masking_mod, stage_of
from fedsim.clients.messages import MASKING, VALUES, Failure
from fedsim.engines.grid import WrappedGrid
from fedsim.engines.local import LocalGrid
from fedsim.errors import InputError
from fedsim.federation import secure_grid
from fedsim.federation.secure_grid import SecureGrid
from fedsim.plan.aggregation import Aggregation
from fedsim.strategies.mean import senders_of

STAGES = ("keys", "shares", "input", "unmask")


class Lossy(WrappedGrid):
    def __init__(self, inner, drops):
        super().__init__(inner)
        self.drops, self.seen = drops, []

    def exchange(self, messages, timeout):
        sent = [m for m in messages if self.drops.get(m.metadata.dst_node_id) != stage_of(m)]
        replies = self.forward(sent, timeout)
        self.seen += replies
        return replies


def network(updates, weights, drops=None):
    app = ClientApp(mods=[masking_mod])

    @app.train()
    def train(message, context):
        site = context.node_config["partition-id"]
        content = {
            "arrays": ArrayRecord({"w": Array(np.asarray(updates[site]))}),
            "metrics": MetricRecord({"num-examples": weights[site], "loss": float(site)}),
            "extra": ConfigRecord({"hospital": f"secret {site}"}),
        }
        return Message(RecordDict(content), reply_to=message)

    return Lossy(LocalGrid(FlowerSites(app, range(len(updates)))), drops or {})


def masked_round(grid, **terms):
    messages = [Message(RecordDict(), site, "train") for site in grid.get_node_ids()]
    return SecureGrid(grid, Aggregation(**terms)).send_and_receive(messages)


def mean_of(reply):
    return reply.content["arrays"]["w"].numpy()


def check_pattern(sites, drops, **terms):
    rng = np.random.default_rng(sites)
    updates, weights = rng.normal(size=(sites, 5)), rng.integers(1, 1000, sites).tolist()
    (reply,) = masked_round(network(updates, weights, drops), **terms)
    counted = [site for site in range(sites) if drops.get(site, "unmask") == "unmask"]
    plain = np.average(updates[counted], axis=0, weights=np.array(weights)[counted])
    assert np.abs(mean_of(reply) - plain).max() < 1e-6
    assert senders_of(reply) == counted
    assert reply.content["metrics"]["num-examples"] == sum(weights[site] for site in counted)


@pytest.mark.parametrize(("sites", "threshold"), [(2, 2), (3, 2), (5, 3)])
def test_the_masked_mean_is_the_plain_one_for_every_pattern_of_dropouts(sites, threshold):
    for lost in range(sites - threshold + 1):
        for who, when in product(combinations(range(sites), lost), product(STAGES, repeat=lost)):
            check_pattern(sites, dict(zip(who, when, strict=True)), threshold=threshold)


@pytest.mark.parametrize("seed", range(3))
def test_the_masked_mean_is_the_plain_one_on_the_sparse_graph(seed):
    assert not Aggregation().graph_for(60).complete
    rng = np.random.default_rng(seed)
    lost = rng.choice(60, 20, replace=False).tolist()
    check_pattern(60, {site: STAGES[rng.integers(4)] for site in lost})


@pytest.mark.parametrize("stage", STAGES)
def test_ten_sites_stand_three_dropouts_and_abort_at_four(stage):
    check_pattern(10, dict.fromkeys(range(3), stage))
    (reply,) = masked_round(network(np.ones((10, 2)), [1] * 10, dict.fromkeys(range(4), stage)))
    assert reply.error.code == Failure.ABORTED
    assert FedAvg().aggregate_train(1, [reply]) == (None, None)


def test_inputs_that_come_in_waves_give_the_same_mean(monkeypatch):
    monkeypatch.setattr(secure_grid, "WAVE_BYTES", 1)
    check_pattern(7, {1: "input", 4: "shares"})


def test_what_the_server_receives_is_uniform_and_holds_no_count_or_loss():
    grid = network(np.zeros((3, 20_000)), [7, 8, 9])
    (reply,) = masked_round(grid)
    assert reply.content["metrics"]["loss"] == pytest.approx((8 + 2 * 9) / 24)
    assert {name for seen in grid.seen for name in seen.content} == {MASKING, MASKED}
    assert "extra" not in reply.content

    def is_uniform(words):
        return stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-6

    inputs = [each.content[MASKED][VALUES].numpy() for each in grid.seen if MASKED in each.content]
    assert [is_uniform(words) for words in inputs] == [True] * 3
    assert not is_uniform(sum(inputs) >> np.uint64(1))


@pytest.mark.parametrize(("value", "weight"), [(20.0, 1), (1e5, 1000), (0.5, 60_000)])
def test_large_values_and_weights_are_not_clipped(value, weight):
    (reply,) = masked_round(network(np.full((3, 2), value), [weight] * 3))
    assert mean_of(reply) == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(
    ("update", "weight"), [([np.nan], 1), ([1e15], 1), ([1.0], -1), ([1.0, 1.0], 1)]
)
def test_an_update_that_cannot_be_summed_is_left_out_and_never_clipped(update, weight):
    (reply,) = masked_round(network([[1.0], [3.0], update], [1, 1, weight]))
    assert (mean_of(reply), senders_of(reply)) == (pytest.approx([2.0]), [0, 1])


def test_sites_of_no_weight_give_no_reply():
    assert masked_round(network(np.ones((3, 2)), [0, 0, 0])) == []


def test_the_mod_never_answers_unmasked():
    grid = network(np.ones((2, 2)), [1, 1])
    (reply,) = grid.inner.send_and_receive([Message(RecordDict(), 0, "train")])
    assert reply.error.code == Failure.REFUSED


def test_flowers_own_strategy_and_loop_run_over_it():
    grid = SecureGrid(network([[1.0], [2.0], [6.0]], [2, 1, 1]))
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(), num_rounds=2)
    assert result.arrays["w"].numpy() == pytest.approx([2.5])


class Picky(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies)[:2])


@pytest.mark.parametrize(
    "make",
    [
        *(strategy.FedMedian, strategy.FedTrimmedAvg, strategy.Krum, strategy.MultiKrum),
        *(strategy.Bulyan, Picky),
        lambda: strategy.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 3),
    ],
)
def test_a_strategy_that_may_need_single_updates_is_refused_before_any_is_asked_for(make):
    sites = network([[1.0], [1.0], [60.0]], [1, 1, 1])
    with pytest.raises(InputError, match="only their weighted mean"):
        make().start(SecureGrid(sites), ArrayRecord(), num_rounds=1)
    with pytest.raises(InputError, match="only their weighted mean"):
        make().configure_train(1, ArrayRecord(), ConfigRecord(), SecureGrid(sites))
    assert sites.seen == []


def test_a_subclass_runs_if_it_only_configures_or_says_that_the_mean_will_do():
    class Scheduled(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

    class Declared(Picky):
        needs_only_mean = True

    for kind in (Scheduled, Declared):
        grid = SecureGrid(network([[1.0], [2.0], [6.0]], [1, 1, 1]))
        result = kind(fraction_evaluate=0).start(grid, ArrayRecord(), num_rounds=1)
        assert result.arrays["w"].numpy() == pytest.approx([3.0])


def test_pushed_messages_can_be_pulled():
    grid = SecureGrid(network([[1.0], [3.0]], [1, 1]))
    ids = grid.push_messages([Message(RecordDict(), site, "train") for site in range(2)])
    assert [mean_of(reply).tolist() for reply in grid.pull_messages(ids)] == [[2.0]]
    assert grid.pull_messages(ids) == []
