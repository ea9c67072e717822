"""The shape of a graphical model: which columns must share a table, and how large those grow.

Sets of columns are bit masks here, since a method asks about thousands of them a round.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

Clique = tuple[int, ...]


def cell_count(columns: Clique, sizes: Sequence[int]) -> int:
    return math.prod(sizes[column] for column in columns)


@lru_cache(maxsize=2**16)
def _members(mask: int) -> Clique:
    return tuple(column for column in range(mask.bit_length()) if mask >> column & 1)


def _mask(columns: Iterable[int]) -> int:
    return sum(1 << column for column in columns)


@dataclass(frozen=True)
class Node:
    """A table of the junction tree. Its `given` columns all lie in its parent, which is earlier."""

    drawn: Clique
    given: Clique
    parent: int | None

    @property
    def columns(self) -> Clique:
        return self.drawn + self.given


class JunctionTree:
    """A triangulation of the graph whose cliques are the measured marginals."""

    def __init__(
        self, sizes: Sequence[int], cliques: Sequence[Clique] = (), order: Clique | None = None
    ) -> None:
        self.sizes = tuple(sizes)
        self._cliques = tuple(cliques)
        self._known_cells: dict[int, int] = {}
        self._component = [1 << column for column in range(len(sizes))]
        neighbours = self._component.copy()
        for clique in cliques:
            joined = _mask({other for one in clique for other in _members(self._component[one])})
            for column in _members(joined):
                self._component[column] = joined
            for column in clique:
                neighbours[column] |= _mask(clique)
        # For each column in the order of elimination: itself and its later neighbours.
        self._families: dict[int, int] = {}
        left = set(range(len(sizes)))
        for step in range(len(sizes)):
            column = order[step] if order else min(left, key=lambda c: self._rank(c, neighbours))
            left.remove(column)
            self._families[column] = family = neighbours[column]
            for other in _members(family):
                neighbours[other] = (neighbours[other] | family) & ~(1 << column)
        self._step = {column: step for step, column in enumerate(self._families)}
        self.cells = sum(map(self._cells, self._families.values()))

    def with_clique(self, clique: Clique) -> "JunctionTree":
        cliques = (*self._cliques, clique)
        orders = (None, tuple(self._families))
        return min(
            (JunctionTree(self.sizes, cliques, each) for each in orders), key=lambda s: s.cells
        )

    def separates(self, clique: Clique) -> bool:
        """Whether no two of these columns are linked yet, even through others."""
        return len({self._component[column] for column in clique}) == len(clique)

    def growth(self, clique: Clique) -> int:
        """About how many cells measuring this marginal would add."""
        mask, added = _mask(clique), 0
        if self.separates(clique):
            return self._cells(mask) if len(clique) > 1 else 0
        while True:
            first = self._first(mask)
            family = self._families[first]
            if not mask & ~family:
                return added
            added += self._cells(family | mask) - self._cells(family)
            mask = (family | mask) & ~(1 << first)

    def nodes(self) -> list[Node]:
        """The junction forest, parents first."""
        nodes: list[Node] = []
        home: dict[int, int] = {}
        for column, family in reversed(self._families.items()):
            later = family & ~(1 << column)
            parent = home[self._first(later)] if later else None
            if parent is not None and _mask(nodes[parent].columns) == later:
                host = nodes[parent]
                nodes[parent] = Node((column, *host.drawn), host.given, host.parent)
                home[column] = parent
            else:
                home[column] = len(nodes)
                nodes.append(Node((column,), _members(later), parent))
        return nodes

    def _rank(self, column: int, neighbours: list[int]) -> tuple[bool, int]:
        """Columns whose neighbours are all linked go first: eliminating them adds nothing."""
        family = neighbours[column]
        fills = any(family & ~neighbours[other] for other in _members(family))
        return fills, self._cells(family)

    def _first(self, mask: int) -> int:
        return min(_members(mask), key=self._step.__getitem__)

    def _cells(self, mask: int) -> int:
        if mask not in self._known_cells:
            self._known_cells[mask] = cell_count(_members(mask), self.sizes)
        return self._known_cells[mask]
