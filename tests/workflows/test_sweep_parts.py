import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.dealing import Dealing
from fedsim.data.population import Layout, Population, Rows
from fedsim.data.shuffling import Shuffle
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.workflows import baselines
from fedsim.workflows.sweep.grid import parse_vary
from fedsim.workflows.sweep.journal import TrialOutcome, TrialSpending, compose
from fedsim.workflows.sweep.report.charts import knee_of
from fedsim.workflows.sweep.tables import SweepTables, knee

EPSILONS = np.array([0.5, 1, 2, 4, 8, 16])


def test_values_are_toml_or_plain_text():
    assert parse_vary(["a=0.5, 1,inf", "b=size,uniform", "c=[64,32],[8]", 'd="x,y",true']) == {
        "a": [0.5, 1, math.inf],
        "b": ["size", "uniform"],
        "c": [[64, 32], [8]],
        "d": ["x,y", True],
    }


def test_the_knee_is_where_the_curve_levels_off():
    assert knee([*EPSILONS[::-1], math.inf], [0.9, 0.9, 0.89, 0.88, 0.75, 0.6, 0.91]) == 2


@pytest.mark.parametrize(
    "scores", [np.full(6, 0.9), np.linspace(0.6, 0.9, 6), np.linspace(0.9, 0.6, 6), EPSILONS / 20]
)
def test_a_curve_that_does_not_level_off_has_no_knee(scores):
    assert knee(EPSILONS, scores) is None


def test_a_bend_too_small_to_matter_is_no_knee():
    assert knee(EPSILONS, [0.899, 0.9, 0.9, 0.9, 0.9, 0.9]) is None


def test_noise_makes_no_knee_and_a_lucky_seed_hides_none():
    rng, found = np.random.default_rng(0), []
    runs = pd.DataFrame({"privacy.epsilon": np.tile(EPSILONS, 4), "seed": np.repeat(range(4), 6)})
    for _ in range(50):
        found.append(knee_of(runs.assign(auc=rng.normal(0.8, 0.01, 24)), "auc"))
    assert found.count(None) >= 42
    bent = np.tile([0.80, 0.81, 0.82, 0.82, 0.82, 0.82], 4) + 0.05 * runs["seed"]
    assert knee_of(runs.assign(auc=bent), "auc") == 2


def test_joining_needs_a_gain_that_is_clear_of_the_seeds_noise():
    gains = {"wins": [0.02, 0.03, 0.025], "loses": [-0.1] * 3, "noisy": [0.1, 0.01, 0.03]}
    gains["one class"] = [np.nan] * 3
    rows = [
        {"training": training, "seed": seed, "site": site, "training_rows": 9, "auc": auc}
        for site, values in gains.items()
        for seed, gain in enumerate(values)
        for training, auc in (("alone", 0.5 + seed / 9), ("federated", 0.5 + seed / 9 + gain))
    ]
    sites = pd.DataFrame(rows)
    table = SweepTables((), 2, sites, sites, sites, sites, ()).joining()
    assert table["verdict"].tolist() == ["yes", "no", "unclear", "unclear"]
    assert table["margin"][0] == pytest.approx(4.3027 * 0.005 / 3**0.5, rel=1e-4)


def test_joining_gets_no_credit_for_what_blending_alone_would_gain():
    blends = {"blends": [0.8, 0.8], "plain": [0.6, 0.6], "kept from before": [0.8, np.nan]}
    rows = [
        {"training": training, "seed": seed, "site": site, "training_rows": 9} | scores
        for site, values in blends.items()
        for seed, blend in enumerate(values)
        for training, scores in {
            "alone": {"auc": 0.7, "alone_model": "linear"},
            "federated": {"auc": 0.75, "own_blend_auc": blend, "personalised_auc": blend + 0.01},
        }.items()
    ]
    sites = pd.DataFrame(rows)
    table = SweepTables((), 2, sites, sites, sites, sites, ()).joining()
    assert table["gain"].tolist() == pytest.approx([0.01, -0.09, 0.05])
    assert table["alone_model"].tolist() == ["blend", "linear", "linear"]
    assert table["joined_model"].tolist() == ["personalised", "personalised", "shared"]


def test_composition_bounds_a_record_that_changes_site():
    rarely = (Gaussian(sampling_rate=0.01, noise_multiplier=0.8, count=100),)
    always = (Gaussian(noise_multiplier=2.5),)
    spending = TrialSpending(unit="record", delta=1e-5, ledgers=(rarely, always))
    run = TrialOutcome(key="", seconds=0, epsilon=1.7, private=True, spending=spending)
    (composed,) = compose([run] * 6 + [TrialOutcome(key="no DP", seconds=0)])
    paths = [accounting.epsilon(rarely * n + always * (6 - n), delta=1e-5) for n in range(7)]
    assert composed.runs == 6
    assert max(paths) <= composed.epsilon < 6 * 1.7


def test_units_of_privacy_are_composed_apart():
    ledgers = ((Gaussian(noise_multiplier=2.5),),)
    runs = [
        TrialOutcome(
            key="",
            seconds=0,
            epsilon=1.5,
            spending=TrialSpending(unit=unit, delta=1e-5, ledgers=ledgers),
        )
        for unit in ("record", "site", "record")
    ]
    assert [(each.unit, each.runs) for each in compose(runs)] == [("record", 2), ("site", 1)]


@st.composite
def populations(draw):
    visits = draw(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=60)
    )
    sites, persons = np.array(sorted(visits)).T
    numbers = np.arange(len(sites))
    rows = Rows(numbers[:, None], numbers, sites, persons)
    return Population(("a", "b", "c"), rows, rows, Layout(target="y", task="regression"))


@given(populations())
def test_pooling_keeps_every_row_and_brings_each_persons_together(population):
    merged, order = baselines.pooled(population)
    assert merged.test.targets.tolist() == order.tolist()
    assert sorted(merged.train.targets) == population.train.targets.tolist()
    assert merged.train.counts(1, persons=True) == [len(set(population.train.persons))]


@given(populations())
def test_thinning_keeps_whole_people_every_site_and_the_smaller_share(population):
    dealing = Dealing(None, population.train, population.test, Shuffle.fresh(0))
    few, more = (baselines.thinned(dealing, share).train for share in (0.2, 0.6))
    rows = population.train
    assert set(few.targets) <= set(more.targets)
    assert set(few.sites) == set(rows.sites)
    kept = np.isin(rows.sites * 10 + rows.persons, few.sites * 10 + few.persons)
    assert few.targets.tolist() == rows.targets[kept].tolist()
