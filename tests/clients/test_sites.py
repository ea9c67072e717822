"""What real sites release, measured from outside through their messages."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from flwr.app import Array, ConfigRecord, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsim.clients import messages as wire
from fedsim.clients.flattening import form_from_text
from fedsim.clients.journal import Journal
from fedsim.clients.site import Sites
from fedsim.engines.flower_internals import adopt_run
from fedsim.engines.grid import WrappedGrid
from fedsim.engines.local import LocalGrid
from fedsim.errors import ProtocolError
from fedsim.federation.secure_grid import SecureGrid
from fedsim.plan.aggregation import Aggregation

WIDTH = 4000
UNMASKED = {"secure_aggregation__enabled": False}


def first_output(outputs, targets):
    """Its gradient for a row is that row's features."""
    return outputs[:, 0]


def probe(inputs):
    return torch.nn.Linear(inputs, 1, bias=False)


@pytest.fixture
def open_sites(small_study):
    def make(features, *, sites=2, **settings):
        rows = {f"s{n}": (features, np.arange(len(features)) % 2) for n in range(sites)}
        study = small_study(
            rows,
            data__test_fraction=0,
            data__classes=[0, 1],
            model__factory=probe,
            training__loss=first_output,
            **settings,
        )
        journal, population = Journal(), study.population
        hosted = Sites(
            study.plan, range(sites), population.train, population.test, b"k" * 32, study.encoder
        )
        return study.plan, LocalGrid(hosted, journal), journal

    return make


def requests(sites, width, number=1, purpose=wire.TRAIN, **config):
    arrays = wire.pack({wire.VALUES: np.zeros(width, np.float32)})
    content = RecordDict({wire.ARRAYS: arrays, wire.CONFIG: ConfigRecord(config)})
    adopt_run()
    return [Message(content, site, purpose, group_id=str(number)) for site in sites]


def values(reply):
    return wire.unpack(reply.content[wire.ARRAYS][wire.VALUES]).astype(np.float64)


def has_deviation(sample, deviation):
    """A two-sided test of the variance, with a false alarm once in a million."""
    tail = stats.chi2.cdf(np.sum((sample / deviation) ** 2), sample.size)
    return 5e-7 < tail < 1 - 5e-7


def assert_deviation(sample, deviation):
    assert has_deviation(sample, deviation)
    assert not has_deviation(sample, deviation * 0.85)
    assert not has_deviation(sample, deviation * 1.15)


def test_the_noise_in_an_update_is_the_noise_booked(open_sites):
    _, grid, journal = open_sites(
        np.zeros((40, WIDTH), np.float32), privacy__clip_norm=0.7, **UNMASKED
    )
    first, second = map(values, grid.send_and_receive(requests([0, 1], WIDTH)))
    (event,) = journal.events(0, wire.TRAIN)
    deviation = (
        0.5 * 0.7 * event.noise_multiplier * np.sqrt(event.count) / (event.sampling_rate * 40)
    )
    assert_deviation(first, deviation)
    assert_deviation(first - second, deviation * np.sqrt(2))
    spacing = np.diff(np.unique(first)).min()
    assert np.log2(spacing) % 1 == 0
    assert deviation / 4000 < spacing < deviation / 500


def test_rows_are_sampled_independently_at_the_rate_booked(open_sites):
    rows, steps = 1000, 10
    settings = {"privacy__noise_multiplier": 0.001, "training__local_steps": steps, **UNMASKED}
    _, grid, journal = open_sites(np.eye(rows, dtype=np.float32), **settings)
    (reply,) = grid.send_and_receive(requests([0], rows))
    (event,) = journal.events(0, wire.TRAIN)
    draws = np.rint(-values(reply) * event.sampling_rate * rows / 0.5)
    for rate, fits in [(event.sampling_rate, True), (0.2, False), (0.3, False)]:
        assert (stats.binomtest(int(draws.sum()), rows * event.count, rate).pvalue > 1e-6) == fits
    # Shuffled batches would use every row two or three times.
    assert draws.var() == pytest.approx(steps * 0.25 * 0.75, rel=0.25)


def test_a_users_seeding_does_not_repeat_the_noise(open_sites):
    _, grid, _ = open_sites(np.zeros((8, 50), np.float32), **UNMASKED)
    updates = []
    for number in (1, 2):
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        updates += map(values, grid.send_and_receive(requests([0, 1], 50, number)))
    assert len({update.tobytes() for update in updates}) == 4


