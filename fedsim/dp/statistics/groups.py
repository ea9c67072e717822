"""Filters and groups: by listed keys, which are public, or by keys that are found privately."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsim.dp.mechanisms.tails import Noise
from fedsim.dp.privacy_filter import Noisy
from fedsim.dp.queries import Categories
from fedsim.dp.queries.axes import spelling_of
from fedsim.dp.queries.sums import BETWEEN_CELLS, STEPS_PER_UNIT
from fedsim.dp.schema import Value
from fedsim.dp.statistics.reading import as_values, identities
from fedsim.dp.statistics.source import Source, listed
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.statistics.survey import Survey

By = str | Sequence[str] | Mapping[str, Sequence[Any]] | None
Where = Mapping[str, Any] | None


def categories_of(column: str, values: Any) -> Categories:
    plain = [each.item() if isinstance(each, np.generic) else each for each in listed(values)]
    if not plain or any(
        not pd.api.types.is_scalar(each) or pd.isna(each) or each in (math.inf, -math.inf)
        for each in plain
    ):
        raise InputError(f"List one or more plain values for {column!r}, none missing or infinite.")
    if len({spelling_of(each) for each in plain}) < len(plain):
        raise InputError(f"A value is listed twice for {column!r}. Case and spaces are ignored.")
    spelt = (each if isinstance(each, Value) else str(each) for each in plain)
    return Categories(column=column, values=tuple(spelt))


def axes_of(source: Source, name: str, listing: Where) -> tuple[Categories, ...]:
    if listing is None:
        return ()
    if not isinstance(listing, Mapping) or not listing:
        raise InputError(f"{name} must map columns to values, such as {{'ward': ['A', 'B']}}.")
    return tuple(categories_of(source.check(str(key)), each) for key, each in listing.items())


@dataclass(frozen=True)
class Groups:
    """Groups as the listed cells of some axes, and their keys. No axes make one group of all."""

    axes: tuple[Categories, ...] = ()
    keys: "pd.Index[Any] | None" = None

    @classmethod
    def of(cls, axes: tuple[Categories, ...]) -> "Groups":
        if not axes:
            return cls()
        names = [axis.column for axis in axes]
        return cls(
            axes, flattened(pd.MultiIndex.from_product([a.values for a in axes], names=names))
        )

    def __len__(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)

    def rows_of(self, cells: NDArray[Any]) -> NDArray[Any]:
        """A query's cells with one row a group, less those for other and missing values."""
        kept = np.asarray(cells)[tuple(slice(len(axis.values)) for axis in self.axes)]
        return kept.reshape(len(self), *kept.shape[len(self.axes) :])


def flattened(index: pd.MultiIndex) -> "pd.Index[Any]":
    return index.get_level_values(0) if index.nlevels == 1 else index


def least_count(noise: Noise, *, delta: float, rows: int) -> int:
    """The noisy count at which no key held by one unit alone shows, but for a chance of delta.

    That unit has `rows` rows, so it holds at most that many keys, each with at most that count.
    """
    return rows + int(noise.bound(min(2 * delta / rows, 1) * (1 - 1e-9))) + 1


def find_groups(
    survey: "Survey", columns: list[str], where: tuple[Categories, ...], *, share: float, most: int
) -> tuple[Groups, Noisy, str]:
    """The keys whose noisy counts pass a threshold (Korolova et al. 2009; Wilson et al. 2020).

    Keys that others hold too get the Laplace mechanism. Those that one unit holds alone show with
    probability at most delta. Only the `most` largest are kept, in the keys' own order.
    """
    source = survey.source
    coded = [identities(source.table[name]) for name in columns]
    codes = np.zeros(len(source.table), np.int64)
    for places, distinct in coded:
        codes = np.unique(codes * (len(distinct) + 1) + places + 1, return_inverse=True)[1]
    keyed = np.all([places >= 0 for places, _ in coded], axis=0)
    counted = np.arange(len(codes))[source.rows().selection(where)]
    counted = counted[keyed[counted]]
    held, examples, counts = np.unique(codes[counted], return_index=True, return_counts=True)

    noisy = survey.perturb(
        counts * STEPS_PER_UNIT, share=share, replacement=BETWEEN_CELLS, whole=True
    )
    # Under replacement both the old unit's keys and the new one's must stay hidden.
    delta = survey.cost.delta / (2 if survey.cost.neighbours == "replace" else 1)
    threshold = least_count(noisy.noise, delta=delta, rows=source.rows_per_unit)
    passed = np.flatnonzero(noisy.values >= threshold)
    shown = np.sort(passed[np.argsort(-noisy.values[passed], kind="stable")[:most]])
    rows = counted[examples[shown]]
    keys = [as_values([distinct[place] for place in places[rows]]) for places, distinct in coded]
    index, order = pd.MultiIndex.from_arrays(keys, names=columns).sortlevel()
    shown = shown[order]

    numbers = np.full(len(codes), -1)
    numbers[held[shown]] = np.arange(len(shown))
    axis = Categories(
        column=source.add_column("group", numbers[codes]), values=tuple(range(len(shown)))
    )
    note = f"Groups with a noisy count below {threshold:,} are left out"
    note += f", as are all but the {most:,} largest." if len(passed) > most else "."
    groups = Groups((axis,), flattened(index))
    return groups, Noisy(noisy.values[shown], noisy.noise, noisy.sensitivity), note
