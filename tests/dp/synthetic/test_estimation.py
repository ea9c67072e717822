"""The graphical model, against brute force over the whole joint table."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.dp.synthetic.graphical.bayesian_network import draw, flat_index, tabulate
from fedsim.dp.synthetic.graphical.junction_tree import JunctionTree
from fedsim.dp.synthetic.graphical.private_pgm import NoisyMarginal, PrivatePGM
from fedsim.dp.synthetic.methods.selection import differs

SIZES = (2, 3, 4, 2, 3)
CLIQUES = [*combinations(range(5), 2), *combinations(range(5), 3)]
graphs = st.lists(st.sampled_from(CLIQUES), max_size=6, unique=True)
EVERY_CELL = np.indices(SIZES).reshape(5, -1)


def marginal(joint, clique):
    return np.bincount(flat_index(EVERY_CELL, clique, SIZES), joint)


def joint_of(network):
    factors = [
        each.chances[
            tuple(flat_index(EVERY_CELL, part, SIZES) for part in (each.given, each.drawn))
        ]
        for each in network.conditionals
    ]
    return np.prod(factors, axis=0)


@given(graphs)
def test_exact_marginals_give_the_distribution_of_greatest_entropy(cliques):
    truth = 1e5 * np.random.default_rng(0).dirichlet(np.full(EVERY_CELL.shape[1], 2))
    singles = [(column,) for column in range(5)]
    estimator = PrivatePGM([NoisyMarginal(c, marginal(truth, c), 0.0) for c in singles], rows=1e5)
    for clique in cliques:
        estimator.add(NoisyMarginal(clique, marginal(truth, clique), 0.0))
    expected = np.ones_like(truth)
    for clique in (singles + cliques) * 30:  # iterative proportional fitting
        ratios = marginal(truth, clique) / marginal(expected, clique)
        expected *= ratios[flat_index(EVERY_CELL, clique, SIZES)]
    np.testing.assert_allclose(1e5 * joint_of(estimator.fit(150)), expected, rtol=0.01)


@given(graphs, st.sampled_from(CLIQUES))
def test_growth_bounds_the_size_of_the_next_model(cliques, added):
    structure = JunctionTree(SIZES, cliques)
    grown = structure.with_clique(added)
    assert any(set(added) <= set(node.columns) for node in grown.nodes())
    if not structure.separates(added):
        assert grown.cells <= structure.cells + structure.growth(added)


def test_conflicting_measurements_are_weighed_by_their_precision():
    one_way = [
        NoisyMarginal((0,), np.array([800.0, 200]), 1e6),
        NoisyMarginal((1,), np.ones(1) * 1000, 1e6),
    ]
    estimator = PrivatePGM(one_way, rows=1000)
    estimator.add(NoisyMarginal((0, 1), np.array([400.0, 600]), 3e6))
    cells = estimator.fit(300).sample(1000, np.random.default_rng(0))
    assert tabulate(cells, (0,), (2, 1)) == pytest.approx([700, 300], abs=3)


def test_draws_are_within_one_of_their_expectation_and_skip_empty_cells():
    rng = np.random.default_rng(0)
    weights, groups = np.array([[0, 1.0, 2, 0], [5, 0, 0, 5]]), rng.integers(0, 2, 1001)
    outcomes = draw(weights, groups, rng)
    for group, row in enumerate(weights):
        counts = np.bincount(outcomes[groups == group], minlength=4)
        assert np.abs(counts - counts.sum() * row / row.sum()).max() < 1
    assert abs(np.corrcoef(outcomes, np.arange(1001))[0, 1]) < 0.1


def test_noise_and_wrong_totals_are_no_dependence_but_twice_the_noise_is():
    noise = np.random.default_rng(0).normal(0, 30, (400, 48))
    truth, estimate = (np.outer(np.arange(6) + shift, np.arange(1, 9) ** 2.0) for shift in (9, 5))
    observed = [
        [NoisyMarginal((0, 1), truth.ravel() + scale * each, 900.0) for each in noise]
        for scale in (1, 2)
    ]
    rates = [np.mean([differs(o, estimate.ravel(), (6, 8)) for o in each]) for each in observed]
    assert rates[0] < 0.01
    assert rates[1] > 0.98
