"""MST (McKenna, Miklau and Sheldon 2021): the two-way marginals of one spanning tree."""

import numpy as np

from fedsim.dp.synthetic.graphical.bayesian_network import BayesianNetwork
from fedsim.dp.synthetic.graphical.junction_tree import Clique, JunctionTree
from fedsim.dp.synthetic.methods.base import FitTask
from fedsim.dp.synthetic.methods.selection import (
    MEAN_ABSOLUTE,
    Candidate,
    differs,
    measure,
    selector_for,
)

_SELECTION_SHARE = 0.2
_SURVEY_SHARE = 0.4


def fit_independent(task: FitTask) -> BayesianNetwork:
    """Each column on its own."""
    return task.estimator().fit(50)


def fit_mst(task: FitTask) -> BayesianNetwork:
    counts, domain, pairs = task.counts, task.domain, task.cliques(2)
    if not pairs:
        return fit_independent(task)
    edges = len(task.cliques(1)) - 1
    selector = selector_for(counts, domain, pairs, survey_share=_SURVEY_SHARE)
    deviation = counts.deviation(counts.filter.left * (1 - _SELECTION_SHARE) / edges)
    shares = [column.shares for column in domain.columns]
    estimates = {(a, b): domain.rows * np.outer(shares[a], shares[b]).ravel() for a, b in pairs}
    candidates = [
        Candidate(pair, estimate, MEAN_ABSOLUTE * np.minimum(deviation, estimate).sum())
        for pair, estimate in estimates.items()
    ]
    tree: list[Clique] = []
    share = counts.filter.left * _SELECTION_SHARE / edges
    while candidates:
        task.progress("Choosing the tree", 0.3 + 0.5 * len(tree) / edges)
        tree += selector.choose(candidates, picks=1, share=share)
        structure = JunctionTree(domain.sizes, tree, order=tuple(range(len(shares))))
        candidates = [each for each in candidates if structure.separates(each.clique)]

    task.progress("Fitting the model", 0.8)
    estimator = task.estimator()
    answers = measure(counts, domain, dict.fromkeys(tree, counts.filter.left / edges))
    for pair, seen in answers.items():
        observation = seen.pooled(selector.observations.get(pair))
        if differs(observation, estimates[pair[0], pair[1]], domain.sizes):
            estimator.add(observation)
        else:
            estimator.add_totals(observation)
    return estimator.fit(300)
