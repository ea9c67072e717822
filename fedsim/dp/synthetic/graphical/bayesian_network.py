"""A distribution over cells as a chain of conditional tables, and drawing rows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.graphical.junction_tree import Clique, cell_count

Cells = NDArray[np.int64]  # a row for each column of the table, a column for each of its rows


def flat_index(cells: NDArray[Any], columns: Clique, sizes: Sequence[int]) -> NDArray[np.int64]:
    """Each row's position in the flattened table of these columns."""
    if not columns:
        return np.zeros(cells.shape[1], np.int64)
    index: NDArray[np.int64] = cells[columns[0]].astype(np.int64)
    for column in columns[1:]:
        index *= sizes[column]
        index += cells[column]
    return index


def tabulate(cells: NDArray[Any], columns: Clique, sizes: Sequence[int]) -> NDArray[np.int64]:
    return np.bincount(flat_index(cells, columns, sizes), minlength=cell_count(columns, sizes))


def sums_by(groups: ArrayLike, values: ArrayLike) -> Floats:
    return np.asarray(np.bincount(np.ravel(groups), np.asarray(values, float)), float)


def draw(weights: Floats, groups: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.int64]:
    """For each row, an outcome from row `groups[i]` of `weights`.

    A group's outcomes are dealt by systematic sampling, in a random order, so each count is
    within one of its expectation: independent draws would add error of their own.
    """
    shuffled = rng.permutation(len(groups))
    keys = groups[shuffled].astype(np.min_scalar_type(len(weights)))  # short keys sort faster
    order = shuffled[np.argsort(keys, kind="stable")]
    group = groups[order]
    counts = np.bincount(groups, minlength=len(weights))
    rank = np.arange(len(groups)) - (np.cumsum(counts) - counts)[group]
    quantile = ((rank + rng.random(len(weights))[group]) / counts[group]).clip(1e-9, 1 - 1e-9)
    cumulative = weights.cumsum(axis=1)
    cumulative /= np.maximum(cumulative[:, -1:], 1e-300)
    cumulative += np.arange(len(weights))[:, None]
    outcomes = np.empty(len(groups), np.int64)
    outcomes[order] = np.searchsorted(cumulative.ravel(), group + quantile) % weights.shape[1]
    return outcomes


@dataclass(frozen=True)
class Conditional:
    """The chance of each joint value of the `drawn` columns, a row for each value of `given`."""

    drawn: Clique
    given: Clique
    chances: Floats


@dataclass(frozen=True)
class BayesianNetwork:
    """Conditionals in an order in which each one's given columns are already drawn."""

    sizes: tuple[int, ...]
    conditionals: tuple[Conditional, ...]

    def sample(self, rows: int, rng: np.random.Generator) -> Cells:
        cells = np.zeros((len(self.sizes), rows), np.int64)
        for each in self.conditionals:
            outcomes = draw(each.chances, flat_index(cells, each.given, self.sizes), rng)
            shape = [self.sizes[column] for column in each.drawn]
            cells[list(each.drawn)] = np.unravel_index(outcomes, shape)
        return cells

    def arrays(self) -> dict[str, NDArray[Any]]:
        stored: dict[str, NDArray[Any]] = {}
        for index, each in enumerate(self.conditionals):
            stored[f"{index}.drawn"] = np.array(each.drawn, np.int64)
            stored[f"{index}.given"] = np.array(each.given, np.int64)
            stored[f"{index}.chances"] = each.chances
        return stored

    @classmethod
    def from_arrays(cls, sizes: Sequence[int], arrays: Mapping[str, NDArray[Any]]) -> Self:
        conditionals = []
        for index in range(len(arrays) // 3):
            drawn, given = (tuple(arrays[f"{index}.{key}"].tolist()) for key in ("drawn", "given"))
            shape = [cell_count(part, sizes) for part in (given, drawn)]
            conditionals.append(
                Conditional(drawn, given, arrays[f"{index}.chances"].reshape(shape))
            )
        if sorted(c for each in conditionals for c in each.drawn) != list(range(len(sizes))):
            raise ValueError("the tables do not cover each column once")
        return cls(tuple(sizes), tuple(conditionals))
