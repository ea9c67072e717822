"""Fits a graphical model to noisy marginals: Private-PGM (McKenna, Sheldon and Miklau 2019).

This is post-processing. It never sees a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.graphical.bayesian_network import BayesianNetwork, Conditional, sums_by
from fedsim.dp.synthetic.graphical.junction_tree import Clique, JunctionTree, Node, cell_count


@dataclass(frozen=True)
class NoisyMarginal:
    """Noisy counts of a marginal, flattened, and the variance of the noise on each."""

    clique: Clique
    counts: Floats
    variance: Floats | float

    def pooled(self, other: "NoisyMarginal | None") -> "NoisyMarginal":
        if other is None:
            return self
        mine, theirs = (1 / np.maximum(each.variance, 1e-12) for each in (self, other))
        counts = (mine * self.counts + theirs * other.counts) / (mine + theirs)
        return NoisyMarginal(self.clique, counts, 1 / (mine + theirs))


class PrivatePGM:
    """The most even distribution that agrees with the observations, refined as they arrive."""

    def __init__(self, one_way: Sequence[NoisyMarginal], *, rows: float) -> None:
        self.rows = rows
        self.structure = JunctionTree([len(each.counts) for each in one_way])
        self.observations = {each.clique: each for each in one_way}
        self._potentials = {
            each.clique: np.log(np.maximum(each.counts, 0.1 * np.sqrt(each.variance) + 1e-6))
            for each in one_way
        }
        self._step = 0.1

    def add(self, observation: NoisyMarginal, *, most_cells: float = math.inf) -> None:
        """Adds or replaces a marginal, unless the model would grow past `most_cells`."""
        clique = observation.clique
        if clique not in self.observations:
            structure = self.structure.with_clique(clique)
            if structure.cells > max(most_cells, self.structure.cells):
                return
            self.structure = structure
            self._potentials[clique] = np.zeros(len(observation.counts))
        self.observations[clique] = observation

    def add_totals(self, observation: NoisyMarginal) -> None:
        """Keeps only what a marginal says of each of its columns alone."""
        shape = [self.structure.sizes[column] for column in observation.clique]
        variance = np.broadcast_to(observation.variance, len(observation.counts))
        for column, own in zip(observation.clique, np.indices(shape), strict=True):
            totals = (sums_by(own, each) for each in (observation.counts, variance))
            self.add(NoisyMarginal((column,), *totals).pooled(self.observations[column,]))

    def fit(self, iterations: int) -> BayesianNetwork:
        """Mirror descent with momentum, from where the last fit ended."""
        seen = list(self.observations.values())
        tree = _Tree(self.structure, [each.clique for each in seen])
        target = np.concatenate([each.counts for each in seen])
        noise = np.concatenate([np.broadcast_to(o.variance, len(o.counts)) for o in seen])
        point = previous = best = np.concatenate([self._potentials[o.clique] for o in seen])
        # Counting a cell's sampling variance beside its noise evens out the curvature, which
        # lets small cells converge as fast as large ones when there is little noise.
        expected = (self.rows * tree.marginals(point) + target.clip(0)) / 2
        weights = 1 / (noise + expected + 1)
        least, best_gradient, run = math.inf, np.zeros_like(point), 0
        for _ in range(iterations):
            residual = self.rows * tree.marginals(point) - target
            gradient = weights * residual
            loss = float(gradient @ residual)
            if loss <= least:
                if least - loss < 1e-7 * loss and run > 10:
                    break
                least, best, best_gradient, run = loss, point, gradient, run + 1
                self._step *= 1.03
            else:
                self._step *= 0.6 if run else 0.3
                run = 0
            stepped = best - self._step * best_gradient
            point = stepped + max(run - 1, 0) / (run + 2) * (stepped - previous)
            previous = stepped
        self._step = max(self._step, 1e-3)
        bounds = np.cumsum([len(each.counts) for each in seen])[:-1]
        self._potentials = dict(zip(self.observations, np.split(best, bounds), strict=True))
        return tree.network(best)


class _Tree:
    """Belief propagation over one flat vector that holds every node's table."""

    def __init__(self, structure: JunctionTree, cliques: Sequence[Clique]) -> None:
        self._sizes = sizes = structure.sizes
        self._nodes = nodes = structure.nodes()
        self._shapes = [(cell_count(n.drawn, sizes), cell_count(n.given, sizes)) for n in nodes]
        cells = [cell_count(node.columns, sizes) for node in nodes]
        self._starts = np.cumsum([0, *cells])
        self._links = [
            None
            if node.parent is None
            else (node.parent, self._index(nodes[node.parent], node.given))
            for node in nodes
        ]
        smallest_first = sorted(range(len(nodes)), key=cells.__getitem__)
        members = [set(node.columns) for node in nodes]
        observed, hosted, offset = [], [], 0
        for clique in cliques:
            host = next(each for each in smallest_first if members[each].issuperset(clique))
            observed.append(offset + self._index(nodes[host], clique))
            hosted.append(np.arange(self._starts[host], self._starts[host + 1]))
            offset += cell_count(clique, sizes)
        row, column = (np.concatenate(each, dtype=np.int32) for each in (observed, hosted))
        shape = offset, int(self._starts[-1])
        self._sums = csr_array((np.ones(len(row)), (row, column)), shape=shape)
        self._spreads = self._sums.T

    def marginals(self, potentials: Floats) -> Floats:
        flat, tables = self._conditionals(potentials)
        for table, link in zip(tables, self._links, strict=True):
            if link:
                table *= np.bincount(link[1], tables[link[0]].ravel())
        return np.asarray(self._sums @ flat, float)

    def network(self, potentials: Floats) -> BayesianNetwork:
        _, tables = self._conditionals(potentials)
        conditionals = tuple(
            Conditional(node.drawn, node.given, np.ascontiguousarray(table.T))
            for node, table in zip(self._nodes, tables, strict=True)
        )
        return BayesianNetwork(self._sizes, conditionals)

    def _conditionals(self, potentials: Floats) -> tuple[Floats, list[Floats]]:
        """The upward pass, in logarithms. It leaves P(drawn | given) in each node's table."""
        flat = np.asarray(self._spreads @ potentials, float)
        tables = [
            flat[start:end].reshape(shape)
            for start, end, shape in zip(self._starts, self._starts[1:], self._shapes, strict=False)
        ]
        for table, link in zip(reversed(tables), reversed(self._links), strict=True):
            peak = table.max(axis=0)
            table -= peak
            np.exp(table, out=table)
            total = table.sum(axis=0)
            table /= total
            if link:
                tables[link[0]].ravel()[:] += (peak + np.log(total)).take(link[1])
        return flat, tables

    def _index(self, node: Node, columns: Clique) -> NDArray[np.int64]:
        """For each cell of a node's table, its cell in the marginal of some of its columns."""
        grids = np.indices([self._sizes[column] for column in node.columns], sparse=True)
        index = np.zeros([self._sizes[column] for column in node.columns], np.int64)
        for column in columns:
            index = index * self._sizes[column] + grids[node.columns.index(column)]
        return index.ravel()
