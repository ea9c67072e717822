"""Boosting's sums at a site: their bound, their cache, and requests that do not fit."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedsim.boosting.ensemble import DEPTH, Ensemble, Scorer
from fedsim.boosting.queries import LeafSums, ScoreSum, TableGradient, bins_of, packed
from fedsim.clients import messages as wire
from fedsim.computations.boosting.coordinator import module_from
from fedsim.core.execution import opened
from fedsim.dp.queries import CodedTable, Factored, Query
from fedsim.dp.queries.query import STEPS_PER_UNIT, clipped_steps, on_grid
from fedsim.errors import InputError, ProtocolError
from fedsim.models import outputs_of
from fedsim.workflows.simulation import Simulation

ODD = [0.0, 1e-9, 0.3, -1.0, 7.0, 1e300, np.inf, np.nan]


class Given(Query):
    """Adds whatever it is told to."""

    bound: float = 1.0

    @property
    def shape(self):
        return (5, 2)

    @property
    def l2_bound(self):
        return self.bound

    def per_row(self, rows, public):
        own = rows.numbers("row").astype(int)
        picks, weights = public["picks"][:, own], public["weights"][:, own]
        return Factored([public["first"], public["second"]], picks, weights, public["reach"][own])


def given_arrays(seed, rows, odd=0.0):
    random = np.random.default_rng(seed)

    def draw(*shape):
        return np.where(
            random.random(shape) < odd, random.choice(ODD, shape), random.normal(size=shape)
        )

    picks = random.integers(5 if odd else 3, size=(2, rows)).astype(np.uint8)
    arrays = {"first": draw(3, 2) / 3, "second": draw(4, 3) / 3, "picks": picks}
    return arrays | {"weights": draw(2, rows), "reach": draw(rows)}


def table_of(rows, **more):
    return CodedTable(pd.DataFrame({"row": rows}), **more)


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.2, 0.6]), st.sampled_from([0.01, 1.0, 30.0]))
def test_one_unit_moves_a_factored_sum_by_at_most_its_bound(seed, odd, bound):
    public, query = given_arrays(seed, 12, odd), Given(bound=bound)
    persons = np.arange(12) // 3
    for own in (np.arange(12), persons):
        whole = clipped_steps(query, table_of(np.arange(12), persons=own), public)
        for unit in np.unique(own):
            rest = np.flatnonzero(own != unit)
            without = clipped_steps(query, table_of(rest, persons=own[rest]), public)
            assert np.linalg.norm(whole - without) <= STEPS_PER_UNIT


def test_a_factored_sum_is_that_of_the_clipped_products_at_each_party():
    public, owners = given_arrays(0, 200), np.arange(200) % 3
    features = np.hstack(
        [on_grid(public[n])[p] for n, p in zip(("first", "second"), public["picks"], strict=True)]
    )
    products = features[:, :, None] * public["weights"].T[:, None, :]
    sizes = np.maximum(np.linalg.norm(public["weights"], axis=0), public["reach"])
    lengths = sizes * np.linalg.norm(features, axis=1) / 0.8
    assert (lengths > 1).any() and (lengths < 1).any()
    clipped = products.reshape(200, -1) / np.maximum(lengths, 1)[:, None]
    found = clipped_steps(Given(bound=0.8), table_of(range(200), owners=owners, parties=3), public)
    for party in range(3):
        expected = clipped[owners == party].sum(axis=0)
        assert found[party] * 0.8 / STEPS_PER_UNIT == pytest.approx(expected, abs=1e-4)


def test_a_person_adds_the_mean_of_all_their_rows():
    public = given_arrays(0, 4)
    apart = clipped_steps(Given(), table_of(range(4)), public)
    together = clipped_steps(Given(), table_of(range(4), persons=np.zeros(4, int)), public)
    assert together == pytest.approx(apart / 4, abs=10) and np.abs(together).max() > 1e5


def test_factors_of_another_shape_than_the_querys_are_refused():
    with pytest.raises(InputError, match="wrong shape"):
        clipped_steps(Given(), table_of([0]), given_arrays(0, 1) | {"first": np.ones((3, 3))})


@pytest.fixture(scope="module")
def site(boosted_study, loans):
    study = boosted_study(loans(2000))
    return study.encoder, study.population.train.table(study.encoder.layout)


def random_model(encoder, trees, seed=0):
    random, bins = np.random.default_rng(seed), bins_of(encoder)
    orders = np.concatenate([random.permutation(size) for size in bins])
    tables, columns = random.normal(size=(bins.sum(), 1)), random.integers(5, size=(9, DEPTH))
    cuts, leaves = random.integers(bins[columns]), random.normal(size=(9, 2**DEPTH, 1)) / 5
    return Ensemble(bins, np.ones(1), tables, orders, columns[:trees], cuts[:trees], leaves[:trees])


def test_a_site_answers_the_same_with_and_without_its_cache(site):
    encoder, table = site
    kept, query = CodedTable(table), LeafSums(encoder=encoder, trees=2)
    for trees, seed in [(2, 0), (4, 0), (9, 0), (4, 0), (6, 1), (6, 0)]:
        public = random_model(encoder, trees, seed).sent()
        fresh = clipped_steps(query, CodedTable(table), public)
        assert fresh.any() and (clipped_steps(query, kept, public) == fresh).all()


def test_the_saved_module_scores_as_the_sites_do(site):
    encoder, table = site
    model, features = random_model(encoder, 9), encoder.features(table)
    outputs = outputs_of(module_from(model, encoder), features)
    scores = Scorer(features.T.astype(np.uint8)).scores(model)[0]
    assert outputs[:, 1] - outputs[:, 0] == pytest.approx(scores, abs=1e-5)


def test_no_label_is_clipped_more_than_another(site):
    """So the gradient of the true model has a mean of zero, however rare the outcome."""
    encoder, table = site
    model = Ensemble.constant(bins_of(encoder), np.log([0.02 / 0.98]))
    public = model.sent() | packed([np.eye(size) for size in (*model.bins, 1)])
    no, yes = (
        clipped_steps(
            TableGradient(encoder=encoder),
            CodedTable(table.assign(bad=pd.Categorical([label] * len(table), ["0", "1"]))),
            public,
        )
        for label in "01"
    )
    assert np.abs(0.98 * no + 0.02 * yes).max() < 1e-4 * np.abs(yes).max()


@pytest.mark.parametrize(
    "damage",
    [{"tables": np.zeros((3, 1))}, {"leaves": np.zeros((1, 64, 1))}, {"factors": np.zeros(4)}],
)
def test_a_request_whose_model_does_not_fit_is_refused(site, damage):
    encoder, table = site
    model = random_model(encoder, 2)
    public = model.sent() | packed([np.eye(size) for size in (*model.bins, 1)]) | damage
    with pytest.raises(ProtocolError, match="fit"):
        clipped_steps(TableGradient(encoder=encoder), CodedTable(table), public)


def test_a_public_array_cannot_have_an_entry_for_each_row(site):
    encoder, table = site
    query = ScoreSum(encoder=encoder, function="errors", blocks=((2, 1.0, 1.0),))
    public = random_model(encoder, 0).sent() | {"level": np.zeros(2), "slope": np.ones(1)}
    assert clipped_steps(query, CodedTable(table), public).any()
    with pytest.raises(ProtocolError, match="fit"):
        clipped_steps(query, CodedTable(table), public | {"slope": np.ones((len(table), 1))})


def test_a_request_that_takes_a_feature_for_the_target_learns_no_more_of_one_row(site):
    """A text column's categories are read from the rows: neither a sum nor a refusal shows them."""
    encoder, table = site
    layout = encoder.layout.model_copy(
        update={"target": "home", "classes": ("other", "own", "rent")}
    )
    others = tuple(each for each in encoder.columns if each.column != "home")
    encoder = encoder.model_copy(update={"layout": layout, "columns": others})
    query = ScoreSum(encoder=encoder, function="classes", blocks=((3, 1.0, 1.0),))
    public = Ensemble.constant(bins_of(encoder), np.zeros(3)).sent()
    homes = table["home"].tolist()
    usual, changed = (
        clipped_steps(query, CodedTable(table.assign(home=pd.Categorical(each))), public)
        for each in (homes, ["boat", *homes[1:]])
    )
    assert 0 < np.linalg.norm(usual - changed) <= STEPS_PER_UNIT


def test_a_site_takes_no_training_step_under_a_boosted_plan(boosted_study, loans):
    study = boosted_study(loans(500))
    with opened(Simulation(study.plan, study.population, study.encoder), folder=None) as sums:
        sums.channel.open(1, [0])
        content = RecordDict({wire.ARRAYS: wire.pack({wire.VALUES: np.zeros(3, "f")})})
        (reply,) = sums.channel.send_and_receive([Message(content, 0, wire.TRAIN)])
    assert "The plan has no 'train' request" in reply.error.reason
