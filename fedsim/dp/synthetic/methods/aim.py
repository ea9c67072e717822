"""AIM (McKenna, Mullins, Sheldon and Miklau 2022): measure what the model gets most wrong, refit.

Three things differ from the paper. Candidates are scored on rows drawn from the model, which is
far quicker than inference outside its cliques. A measurement that noise alone explains is left out
of the model. Wide tables take several marginals a round.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from fedsim.dp.discovery import TableCounts
from fedsim.dp.synthetic.graphical.bayesian_network import BayesianNetwork, tabulate
from fedsim.dp.synthetic.graphical.junction_tree import Clique, cell_count
from fedsim.dp.synthetic.graphical.private_pgm import PrivatePGM
from fedsim.dp.synthetic.methods.base import FitTask
from fedsim.dp.synthetic.methods.selection import (
    MEAN_ABSOLUTE,
    Candidate,
    differs,
    measure,
    selector_for,
)
from fedsim.dp.synthetic.settings import AIM

_SELECTION_SHARE = 0.1
_SURVEY_SHARE = 0.35
_MARGINALS_A_COLUMN = 8
_MOST_TRIPLES = 1500
_LARGEST_MARGINAL = 20_000
_SCORING_ROWS = (10_000, 40_000)
_ITERATIONS_A_ROUND = 30
_LAST_ITERATIONS = 200


def fit_aim(task: FitTask, settings: AIM) -> BayesianNetwork:
    counts, domain, estimator = task.counts, task.domain, task.estimator()
    network = estimator.fit(_ITERATIONS_A_ROUND)
    weights = {
        clique: weight
        for clique, weight in _workload(task, settings).items()
        if cell_count(clique, domain.sizes) <= _LARGEST_MARGINAL
    }
    if not weights:
        return network
    selector = selector_for(counts, domain, list(weights), survey_share=_SURVEY_SHARE)
    selection = _SELECTION_SHARE if isinstance(counts, TableCounts) else 0.0
    columns, budget = len(domain.columns), counts.filter.left
    picks = 1 + columns**2 // 400
    share = budget / (_MARGINALS_A_COLUMN * columns)
    drawn = int(np.clip(domain.rows, *_SCORING_ROWS))
    while counts.filter.left > 1e-9:
        if counts.filter.left < 2 * share * picks:
            share = counts.filter.left / picks
        spent = 1 - (counts.filter.left - share * picks) / budget
        task.progress(
            "Choosing and measuring marginals", 0.2 + 0.7 * (1 - counts.filter.left / budget)
        )
        # The model may grow only as the budget goes, so early picks cannot use up all the room.
        room = (settings.max_cells * min(0.2 + spent, 1) - estimator.structure.cells) / picks
        deviation = counts.deviation(share * (1 - selection))
        candidates = _candidates(task, estimator, network, weights, room, deviation, drawn)
        if not candidates:
            break
        chosen = selector.choose(candidates, picks=picks, share=share * selection)
        estimates = {each.clique: each.estimate for each in candidates}
        answers = measure(counts, domain, dict.fromkeys(chosen, share * (1 - selection)))
        useful = 0
        for clique, seen in answers.items():
            known = estimator.observations.get(clique) or selector.observations.get(clique)
            selector.observations[clique] = pooled = seen.pooled(known)
            news = differs(pooled, estimates[clique], domain.sizes, slack=domain.rows / drawn)
            useful += news
            if news or clique in estimator.observations:
                estimator.add(pooled, most_cells=2 * settings.max_cells)
            else:
                estimator.add_totals(seen)
        if useful:
            network = estimator.fit(_ITERATIONS_A_ROUND)
        if 2 * useful < len(chosen):
            share *= 4  # the paper's annealing: what is left to learn needs half the noise
    task.progress("Fitting the model", 0.9)
    return estimator.fit(_LAST_ITERATIONS)


def _candidates(
    task: FitTask,
    estimator: PrivatePGM,
    network: BayesianNetwork,
    weights: dict[Clique, int],
    room: float,
    deviation: float,
    drawn: int,
) -> list[Candidate]:
    sizes, rows = network.sizes, task.domain.rows
    cells = network.sample(drawn, task.rng)
    candidates = []
    for clique, weight in weights.items():
        hopeless = len(clique) > 2 and cell_count(clique, sizes) * deviation > rows
        if not hopeless and estimator.structure.growth(clique) <= max(room, 0):
            estimate = tabulate(cells, clique, sizes) * np.float64(rows / drawn)
            # The error that measuring would leave, and that the drawn rows show by chance.
            # Less of the noise survives in a cell that is nearly empty: none can go below zero.
            noise = np.minimum(deviation, estimate + 0.4 * deviation)
            penalty = MEAN_ABSOLUTE * np.sqrt(noise**2 + estimate * (rows / drawn)).sum()
            candidates.append(Candidate(clique, estimate, penalty, weight))
    return candidates


def _workload(task: FitTask, settings: AIM) -> dict[Clique, int]:
    """The marginals that may be measured, and how much an error in each matters."""
    names = task.domain.names
    varying = {clique[0] for clique in task.cliques(1)}
    if settings.workload:
        wanted = [{names.index(name) for name in each} for each in settings.workload]
        parts = {part for each in wanted for part in _subsets(sorted(each & varying))}
        return {
            part: sum(len(each.intersection(part)) for each in wanted) for part in sorted(parts)
        }
    cliques = task.cliques(1) + task.cliques(2)
    # A survey pays for every candidate, so across sites there are no triples.
    if isinstance(task.counts, TableCounts) and math.comb(len(varying), 3) <= _MOST_TRIPLES:
        cliques += task.cliques(3)
    target = None if settings.target is None else names.index(settings.target)
    return {clique: 2 if target in clique else 1 for clique in cliques}


def _subsets(columns: Sequence[int]) -> list[Clique]:
    return [part for width in range(len(columns)) for part in combinations(columns, width + 1)]
