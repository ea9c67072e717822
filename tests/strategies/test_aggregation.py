from itertools import permutations

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedsim.clients.flower_apps import FlowerSites
from fedsim.engines.flower_internals import adopt_run
from fedsim.engines.local import LocalGrid
from fedsim.errors import ProtocolError
from fedsim.plan.modes import SiteContribution
from fedsim.strategies import FedAvg, FedProx, Scaffold


def content_of(arrays, weight):
    record = ArrayRecord({name: Array(np.asarray(value)) for name, value in arrays.items()})
    return RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": weight})})


def mean(values, weights=None):
    adopt_run()
    replies = [
        Message(content_of({"w": value}, weight), reply_to=Message(RecordDict(), site, "train"))
        for site, (value, weight) in enumerate(
            zip(values, weights or [1] * len(values), strict=True)
        )
    ]
    arrays, _ = FedAvg().aggregate_train(1, replies)
    return None if arrays is None else arrays["w"].numpy()


@pytest.mark.parametrize(
    ("values", "weights", "message"),
    [
        ([1.0, np.nan, 3.0], None, "Site 1's reply holds a value that is not finite"),
        ([1.0, 3.0], [2, -1], "Site 1: .* not negative"),
        ([np.ones(3), np.ones(1)], None, "Site 1's reply differs .* 'w'"),
    ],
)
def test_what_cannot_be_averaged_is_refused_by_site(values, weights, message):
    with pytest.raises(ProtocolError, match=message):
        mean(values, weights)


def test_no_examples_leave_the_model_as_it_is():
    assert mean([1.0, 3.0], [0, 0]) is None


def test_a_counter_stays_a_whole_scalar():
    np.testing.assert_array_equal(mean([3, 4]), np.asarray(4), strict=True)


def test_half_precision_survives_large_weights():
    found = mean([np.float16([2])] * 2, [40_000] * 2)
    np.testing.assert_array_equal(found, np.float16([2]), strict=True)


def test_the_order_of_arrival_does_not_matter():
    for order in permutations(np.float32([[1e8], [1], [-1e8]])):
        assert mean(order) == pytest.approx(1 / 3)


def run_under_flowers_loop(strategy, reply, sites):
    app = ClientApp()
    app.train()(lambda message, context: Message(reply(message, context.node_id), reply_to=message))
    first = ArrayRecord({"w": Array(np.zeros(1))})
    return strategy.start(LocalGrid(FlowerSites(app, range(sites))), first, num_rounds=1)


def test_fedprox_sends_its_term_under_flowers_loop():
    def reply(message, site):
        return content_of({"w": [message.content["config"]["proximal-mu"] + site]}, 1)

    result = run_under_flowers_loop(FedProx(mu=0.25, fraction_evaluate=0), reply, sites=2)
    assert result.arrays["w"].numpy() == pytest.approx([0.75])


def test_the_servers_variate_moves_by_the_share_of_all_sites():
    strategy = Scaffold(total_weight=10, fraction_evaluate=0)
    result = run_under_flowers_loop(
        strategy,
        lambda _, site: content_of({"w": [5.0], "control/w": [1.0 + 2 * site]}, 1),
        sites=2,
    )
    assert strategy.control == pytest.approx([0.4])
    assert list(result.arrays) == ["w"]


@pytest.mark.parametrize("vote_size", [0.0, 0.3])
def test_no_sites_contribution_is_longer_than_one(vote_size):
    updates = np.array([[0, 0], [np.nan, 1e6], [3e30, 4e30], [0.3, 0.4], [np.inf, 0]], np.float32)
    contribution = SiteContribution(clip_norm=2.0, vote_size=vote_size)
    vectors = contribution.clipped([*range(5)], updates, np.array([1, 1, 1, 0.5, 1])).vectors()
    assert np.linalg.norm(vectors, axis=1).max() <= 1 + 1e-12
    read = np.array([contribution.read(vector)[0] for vector in vectors])
    assert read == pytest.approx(np.array([[0, 0], [0, 0], [1.2, 1.6], [0.15, 0.2], [0, 0]]))