class Silencing(WrappedGrid):
    def __init__(self, inner, silent):
        super().__init__(inner)
        self.silent = silent

    def exchange(self, messages, timeout):
        at_input = wire.ARRAYS in messages[0].content
        sent = [m for m in messages if not (at_input and m.metadata.dst_node_id in self.silent)]
        return self.forward(sent, timeout)


SHARED = {"privacy__noise": "shared", "training__local_steps": None}


@pytest.mark.parametrize("survivors", [10, 9, 8, 7])
@pytest.mark.parametrize("unit", ["record", "site"])
def test_an_unmasked_sum_has_at_least_the_noise_booked(open_sites, survivors, unit):
    features = np.zeros((4, WIDTH), np.float32)
    plan, grid, journal = open_sites(
        features, sites=10, **SHARED, privacy__unit=unit, privacy__clip_norm=0.7
    )
    secure = SecureGrid(Silencing(grid, range(survivors, 10)), plan.aggregation)
    (reply,) = secure.send_and_receive(requests(range(10), WIDTH, **{wire.CLIP_NORM: 0.7}))
    in_clip_norms = (
        values(reply) * survivors * (plan.mode.gradient_unit / 0.7 if unit == "record" else 1)
    )
    (event,) = journal.events(0, wire.TRAIN)
    # Six shares make the noise booked, so even seven survivors have a colluder's share to spare.
    assert_deviation(in_clip_norms, event.noise_multiplier * np.sqrt(survivors / 6))


@pytest.mark.parametrize("terms", [{"threshold": 6}, {"cohort": 4}])
def test_sites_refuse_a_sum_with_too_little_shared_noise(open_sites, terms):
    _, grid, journal = open_sites(np.zeros((4, 3), np.float32), sites=10, **SHARED)
    secure = SecureGrid(grid, Aggregation(threshold=terms.get("threshold"), noise="shared"))
    (reply,) = secure.send_and_receive(requests(range(terms.get("cohort", 10)), 3))
    assert reply.has_error()
    assert journal.events(0, wire.TRAIN) == ()


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"number": 1}, "fresh noise"),
        ({"number": 0}, "The plan has no"),
        ({"number": 4}, "The plan has no"),
        ({"number": "x"}, "which round"),
        ({"number": 0, "purpose": wire.SCALES}, "The plan has no"),
        ({"number": 2, "purpose": "evaluate"}, "The plan has no"),
        ({"number": 2, "width": 7}, "finite numbers"),
    ],
)
def test_a_site_answers_only_the_plan_and_only_once(open_sites, request_, reason):
    _, grid, journal = open_sites(np.zeros((4, 3), np.float32), **UNMASKED)
    grid.send_and_receive(requests([0], 3))
    (reply,) = grid.send_and_receive(requests([0], **{"width": 3, **request_}))
    assert reason in reply.error.reason
    assert journal.count(0, wire.TRAIN) == 1


def test_a_site_does_not_answer_unmasked_when_the_plan_masks(open_sites):
    _, grid, _ = open_sites(np.zeros((4, 3), np.float32))
    (reply,) = grid.send_and_receive(requests([0], 3))
    assert "secure aggregation" in reply.error.reason


@given(
    st.sampled_from(["float32", "float64", "uint64", "bool"]),
    st.lists(st.integers(0, 3), max_size=3),
)
def test_our_arrays_are_flowers_arrays(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    for found in (
        wire.pack({"a": array})["a"].numpy(),
        wire.unpack(Array(array)),
        wire.unpack(Array(array.T.copy().T)),
    ):
        np.testing.assert_array_equal(found, array, strict=True)


@given(
    st.sampled_from(["float32", "object", "x", "V8"]), st.binary(max_size=12), st.integers(0, 140)
)
def test_malformed_arrays_and_forms_raise_only_protocol_errors(dtype, junk, cut):
    whole = Array(np.zeros(3, np.float32)).data
    with contextlib.suppress(ProtocolError):
        array = Array(dtype, (3,), "numpy.ndarray", whole[:cut] + junk + whole[cut + len(junk) :])
        assert wire.unpack(array).dtype.kind in "biuf"
    with pytest.raises(ProtocolError):
        form_from_text(
            f'[{{"record": "a", "key": "b", "dtype": "{dtype}", "shape": [-{cut + 1}]}}]'
        )


def test_training_a_dense_model_leaves_opacus_unloaded():
    program = """
import sys
import fedsim.clients.training.rounds
assert "opacus" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
